"""ZeroAdamW against torch.optim.AdamW, on the same gradients."""

import contextlib
import copy
from typing import Any

import torch
from item import Item, require

from zrun.torch import ZeroAdamW

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1}
STEPS = 6


def make_model(item: Item, dtype: torch.dtype) -> torch.nn.Module:
    """At the real size it has several units, and no size is a multiple of a block."""
    hidden_size = 33 if item.rehearses else 3001
    torch.manual_seed(0)
    layers = [
        layer
        for _ in range(4)
        for layer in (torch.nn.Linear(hidden_size, hidden_size), torch.nn.LayerNorm(hidden_size))
    ]
    return torch.nn.Sequential(*layers).to(item.torch_device, dtype)


def backward(model: Any, seed: int) -> None:
    weight = model[0].weight
    torch.manual_seed(seed)
    x, target = torch.randn(2, 64, weight.shape[1], device=weight.device).to(weight.dtype)
    torch.nn.functional.mse_loss(model(x), target).backward()


def flat(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def compare_with_adamw(item: Item, name: str, dtype: torch.dtype, **options: Any) -> None:
    """AdamW keeps fp32 master weights. It takes its gradients from a twin that has zrun's weights."""
    model = make_model(item, dtype)
    twin, master, start = copy.deepcopy(model), copy.deepcopy(model).float(), flat(model)
    ours, theirs = ZeroAdamW(model, **SETTINGS, **options), torch.optim.AdamW(master.parameters(), **SETTINGS)
    norms, wanted_norms = [], []
    for step in range(STEPS):
        twin.load_state_dict(model.state_dict())
        for micro_batch in (2 * step, 2 * step + 1):
            backward(model, micro_batch)
            backward(twin, micro_batch)
            for kept, own in zip(master.parameters(), twin.parameters(), strict=True):
                kept.grad = own.grad.float() + (0 if kept.grad is None else kept.grad)
            twin.zero_grad()
        norms.append(ours.clip_grad_norm_(0.1).item())
        wanted_norms.append(torch.nn.utils.clip_grad_norm_(master.parameters(), 0.1).item())
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    item.require_close(f"{name}_grad_norm", norms, wanted_norms, 1e-3)
    want = flat(master.to(dtype))
    error = ((flat(model) - want).norm() / (want - start).norm()).item()
    item.record(**{f"{name}_update_error": error})
    require(error < 1e-2, f"the weights differ from AdamW's by {error:.2g} of the whole update")
    ours.close()


def fp32(item: Item) -> None:
    compare_with_adamw(item, "stage_2", torch.float32)
    compare_with_adamw(item, "stage_1", torch.float32, stage=1)


def bf16(item: Item) -> None:
    compare_with_adamw(item, "bf16", torch.bfloat16)
    # zrun must order its work with the caller's stream, and not only with the default one.
    with contextlib.nullcontext() if item.rehearses else torch.cuda.stream(torch.cuda.Stream()):
        compare_with_adamw(item, "offloaded_on_a_stream", torch.bfloat16, offload_state=True)


def resume(item: Item) -> None:
    def train(model: torch.nn.Module, optimizer: ZeroAdamW, steps: int) -> torch.Tensor:
        for _ in range(steps):
            backward(model, optimizer.steps)
            optimizer.step()
        return flat(model)

    model, resumed = make_model(item, torch.bfloat16), make_model(item, torch.bfloat16)
    first, second = ZeroAdamW(model, **SETTINGS), ZeroAdamW(resumed, **SETTINGS, stage=1, offload_state=True)
    train(model, first, 2)
    second.load(first.save("checkpoints"))
    require(
        torch.equal(train(model, first, 2), train(resumed, second, 2)), "the resumed run's weights differ"
    )
