"""Gives all ranks rank 0's frozen parameters and buffers at the start, as DDP does."""

import hashlib

import torch

from zrun._job import Job
from zrun._reporting import Error

SAMPLED_ELEMENTS = 256
MESSAGE_BYTES = 2**18
DIGEST_BYTES = 8


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().flatten().view(torch.uint8).cpu()


def _digest(tensor: torch.Tensor) -> bytes:
    sample = tensor.flatten()[:: max(tensor.numel() // SAMPLED_ELEMENTS, 1)]
    return hashlib.sha256(
        bytes(_as_bytes(sample.clone(memory_format=torch.contiguous_format)).tolist())
    ).digest()[:DIGEST_BYTES]


def copy_from_first_rank(model: torch.nn.Module, job: Job) -> None:
    """Most are loaded, and so are equal already. Only those whose samples differ are sent."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    tensors = [tensor.detach() for tensor in (*frozen, *model.buffers())]
    tensors = [t for t in tensors if type(t) is torch.Tensor and t.layout == torch.strided and not t.is_meta]
    shapes = hashlib.sha256(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode()).digest()
    if len(set(job.meet("ZeroAdamW", shapes))) > 1:
        raise Error("the ranks' frozen parameters or buffers differ in shape; give all the same model")
    digests = job.meet("ZeroAdamW", b"".join(map(_digest, tensors)))
    for index, tensor in enumerate(tensors):
        if len({digest[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES] for digest in digests}) == 1:
            continue
        received = bytearray()
        for part in _as_bytes(tensor).split(MESSAGE_BYTES):
            received += job.meet("ZeroAdamW", bytes(part.tolist()) if job.rank == 0 else b"")[0]
        tensor.copy_(torch.frombuffer(received, dtype=tensor.dtype).view(tensor.shape))
