"""Tokens a second through the real zrun and through transformers, and where zrun's time goes."""

import gc
import json
import math
import re
import statistics
import time
import unittest
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import random_inputs
from item import Item, require
from zrun_job import Job, Process

WARMUP_STEPS = 2
TIMED_STEPS = 3
LORA_RANK, LORA_ALPHA = 16, 32


@dataclass(frozen=True)
class Workload:
    name: str
    architecture: random_inputs.Architecture
    micro_batch_size: int
    sequence_len: int
    micro_batches: int  # In a step.
    recomputes: bool = False
    lora: bool = False
    zrun_keys: dict[str, Any] = field(default_factory=dict)

    def sized_for(self, item: Item) -> "Workload":
        if not item.rehearses:
            return self
        tiny = random_inputs.TINY_LLAMA if self.lora else random_inputs.TINY_QWEN
        return replace(self, architecture=tiny, micro_batch_size=2, sequence_len=8, micro_batches=1)

    def rows(self) -> list[list[int]]:
        count, length = self.micro_batch_size * self.micro_batches, self.sequence_len
        return random_inputs.random_rows(count, self.architecture.vocab_size, length, length)


QWEN_1_5B = Workload("1.5B", random_inputs.QWEN_1_5B, 16, 1024, 4)
# With fp32 gradients this model would not fit in 80 GiB.
QWEN_7B = Workload("7B", random_inputs.QWEN_7B, 4, 1024, 6, True, zrun_keys={"gradient_dtype": "bf16"})
LLAMA_8B_LORA = Workload("8B LoRA", random_inputs.LLAMA_8B, 1, 4096, 2, True, lora=True)
LLAMA_8B_QLORA = replace(LLAMA_8B_LORA, name="8B QLoRA", zrun_keys={"adapter": "qlora"})
WORKLOADS = (QWEN_1_5B, QWEN_7B, LLAMA_8B_LORA, LLAMA_8B_QLORA)


def record_rate(item: Item, workload: Workload, step_ends: list[float], losses: list[float]) -> float:
    """The median of the timed steps, each from the end of the one before."""
    seconds = [later - earlier for earlier, later in pairwise(step_ends[WARMUP_STEPS - 1 :])]
    tokens = workload.micro_batch_size * workload.sequence_len * workload.micro_batches
    rate = tokens / statistics.median(seconds)
    item.record(tokens_per_second=rate, tokens_per_step=tokens, step_seconds=seconds, losses=losses)
    require(all(map(math.isfinite, losses)), f"the losses are {losses}")
    return rate


def zrun_config(workload: Workload) -> dict[str, Any]:
    lora = {"adapter": "lora", "lora_r": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_target_linear": True}
    return {
        "base_model": random_inputs.write_config(Path("model"), workload.architecture),
        "datasets": random_inputs.write_rows(workload.rows()),
        "sequence_len": workload.sequence_len,
        "micro_batch_size": workload.micro_batch_size,
        "gradient_accumulation_steps": workload.micro_batches,
        "gradient_checkpointing": workload.recomputes,
        **(lora if workload.lora else {"reinit_weights": True}),
        **workload.zrun_keys,
    }


def time_zrun(item: Item, workload: Workload) -> None:
    """Both runs are ended before they save their model, which would take longer than the training."""
    workload = workload.sized_for(item)
    config = zrun_config(workload)
    timed = Job("timed", **config, max_steps=1_000_000)
    timed.skip_unless_it_fits()
    if workload.lora:
        random_inputs.write_model(config["base_model"], workload.architecture)
    process = Process(timed.command())
    step_ends = []
    losses: list[float] = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        line = process.read_until("step ")
        step_ends.append(time.perf_counter())
        losses += map(float, re.findall(r"loss (\S+)", line))
    process.kill()
    item.record(output=process.lines)
    rate = record_rate(item, workload, step_ends, losses)
    item.shared_json(f"rate-{workload.name}", lambda: rate)

    profiled = Job("profiled", **config, max_steps=2, profile=True)
    process = Process(profiled.command())
    process.read_until(f"wrote {profiled.output / 'profile-operations.json'}")
    process.kill()
    operations = json.loads((profiled.output / "profile-operations.json").read_text())["operations"]
    by_kind: dict[str, float] = {}
    for operation in operations:
        kind = operation["name"].partition(",")[0]
        by_kind[kind] = by_kind.get(kind, 0) + operation["seconds_per_step"]
    item.record(seconds_per_step_by_kind=by_kind, operations=operations)


def transformers_steps(item: Item, workload: Workload, micro_batch_size: int) -> tuple[list[float], ...]:
    import torch  # Only here, because importing it takes seconds.
    import torch_baseline

    model = torch_baseline.random_model(workload.architecture, torch.bfloat16, item.torch_device)
    if workload.lora:
        torch_baseline.add_lora(model, workload.architecture.linear_layers(), LORA_RANK, LORA_ALPHA)
    if workload.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    training = torch_baseline.Training(model, 1e-4)
    batches = list(torch.tensor(workload.rows(), device=item.torch_device).split(micro_batch_size))
    step_ends, losses = [], []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        losses.append(training.step(batches)[0])
        step_ends.append(time.perf_counter())
    return step_ends, losses


def time_transformers(item: Item, workload: Workload) -> None:
    """Its fp32 logits may not fit. The micro-batch is then halved, and the step keeps its size."""
    import torch

    workload = workload.sized_for(item)
    size, steps = workload.micro_batch_size, None
    while steps is None:
        try:
            steps = transformers_steps(item, workload, size)
        except torch.OutOfMemoryError:
            if size == 1:
                raise unittest.SkipTest("it does not fit on this GPU") from None
            size //= 2
        gc.collect()
    item.record(micro_batch_size=size, torch=torch.__version__)
    rate = record_rate(item, workload, *steps)
    if zrun_rate := item.shared_json(f"rate-{workload.name}", lambda: None):
        item.record(zrun_over_transformers=zrun_rate / rate)


def zrun_1_5b(item: Item) -> None:
    time_zrun(item, QWEN_1_5B)


def transformers_1_5b(item: Item) -> None:
    time_transformers(item, QWEN_1_5B)


def zrun_7b(item: Item) -> None:
    time_zrun(item, QWEN_7B)


def transformers_7b(item: Item) -> None:
    time_transformers(item, QWEN_7B)


def zrun_8b_lora(item: Item) -> None:
    time_zrun(item, LLAMA_8B_LORA)


def zrun_8b_qlora(item: Item) -> None:
    time_zrun(item, LLAMA_8B_QLORA)


def transformers_8b_lora(item: Item) -> None:
    time_transformers(item, LLAMA_8B_LORA)


def attention(item: Item) -> None:
    import torch_attention

    for workload in (workload.sized_for(item) for workload in WORKLOADS):
        timings = torch_attention.time_backends(
            workload.architecture, workload.micro_batch_size, workload.sequence_len, item.torch_device
        )
        item.record(**{workload.name: timings})
        require(any("backward_ms" in timing for timing in timings), f"no backend runs {workload.name}")
