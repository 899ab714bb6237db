"""Several hosts that each have a real mount of output_dir."""

import contextlib
import shutil
from pathlib import Path

import pytest
from fuse_mount import CachingMount, ObjectMount
from harness import MPIRUN, TINY_LLAMA, ZRUN, Job, random_rows, run, running, write_rows


@pytest.fixture
def job(tmp_path):
    (tmp_path / "server").mkdir()
    return Job(
        tmp_path,
        base_model=TINY_LLAMA,
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(20, 100, 12))}],
        dataset_prepared_path=tmp_path / "cache",
        sequence_len=12,
        global_batch_size=3,
        max_steps=4,
        save_steps=2,
        output_dir="shared/out",
    )


@contextlib.contextmanager
def hosts(job, count, kind, *options):
    with contextlib.ExitStack() as mounts:
        folders = [job.folder / f"host-{number}" for number in range(count)]
        for folder in folders:
            mounts.enter_context(kind(job.folder / "server", folder / "shared", *options))
            shutil.copy(job.folder / "train.cfg", folder)
        yield [Job(folder) for folder in folders]


def launch_on(ranks, **overrides):
    parts = [[":", "-np", "1", "--wdir", host.folder, *host.command(1, **overrides)] for host in ranks]
    words = [word for part in parts for word in part]
    return run([MPIRUN, *words[1:]], ranks[0].folder)


def test_hosts_that_cache_names_write_whole_checkpoints_and_a_whole_model(job):
    want = (
        job.train(output_dir="alone", max_steps=6, lr_scheduler="constant") / "model.safetensors"
    ).read_bytes()
    output = job.folder / "server" / "out"
    with hosts(job, 3, CachingMount) as ranks:
        for steps in (4, 6):
            keys = {"auto_resume_from_checkpoints": True, "lr_scheduler": "constant", "save_total_limit": 2}
            result = launch_on(ranks, max_steps=steps, **keys)
            assert result.returncode == 0, result.stderr
            assert "failed" not in result.stderr
            model = (output / "model.safetensors").read_bytes()
            assert model == (output / f"checkpoint-{steps}" / "model.safetensors").read_bytes()
        assert (ranks[0].folder / "shared/out/model.safetensors").read_bytes() == model == want
    assert sorted(path.name for path in output.iterdir() if path.is_dir()) == ["checkpoint-4", "checkpoint-6"]
    assert run([Path(ZRUN).with_name("zckpt"), "verify", output / "checkpoint-6"], job.folder).returncode == 0


def test_mounts_that_store_whole_files_are_refused_for_two_hosts_and_serve_one(job):
    want = (job.train(output_dir="alone") / "model.safetensors").read_bytes()
    with hosts(job, 2, ObjectMount) as (first, second):
        refused = launch_on([first, second])
        assert refused.returncode == 2
        assert "loses data when several hosts write parts of one file" in refused.stderr
        assert "step 1" not in refused.stderr
        first.train(2)
    assert (job.folder / "server/out/model.safetensors").read_bytes() == want


@pytest.mark.parametrize("locks", [True, False], ids=["flock stays on its host", "no flock"])
def test_a_job_on_another_host_is_refused(job, locks):
    with hosts(job, 2, CachingMount, locks) as (first, second):
        with running(first, max_steps=10**6, save_strategy="no") as process:
            for host in (second, first, second):
                refused = host.launch()
                assert refused.returncode == 2
                assert "another job is writing to output_dir" in refused.stderr
            process.terminate()
            assert process.wait(60) == 143
        [checkpoint] = (job.folder / "server" / "out").iterdir()
        second.train(auto_resume_from_checkpoints=True, max_steps=int(checkpoint.name.split("-")[1]) + 1)
