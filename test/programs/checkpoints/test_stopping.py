"""Unsaved work is bounded: signals, the rolling checkpoint, closed descriptors and lone ranks."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import MPIRUN, ZRUN, checkpoints_in, run, running, small_job, wait_for

ENDLESS = {"max_steps": 10**6, "save_steps": 10**6, "lr_scheduler": "constant"}
ZCKPT = Path(ZRUN).with_name("zckpt")


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path)


def signals_of(process_id, kind):
    mask = int(re.search(rf"Sig{kind}:\s*(\w+)", Path(f"/proc/{process_id}/status").read_text())[1], 16)
    return {number for number in range(1, 32) if mask >> (number - 1) & 1}


def test_a_second_ctrl_c_exits_at_once(job):
    log = job.folder / "log"
    with running(job, **ENDLESS) as process:
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        # One waits for the process and one for its thread, so neither is merged with the other.
        process.send_signal(signal.SIGINT)
        assert ctypes.CDLL(None).tgkill(process.pid, process.pid, signal.SIGINT) == 0
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 130
    assert checkpoints_in(job.folder / "out") == []
    assert "saves step" not in log.read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_that_is_ignored_stays_so_also_beside_mpi(job, ranks, monkeypatch):
    for name in ("OMPI_MCA_pml", "UCX_MEM_MMAP_HOOK_MODE"):
        monkeypatch.delenv(name, raising=False)
    launcher = [MPIRUN, "-np", "2"] if ranks > 1 else []
    with running(job, prefix=[*launcher, "env", "--ignore-signal=HUP,INT"], **ENDLESS) as process:
        rank = psutil.Process(process.pid).children()[0].pid if launcher else process.pid
        assert {signal.SIGHUP, signal.SIGINT} <= signals_of(rank, "Ign")
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
            os.kill(rank, number)
        assert process.wait(60) == 128 + signal.SIGUSR1


def test_the_library_installs_no_handlers_and_meets_its_ranks_under_prterun(tmp_path):
    script = """
import pathlib, re, zrun
status = pathlib.Path("/proc/self/status")
caught = lambda: int(re.search(r"SigCgt:\\s*(\\w+)", status.read_text())[1], 16) % 2**31
before = caught()
job = zrun._native.Job.join(None)
print(f"{job.ranks} ranks, {caught() ^ before} new handlers")
job.close()
"""
    pytest.importorskip("zrun._native")
    result = run(
        [Path(MPIRUN).with_name("prterun"), "--allow-run-as-root", "-n", "2", sys.executable, "-c", script],
        tmp_path,
    )
    assert result.stdout.count("2 ranks, 0 new handlers") == 2, result.stdout + result.stderr


def test_a_rank_that_cannot_meet_the_others_does_not_train_alone(job):
    result = run(job.command(1), job.folder, env=os.environ | {"PMI_ID": "1"})
    assert result.returncode == 2
    assert "may have started other ranks" in result.stderr


def test_sbatch_without_srun_is_told_so(job):
    result = run(job.command(1), job.folder, env=os.environ | {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert "Slurm has allocated 8 tasks, and this job has only 1 rank; start it with srun" in result.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_one_rolling_checkpoint_is_kept_until_a_scheduled_one_supersedes_it(job, ranks):
    keys = {"max_steps": 30, "save_steps": 10, "save_total_limit": 2}
    want = (job.train(output_dir="plain", **keys) / "model.safetensors").read_bytes()
    result = job.launch(ranks, max_unsaved_minutes=1e-9, **keys)
    assert result.returncode == 0, result.stderr
    assert set(map(int, re.findall(r"saved out/checkpoint-(\d+)", result.stderr))) > {1, 10, 20, 30}
    assert sorted(path.name for path in (job.folder / "out").iterdir() if path.is_dir()) == [
        "checkpoint-20",
        "checkpoint-30",
    ]
    assert (job.folder / "out" / "model.safetensors").read_bytes() == want


def test_a_killed_run_resumes_from_its_rolling_checkpoint(job):
    log, output = job.folder / "log", job.folder / "out"
    with running(job, max_unsaved_minutes=0.002, **ENDLESS):
        wait_for(lambda: log.read_text().count("saved out/") >= 4)
    assert 1 <= len(checkpoints_in(output)) <= 3
    step = checkpoints_in(output)[-1]
    assert run([ZCKPT, "verify", output / f"checkpoint-{step}"], job.folder).returncode == 0
    job.train(auto_resume_from_checkpoints=True, **ENDLESS | {"max_steps": step + 1})
    assert checkpoints_in(output) == [step + 1]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({"save_strategy": "no"}, []), ({"save_only_model": True}, [6]), ({"max_unsaved_minutes": 0}, [6])],
)
def test_what_turns_the_rolling_checkpoint_off(job, keys, steps):
    result = job.launch(**{"max_unsaved_minutes": 1e-9, "save_steps": 6} | keys)
    assert list(map(int, re.findall(r"saved out/checkpoint-(\d+)", result.stderr))) == steps


@pytest.mark.parametrize("closed", [">&- 2>&-", "<&- >&- 2>&-", "2>&-"])
def test_closed_standard_descriptors_harm_nothing(job, closed):
    want = job.train(output_dir="open")
    subprocess.run(["sh", "-c", f'"$@" {closed}', "-", *job.command(1)], cwd=job.folder, check=True)
    for step in (2, 4, 6):
        assert run([ZCKPT, "verify", f"out/checkpoint-{step}"], job.folder).returncode == 0
    assert (job.folder / "out" / "model.safetensors").read_bytes() == (
        want / "model.safetensors"
    ).read_bytes()


def test_a_token_cache_that_is_truncated_under_a_run_is_named(job):
    with running(job, **ENDLESS) as process:
        [cache] = (job.folder / "last_run_prepared").iterdir()
        os.truncate(cache, 0)
        assert process.wait(60) == 1
    assert "has been truncated or can no longer be read; restart the run" in (job.folder / "log").read_text()
    job.train(overwrite_output_dir=True)
