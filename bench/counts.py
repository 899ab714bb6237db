"""Counts what zrun asks of a GPU at real sizes: launches, bytes, blocks in flight and shared memory.

It needs no GPU. The real model, engine and kernels run on the emulated runtime, in gpu_counts.
"""

import argparse
import heapq
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent / "gpu"))
import random_inputs
from training_cases import LLAMA_8B_LORA, QWEN_1_5B, TrainingCase

BUILD = Path(os.environ.get("ZRUN_BUILD", Path(__file__).resolve().parents[1] / "build"))
PROGRAM = BUILD / "test" / "gpu_counts"

MOST_LORA_LAUNCHES = 2500
LEAST_ATTENTION_FILL = 0.9
# The baseline is what this step moved at commit bcd5d0e, with fp32 logits, a bias kernel, norm gradients in
# two passes and a Fold of every gradient.
MOST_STEP_BYTES = 0.75 * 643.8e9

H100_SMS = 132
H100_SM_REGISTERS = 65_536
H100_SM_SHARED_BYTES = 228 * 1024
H100_SM_THREADS = 2048
RTX_4090_BLOCK_SHARED_BYTES = 99 * 1024

RESOURCES = re.compile(
    r"Compiling entry function '(\w+)' for 'sm_(\d+)'.*?Used (\d+) registers([^\n]*)", re.S
)


@dataclass(frozen=True)
class Launch:
    operation: str
    kernel: str
    threads: int
    dynamic_shared_bytes: int
    multiplies_by_block: list[int]

    def shared_bytes(self, architecture: int) -> int:
        return self.dynamic_shared_bytes + compiled_resources()[self.kernel, architecture][1]

    def blocks_on_an_h100(self) -> int:
        """Registers are given out in eights for each thread, and CUDA keeps 1 KiB for each block."""
        registers = -(-compiled_resources()[self.kernel, 90][0] // 8) * 8
        return H100_SMS * min(
            H100_SM_REGISTERS // (registers * self.threads),
            H100_SM_SHARED_BYTES // (self.shared_bytes(90) + 1024),
            H100_SM_THREADS // self.threads,
        )

    def name(self) -> str:
        return str(re.findall(r"(\w+)(?:<.*?>)?\(", self.kernel)[0])


def output_of(*command: object, **options: Any) -> str:
    return str(subprocess.check_output([str(word) for word in command], text=True, **options))


def gpu_counts(*words: object) -> Any:
    return json.loads(output_of(PROGRAM, *words, env=os.environ | {"EMULATED_MEMORY": str(80 * 2**30)}))


@cache
def compiled_resources() -> dict[tuple[str, int], tuple[int, int]]:
    """The registers and the static shared bytes that nvcc reported, by kernel and architecture."""
    text = "".join(report.read_text() for report in (BUILD / "compute").rglob("*.cu.o.resources"))
    entries = RESOURCES.findall(text)
    kernels = output_of("c++filt", *(entry[0] for entry in entries)).splitlines()
    return {
        (kernel, int(architecture)): (int(registers), sum(map(int, re.findall(r"(\d+) bytes smem", rest))))
        for kernel, (_, architecture, registers, rest) in zip(kernels, entries, strict=True)
    }


@cache
def kernels_by_offset() -> dict[int, str]:
    lines = output_of("nm", "--demangle", "--defined-only", PROGRAM).splitlines()
    return {int(offset, 16): name for offset, _, name in (line.split(" ", 2) for line in lines)}


def tensor_core_launches(tokens: int, heads: int, kv_heads: int, head_size: int) -> list[Launch]:
    launches = gpu_counts("attention", tokens, heads, kv_heads, head_size)
    return [
        Launch(kernel=kernels_by_offset()[launch.pop("offset_in_program")], **launch)
        for launch in launches
        if any(launch["multiplies_by_block"])
    ]


def fill(work_by_block: list[int], slots: int) -> float:
    """The share of the time that the slots are busy, if each block in turn takes the first free one."""
    ends = [0] * slots
    for work in work_by_block:
        heapq.heapreplace(ends, ends[0] + work)
    return sum(work_by_block) / (slots * max(ends))


def count_step(case: TrainingCase) -> Any:
    with tempfile.TemporaryDirectory() as name:
        model = random_inputs.write_config(Path(name) / "model", case.architecture)
        config = Path(name) / "config.yml"
        config.write_text(json.dumps({"base_model": str(model)} | case.config_keys()))
        return gpu_counts("step", config)


def totals(figure: str, *phases: dict[str, dict[str, float]]) -> dict[str, float]:
    """By operation, the largest first."""
    sums: Counter[str] = Counter()
    for phase in phases:
        sums.update({operation: round(tally[figure]) for operation, tally in phase.items()})
    return dict((+sums).most_common())


def lora_launches() -> dict[str, bool]:
    step = count_step(LLAMA_8B_LORA)
    by_operation = totals("launches", step["passes"])
    print("Launches of a micro-batch of Llama-3-8B with LoRA, 1 x 4,096 tokens, recomputed")
    for operation, count in by_operation.items():
        print(f"  {operation:20}{count / step['micro_batches']:8.0f}")
    print(f"  and {sum(totals('launches', step['update']).values())} in the update, once a step")
    print("  A cuBLASLt call counts as one launch, though it may add a kernel to sum a split product.")
    count = sum(by_operation.values()) / step["micro_batches"]
    return {f"launches a micro-batch: {count:.0f}, at most {MOST_LORA_LAUNCHES}": count <= MOST_LORA_LAUNCHES}


def step_bytes() -> dict[str, bool]:
    step = count_step(QWEN_1_5B)
    by_operation = totals("bytes", step["passes"], step["update"])
    print("GB that a step of Qwen2.5-1.5B moves outside matmuls and attention, 4 x 16 x 1,024 tokens")
    for operation, moved in by_operation.items():
        print(f"  {operation:20}{moved / 1e9:8.1f}")
    moved = sum(by_operation.values())
    return {f"GB a step: {moved / 1e9:.1f}, at most {MOST_STEP_BYTES / 1e9:.1f}": moved <= MOST_STEP_BYTES}


def attention_fill() -> dict[str, bool]:
    model = random_inputs.QWEN_1_5B
    print("Attention's backward grids on an H100, 1 x 4,096 tokens, 12 heads on 2 KV heads")
    shares = []
    for launch in tensor_core_launches(
        4096, model.num_attention_heads, model.num_key_value_heads, model.head_dim
    ):
        if launch.operation == "AttentionBackward":
            work, slots = launch.multiplies_by_block, launch.blocks_on_an_h100()
            shares.append(fill(work, slots))
            print(f"  {launch.name():24}{len(work):5} blocks, {slots} at a time, fill {shares[-1]:.1%}")
    least = min(shares, default=0)
    return {f"least fill: {least:.1%}, at least {LEAST_ATTENTION_FILL:.0%}": least >= LEAST_ATTENTION_FILL}


def shared_memory() -> dict[str, bool]:
    print("KiB of shared memory in a block of flash attention, compiled for an RTX 4090")
    fitting = 0
    sizes = range(32, 257, 32)
    for size in sizes:
        launches = tensor_core_launches(64, 2, 1, size)
        needs = {launch.name(): launch.shared_bytes(89) for launch in launches}
        listing = ", ".join(f"{kernel} {need / 1024:.1f}" for kernel, need in needs.items())
        print(f"  head size {size:3}: {listing or 'no flash kernel'}")
        has_both_passes = {launch.operation for launch in launches} == {"Attention", "AttentionBackward"}
        fitting += has_both_passes and max(needs.values()) <= RTX_4090_BLOCK_SHARED_BYTES
    limit = RTX_4090_BLOCK_SHARED_BYTES // 1024
    return {
        f"head sizes with flash kernels within {limit} KiB: {fitting} of {len(sizes)}": fitting == len(sizes)
    }


COUNTS = {"launches": lora_launches, "fill": attention_fill, "shared": shared_memory, "bytes": step_bytes}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench counts", description=__doc__)
    parser.add_argument("--only", choices=COUNTS, help="print one count")
    only = parser.parse_args().only
    verdicts: dict[str, bool] = {}
    for name in [only] if only else COUNTS:
        verdicts |= COUNTS[name]()
        print(flush=True)
    for line, is_met in verdicts.items():
        print(line if is_met else f"{line}  MISSED")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
