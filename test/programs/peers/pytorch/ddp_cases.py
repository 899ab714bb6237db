"""One of two ranks. It runs each loop with DistributedDataParallel and AdamW, and then with ZeroAdamW."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zrun
from zrun import _weights
from zrun.torch import ZeroAdamW


class Network(nn.Module):
    """The ranks differ in all that is drawn, and in one element of a large frozen table."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.table = nn.Parameter(torch.zeros(100_003), requires_grad=False)
        self.table[70_001] = dist.get_rank() + 1
        self.register_buffer("center", torch.rand(4))
        self.register_buffer("flags", torch.rand(3) > 0.5, persistent=False)

    def forward(self, inputs):
        outputs = self.layers(inputs - self.center.to(inputs.dtype))
        self.center = 0.5 * self.center + inputs.mean(0)
        return (outputs - self.table.sum()).square().mean()


class Loop:
    def __init__(self, *, is_ddp, stage=2, dtype=torch.float32, **options):
        self.model = Network().to(dtype)
        self.generator = torch.Generator().manual_seed(dist.get_rank())
        if is_ddp:
            self.forward = nn.parallel.DistributedDataParallel(self.model.float(), **options)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
            self.no_sync = self.forward.no_sync
        else:
            self.optimizer = ZeroAdamW(self.model, lr=0.05, stage=stage, **options)
            self.forward, self.no_sync = self.model.float(), self.optimizer.no_sync

    def backward(self):
        self.forward(torch.randn(5, 4, generator=self.generator)).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def result(self):
        with torch.no_grad():  # DDP sends the buffers at the start of a forward pass.
            self.forward(torch.eye(4))
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())


def hook_all(loop, change):
    def hook(parameter):
        change(parameter.grad)

    for parameter in loop.model.layers.parameters():
        parameter.register_post_accumulate_grad_hook(hook)


def accumulate(loop, *, uses_no_sync=False):
    for _ in range(3):
        with loop.no_sync() if uses_no_sync else contextlib.nullcontext():
            loop.backward()
        loop.backward()
        loop.step()


def mask_in_hooks(loop):
    hook_all(loop, lambda gradient: gradient[:2].zero_())
    accumulate(loop)


def clamp_in_hooks(loop, *, uses_no_sync=True):
    hook_all(loop, lambda gradient: gradient.clamp_(-0.01, 0.01))
    accumulate(loop, uses_no_sync=uses_no_sync)


def edit_alike(loop):
    for _ in range(2):
        accumulate(loop)
        with torch.no_grad():
            loop.model.layers[0].weight.clamp_(-0.3, 0.3)


def fail_at_different_units(loop):
    """DDP cannot go on after that, so it leaves the batch out."""
    layers = loop.model.layers.eval()
    if isinstance(loop.optimizer, ZeroAdamW):
        last = layers[0].weight if dist.get_rank() == 0 else layers[2].bias

        with last.register_post_accumulate_grad_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            layers(torch.ones(5, 4)).sum().backward()
        loop.model.zero_grad()
    accumulate(loop)


def edit_on_one_rank(loop):
    if dist.get_rank() == 1:
        nn.init.zeros_(loop.model.layers[0].weight)
    accumulate(loop)


def schedule_differently(loop):
    loop.optimizer.param_groups[0]["lr"] /= dist.get_rank() + 1
    accumulate(loop)


def reset_on_one_rank(loop):
    loop.backward()
    if dist.get_rank() == 1:
        loop.model.zero_grad()
    loop.backward()
    loop.step()


def save_what_rank_0_cannot(loop):
    loop.optimizer.save("out", {"unreadable": Network if dist.get_rank() == 0 else None})


ALIKE = [
    (accumulate, {}),
    (accumulate, {"dtype": torch.bfloat16}),
    (lambda loop: accumulate(loop, uses_no_sync=True), {"stage": 1}),
    (accumulate, {"broadcast_buffers": False}),
    (mask_in_hooks, {}),
    (clamp_in_hooks, {"stage": 1}),
    (edit_alike, {}),
    (fail_at_different_units, {}),
    (fail_at_different_units, {"stage": 1}),
]
REFUSED = {
    "differs between the ranks": edit_on_one_rank,
    "different learning rates": schedule_differently,
    "only some ranks have reset": reset_on_one_rank,
    "inside optimizer.no_sync": lambda loop: clamp_in_hooks(loop, uses_no_sync=False),
    "weights_only": save_what_rank_0_cannot,
}


def check_a_cache_of_each_ranks_own_length():
    loop = Loop(is_ddp=False)
    loop.model.register_buffer("cache", torch.ones(dist.get_rank() + 1), persistent=False)
    accumulate(loop)
    assert len(set(loop.optimizer.all_gather(loop.model.center.sum()))) == 1
    assert len(loop.model.cache) == dist.get_rank() + 1
    loop.optimizer.close()


def main():
    rank = int(os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK")))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    _weights.UNIT_ELEMENTS["cpu"] = 10
    for case, options in ALIKE:
        theirs, ours = (Loop(is_ddp=is_ddp, **options) for is_ddp in (True, False))
        case(theirs)
        case(ours)
        torch.testing.assert_close(ours.result(), theirs.result(), rtol=1e-4, atol=1e-5)
        ours.optimizer.close()
    for words, case in REFUSED.items():
        loop = Loop(is_ddp=False)
        with pytest.raises(zrun.Error, match=words):
            case(loop)
        loop.optimizer.close()
    check_a_cache_of_each_ranks_own_length()
    print("all cases hold", flush=True)


if __name__ == "__main__":
    main()
