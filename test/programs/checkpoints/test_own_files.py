"""zrun deletes or replaces only what it wrote and knows to be superseded."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from harness import ROOT, ZRUN, checkpoints_in, run, running, small_job, wait_for

AUTO = {"auto_resume_from_checkpoints": True}
ENDLESS = {"max_steps": 10**6, "lr_scheduler": "constant"}


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def folders_in(output):
    return sorted(path.name for path in output.iterdir() if path.is_dir())


def test_overwriting_replaces_zruns_model_and_keeps_the_users_files(job):
    output = job.train()
    mine = {"vocab.json": "{}", "config.json": "edited", "profile.json": "[]", "notes.txt": "stay"}
    for name, text in mine.items():
        (output / name).write_text(text)
    result = job.launch(2, overwrite_output_dir=True, seed=1, profile=True)
    assert "moved earlier files that this model does not supersede into out/superseded-" in result.stderr
    moved = {path.name: path.read_text() for path in output.glob("superseded-*/*")}
    assert moved | {"notes.txt": (output / "notes.txt").read_text()} == mine
    job.train(overwrite_output_dir=True, seed=2, profile=True)
    assert len(list(output.glob("superseded-*/*"))) == 3


def test_the_probe_replaces_only_its_own_reports(job):
    (job.folder / "out").mkdir()
    (job.folder / "out" / "capacity.json").write_text("mine")
    for _ in range(2):
        assert job.launch(1, "probe", sizes=1).returncode == 0
    assert [path.read_text() for path in job.folder.glob("out/superseded-*/*")] == ["mine"]


@pytest.mark.parametrize("keys", [AUTO | {"save_total_limit": 1}, {"overwrite_output_dir": True}])
def test_what_a_user_put_into_a_checkpoint_outlives_it(job, keys):
    output = job.train()
    (output / "checkpoint-2" / "eval").mkdir()
    (output / "checkpoint-2" / "eval" / "scores.json").write_text("mine")
    averaged = weights(output / "checkpoint-6")
    (output / "checkpoint-4" / "model.safetensors").write_bytes(averaged)
    job.train(max_steps=8, **keys)
    kept = {str(path.relative_to(output)): path.read_bytes() for path in output.glob("kept/**/*.*")}
    assert kept == {
        "kept/checkpoint-2/eval/scores.json": b"mine",
        "kept/checkpoint-4/model.safetensors": averaged,
    }
    assert not list(output.glob("superseded*"))


def test_a_model_from_a_later_step_is_set_aside_and_one_from_the_past_is_replaced(job):
    output = job.train()
    later = weights(job.train(max_steps=20, save_strategy="no", **AUTO))
    assert folders_in(output) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    job.train(**AUTO)
    assert weights(output / "superseded-1") == later
    assert json.loads((output / "superseded-1" / "trainer_state.json").read_text())["global_step"] == 20
    assert weights(output) == weights(output / "checkpoint-6")


def test_a_model_without_a_record_is_never_deleted(job):
    output = job.train()
    earlier = weights(output)
    (output / ".zrun-model.json").unlink()
    job.train(overwrite_output_dir=True, seed=1)
    assert [weights(folder) for folder in output.glob("superseded-*")] == [earlier]


def test_the_frozen_record_of_a_model_is_read(job):
    output = job.train()
    shutil.copy(ROOT / "test" / "fixtures" / "zrun-model-v1.json", output / ".zrun-model.json")
    for name, stamp in json.loads((output / ".zrun-model.json").read_text())["files"].items():
        size, time = stamp.split()
        (output / name).write_bytes(bytes(int(size)))
        run(["touch", "-d", f"@{time}", name], output)
    assert not list(job.train(overwrite_output_dir=True).glob("superseded*"))


def test_the_limit_spares_the_newest_checkpoint_that_can_be_resumed(job):
    output = job.train()
    job.train(
        resume_from_checkpoint="out/checkpoint-6", max_steps=12, save_only_model=True, save_total_limit=1
    )
    assert checkpoints_in(output) == [6, 12]
    assert "resumed from out/checkpoint-6" in job.launch(max_steps=12, **AUTO).stderr


def test_the_limit_spares_the_checkpoints_of_another_job(job):
    output = job.train(max_steps=4)
    shutil.move(job.train(seed=1, output_dir="elsewhere") / "checkpoint-6", output)
    other_model = weights(output)
    job.train(seed=1, max_steps=10, save_total_limit=1, **AUTO)
    assert checkpoints_in(output) == [2, 4, 10]
    assert weights(output / "superseded-1") == other_model


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
def test_a_job_keeps_the_name_of_a_folder_that_is_moved_or_deleted(job, remove):
    with running(job, save_strategy="no", **ENDLESS) as process:
        remove(job.folder / "out")
        refused = job.launch(seed=1)
        process.terminate()
        assert process.wait(60) == 143
    assert "another job is writing to output_dir" in refused.stderr
    assert "was moved or deleted, so the run has claimed it again" in (job.folder / "log").read_text()
    assert len(checkpoints_in(job.folder / "out")) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_whose_folder_another_has_taken_saves_beside_it_and_stops(job, ranks):
    """As a job on another host could take it."""
    other = job.train(seed=1, output_dir="other")
    before = {path.relative_to(other): path.read_bytes() for path in other.rglob("*.*")}
    log = job.folder / "log"
    with running(job, ranks, save_steps=10**6, save_total_limit=1, **ENDLESS) as process:
        (job.folder / "out").rename(job.folder / "old")
        output = other.rename(job.folder / "out")
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 1
    assert {path.relative_to(output): path.read_bytes() for path in output.rglob("*.*")} == before
    [step] = checkpoints_in(job.folder / "out-displaced-1")
    wait_for(lambda: "another job has taken output_dir out" in log.read_text())
    keys = ENDLESS | AUTO | {"max_steps": step + 1, "output_dir": "out-displaced-1"}
    assert f"resumed from out-displaced-1/checkpoint-{step}" in job.launch(**keys).stderr


@pytest.mark.parametrize(
    "key", ["output_dir", "dataset_prepared_path", "resume_from_checkpoint", "base_model"]
)
def test_a_url_is_no_folder(job, key):
    result = job.launch(**{key: "s3://name:secret@bucket/run"})
    assert result.returncode == 2
    assert f"{key} is a URL (s3://)" in result.stderr
    assert "secret" not in result.stderr
    assert not list(job.folder.glob("s3*"))


def test_zckpt_takes_no_url_for_a_folder(job):
    checkpoint = job.train() / "checkpoint-2"
    for words in (["export", checkpoint, "gs://bucket/model", "--format=hf"], ["pull", "a/b", "gs://bucket"]):
        result = run([Path(ZRUN).with_name("zckpt"), *words], job.folder, env={"HF_HUB_OFFLINE": "1"})
        assert (result.returncode, "is a URL (gs://)" in result.stderr) == (2, True)
    assert not list(job.folder.glob("gs*"))
