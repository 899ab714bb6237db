"""Tokens a second through the real zrun and through transformers, and where zrun's time goes."""

import gc
import json
import math
import re
import statistics
import time
import unittest
from itertools import pairwise
from pathlib import Path
from typing import Any

import random_inputs
from item import Item, require
from training_cases import (
    LLAMA_8B_LORA,
    LLAMA_8B_QLORA,
    LORA_ALPHA,
    LORA_RANK,
    QWEN_1_5B,
    QWEN_7B,
    TrainingCase,
)
from zrun_job import Job, Process

WARMUP_STEPS = 2
TIMED_STEPS = 3
WORKLOADS = (QWEN_1_5B, QWEN_7B, LLAMA_8B_LORA, LLAMA_8B_QLORA)


def step_figures(workload: TrainingCase, step_ends: list[float], losses: list[float]) -> dict[str, Any]:
    """The rate is that of the median timed step, each from the end of the one before."""
    seconds = [later - earlier for earlier, later in pairwise(step_ends[WARMUP_STEPS - 1 :])]
    tokens = workload.micro_batch_size * workload.sequence_len * workload.micro_batches
    rate = tokens / statistics.median(seconds)
    return {"tokens_per_second": rate, "tokens_per_step": tokens, "step_seconds": seconds, "losses": losses}


def record_rate(item: Item, workload: TrainingCase, step_ends: list[float], losses: list[float]) -> float:
    figures = step_figures(workload, step_ends, losses)
    item.record(**figures)
    require(all(map(math.isfinite, losses)), f"the losses are {losses}")
    return float(figures["tokens_per_second"])


def zrun_config(workload: TrainingCase) -> dict[str, Any]:
    return {
        "base_model": random_inputs.write_config(Path("model"), workload.architecture),
        "datasets": random_inputs.write_rows(workload.rows()),
        **workload.config_keys(),
    }


def zrun_steps(job: Job) -> tuple[list[float], list[float], list[str]]:
    """When each of the first steps ended, their losses, and the run's output."""
    process = Process(job.command())
    step_ends = []
    losses: list[float] = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        line = process.read_until("step ")
        step_ends.append(time.perf_counter())
        losses += map(float, re.findall(r"loss (\S+)", line))
    process.kill()
    return step_ends, losses, process.lines


def time_zrun(item: Item, workload: TrainingCase) -> None:
    """Both runs are ended before they save their model, which would take longer than the training."""
    workload = workload.sized(item.rehearses)
    config = zrun_config(workload)
    timed = Job("timed", **config, max_steps=1_000_000)
    timed.skip_unless_it_fits()
    if workload.lora:
        random_inputs.write_model(config["base_model"], workload.architecture)
    step_ends, losses, output = zrun_steps(timed)
    item.record(output=output)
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


def transformers_steps(item: Item, workload: TrainingCase, micro_batch_size: int) -> tuple[list[float], ...]:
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


def time_transformers(item: Item, workload: TrainingCase) -> None:
    """Its fp32 logits may not fit. The micro-batch is then halved, and the step keeps its size."""
    import torch

    workload = workload.sized(item.rehearses)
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

    for workload in (workload.sized(item.rehearses) for workload in WORKLOADS):
        timings = torch_attention.time_backends(
            workload.architecture, workload.micro_batch_size, workload.sequence_len, item.torch_device
        )
        item.record(**{workload.name: timings})
        require(any("backward_ms" in timing for timing in timings), f"no backend runs {workload.name}")
