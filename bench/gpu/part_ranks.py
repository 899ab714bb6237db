"""Several NCCL ranks that share one GPU. They take turns on it, so the model is small."""

import time
from typing import Any

import random_inputs
from item import Item, require
from zrun_job import Job, require_same_bits

SMALL_QWEN = random_inputs.Architecture("qwen2", 8192, 512, 1408, 3, 4, 2, 128, True)
STEPS = 2


def job(item: Item, name: str, **changes: Any) -> Job:
    """A step has seven micro-batches, so its last round leaves ranks idle."""
    architecture, length = (random_inputs.TINY_QWEN, 8) if item.rehearses else (SMALL_QWEN, 256)
    rows = random_inputs.random_rows(7 * STEPS, architecture.vocab_size, 2, length)
    config = {
        "base_model": item.shared("model", lambda folder: random_inputs.write_model(folder, architecture)),
        "datasets": random_inputs.write_rows(rows),
        "sequence_len": length,
        "global_batch_size": 7,
        "max_steps": STEPS,
        "ddp_timeout": 600 if item.rehearses else 18,  # So that zrun names a stuck collective in time.
    }
    return Job(name, **config | changes)


def compare_with_one_rank(item: Item, ranks: int, stages: tuple[int, ...] = (2, 3), **variables: str) -> None:
    want = item.shared_json("one-rank", lambda: job(item, "alone").train().fingerprint())
    for stage in stages:
        start = time.monotonic()
        run = job(item, f"stage-{stage}", zero_stage=stage, save_strategy="steps", save_steps=STEPS)
        with run.ranks_on_one_gpu(ranks, **variables) as processes:
            for process in processes:
                process.succeed()
        shards = sorted(file.name for file in run.output.glob("checkpoint-*/*_optim_states.safetensors"))
        item.record(**{f"stage_{stage}_seconds": time.monotonic() - start, f"stage_{stage}_shards": shards})
        # With every rank's context and NCCL's buffers, beside what the plan counts for one rank.
        planned = run.plan(f"--ranks={ranks}")["peak_bytes"] / 2**30
        in_use = max(run.logged("memory/device_reserved (GiB)"))
        item.record(**{f"stage_{stage}_gib": {"planned_for_one_rank": planned, "in_use": in_use}})
        require_same_bits(run.fingerprint(), want)
        require(len(shards) == ranks, f"{ranks} ranks wrote {len(shards)} shards")


def two(item: Item) -> None:
    compare_with_one_rank(item, 2)


def three(item: Item) -> None:
    compare_with_one_rank(item, 3)


def five(item: Item) -> None:
    compare_with_one_rank(item, 5)


def killed(item: Item) -> None:
    with job(item, "endless", max_steps=1_000_000).ranks_on_one_gpu(3) as (first, second, victim):
        first.read_until("step ")
        victim.kill()
        start = time.monotonic()
        statuses = [first.wait(), second.wait()]
    message = next((line for line in first.lines if line.startswith("zrun: error:")), "")
    item.record(seconds_to_end=time.monotonic() - start, statuses=statuses, message=message)
    require("lost rank 2" in message, f"rank 0 does not name the killed rank: {message}")
    require(statuses == [75, 75], f"the other ranks exited with {statuses}, not 75")


def blocking(item: Item) -> None:
    """The mode that zrun uses with NCCL 2.26."""
    compare_with_one_rank(item, 2, (3,), NCCL_COMM_BLOCKING="1")
