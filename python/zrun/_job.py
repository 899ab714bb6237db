"""Joins the ranks that the launcher started, and leaves them when the interpreter ends."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from zrun import _native
from zrun._peers import TorchPeers
from zrun._reporting import OUT_OF_STEP, Error


class Job:
    def __init__(self, peers: TorchPeers | None) -> None:
        self.native = _native.Job.join(peers)
        self.rank = self.native.rank
        self.ranks = self.native.ranks
        self.optimizers: set[_native.Optimizer] = set()
        self._peers = peers
        atexit.register(self._leave, os.getpid())

    def meet(self, call: str, message: bytes = b"") -> list[bytes]:
        """Every rank's message, if all are in the same call."""
        answers = [answer.partition(b" ") for answer in self.native.exchange(call.encode() + b" " + message)]
        for rank, (other_call, _, _) in enumerate(answers):
            if other_call != call.encode():
                raise Error(f"rank {self.rank} has called {call}, and rank {rank} has not; {OUT_OF_STEP}")
        return [answer[2] for answer in answers]

    @contextlib.contextmanager
    def failing_together(self, call: str) -> Iterator[None]:
        """Collective. An Error on one rank is raised on all, so that none waits for it afterwards."""
        try:
            yield
        except Error as error:
            self.meet(call, str(error).encode())
            raise
        for message in filter(None, self.meet(call)):
            raise Error(message.decode())

    def announce_backward(self) -> None:
        if self._peers is not None:  # Otherwise the control plane compares the ranks' calls.
            self._peers.announce_backward()

    def _leave(self, owner_pid: int) -> None:
        is_forked = os.getpid() != owner_pid
        # After an uncaught exception the other ranks may be anywhere, and must not be waited for.
        has_failed = hasattr(sys, "last_value") and self.ranks > 1
        if has_failed and not is_forked:
            self.native.abort()
        parts: list[_native.Optimizer | _native.Job] = [*self.optimizers, self.native]
        for part in parts:
            if has_failed or is_forked:
                part.abandon()
            else:
                part.close()


def join() -> Job:
    """Collective. The ranks are torch.distributed's if that is in use, and meet over MPI if they can."""
    launcher, ranks, has_mpi = _native.placement()
    if not dist.is_available() or not (dist.is_initialized() or launcher == "torchrun"):
        return _join_once(None)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    is_mpi_world = has_mpi and ranks == dist.get_world_size()
    return _join_once(None if is_mpi_world else dist.group.WORLD)


@functools.cache  # MPI starts only once, and Gloo's groups never end.
def _join_once(torch_world: object) -> Job:
    return Job(None if torch_world is None else TorchPeers())
