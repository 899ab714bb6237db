"""What the upload benchmarks share: making files, and measuring one run of an uploader."""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from testhub import Hub

HF = str(Path(os.environ.get("HF_CLIENT_BIN") or Path(sys.prefix).with_name("client") / "bin") / "hf")
REPO = "bench/model"
BULK = ("xorb", "part", "basic")
BLOCK_BYTES = 16_000_000


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int
    status: int
    output: str


def write_file(path: Path, size: int, kind: str, seed: int) -> str:
    """Seeded noise, or normally distributed bf16 weights. Returns the SHA-256."""
    generator = np.random.default_rng(seed)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for start in range(0, size, BLOCK_BYTES):
            count = min(BLOCK_BYTES, size - start)
            if kind == "noise":
                block = generator.bit_generator.random_raw(count // 8).tobytes()
            else:
                weights = 0.02 * generator.standard_normal(count // 2, np.float32)
                block = (weights.view("<u4") >> 16).astype("<u2").tobytes()
            file.write(block)
            digest.update(block)
        os.fsync(file.fileno())
    return digest.hexdigest()


def received_bytes(hub: Hub) -> int:
    return sum(request.received for request in hub.requests if request.kind in BULK)


def measure(
    command: list[str], environment: dict[str, str], should_kill: Callable[[], bool] = lambda: False
) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        peak_bytes = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            # The kernel's own figure for a child starts at the size of its parent.
            with contextlib.suppress(OSError):
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak_bytes = int(found[1]) * 1024
            if should_kill():
                os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.01)
        wall_s = time.monotonic() - started
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        return Cost(wall_s, usage.ru_utime + usage.ru_stime, peak_bytes, process.returncode, output.read())
