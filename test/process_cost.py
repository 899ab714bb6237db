"""The processor time and peak memory of a command, for the tests and benchmarks."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# In a small process of its own, because the kernel's peak for a child starts at the size of its parent.
_MEASURE = """
import os, sys
silenced = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=silenced), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
sys.exit(status != 0)
"""


@dataclass
class Cost:
    cpu_s: float  # Of the command and all its descendants together.
    peak_bytes: int  # Of the largest of them.
    messages: str = ""


def printing_cost(command: Sequence[str | Path]) -> list[str]:
    """A command that runs the given one, and prints its cost in place of its standard output."""
    return [sys.executable, "-I", "-S", "-c", _MEASURE, *map(str, command)]


def read_cost(output: str, messages: str = "") -> Cost:
    cpu_s, peak_bytes = output.split()
    return Cost(float(cpu_s), int(peak_bytes), messages)


def cost_of(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
) -> Cost:
    words = printing_cost(command)
    result = subprocess.run(
        words, cwd=folder, env=environment, timeout=timeout_s, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return read_cost(result.stdout, result.stderr)
