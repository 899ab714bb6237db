"""Joins the ranks that the launcher started, and leaves them when the interpreter ends."""

import atexit
import functools
import os
import sys

import torch.distributed as dist

from zrun import _native
from zrun._peers import TorchPeers

_jobs: list[_native.Job] = []
open_optimizers: set[_native.Optimizer] = set()


def join() -> _native.Job:
    """Collective. Over MPI where the launcher offers it, else over torch.distributed if that is in use."""
    uses_torch = dist.is_available() and (dist.is_initialized() or _native.launcher() == "torchrun")
    return _join(TorchPeers()) if uses_torch and not _native.can_join_over_mpi() else _join_natively()


@functools.cache  # MPI starts only once.
def _join_natively() -> _native.Job:
    return _join(None)


def _join(peers: TorchPeers | None) -> _native.Job:
    job = _native.Job.join(peers)
    if not _jobs:
        atexit.register(_leave, os.getpid())
    _jobs.append(job)
    return job


def _leave(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    # After an uncaught exception the other ranks may be anywhere, and must not be waited for.
    if hasattr(sys, "last_value"):
        for job in _jobs:
            job.abort()
    for closable in (*open_optimizers, *_jobs):
        closable.close()
