"""Kills, signals, damaged checkpoints and full disks, with the real program."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import (
    MPIRUN,
    checkpoints_in,
    default_signals,
    logged,
    random_rows,
    read_state,
    run,
    small_job,
    wait_for,
    write_model_config,
    write_rows,
)

STEPS = 400


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path, auto_resume_from_checkpoints=True)


def result_of(output, steps):
    state = read_state(output / f"checkpoint-{steps}")
    return (
        (output / "model.safetensors").read_bytes(),
        {name: values.tobytes() for name, values in state.items()},
        logged(output, "loss"),
    )


def start(job, ranks, **overrides):
    """Returns the launcher and its ranks' process ids, once the job has taken a step."""
    process = subprocess.Popen(
        job.command(ranks, **overrides),
        cwd=job.folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=default_signals,
    )
    before = []
    for line in process.stderr:
        if line.startswith("step ") and "loss" in line:
            break
        before.append(line)
    else:
        pytest.fail("".join(before))
    assert not any("warning" in line for line in before), before
    children = run(["pgrep", "-P", str(process.pid)], job.folder).stdout.split()
    return process, [int(child) for child in children] if ranks > 1 else [process.pid]


def await_end(ids):
    def is_running(process_id):
        try:
            folder = Path(f"/proc/{process_id}")
            return len(list((folder / "task").iterdir())) > 1 or ") Z" not in (folder / "stat").read_text()
        except OSError:
            return False

    wait_for(lambda: not any(map(is_running, ids)))


def test_fifty_kills_at_random_moments_and_rank_counts_change_no_byte(job):
    """Every step saves, so most kills land in a save."""
    generator = random.Random(5)
    settings = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1}
    output = job.folder / "out"
    want = result_of(job.train(output_dir="whole", **settings | {"save_steps": STEPS}), STEPS)
    kills = interrupted_saves = newest = 0
    while kills < 50 or (interrupted_saves <= 10 and newest < STEPS - 20):
        choices = {"zero_stage": generator.choice([2, 3]), "save_from_copy": generator.choice([False, True])}
        process, ranks = start(job, generator.randint(1, 5), **settings, **choices)
        # Counted in steps, so that a fast machine cannot finish the run and a slow one gets somewhere.
        for _ in range(generator.randint(0, 6)):
            process.stderr.readline()
        time.sleep(generator.random() * 0.005)
        for process_id in ranks:
            os.kill(process_id, signal.SIGKILL)
        await_end(ranks)
        process.kill()
        process.communicate()
        kills += 1
        interrupted_saves += any(output.glob(".zrun-incomplete*"))
        assert max(checkpoints_in(output), default=0) >= newest
        newest = max(checkpoints_in(output), default=0)
    assert newest > 10
    assert interrupted_saves > 10
    assert result_of(job.train(2, **settings | {"save_steps": STEPS}), STEPS) == want
    assert checkpoints_in(output) == [STEPS]
    assert [path.name for path in output.glob(".zrun*")] == [".zrun-model.json"]


@pytest.mark.parametrize(
    ("ranks", "number", "to_launcher"),
    [
        (1, signal.SIGTERM, False),
        (3, signal.SIGTERM, False),
        (3, signal.SIGUSR1, True),
        (1, signal.SIGHUP, False),
        (2, signal.SIGHUP, False),
        (1, signal.SIGINT, False),
    ],
)
def test_a_signal_saves_at_the_next_step_and_ends_the_job(job, ranks, number, to_launcher):
    settings = {"max_steps": 10**6, "lr_scheduler": "constant", "save_strategy": "no"}
    process, ids = start(job, ranks, **settings)
    os.kill(process.pid if to_launcher else ids[-1], number)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number, errors
    output = job.folder / "out"
    [step] = checkpoints_in(output)
    assert f"saving step {step}" in errors
    assert not (output / "config.json").exists()

    settings = {"max_steps": step + 2, "lr_scheduler": "constant", "save_steps": 10**6}
    want = result_of(job.train(output_dir="whole", **settings), step + 2)
    assert result_of(job.train(2, **settings), step + 2) == want


def test_stops_and_resumes_keep_to_save_total_limit(job):
    for _ in range(3):
        process, _ = start(job, 1, max_steps=10**6, save_steps=10**6, save_total_limit=1)
        process.terminate()
        process.communicate(timeout=120)
    # The newest has yet to give a finite step, so the one before it stays.
    assert len(checkpoints_in(job.folder / "out")) == 2


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def test_auto_resume_takes_the_newest_checkpoint_that_verifies_and_says_what_it_skipped(job):
    output = job.train(2, max_steps=10)
    want = result_of(output, 10)
    damaged = {
        10: "bf16_zero_pp_rank_1_optim_states.safetensors",
        8: "manifest.pb",
        6: "model.safetensors",
    }
    for step, name in damaged.items():
        flip(output / f"checkpoint-{step}" / name, 20 if step == 6 else -1)
    flip(output / "checkpoint-4" / "config.json", 5)
    (output / "checkpoint-12").mkdir()

    result = job.launch(3, max_steps=10)
    assert result.returncode == 0, result.stderr
    assert "resumed from out/checkpoint-4" in result.stderr
    for step, name in damaged.items():
        assert f"skipping out/checkpoint-{step}: out/checkpoint-{step}/{name} is damaged" in result.stderr
    assert "skipping out/checkpoint-12" in result.stderr
    assert "warning: out/checkpoint-4/config.json is damaged" in result.stderr
    assert result_of(output, 10) == want
    assert checkpoints_in(output / "superseded-1") == [6, 8, 10, 12]


def test_auto_resume_does_not_start_again_unasked_when_nothing_verifies(job):
    output = job.train(save_total_limit=1)
    flip(output / "checkpoint-6" / "model.safetensors", -1)
    result = job.launch()
    assert result.returncode == 2
    assert "no checkpoint in out verifies" in result.stderr
    assert checkpoints_in(output) == [6]
    assert "from scratch" in job.launch(overwrite_output_dir=True).stderr
    assert checkpoints_in(output / "superseded-1") == [6]


def test_a_changed_dataset_or_model_is_named_and_never_skipped_over(job):
    output = job.train()
    write_rows(job.folder / "rows.jsonl", random_rows(50, 300, 12, seed=1))
    assert "belongs to another run, which differs in datasets" in job.launch().stderr
    result = job.launch(base_model=write_model_config(job.folder / "other", vocab_size=300))
    assert result.returncode == 2
    assert "another model" in result.stderr
    assert checkpoints_in(output) == [2, 4, 6]


def test_a_second_job_cannot_share_the_output_dir(job):
    process, _ = start(job, 1, max_steps=10**6, save_total_limit=1)
    try:
        result = job.launch(2)
    finally:
        process.terminate()
        process.communicate(timeout=120)
    assert result.returncode == 2
    assert "another job is writing to output_dir" in result.stderr
    assert process.returncode == 128 + signal.SIGTERM


def test_a_job_whose_ranks_see_different_output_dirs_is_refused(job):
    elsewhere = job.folder / "elsewhere"
    (elsewhere / "out").mkdir(parents=True)
    shutil.copy(job.folder / "train.cfg", elsewhere)
    second = ["-np", "1", "--wdir", elsewhere, *job.command(1)]
    result = run([MPIRUN, "-np", "1", *job.command(1), ":", *second], job.folder)
    assert result.returncode == 2
    assert "rank 1 on" in result.stderr
    assert "does not see output_dir" in result.stderr
    assert not list((job.folder / "out").iterdir())


def test_on_a_real_disk_that_is_too_small_the_model_still_fits(job):
    def on_small_disk(size, **overrides):
        script = f'mount -t tmpfs -o size={size} none out && "$@"; status=$?; ls -A out; exit $status'
        return run(["unshare", "-rm", "sh", "-c", script, "-", *job.command(1, **overrides)], job.folder)

    checkpoint_bytes = sum(
        path.stat().st_size for path in job.train(output_dir="whole").glob("checkpoint-6/*")
    )
    (job.folder / "out").mkdir()
    if run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "out"], job.folder).returncode != 0:
        pytest.skip("this user may not mount a file system")

    refused = on_small_disk(checkpoint_bytes)
    assert refused.returncode == 2
    assert "short" in refused.stderr
    assert refused.stdout == ""

    # Room for two checkpoints, but then not for the model.
    tight = on_small_disk(int(2.2 * checkpoint_bytes), max_steps=7)
    assert tight.returncode == 0, tight.stderr
    assert "later checkpoints will fail" in tight.stderr
    assert "saving the checkpoint of step 4 failed" in tight.stderr
    assert {"checkpoint-2", "model.safetensors"} <= set(tight.stdout.split())
