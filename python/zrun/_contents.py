"""Reads and compares what tensors hold, on any device and without NumPy."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence

import torch

FINGERPRINT_BYTES = 8
CHUNK_WORDS = 2**18


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is an array of its elements."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and type(tensor.detach()) is torch.Tensor


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a plain tensor, on its device. Only one that is not contiguous is copied."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    on_host = byte_view(tensor).cpu()
    return ctypes.string_at(on_host.data_ptr(), on_host.numel())


def fingerprint(tensors: Sequence[torch.Tensor]) -> bytes:
    """Covers every bit of tensors that are on one device. It joins them first, so several should be small.

    Each chunk is summed with random 64-bit factors where it lies, so a GPU need not copy a model to the host.
    """
    parts = [byte_view(part) for tensor in tensors for part in _plain_parts(tensor) if part.numel() > 0]
    sums = []
    if parts:
        for chunk in (torch.cat(parts) if len(parts) > 1 else parts[0]).split(4 * CHUNK_WORDS):
            if len(chunk) % 4 or chunk.storage_offset() % 4:
                chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 4)])
            words = chunk.view(torch.int32).long()
            sums.append(words.mul_(_factors(words.device)[: len(words)]).sum())
    layout = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    return short_hash((layout, torch.stack(sums).tolist() if sums else []))


def short_hash(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:FINGERPRINT_BYTES]


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    drawn = bytearray(hashlib.shake_128(b"zrun").digest(8 * CHUNK_WORDS))
    return torch.frombuffer(drawn, dtype=torch.int64).to(device)


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.detach()
    if tensor.is_meta or hasattr(tensor, "device_mesh"):  # Ranks hold different parts of a DTensor by design.
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [part for name in names for part in _plain_parts(getattr(tensor, name))]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.as_subclass(torch.Tensor)]
