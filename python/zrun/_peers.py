"""zrun's collectives on CPU tensors, carried by torch.distributed."""

import torch
import torch.distributed as dist


class TorchPeers:
    """Buffers arrive as DLPack capsules of bytes, on a thread of zrun's."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank: int = dist.get_rank()
        self.ranks: int = dist.get_world_size()
        # That thread, the caller's exchanges and the program's own collectives each keep their own order.
        self._tensors = dist.new_group(backend="gloo")
        self._messages = dist.new_group(backend="gloo")

    def all_reduce(self, values: object) -> None:
        dist.all_reduce(_floats(values), group=self._tensors)

    def reduce_scatter(self, whole: object, shard: object) -> None:
        dist.reduce_scatter(_floats(shard), list(_floats(whole).chunk(self.ranks)), group=self._tensors)

    def transfer(self, sends: dict[int, object], receives: dict[int, object]) -> None:
        group = self._tensors
        pending = [dist.irecv(torch.from_dlpack(buffer), peer, group) for peer, buffer in receives.items()]
        pending += [dist.isend(torch.from_dlpack(buffer), peer, group) for peer, buffer in sends.items()]
        for request in pending:
            request.wait()

    def exchange(self, message: bytes) -> list[bytes]:
        messages = [b""] * self.ranks
        dist.all_gather_object(messages, message, group=self._messages)
        return messages


def _floats(buffer: object) -> torch.Tensor:
    return torch.from_dlpack(buffer).view(torch.float32)
