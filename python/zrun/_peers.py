"""zrun's collectives on CPU tensors, carried by torch.distributed."""

import torch
import torch.distributed as dist

from zrun._contents import to_bytes
from zrun._reporting import OUT_OF_STEP, Error

IN_BACKWARD = -1  # In place of the size of a message.


class TorchPeers:
    """Buffers arrive as DLPack capsules of bytes, on a thread of zrun's."""

    def __init__(self) -> None:
        self.rank: int = dist.get_rank()
        self.ranks: int = dist.get_world_size()
        # That thread, the caller's exchanges and the program's own collectives each keep their own order.
        self._tensors = dist.new_group(backend="gloo")
        self._messages = dist.new_group(backend="gloo")
        self._announcements: list[tuple[dist.Work, torch.Tensor]] = []

    def all_reduce(self, values: object) -> None:
        dist.all_reduce(_floats(values), group=self._tensors)

    def reduce_scatter(self, whole: object, shard: object) -> None:
        dist.reduce_scatter(_floats(shard), list(_floats(whole).chunk(self.ranks)), group=self._tensors)

    def transfer(self, sends: list[tuple[int, object]], receives: list[tuple[int, object]]) -> None:
        group = self._tensors
        pending = [dist.irecv(torch.from_dlpack(buffer), peer, group) for peer, buffer in receives]
        pending += [dist.isend(torch.from_dlpack(buffer), peer, group) for peer, buffer in sends]
        for request in pending:
            request.wait()

    def announce_backward(self) -> None:
        """Does not wait. A rank that is in an exchange instead, as for a save, then fails at once."""
        self._announcements.append(self._begin_gather(torch.tensor([IN_BACKWARD], device="cpu")))

    def exchange(self, message: bytes) -> list[bytes]:
        while self._announcements:
            work, sizes = self._announcements.pop(0)
            work.wait()
            if (sizes != IN_BACKWARD).any():
                raise Error(f"another rank has left out a backward pass; {OUT_OF_STEP}")
        work, sizes = self._begin_gather(torch.tensor([len(message)], device="cpu"))
        work.wait()
        if (sizes == IN_BACKWARD).any():
            raise Error(f"another rank is in a backward pass, and rank {self.rank} is not; {OUT_OF_STEP}")
        if not sizes.any():
            return [b""] * self.ranks
        padded = bytearray(message.ljust(int(sizes.max())))
        work, rows = self._begin_gather(torch.frombuffer(padded, dtype=torch.uint8))
        work.wait()
        return [to_bytes(row[:size]) for row, size in zip(rows, sizes.flatten().tolist(), strict=True)]

    def _begin_gather(self, own: torch.Tensor) -> tuple["dist.Work", torch.Tensor]:
        rows = own.new_empty((self.ranks, len(own)))
        return dist.all_gather(list(rows), own, group=self._messages, async_op=True), rows


def _floats(buffer: object) -> torch.Tensor:
    return torch.from_dlpack(buffer).view(torch.float32)
