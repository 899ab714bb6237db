"""The programs that the training benchmarks compare, and what is measured of each."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from machine_rates import PRODUCT_FLOPS
from turns import run_in_turns
from workloads import LOSS_TOLERANCE, ONE_THREAD, RANKS, Workload

# MKL gives AMD processors no AVX-512, so anything wider would compare the libraries instead of the runtimes.
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
BF16_LOSS_TOLERANCE = 2e-3
ZRUN_FLAGS = {
    "zrun 2": [],
    "zrun 3": ["--zero_stage=3"],
    "zrun 2, native": ["--reduction=native"],
    "zrun 2, bf16": ["--bf16=true"],
    "zrun 2, one rank": [],
}
SGEMM_SHARE = 0.25  # Of the work of a training step.


@dataclass
class Run:
    tokens_per_second: float  # For sgemm, of a model that ran at its rate.
    peak_bytes: int  # Of the largest process.
    losses: list[float] = field(default_factory=list)
    start_seconds: float = 0


def use_one_thread(avx2_only: bool) -> None:
    os.environ.update(ONE_THREAD | (AVX2_ONLY if avx2_only else {}))


def ranks_of(side: str) -> int:
    return 1 if side.endswith(("one rank", "one thread")) else RANKS


def sgemm_products(work: Workload, side: str) -> int:
    return max(round(SGEMM_SHARE * ranks_of(side) / RANKS * work.step_flops() / PRODUCT_FLOPS), 1)


def command_of(side: str, work: Workload) -> list[str]:
    if side in ZRUN_FLAGS:
        launcher = ["mpirun", "-np", str(RANKS)] if ranks_of(side) > 1 else []
        return [*launcher, "zrun", "train.cfg", f"--output_dir={side}", *ZRUN_FLAGS[side]]
    if side.startswith("sgemm"):
        sizes = (ranks_of(side), work.warmup_steps + work.timed_steps, sgemm_products(work, side))
        return [sys.executable, str(Path(__file__).with_name("machine_rates.py")), *map(str, sizes)]
    return [sys.executable, str(Path(__file__).with_name("peer_ranks.py")), ".", side]


def measure(sides: Sequence[str], work: Workload, folder: Path) -> dict[str, Run]:
    """Runs them in turns, and ends the benchmark unless all computed the losses of the first."""
    print(f"in turns: {'; '.join(sides)}", file=sys.stderr)
    commands = [command_of(side, work) for side in sides]
    runs = {}
    for side, program in zip(
        sides, run_in_turns(commands, folder, work.warmup_steps, work.timed_steps), strict=True
    ):
        step_seconds = (program.step_ends[-1] - program.step_ends[work.warmup_steps - 1]) / work.timed_steps
        run = runs[side] = Run(work.step_tokens / step_seconds, program.peak_bytes)
        if side.startswith("sgemm"):
            run.tokens_per_second *= sgemm_products(work, side) * PRODUCT_FLOPS / work.step_flops()
        elif side in ZRUN_FLAGS:
            log = json.loads((folder / side / "trainer_state.json").read_text())["log_history"]
            run.losses = [entry["loss"] for entry in log]
            first_step_seconds = work.step_tokens / ranks_of(side) / log[0]["tokens/train_per_sec_per_gpu"]
            run.start_seconds = program.step_ends[0] - first_step_seconds
        else:
            run.losses = json.loads((folder / f"{side}.json").read_text())
    require_same_losses(runs)
    return runs


def require_same_losses(runs: dict[str, Run]) -> None:
    (first, reference), *others = ((side, run) for side, run in runs.items() if run.losses)
    for side, run in others:
        gap = max(abs(got / want - 1) for got, want in zip(run.losses, reference.losses, strict=True))
        print(f"  the losses of {side} are within {gap:.0e} of those of {first}", file=sys.stderr)
        if not gap <= (BF16_LOSS_TOLERANCE if "bf16" in side else LOSS_TOLERANCE):
            sys.exit("they compute different things, so their speeds cannot be compared")
