"""compute-sanitizer over a few cases of every kernel, and over a training step with heads of 128."""

import os
import shutil
from pathlib import Path

import machine
import random_inputs
from item import Item
from zrun_job import ZRUN, Job, Process


def sanitizer_command(item: Item, tool: str) -> list[str]:
    if item.rehearses:
        return []  # The emulated GPU is built with AddressSanitizer.
    toolkits = [str(folder / "bin") for folder in machine.toolkit_folders()]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *toolkits]))
    if program is None:
        raise FileNotFoundError("compute-sanitizer is not on PATH or in the CUDA toolkit; set CUDA_HOME")
    return [
        program,
        *("--tool", tool),
        *("--kernel-name", "kns=zrun"),  # cuBLASLt's are not ours to fix, and would take most of the time.
        *("--report-api-errors", "no"),  # NCCL asks about kernels for other GPUs, and ignores the errors.
        *("--error-exitcode", "86"),
        *("--print-limit", "20"),
    ]


def sanitize(item: Item, tool: str) -> None:
    architecture = random_inputs.TINY_LLAMA
    length = 12 if item.rehearses else 200  # Several tiles of flash attention, and a partial one.
    step = Job(
        "step",
        base_model=random_inputs.write_model(Path("model"), architecture),
        datasets=random_inputs.write_rows(random_inputs.random_rows(2, architecture.vocab_size, 2, length)),
        sequence_len=length,
        micro_batch_size=2,
        max_steps=1,
    )
    for name, command in {"training": step.command(), "doctor": [ZRUN, "doctor", "--quick"]}.items():
        process = Process([*sanitizer_command(item, tool), *command])
        try:
            process.succeed()
        finally:
            item.record(**{name: [line for line in process.lines if line.startswith("=========")][:200]})


def memcheck(item: Item) -> None:
    sanitize(item, "memcheck")


def racecheck(item: Item) -> None:
    sanitize(item, "racecheck")


def synccheck(item: Item) -> None:
    sanitize(item, "synccheck")
