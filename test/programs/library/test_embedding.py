"""The library inside C++ programs, and the Python package without PyTorch."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from harness import MPIRUN, ZRUN, run
from hub_harness import BULK, MIB, REPO, noise, on_nth

BUILD = Path(ZRUN).parents[1]


def test_the_example_learns_and_goes_on_with_other_ranks_and_stages(tmp_path):
    def losses(ranks, *words):
        result = run([MPIRUN, "-np", str(ranks), BUILD / "examples" / "own_model", *words], tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", result.stdout)}

    whole = losses(1, "whole", "300", "0")
    parts = losses(5, "parts", "100", "3") | losses(3, "parts", "300", "1")
    assert whole[300] < whole[50] / 4 < 0.01
    assert parts == pytest.approx(whole, rel=0.02, abs=1e-5)
    assert sorted(path.name for path in (tmp_path / "parts").iterdir()) == [
        "checkpoint-250",
        "checkpoint-300",
    ]


def test_a_program_keeps_its_mpi_its_signals_its_output_and_its_life(tmp_path):
    result = run([MPIRUN, "-np", "3", BUILD / "test" / "mpi_host", "out"], tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    lines = sorted(result.stdout.splitlines())
    assert len(lines) == 6
    assert all("MPI has been finalized" in line for line in lines[:3])
    assert all(re.match("rank 1 .*has failed", line) for line in lines[3:])
    assert (tmp_path / "out" / "checkpoint-2").is_dir()


UPLOAD = """
import json, sys, threading, time, zrun
ticks, seen = [], []
def tick():
    while True:
        time.sleep(0.01)
        ticks.append(0)
threading.Thread(target=tick, daemon=True).start()
options = {"progress": seen.append} if sys.argv[2] == "watched" else {}
try:
    result = zrun.upload("ckpt", sys.argv[1], "größe", exclude="*.log", **options)
except KeyboardInterrupt:
    print(json.dumps({"ticks": len(ticks)}))
except zrun.Error as error:
    print(json.dumps({"error": str(error), "status": error.exit_status}))
else:
    assert "torch" not in sys.modules
    last = seen[-1]
    print(json.dumps({"committed": result.committed, "done": last.done_bytes, "size": last.size_bytes}))
"""


def start_python_upload(site, repo, manner):
    environment = site.environment | {"PYTHONPATH": os.environ["PYTHONPATH"]}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", UPLOAD, repo, manner], cwd=site.folder, env=environment, **pipes
    )


def test_python_uploads_beside_other_threads_and_obeys_ctrl_c(site):
    weights = noise(20 * MIB)
    site.write({"model.safetensors": weights, "train.log": b"left out"})
    is_stuck, may_go_on = threading.Event(), threading.Event()
    site.hub.intercept = on_nth(1, BULK, lambda: is_stuck.set() or (may_go_on.wait(60) and None))
    process = start_python_upload(site, REPO, "unwatched")
    assert is_stuck.wait(60)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    try:
        assert json.loads(site.finish(process).output)["ticks"] > 5
    finally:
        may_go_on.set()

    finished = site.finish(start_python_upload(site, REPO, "watched"))
    assert json.loads(finished.output) == {"committed": True, "done": len(weights), "size": len(weights)}
    site.run("zckpt", "pull", REPO, "pulled")
    assert [path.read_bytes() for path in (site.folder / "pulled" / "größe").iterdir()] == [weights]

    refusal = json.loads(site.finish(start_python_upload(site, "no spaces/here", "watched")).output)
    assert refusal["status"] == 2
    assert "no spaces" in refusal["error"]


def test_python_with_private_refuses_a_public_repository(site):
    site.write({"a.txt": b"a"})
    site.hub.create_repo("org/open", private=False)
    environment = site.environment | {"PYTHONPATH": os.environ["PYTHONPATH"]}
    command = [sys.executable, "-c", "import zrun; zrun.upload('ckpt', 'org/open', private=True)"]
    result = subprocess.run(command, cwd=site.folder, env=environment, capture_output=True, text=True)
    assert "was to be private" in result.stderr
    assert site.hub.files("org/open") == {}
