"""Trains an adapter on SmolLM2-135M's shape with zrun, and with PEFT under DDP, with and without NF4."""

import argparse
import sys
import tempfile
from pathlib import Path

from baselines import measure, use_one_thread
from workloads import SMOLLM2, Workload

WORK = Workload(SMOLLM2, timed_steps=4, warmup_steps=2, lora_rank=32)
# A trainer, what it is compared with, and the least ratio of their speeds.
SPEED_TARGETS = [
    ("zrun 2", "DDP", 1.3),
    ("zrun 3", "DDP", 1.3),
    ("zrun 2, QLoRA", "DDP, QLoRA", 1.5),
    ("zrun 2, QLoRA", "zrun 2", 0.85),
]
QLORA_MEMORY_TARGET = 0.5


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench lora", description=__doc__)
    parser.add_argument("--any-instructions", action="store_true", help="do not limit the trainers to AVX2")
    use_one_thread(avx2_only=not parser.parse_args().any_instructions)
    with tempfile.TemporaryDirectory() as name:
        WORK.write(Path(name))
        runs = measure(["DDP", "zrun 2", "zrun 3", "DDP, QLoRA", "zrun 2, QLoRA"], WORK, Path(name))
    for trainer, run in runs.items():
        print(f"{trainer:14}{run.tokens_per_second:7.1f} tokens/s{run.peak_bytes / 2**20:7.0f} MiB")
    verdicts = {}
    for trainer, peer, target in SPEED_TARGETS:
        ratio = runs[trainer].tokens_per_second / runs[peer].tokens_per_second
        verdicts[f"speed of {trainer} over {peer}: {ratio:.2f}, at least {target}"] = ratio >= target
    share = runs["zrun 2, QLoRA"].peak_bytes / runs["DDP, QLoRA"].peak_bytes
    verdicts[f"QLoRA's share of its peer's memory: {share:.2f}, at most {QLORA_MEMORY_TARGET}"] = (
        share <= QLORA_MEMORY_TARGET
    )
    for line, is_met in verdicts.items():
        print(line if is_met else f"{line}  MISSED")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
