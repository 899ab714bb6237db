"""Times several programs in turns of about a second, so that all meet the same machine.

A shared processor's speed moves by a third from one minute to the next, which would hide most differences
between runs made one after another. Each program is suspended outside its turn, and has its own clock.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from process_cost import printing_cost, read_cost

TURNS = 40


def family_of(process_id: int) -> list[psutil.Process]:
    """A launcher gives each rank a process group of its own, so no one signal reaches them all."""
    launcher = psutil.Process(process_id)
    return [launcher, *launcher.children(recursive=True)]


class Program:
    """One that ends each step with a line on standard error that begins with "step".

    It must start all its processes before its first turn ends.
    """

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.step_ends: list[float] = []  # On its own clock.
        self.peak_bytes = 0
        self._messages = b""
        self._family: list[psutil.Process] = []
        self._process = subprocess.Popen(
            printing_cost(command),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._clock = 0.0

    def run(self, last_step: int, seconds: float | None = None) -> None:
        """Lets it run until that step ends, or for that long."""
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
        # Only once: a search takes a core for milliseconds, which would count against a side that uses both.
        self._family = self._family or family_of(self._process.pid)
        self._signal(signal.SIGSTOP)
        self._clock += time.perf_counter() - start

    def finish(self) -> None:
        self._signal(signal.SIGCONT)
        cost, messages = self._process.communicate()
        if self._process.returncode != 0:
            sys.exit((self._messages + messages).decode(errors="replace"))
        self.peak_bytes = read_cost(cost.decode()).peak_bytes

    def kill(self) -> None:
        if self._process.poll() is None:
            self._family = family_of(self._process.pid)
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for member in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):  # Also raised if its id has been reused.
                member.send_signal(number)


def run_in_turns(commands: Sequence[Sequence[str]], folder: Path, warmup: int, timed: int) -> list[Program]:
    """Each warms up alone. A slow one then gets long turns, so that all end at about the same time."""
    programs: list[Program] = []
    try:
        for command in commands:
            programs.append(Program(command, folder))
            programs[-1].run(warmup)
        turn_seconds = []
        for program in programs:
            before, after = [0, *program.step_ends][-2:]
            turn_seconds.append((after - before) * timed / TURNS)
        while any(len(program.step_ends) < warmup + timed for program in programs):
            for program, seconds in zip(programs, turn_seconds, strict=True):
                if len(program.step_ends) < warmup + timed:
                    program.run(warmup + timed, seconds)
        for program in programs:
            program.finish()
    finally:
        for program in programs:
            program.kill()
    return programs
