"""Training with transformers, as the reference for zrun's results and the baseline for its speed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from random_inputs import Architecture
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM


class LoraLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, base: torch.nn.Linear, rank: int, alpha: int) -> None:
        super().__init__()
        like = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base = base
        self.lora_A = torch.nn.Linear(base.in_features, rank, **like)
        self.lora_B = torch.nn.Linear(rank, base.out_features, **like)
        torch.nn.init.zeros_(self.lora_B.weight)
        self.scale = alpha / rank

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x) * self.scale)


def random_model(architecture: Architecture, dtype: torch.dtype, device: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**architecture.config(), use_cache=False)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()


def load_model(folder: Path, device: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).train()


def add_lora(model: Any, layers: Iterable[str], rank: int, alpha: int) -> None:
    model.requires_grad_(False)
    for name in layers:
        model.set_submodule(name, LoraLinear(model.get_submodule(name), rank, alpha))


@torch.no_grad()  # type: ignore[untyped-decorator]
def load_adapter(model: Any, folder: Path) -> None:
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        model.get_parameter(name.removeprefix("base_model.model.")).copy_(values)


class Training:
    """AdamW, with the norm clipped to 1 and the loss a mean over all of a step's targets, as in zrun."""

    def __init__(self, model: Any, learning_rate: float) -> None:
        self.model = model
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=learning_rate, weight_decay=0, fused=True)

    def step(self, micro_batches: list[torch.Tensor]) -> tuple[float, float]:
        """Returns the loss and the gradient norm, once the update has ended."""
        targets = sum(batch[:, 1:].numel() for batch in micro_batches)
        total = torch.zeros((), device=self.model.device)
        for batch in micro_batches:
            loss = self.model(input_ids=batch, labels=batch).loss * (batch[:, 1:].numel() / targets)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item(), norm.item()


def reference_steps(model: Any, rows: list[list[int]], steps: int, learning_rate: float) -> Any:
    """Each step takes all samples, one at a time, so that no padding or mask is involved."""
    training = Training(model, learning_rate)
    batches = [torch.tensor([row], device=model.device) for row in rows]
    losses, norms = zip(*(training.step(batches) for _ in range(steps)), strict=True)
    return {"loss": losses, "grad_norm": norms}
