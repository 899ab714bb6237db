"""Times several programs in alternating slices of about a second, so that all see the same machine load.

The speed of a shared CPU varies by a third from one minute to the next, which would hide most differences
between runs made one after another. Each program is suspended outside its slices, and has its own clock.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from process_cost import printing_cost, read_cost

SLICES = 40  # For each program.


def process_tree(process_id: int) -> list[psutil.Process]:
    """A launcher gives each rank a process group of its own, so each rank needs its own signal."""
    launcher = psutil.Process(process_id)
    return [launcher, *launcher.children(recursive=True)]


def shares_of_others(process: psutil.Process) -> int:
    """The resident size counts shared memory in full. This much of it is the other processes' share."""
    try:
        text = "".join(Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
    except OSError:  # It has ended.
        return 0
    kibibytes = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
    return (kibibytes["RssShmem"] - kibibytes["Pss_Shmem"]) * 1024 if "Pss_Shmem" in kibibytes else 0


class Program:
    """A program that prints a line beginning with "step" to standard error at the end of each step.

    It must start all its processes before its first slice ends.
    """

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.step_ends: list[float] = []  # On its own clock.
        self.peak_bytes = 0  # Of the largest process, with its share of any shared memory.
        self._overcounted_bytes = 0
        self._messages = b""
        self._processes: list[psutil.Process] = []
        self._process = subprocess.Popen(
            printing_cost(command),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._clock = 0.0

    def run(self, last_step: int, seconds: float | None = None) -> None:
        """Lets the program run until `last_step` ends, or for at most `seconds`."""
        assert self._process.stderr
        messages = self._process.stderr.fileno()
        self._signal(signal.SIGCONT)
        start = time.perf_counter()
        while len(self.step_ends) < last_step:
            left = None if seconds is None else max(start + seconds - time.perf_counter(), 0)
            if not select.select([messages], [], [], left)[0]:
                break
            if not (text := os.read(messages, 1 << 16)):
                sys.exit(self._messages.decode(errors="replace"))
            self._messages += text
            ended = (b"\n" + self._messages).count(b"\nstep ") - len(self.step_ends)
            self.step_ends += [self._clock + time.perf_counter() - start] * ended
        # Search only once: it takes a core for milliseconds, which would slow a program that uses them all.
        self._processes = self._processes or process_tree(self._process.pid)
        self._signal(signal.SIGSTOP)
        self._clock += time.perf_counter() - start
        self._overcounted_bytes = max(self._overcounted_bytes, *map(shares_of_others, self._processes))

    def finish(self) -> None:
        self._signal(signal.SIGCONT)
        cost, messages = self._process.communicate()
        if self._process.returncode != 0:
            sys.exit((self._messages + messages).decode(errors="replace"))
        self.peak_bytes = read_cost(cost.decode()).peak_bytes - self._overcounted_bytes

    def kill(self) -> None:
        if self._process.poll() is None:
            self._processes = process_tree(self._process.pid)
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for member in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # Also raised if its id has been reused.
                member.send_signal(number)


def run_interleaved(
    commands: Sequence[Sequence[str]], folder: Path, warmup: int, timed: int
) -> list[Program]:
    """Each program warms up alone. Slower ones get longer slices, so that all end at about the same time."""
    programs: list[Program] = []
    try:
        for command in commands:
            programs.append(Program(command, folder))
            programs[-1].run(warmup)
        slice_seconds = []
        for program in programs:
            before, after = [0, *program.step_ends][-2:]
            slice_seconds.append((after - before) * timed / SLICES)
        while any(len(program.step_ends) < warmup + timed for program in programs):
            for program, seconds in zip(programs, slice_seconds, strict=True):
                if len(program.step_ends) < warmup + timed:
                    program.run(warmup + timed, seconds)
        for program in programs:
            program.finish()
    finally:
        for program in programs:
            program.kill()
    return programs
