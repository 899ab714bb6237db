"""What nvcc reported of each kernel when it compiled them."""

import os
import re
from collections import defaultdict
from pathlib import Path

from harness import ROOT

ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for 'sm_(\d+)'.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads",
    re.DOTALL,
)


def test_every_kernel_is_compiled_for_every_gpu_and_keeps_its_values_in_registers():
    folder = Path(os.environ["ZRUN_BUILD"]) / "compute"
    architectures = defaultdict(set)
    for source in (ROOT / "compute" / "cuda").glob("*.cu"):
        [report] = folder.rglob(f"{source.name}.o.resources")
        text = report.read_text()
        assert "warning" not in text
        entries = ENTRY.findall(text)
        assert entries, source
        for kernel, architecture, stack, stores, loads in entries:
            architectures[kernel].add(int(architecture))
            assert (stores, loads) == ("0", "0"), (kernel, architecture)
            # The cosine's reduction of huge angles has an array. That kernel runs once, at the start.
            assert stack == "0" or "random_normal" in kernel, (kernel, architecture)
    assert all(found == {80, 89, 90, 100, 120} for found in architectures.values())


def test_flash_attention_has_no_static_shared_memory():
    """The tiles of the widest heads take all 99 KiB that an RTX 4090 gives a block."""
    [report] = (Path(os.environ["ZRUN_BUILD"]) / "compute").rglob("flash_attention.cu.o.resources")
    usages = re.findall(r"Used \d+ registers.*", report.read_text())
    assert usages
    assert not [usage for usage in usages if "smem" in usage]
