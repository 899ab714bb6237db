"""Gives all ranks rank 0's untrained parameters and buffers, as DDP does."""

import torch

from zrun._contents import FINGERPRINT_BYTES, byte_view, fingerprint, is_plain, short_hash, to_bytes
from zrun._job import Job
from zrun._reporting import Error

MESSAGE_BYTES = 2**18

Named = dict[str, torch.Tensor]


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def copy_at_start(model: torch.nn.Module, tensors: Named, job: Job) -> None:
    """Collective. Most were loaded, and so are equal already. Only those that differ are sent."""
    if job.ranks == 1:
        return
    tensors = _without(ignored_by_ddp(model), tensors)
    if not _equalize([{name: tensor} for name, tensor in tensors.items()], job, "ZeroAdamW"):
        raise Error("the ranks' frozen parameters or buffers differ in shape; give all the same model")


def copy_buffers(model: torch.nn.Module, job: Job) -> None:
    """Collective. A buffer whose shape differs between ranks, such as a growing cache, stays as it is."""
    buffers = _without(ignored_by_ddp(model), dict(model.named_buffers()))
    if _equalize(_into_buckets(buffers), job, "backward"):
        return
    keys = {name: short_hash(_layout({name: buffer})) for name, buffer in buffers.items()}
    by_rank = [set(_split(answer)) for answer in job.meet("backward", b"".join(keys.values()))]
    common = set.intersection(*by_rank)
    alike = {name: buffers[name] for name in sorted(buffers) if keys[name] in common}
    _equalize([{name: buffer} for name, buffer in alike.items()], job, "backward")


def _without(names: set[str], tensors: Named) -> Named:
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def _layout(tensors: Named) -> list[object]:
    return [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]


def _split(hashes: bytes) -> list[bytes]:
    return [hashes[start : start + FINGERPRINT_BYTES] for start in range(0, len(hashes), FINGERPRINT_BYTES)]


def _into_buckets(tensors: Named) -> list[Named]:
    """Small tensors share a fingerprint and a message."""
    buckets: list[Named] = []
    room, device = 0, None
    for name, tensor in tensors.items():
        size = tensor.numel() * tensor.element_size()
        if size > room or tensor.device != device or not is_plain(tensor):
            buckets.append({})
            room, device = MESSAGE_BYTES if is_plain(tensor) else -1, tensor.device
        buckets[-1][name] = tensor
        room -= size
    return buckets


def _equalize(buckets: list[Named], job: Job, call: str) -> bool:
    """Does nothing and returns False if the ranks' buckets differ in more than their values."""
    own = [short_hash([*map(_layout, buckets)]), *(fingerprint([*bucket.values()]) for bucket in buckets)]
    by_rank = [_split(answer) for answer in job.meet(call, b"".join(own))]
    if len({hashes[0] for hashes in by_rank}) > 1:
        return False
    for index, bucket in enumerate(buckets, start=1):
        if len({hashes[index] for hashes in by_rank}) > 1:
            _send(bucket, job, call)
    return True


def _send(bucket: Named, job: Job, call: str) -> None:
    for name, tensor in bucket.items():
        if not is_plain(tensor):
            raise Error(
                f"{name} differs between the ranks, and cannot be sent because it is not a plain, dense "
                "tensor; give it the same values on all"
            )
    views = [byte_view(tensor) for tensor in bucket.values()]
    own = (torch.cat(views) if len(views) > 1 else views[0]).cpu()
    received = bytearray()
    for part in own.split(MESSAGE_BYTES):
        received += job.meet(call, to_bytes(part) if job.rank == 0 else b"")[0]
    if job.rank == 0:
        return
    sizes = [len(view) for view in views]
    new_parts = torch.frombuffer(received, dtype=torch.uint8).split(sizes)
    for tensor, old, new in zip(bucket.values(), own.split(sizes), new_parts, strict=True):
        if not torch.equal(old, new):
            # Writing through `.data` keeps a retained graph that has saved the tensor usable.
            tensor.data.copy_(new.clone().view(tensor.dtype).view(tensor.shape))
