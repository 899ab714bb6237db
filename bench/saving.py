"""Measures how long training waits for a checkpoint of a 135M model, against DeepSpeed and the raw disk."""

import argparse
import json
import mmap
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers
from deepspeed_peer import on_ranks, start_engine, train_step
from workloads import RANKS, SMOLLM2

STALL_TARGET = 0.1  # As a share of DeepSpeed's stall.
RATE_TARGET = 0.8  # As a share of the disk's write rate.
SMOLLM2_135M = transformers.LlamaConfig(**asdict(SMOLLM2))
SAVED = re.compile(r"saved out/checkpoint-\d+ \(.* in ([\d.]+) s; training waited ([\d.]+) s\)")


@dataclass
class Case:
    label: str
    sequence_len: int
    save_step: int  # The run ends with another checkpoint, just before twice as many steps.
    from_copy: bool = False


CASES = [
    Case("long steps", 1024, 3),
    Case("short steps", 8, 7),
    Case("short steps, from a copy", 8, 7, from_copy=True),
]


@dataclass
class Save:
    step_s: float
    stall_s: float
    slowdown_s: float  # The total for all steps after the save, which includes most of the stall.
    size_bytes: int
    rate_while_training: float
    rate_alone: float


def run_zrun(folder: Path, case: Case) -> Save:
    steps = 2 * case.save_step - 1
    rows = [random.choices(range(SMOLLM2_135M.vocab_size), k=case.sequence_len) for _ in range(steps * RANKS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    config = {
        "base_model": "model",
        "reinit_weights": True,
        "datasets": [{"path": "rows.jsonl"}],
        "sequence_len": case.sequence_len,
        "optimizer_state": "fp32",  # As DeepSpeed's, so that both write the same number of bytes.
        "device": "cpu",
        "threads": 1,
        "learning_rate": 1e-4,
        "logging_steps": 1,
        "save_steps": case.save_step,
        "save_from_copy": case.from_copy,
        "output_dir": "out",
    }
    (folder / "train.cfg").write_text(json.dumps(config))
    command = ["mpirun", "-np", str(RANKS), "zrun", "train.cfg"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    (write_s, stall_s), (last_write_s, _) = SAVED.findall(result.stderr)
    log = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    seconds = [case.sequence_len / entry["tokens/train_per_sec_per_gpu"] for entry in log]
    step_s = statistics.mean(seconds[1 : case.save_step])
    size = sum(path.stat().st_size for path in (folder / "out" / f"checkpoint-{steps}").iterdir())
    clear(folder / "out")
    slowdown_s = sum(later - step_s for later in seconds[case.save_step :])
    return Save(step_s, float(stall_s), slowdown_s, size, size / float(write_s), size / float(last_write_s))


def clear(path: Path) -> None:
    shutil.rmtree(path)
    os.sync()


def deepspeed_stall_s(folder: Path) -> float:
    def save(_rank: int) -> float:
        model = transformers.AutoModelForCausalLM.from_config(SMOLLM2_135M, dtype=torch.bfloat16)
        engine = start_engine(model, {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}})
        train_step(engine, [[[1, 2, 3, 4]]])
        start = time.perf_counter()
        engine.save_checkpoint(folder / "theirs")
        return time.perf_counter() - start

    seconds: float = max(on_ranks(RANKS, save))
    clear(folder / "theirs")
    return seconds


def disk_rate(folder: Path, size_bytes: int) -> float:
    """Writes and syncs a file for each rank, with and without O_DIRECT, and returns the faster rate."""
    block = mmap.mmap(-1, 4 << 20)
    block.write(os.urandom(len(block)))
    blocks = size_bytes // RANKS // len(block)

    def write(rank: int, flags: int) -> None:
        descriptor = os.open(folder / "raw" / str(rank), os.O_WRONLY | os.O_CREAT | flags)
        for _ in range(blocks):
            os.write(descriptor, block)
        os.fsync(descriptor)
        os.close(descriptor)

    rates = []
    for flags in (0, os.O_DIRECT):
        (folder / "raw").mkdir()
        start = time.perf_counter()
        try:
            with ThreadPoolExecutor(RANKS) as pool:
                list(pool.map(write, range(RANKS), [flags] * RANKS))
            rates.append(RANKS * blocks * len(block) / (time.perf_counter() - start))
        except OSError:
            if not flags:
                raise
        clear(folder / "raw")
    return max(rates)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench save", description=__doc__, epilog="It uses TMPDIR.")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each program, which alternate")
    arguments = parser.parse_args()

    saves: dict[str, list[Save]] = {case.label: [] for case in CASES}
    theirs, disk = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        SMOLLM2_135M.save_pretrained(folder / "model")
        for repeat in range(arguments.repeats):
            print(f"run {repeat + 1} of {arguments.repeats}", file=sys.stderr)
            theirs.append(deepspeed_stall_s(folder))
            for case in CASES:
                saves[case.label].append(run_zrun(folder, case))
            disk.append(disk_rate(folder, saves[CASES[0].label][0].size_bytes))

    def median(label: str, field: str) -> float:
        return float(statistics.median(getattr(save, field) for save in saves[label]))

    print(f"{'':26}{'step s':>8}{'stall s':>9}{'steps slowed s':>16}{'MB/s':>7}")
    print(f"{'DeepSpeed':26}{'':8}{statistics.median(theirs):9.2f}")
    for label in saves:
        print(
            f"{label:26}{median(label, 'step_s'):8.2f}{median(label, 'stall_s'):9.2f}"
            f"{median(label, 'slowdown_s'):16.2f}{median(label, 'rate_while_training') / 1e6:7.0f}"
        )
    stall = median(CASES[0].label, "stall_s") / statistics.median(theirs)
    rate = statistics.median(save.rate_alone for runs in saves.values() for save in runs)
    raw = statistics.median(disk)
    print(f"with no step running zrun writes {rate / 1e6:.0f} MB/s, and the raw disk {raw / 1e6:.0f}")
    verdicts = {
        f"a stall of {stall:.3f} of DeepSpeed's, at most {STALL_TARGET}": stall <= STALL_TARGET,
        f"{rate / raw:.2f} of the disk's rate, at least {RATE_TARGET}": rate / raw >= RATE_TARGET,
    }
    for claim, holds in verdicts.items():
        print(f"{'met' if holds else 'MISSED'}: {claim}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
