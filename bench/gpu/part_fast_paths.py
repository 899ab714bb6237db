"""What each of zrun's fast paths is worth: the same work is timed with it and without it."""

import json
import os
from dataclasses import replace
from typing import Any

import part_speed
from item import Item, require
from training_cases import QWEN_1_5B, TrainingCase
from zrun_job import Job, Process

LONG_SEQUENCE = replace(QWEN_1_5B, micro_batch_size=1, sequence_len=32_768, micro_batches=1, recomputes=True)


def compare_operations(item: Item, name: str) -> None:
    command = [os.environ["TIME_FAST_PATHS"], name, "tiny" if item.rehearses else "real"]
    comparisons = [json.loads(line) for line in Process(command).succeed().lines if line.startswith("{")]
    require(comparisons, "nothing was timed")
    item.record(comparisons=comparisons)
    item.record(least_speedup=min(one["without_ms"] / one["with_ms"] for one in comparisons))
    if savings := [
        one["repeats"] * (one["without_ms"] - one["with_ms"]) for one in comparisons if "repeats" in one
    ]:
        item.record(saved_ms_per_micro_batch=sum(savings))


def compare_runs(item: Item, case: TrainingCase, key: str) -> None:
    """Trains with the config key off and on."""
    case = case.sized(item.rehearses)
    runs: dict[str, dict[str, Any]] = {}
    for name, value in (("without", False), ("with", True)):
        job = Job(name, **part_speed.zrun_config(case) | {key: value}, max_steps=1_000_000)
        job.skip_unless_it_fits()
        step_ends, losses, _ = part_speed.zrun_steps(job)
        runs[name] = part_speed.step_figures(case, step_ends, losses) | {
            "peak_bytes": job.plan()["peak_bytes"]
        }
        item.record(**{name: runs[name]})
    item.record(
        speed_ratio=runs["with"]["tokens_per_second"] / runs["without"]["tokens_per_second"],
        memory_ratio=runs["with"]["peak_bytes"] / runs["without"]["peak_bytes"],
    )
    item.require_close("losses", runs["with"]["losses"], runs["without"]["losses"], 1e-2)


def lora(item: Item) -> None:
    compare_operations(item, "lora")


def attention_backward(item: Item) -> None:
    compare_operations(item, "attention_backward")


def head_sizes(item: Item) -> None:
    compare_operations(item, "head_sizes")


def split_kv(item: Item) -> None:
    compare_operations(item, "split_kv")


def accumulation(item: Item) -> None:
    compare_operations(item, "accumulation")


def logits(item: Item) -> None:
    compare_operations(item, "logits")


def norm_and_bias(item: Item) -> None:
    compare_operations(item, "norm_and_bias")


def elementwise(item: Item) -> None:
    compare_operations(item, "elementwise")


def joined_matmuls(item: Item) -> None:
    compare_operations(item, "joined_matmuls")


def tiled_mlp(item: Item) -> None:
    compare_runs(item, LONG_SEQUENCE, "tiled_mlp")


def offload_optimizer(item: Item) -> None:
    compare_runs(item, QWEN_1_5B, "offload_optimizer")
