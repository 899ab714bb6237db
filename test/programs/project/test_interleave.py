"""bench/interleave.py must give each program the machine to itself during its time slice."""

import sys

import interleave
import psutil
import pytest
from harness import wait_for

STEPS = 6
# Like a launcher, it starts its rank in a process group of its own.
LAUNCHER = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], process_group=0))"
RANK = f"""
import os, sys, time
with open(sys.argv[1], "w") as file:
    print(os.getpid(), file=file)
for step in range({STEPS}):
    time.sleep(0.02)
    print("step", step + 1, file=sys.stderr, flush=True)
"""


def command(id_file, rank=RANK):
    return [sys.executable, "-c", LAUNCHER, sys.executable, "-c", rank, id_file]


def test_a_rank_is_suspended_outside_its_time_slice(tmp_path):
    def is_suspended():
        return psutil.Process(int((tmp_path / "id").read_text())).status() == psutil.STATUS_STOPPED

    program = interleave.Program(command("id", RANK + "time.sleep(600)"), tmp_path)
    try:
        for last_step in (1, STEPS):
            program.run(last_step)
            wait_for(is_suspended)  # A signal arrives a moment later.
    finally:
        program.kill()


def test_timed_slices_do_not_search_for_processes(tmp_path, monkeypatch):
    searches = []
    search = interleave.process_tree
    monkeypatch.setattr(
        interleave, "process_tree", lambda launcher: searches.append(launcher) or search(launcher)
    )
    programs = interleave.run_interleaved(
        [command("first"), command("second")], tmp_path, warmup=1, timed=STEPS - 1
    )
    assert [len(program.step_ends) for program in programs] == [STEPS, STEPS]
    assert len(searches) == len(set(searches)) == 2


def test_a_failure_ends_the_benchmark_with_its_message(tmp_path):
    with pytest.raises(SystemExit, match="out of memory"):
        interleave.run_interleaved(
            [command("first"), command("second", "exit('out of memory')")], tmp_path, 1, 1
        )
