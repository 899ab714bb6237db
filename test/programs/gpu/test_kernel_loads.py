"""The machine code of the kernels that are bound by memory, as compiled for an H100."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

SOURCES = ["column_sums", "cross_entropy", "elementwise", "norm", "optimizer", "rope", "row_kernels"]
# By kernel, without namespaces: how many of its 16-byte loads must be under way at once.
LOADS_IN_FLIGHT = {
    "map_kernel<CopyRows<Bf16s, Bf16s>>": 4,
    "map_kernel<CopyRows<Floats, Bf16s>>": 4,
    "rotate_and_sum_kernel": 4,
    "map_kernel<ScaleMap<Bf16s>>": 4,
    "map_kernel<ScaleMap<Floats>>": 4,
    "map_kernel<RopeMap<Bf16s, Floats>>": 4,
    "map_kernel<SwiGluMap<Bf16s>>": 4,
    "map_kernel<SwiGluBackwardMap<Bf16s>>": 6,
    "rms_norm_kernel<Bf16s>": 4,
    "fused_norm_backward_kernel": 6,
    "row_squares_kernel<Floats>": 4,
    "sum_row_groups_kernel<Bf16s, 8>": 4,
    "fold_kernel<Floats, Floats>": 4,
    "adamw_kernel<Floats, Bf16s, Bf16s, FloatMoment<Bf16s>, FloatMoment<Bf16s>>": 4,
    "held_cross_entropy_kernel": 20,
}
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+ )?([A-Z]\S*)([^;]*);")


def short_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    name = re.sub(r"(\w+|\(anonymous namespace\))::", "", name).replace(" >", ">")
    return name.replace("Aligned<Bf16>", "Bf16s").replace("Aligned<float>", "Floats")


@cache
def machine_code() -> dict[str, list[tuple[str, str]]]:
    build = Path(os.environ["ZRUN_BUILD"])
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if not all(shutil.which(tool, path=tools["PATH"]) for tool in ("cuobjdump", "nvdisasm")):
        pytest.skip("cuobjdump or nvdisasm is not installed")
    kernels = {}
    for source in SOURCES:
        [compiled] = (build / "compute").rglob(f"{source}.cu.o")
        text = subprocess.check_output(
            ["cuobjdump", "--dump-sass", "-arch=sm_90", compiled], text=True, env=tools
        )
        for function in text.split("Function : ")[1:]:
            kernels[short_name(function.split()[0])] = INSTRUCTION.findall(function)
    return kernels


def most_loads_in_flight(instructions: list[tuple[str, str]]) -> int:
    """Reads the code from top to bottom. A load has ended once an instruction reads one of its registers."""
    pending: list[set[int]] = []
    most = 0
    for opcode, operands in instructions:
        target, _, sources = operands.partition(",")
        read = set(map(int, re.findall(r"\bR(\d+)", operands if opcode.startswith("ST") else sources)))
        pending = [registers for registers in pending if not registers & read]
        if opcode.startswith("LDG.") and ".128" in opcode:
            first = int(target.strip().removeprefix("R"))
            pending = [registers for registers in pending if first not in registers]
            pending.append(set(range(first, first + 4)))
            most = max(most, len(pending))
    return most


@pytest.mark.parametrize("kernel", LOADS_IN_FLIGHT)
def test_a_kernel_has_several_vector_loads_in_flight(kernel: str) -> None:
    assert most_loads_in_flight(machine_code()[kernel]) >= LOADS_IN_FLIGHT[kernel]


@pytest.mark.parametrize("kernel", LOADS_IN_FLIGHT)
def test_a_kernel_has_no_path_for_unaligned_packs(kernel: str) -> None:
    """Such a path loads a pack element by element. Only the small result of a sum may be unaligned."""
    single_loads = sum(opcode.startswith("LDG.E.U16") for opcode, _ in machine_code()[kernel])
    assert single_loads <= (8 if kernel.startswith("sum_row_groups") else 1)
