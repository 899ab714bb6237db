"""Loops that run the same on one process with torch's AdamW and on many with ZeroAdamW.

As a program, this is one rank: it trains every case up to a step, and then runs the PyTorch example.
"""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path

import torch
import transformers
from harness import MODELS, ROOT
from torch import nn

from zrun import _weights
from zrun.torch import ZeroAdamW

MICRO_BATCHES = 15
STEPS = 7


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.shared = nn.Conv2d(8, 8, 3, padding=1)
        self.rare = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8 * 6 * 6, 20)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.unused = nn.Linear(5, 5)

    def forward(self, images, takes_rare_path):
        hidden = self.shared(self.shared(self.norm(self.stem(images)).tanh()).tanh())
        if takes_rare_path:
            hidden = hidden + self.rare(hidden)
        return self.head(hidden.flatten(1)) * self.temperature


def conv_loss(model, step, index):
    generator = torch.Generator().manual_seed(100 * step + index)
    images = torch.randn(4, 3, 6, 6, generator=generator).to(memory_format=torch.channels_last)
    # One rank takes that path, in its last micro-batch or its first; in even steps none does.
    logits = model(images, step % 2 == 1 and index == (14 if step % 4 == 1 else 1))
    return nn.functional.cross_entropy(logits, torch.randint(20, (4,), generator=generator))


def llama(*, checkpointed):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "llama-tied", dtype=torch.float32)
    if checkpointed:
        model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
        model.model.norm.weight.requires_grad_(False)  # So the first gradient comes from an inner pass.
        model.gradient_checkpointing_enable({"use_reentrant": True})
    return model.train()


def llama_loss(model, step, index):
    generator = torch.Generator().manual_seed(100 * step + index)
    tokens = torch.randint(model.config.vocab_size, (1, 9), generator=generator)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def conv_net():
    return ConvNet().to(memory_format=torch.channels_last)


# The model, its loss, the stage, and whether it uses no_sync.
CASES = {
    "llama": (lambda: llama(checkpointed=False), llama_loss, 2, False),
    "llama-checkpointed": (lambda: llama(checkpointed=True), llama_loss, 1, True),
    "conv-stage-1": (conv_net, conv_loss, 1, False),
    "conv-stage-2": (conv_net, conv_loss, 2, True),
}


def groups_of(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.05, "eps": 1e-6},
    ]


def scheduler_of(optimizer):
    """It moves beta1 too."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-3, 8e-3], total_steps=STEPS + 1)


def train_alone(case, steps):
    make_model, loss_of, _, _ = CASES[case]
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.AdamW(groups_of(model))
    scheduler = scheduler_of(optimizer)
    norms = []
    for step in range(1, steps + 1):
        for index in range(MICRO_BATCHES):
            (loss_of(model, step, index) / MICRO_BATCHES).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.25)))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model, optimizer, norms


def train_sharded(case, steps, folder, seed):
    make_model, loss_of, stage, uses_no_sync = CASES[case]
    torch.manual_seed(seed)
    model = make_model()
    optimizer = ZeroAdamW(model, groups_of(model), stage=stage)
    scheduler = scheduler_of(optimizer)
    norms = []
    if saved := optimizer.resume(folder):
        scheduler.load_state_dict(saved.extra["scheduler"])
        norms = saved.extra["norms"]
    own = range(optimizer.rank, MICRO_BATCHES, optimizer.world_size)
    for step in range(optimizer.steps + 1, steps + 1):
        for index in own:
            with optimizer.no_sync() if uses_no_sync and index != own[-1] else contextlib.nullcontext():
                (loss_of(model, step, index) / len(own)).backward()
        norms.append(float(optimizer.clip_grad_norm_(0.25)))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    optimizer.save(folder, {"scheduler": scheduler.state_dict(), "norms": norms})
    torch.save(model.state_dict(), folder / f"rank-{optimizer.rank}-step-{steps}.pt")
    if optimizer.rank == 0:
        (folder / "norms.json").write_text(json.dumps(norms))


def check_two_optimizers_in_one_pass(rank):
    """The ranks draw different frozen values, and one of them leaves a parameter of the older one unused."""
    torch.manual_seed(rank)
    model = nn.ModuleList(nn.ParameterList(torch.zeros(900) for _ in range(4)) for _ in range(2))
    model.register_buffer("drawn", torch.rand(70_000).bfloat16())
    model.frozen = nn.Parameter(torch.rand(()), requires_grad=False)
    older, newer = (ZeroAdamW(model, part) for part in model)
    assert len(set(older.all_gather(model.drawn.double().sum() + model.frozen))) == 1
    used = [*model[0]][: 3 if rank == 1 else 4]
    (sum(p.sum() for p in model[1]) * 100 + sum(p.sum() for p in used)).backward()
    share = 1 - 1 / older.world_size
    torch.testing.assert_close(float(older.clip_grad_norm_(1)), 30 * (3 + share**2) ** 0.5, rtol=1e-5, atol=0)
    torch.testing.assert_close(float(newer.clip_grad_norm_(1)), 6000.0, rtol=1e-5, atol=0)
    for optimizer in (older, newer):
        optimizer.step()
        optimizer.close()


def main(folder, steps, example_steps):
    torch.set_num_threads(1)
    _weights.UNIT_ELEMENTS["cpu"] = 1000  # Many units, as in a large model.
    rank = int(os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK")))
    check_two_optimizers_in_one_pass(rank)
    for case in CASES:
        train_sharded(case, int(steps), Path(folder) / case, seed=rank)
    sys.argv = ["torch_loop.py", f"{folder}/example", "--steps", example_steps]
    runpy.run_path(str(ROOT / "examples" / "torch_loop.py"), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
