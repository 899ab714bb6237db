"""Times cuDNN's attention and PyTorch's own, to compare with zrun's Attention and AttentionBackward."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from random_inputs import Architecture
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
REPEATS = 20


def milliseconds(work: Callable[[], object], device: str) -> float:
    start = 0.0
    for repeats in (2, REPEATS):  # The first calls compile and plan.
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(device).synchronize()
    return 1e3 * (time.perf_counter() - start) / REPEATS


def time_passes(inputs: list[torch.Tensor], device: str) -> dict[str, Any]:
    def forward() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    out = forward()
    d_out = torch.randn_like(out)

    def backward() -> Any:
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)

    return {
        "forward_ms": milliseconds(forward, device),
        "backward_ms": milliseconds(backward, device),
        "bits_repeat": all(map(torch.equal, backward(), backward())),
    }


def time_backends(model: Architecture, samples: int, length: int, device: str) -> list[dict[str, Any]]:
    """A backend that refuses the shape or the mode gets its message in place of times."""
    inputs = [
        torch.randn(samples, length, heads, model.head_dim, device=device, dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_()
        for heads in (model.num_attention_heads, model.num_key_value_heads, model.num_key_value_heads)
    ]
    timings = []
    for name, backend in BACKENDS.items():
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # That would be timed too.
            with warnings.catch_warnings(record=True, action="always") as reasons, sdpa_kernel(backend):
                try:
                    result = time_passes(inputs, device)
                except RuntimeError as error:
                    result = {"refused": [str(error)[:200], *(str(one.message)[:200] for one in reasons)]}
            timings.append({"backend": name, "deterministic": deterministic} | result)
    return timings
