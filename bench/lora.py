"""Trains an adapter on SmolLM2-135M's shape with zrun, and with PEFT under DDP."""

import argparse
import sys
import tempfile
from pathlib import Path

from baselines import measure, use_one_thread
from workloads import SMOLLM2, Workload

WORK = Workload(SMOLLM2, timed_steps=4, warmup_steps=2, lora_rank=32)
TARGET_RATIO = 1.3


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench lora", description=__doc__)
    parser.add_argument("--any-instructions", action="store_true", help="do not limit the trainers to AVX2")
    use_one_thread(avx2_only=not parser.parse_args().any_instructions)
    with tempfile.TemporaryDirectory() as name:
        WORK.write(Path(name))
        runs = measure(["DDP", "zrun 2", "zrun 3"], WORK, Path(name))
    peer = runs.pop("DDP").tokens_per_second
    print(f"{'DDP with PEFT':14}{peer:7.1f} tokens/s")
    ratios = [run.tokens_per_second / peer for run in runs.values()]
    for (trainer, run), ratio in zip(runs.items(), ratios, strict=True):
        verdict = "" if ratio >= TARGET_RATIO else "  MISSED"
        print(
            f"{trainer:14}{run.tokens_per_second:7.1f} tokens/s{ratio:6.2f}, at least {TARGET_RATIO}{verdict}"
        )
    return 0 if min(ratios) >= TARGET_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
