"""Trains the same models with zrun, eager and compiled DDP, DeepSpeed and FSDP2, and compares them."""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from baselines import Run, measure, use_one_thread
from chart import write_chart
from machine_rates import memory_bandwidth
from workloads import SMALL, SMOLLM2, Workload

WORKLOADS = {
    "15.7M": Workload(SMALL, timed_steps=20),
    "135M": Workload(
        SMOLLM2, timed_steps=2, warmup_steps=1, sequence_len=512, micro_batch_size=1, micro_batches=2
    ),
}
# The trainers of a group are interleaved, and are compared only with each other. The largest needs 20 GiB.
GROUPS = {
    "stage2": ["zrun 2", "DDP", "DeepSpeed 2", "sgemm"],
    "compile": ["zrun 2", "DDP", "DDP, compiled", "sgemm"],
    "stage3": ["zrun 3", "DeepSpeed 3", "FSDP2", "sgemm"],
    "variants": [
        "zrun 2",
        "zrun 2, native",
        "zrun 2, bf16",
        "zrun 2, one rank",
        "sgemm",
        "sgemm, one thread",
    ],
}
ADAMW_BYTES = 28  # Reads a weight, its gradient and two moments, and writes three of them.


@dataclass
class Figure:
    name: str
    value: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        target = f"at least {self.least}" if self.least > -math.inf else f"at most {self.most}"
        verdict = "" if self.least == -self.most else f"  {target}{'' if self.met else '  MISSED'}"
        return f"  {self.name:52}{self.value:7.3f}{verdict}"


def adamw_bandwidth(folder: Path, work: Workload) -> float:
    """Reads the trace of one rank. It runs alone, because a trace would include the time spent suspended."""
    flags = [
        "--profile",
        "--max_steps=6",
        f"--global_batch_size={work.micro_batch_size}",
        "--output_dir=traced",
    ]
    subprocess.run(["zrun", "train.cfg", *flags], cwd=folder, check=True, capture_output=True)
    units: dict[str, list[float]] = {}
    for event in json.loads((folder / "traced" / "profile.json").read_text())["traceEvents"]:
        if event["name"].startswith("update unit"):
            units.setdefault(event["name"], []).append(event["dur"] / 1e6)
    return ADAMW_BYTES * work.shape.parameters() / sum(map(statistics.median, units.values()))


def figures_of(group: str, runs: dict[str, Run], work: Workload, folder: Path) -> list[Figure]:
    def speed(trainer: str, *others: str) -> float:
        return runs[trainer].tokens_per_second / max(runs[other].tokens_per_second for other in others)

    def memory(trainer: str, other: str) -> float:
        return runs[trainer].peak_bytes / runs[other].peak_bytes

    if group == "stage2":
        return [
            Figure("stage 2 over DDP", speed("zrun 2", "DDP"), least=1.3),
            Figure("stage 2 over DeepSpeed 2", speed("zrun 2", "DeepSpeed 2"), least=1.4),
            Figure("stage 2 over the sgemm rate", speed("zrun 2", "sgemm"), least=0.85),
            Figure("memory over that of DeepSpeed 2", memory("zrun 2", "DeepSpeed 2"), most=0.5),
        ]
    if group == "compile":
        return [
            Figure("stage 2 over DDP with torch.compile", speed("zrun 2", "DDP, compiled")),
            Figure("DDP with torch.compile over eager DDP", speed("DDP, compiled", "DDP")),
        ]
    if group == "stage3":
        return [
            Figure("stage 3 over DeepSpeed 3 or FSDP2", speed("zrun 3", "DeepSpeed 3", "FSDP2"), least=1.4),
            Figure("stage 3 over the sgemm rate", speed("zrun 3", "sgemm"), least=0.85),
            Figure("memory over that of DeepSpeed 3", memory("zrun 3", "DeepSpeed 3"), most=0.6),
        ]
    bandwidth = memory_bandwidth()
    return [
        Figure("bf16 over fp32", speed("zrun 2, bf16", "zrun 2"), least=0.9),
        Figure("time of the ordered reduction over the native", speed("zrun 2, native", "zrun 2"), most=1.03),
        Figure("two ranks over one", speed("zrun 2", "zrun 2, one rank"), least=1.85),
        Figure("sgemm on two threads over one", speed("sgemm", "sgemm, one thread")),
        Figure("one rank over the sgemm rate of one thread", speed("zrun 2, one rank", "sgemm, one thread")),
        Figure(
            f"AdamW over the memory's {bandwidth / 1e9:.1f} GB/s",
            adamw_bandwidth(folder, work) / bandwidth,
            least=0.8,
        ),
        Figure("seconds until step 1 starts", runs["zrun 2"].start_seconds, most=2),
    ]


def print_runs(runs: dict[str, Run], work: Workload) -> None:
    for trainer, run in runs.items():
        gflops = run.tokens_per_second / work.step_tokens * work.step_flops() / 1e9
        memory = f"{run.peak_bytes / 2**20:8,.0f} MiB" if run.losses else ""
        print(f"  {trainer:20}{run.tokens_per_second:9,.1f} tokens/s{gflops:8.1f} GFLOP/s{memory}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench train", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--any-instructions", action="store_true", help="do not limit the trainers to AVX2")
    parser.add_argument("--chart", type=Path, help="also draw the speeds into this SVG file")
    arguments = parser.parse_args()
    use_one_thread(avx2_only=not arguments.any_instructions)

    met = True
    shares: dict[str, dict[str, float]] = {}
    for shape, group in itertools.product(arguments.shapes, arguments.groups):
        work = WORKLOADS[shape]
        if group == "compile":
            # The last warm-up step sets the length of the time slices, so it must not compile.
            work = replace(work, warmup_steps=max(work.warmup_steps, 2))
        with tempfile.TemporaryDirectory() as name:
            work.write(Path(name))
            runs = measure(GROUPS[group], work, Path(name))
            figures = figures_of(group, runs, work, Path(name))
        print(f"{shape}, {group}")
        print_runs(runs, work)
        print(*figures, sep="\n", flush=True)
        met &= all(figure.met for figure in figures)
        if group != "variants":
            best = runs.pop("sgemm").tokens_per_second
            for trainer, run in runs.items():
                shares.setdefault(shape, {}).setdefault(trainer, run.tokens_per_second / best)
    if arguments.chart:
        write_chart(arguments.chart, shares)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
