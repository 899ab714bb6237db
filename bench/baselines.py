"""Runs zrun and the baselines of the training benchmarks, and measures their speed, memory and losses."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from interleave import run_interleaved
from machine_rates import MATMUL_FLOPS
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
    "zrun 2, QLoRA": ["--adapter=qlora"],
}
SGEMM_SHARE = 0.25  # The FLOPs of an sgemm step, as a share of those of a training step.


@dataclass
class Run:
    tokens_per_second: float  # For sgemm: the speed that the model would have at sgemm's FLOP/s.
    peak_bytes: int  # Of the largest process.
    losses: list[float] = field(default_factory=list)
    start_seconds: float = 0


def use_one_thread(avx2_only: bool) -> None:
    os.environ.update(ONE_THREAD | (AVX2_ONLY if avx2_only else {}))


def ranks_of(trainer: str) -> int:
    return 1 if trainer.endswith(("one rank", "one thread")) else RANKS


def matmuls_per_step(work: Workload, trainer: str) -> int:
    return max(round(SGEMM_SHARE * ranks_of(trainer) / RANKS * work.step_flops() / MATMUL_FLOPS), 1)


def command_of(trainer: str, work: Workload) -> list[str]:
    if trainer in ZRUN_FLAGS:
        launcher = ["mpirun", "-np", str(RANKS)] if ranks_of(trainer) > 1 else []
        return [*launcher, "zrun", "train.cfg", f"--output_dir={trainer}", *ZRUN_FLAGS[trainer]]
    if trainer.startswith("sgemm"):
        sizes = (ranks_of(trainer), work.warmup_steps + work.timed_steps, matmuls_per_step(work, trainer))
        return [sys.executable, str(Path(__file__).with_name("machine_rates.py")), *map(str, sizes)]
    return [sys.executable, str(Path(__file__).with_name("peer_ranks.py")), ".", trainer]


def measure(trainers: Sequence[str], work: Workload, folder: Path) -> dict[str, Run]:
    """Interleaves the trainers, and exits unless those on the same base compute the same losses."""
    print(f"interleaving: {'; '.join(trainers)}", file=sys.stderr)
    commands = [command_of(trainer, work) for trainer in trainers]
    runs = {}
    for trainer, program in zip(
        trainers, run_interleaved(commands, folder, work.warmup_steps, work.timed_steps), strict=True
    ):
        step_seconds = (program.step_ends[-1] - program.step_ends[work.warmup_steps - 1]) / work.timed_steps
        run = runs[trainer] = Run(work.step_tokens / step_seconds, program.peak_bytes)
        if trainer.startswith("sgemm"):
            run.tokens_per_second *= matmuls_per_step(work, trainer) * MATMUL_FLOPS / work.step_flops()
        elif trainer in ZRUN_FLAGS:
            log = json.loads((folder / trainer / "trainer_state.json").read_text())["log_history"]
            run.losses = [entry["loss"] for entry in log]
            first_step_seconds = work.step_tokens / ranks_of(trainer) / log[0]["tokens/train_per_sec_per_gpu"]
            run.start_seconds = program.step_ends[0] - first_step_seconds
        else:
            run.losses = json.loads((folder / f"{trainer}.json").read_text())
    for is_quantized in {"QLoRA" in trainer for trainer in runs}:
        require_same_losses({name: run for name, run in runs.items() if ("QLoRA" in name) == is_quantized})
    return runs


def require_same_losses(runs: dict[str, Run]) -> None:
    (first, reference), *others = ((trainer, run) for trainer, run in runs.items() if run.losses)
    for trainer, run in others:
        gap = max(abs(got / want - 1) for got, want in zip(run.losses, reference.losses, strict=True))
        print(f"  the losses of {trainer} are within {gap:.0e} of those of {first}", file=sys.stderr)
        if not gap <= (BF16_LOSS_TOLERANCE if "bf16" in trainer else LOSS_TOLERANCE):
            sys.exit(f"{trainer} and {first} compute different losses, so their speeds cannot be compared")
