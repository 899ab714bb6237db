"""pretraining_dataset and streaming: shards are read when they are needed, and a resume is exact."""

import json
import random
import shutil

import pytest
from harness import MODELS, TINY_LLAMA, Job, checkpoints_in, logged, random_rows, run, write_rows
from hub_harness import REPO, always
from testhub import Reply

SHARDS = 6
RESUME = {"auto_resume_from_checkpoints": True}


def write_shards(folder):
    folder.mkdir()
    for shard in range(SHARDS):
        write_rows(folder / f"part-{shard}.jsonl", random_rows(7 + shard, 100, 12, seed=shard))
    return folder


def stream_job(folder, path="set", **keys):
    defaults = {
        "base_model": MODELS / "llama",
        "datasets": [{"path": path}],
        "streaming": True,
        "streaming_shard_size": "1B",
        "sequence_len": 12,
        "micro_batch_size": 2,
        "global_batch_size": 6,
        "max_steps": 12,
        "save_steps": 1,
    }
    return Job(folder, **defaults | keys)


def weights(output):
    return (output / "model.safetensors").read_bytes()


def keep_checkpoint(whole, step, name="out"):
    return shutil.copytree(whole / f"checkpoint-{step}", whole.with_name(name) / f"checkpoint-{step}")


def cached_shards(folder):
    return list(folder.glob("last_run_prepared/stream-*/*"))


@pytest.mark.parametrize("packing", [False, True])
def test_the_bits_are_the_same_at_any_rank_count_resumed_or_not(tmp_path, packing):
    write_shards(tmp_path / "set")
    job = stream_job(tmp_path, sample_packing=packing)
    result = job.launch(output_dir="whole")
    assert "the streamed data has ended, and starts again" in result.stderr
    whole = tmp_path / "whole"
    assert len(cached_shards(tmp_path)) <= 4
    assert weights(job.train(5, output_dir="five", zero_stage=3)) == weights(whole)
    for step, ranks in ((1, 1), (4, 2), (7, 1), (10, 3), (12, 1)):
        keep_checkpoint(whole, step, f"from-{step}")
        resumed = job.train(ranks, output_dir=f"from-{step}", **RESUME)
        assert weights(resumed) == weights(whole)
        assert logged(resumed, "loss") == logged(whole, "loss")


@pytest.mark.parametrize("seed", range(3))
def test_each_epoch_trains_every_sample_once(tmp_path, seed):
    """Each sample has its own length, and a step is one sample."""
    generator = random.Random(seed)
    lengths = list(range(2, 26))
    cuts = [0, *sorted(generator.sample(range(1, 24), 4)), 24]
    (tmp_path / "set").mkdir()
    for shard in range(5):
        rows = [{"input_ids": [1] * length} for length in lengths[cuts[shard] : cuts[shard + 1]]]
        write_rows(tmp_path / "set" / f"part-{shard}.jsonl", rows)
    (tmp_path / "set" / "part-5.jsonl").touch()
    keys = {"micro_batch_size": 1, "global_batch_size": 1, "sequence_len": 32, "save_steps": 48}
    job = stream_job(tmp_path, max_steps=48, seed=seed, streaming_shard_size=f"{1 + 150 * seed}B", **keys)
    for shuffles in (True, False):
        totals = logged(job.train(output_dir=shuffles, shuffle_merged_datasets=shuffles), "tokens/total")
        seen = [after - before for before, after in zip([0, *totals], totals, strict=False)]
        assert sorted(seen[:24]) == sorted(seen[24:]) == lengths
        assert (seen[:24] != seen[24:]) == (seen[:24] != lengths) == shuffles


def test_pretraining_text_trains_as_the_same_text_does_without_streaming(tmp_path):
    rows = [{"body": f"Line {number} of the text. " * (1 + number % 5)} for number in range(40)]
    write_rows(tmp_path / "rows.jsonl", rows)
    keys = {"base_model": TINY_LLAMA, "reinit_weights": True, "sequence_len": 16, "max_steps": 3}
    keys |= {"sample_packing": True, "global_batch_size": 4}
    plain = Job(tmp_path, datasets=[{"path": "rows.jsonl", "type": "completion", "field": "body"}], **keys)
    samples, want = plain.samples(), weights(plain.train(output_dir="plain"))
    streamed = Job(tmp_path, pretraining_dataset=[{"path": "rows.jsonl", "text_column": "body"}], **keys)
    assert streamed.samples() == samples
    assert weights(streamed.train()) == want
    assert "'text' is missing" in streamed.launch(1, "preview", pretraining_dataset="rows.jsonl").stderr


def test_a_resume_notices_other_data(tmp_path):
    folder = write_shards(tmp_path / "set")
    job = stream_job(tmp_path, shuffle_merged_datasets=False)
    checkpoint = keep_checkpoint(job.train(output_dir="whole"), 3)  # It is inside part-2.

    def resume(status, **keys):
        result = job.launch(**keys)
        assert result.returncode == status, result.stderr
        return result.stderr

    lines = (folder / "part-2.jsonl").read_text().splitlines(keepends=True)
    (folder / "part-2.jsonl").write_text("".join(reversed(lines)))
    assert "now gives other samples; restore its files" in resume(2, **RESUME)
    assert "read from its start" in resume(0, resume_from_checkpoint=checkpoint, output_dir="a")
    (folder / "part-5.jsonl").unlink()
    assert "differs in datasets" in resume(2, **RESUME)
    assert "differs in datasets" in resume(2, streaming=False, **RESUME)
    assert "did not stream these files" in resume(0, resume_from_checkpoint=checkpoint, output_dir="b")


def test_shards_on_the_hub_are_fetched_when_needed_and_then_deleted(site):
    folder = write_shards(site.folder / "set")
    site.hub.create_repo(REPO, repo_type="dataset")
    site.hub.put_files(REPO, {path.name: path.read_bytes() for path in folder.iterdir()}, repo_type="dataset")
    want = weights(
        stream_job(site.folder, shuffle_merged_datasets=False, max_steps=7).train(output_dir="local")
    )
    shutil.rmtree(site.folder / "last_run_prepared")
    job = stream_job(site.folder, REPO, shuffle_merged_datasets=False, max_steps=7)

    def fetched(ranks, status=0, **keys):
        earlier = len(site.requests("resolve"))
        result = run(job.command(ranks, **keys), site.folder, env=site.environment)
        assert result.returncode == status, result.stderr
        return sorted({int(request.path[-7]) for request in site.requests("resolve")[earlier:]})

    assert fetched(3, output_dir="whole") == [0, 1, 2, 3, 4]
    assert weights(site.folder / "whole") == want
    assert sorted(path.name[-1] for path in cached_shards(site.folder)) == ["0", "4"]
    assert not list((site.folder / "home").rglob("part-*"))

    # The Hub loses a file in the middle of a run, and has it again for the restart.
    gone = always("resolve", Reply(404))
    site.hub.intercept = lambda request: gone(request) if "part-4" in request.path else None
    assert fetched(2, status=2, save_steps=100, **RESUME) == [0, 1, 2, 3, 4]
    assert checkpoints_in(site.folder / "out") == [5]
    site.hub.intercept = None
    shutil.rmtree(site.folder / "last_run_prepared")
    assert fetched(2, **RESUME) == [0, 3, 4]
    assert weights(site.folder / "out") == want


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_steps": -1}, "streamed data needs max_steps"),
        ({"val_set_size": 0.1}, "name validation data in test_datasets"),
        ({"pretraining_dataset": "set"}, "set datasets or pretraining_dataset, not both"),
        (
            {"datasets": json.dumps([{"path": "set", "split": "train[:5]"}])},
            "cannot have a slice or 'shards'",
        ),
        ({"datasets": "", "pretraining_dataset": "[{path: set, skip: 5}]"}, "skip is not supported"),
        (
            {"datasets": "", "pretraining_dataset": "set", "sample_packing": 1, "pretrain_multipack_attn": 0},
            "attention never crosses packed samples",
        ),
    ],
)
def test_refusals_name_the_way_out(tmp_path, keys, message):
    write_shards(tmp_path / "set")
    result = stream_job(tmp_path).launch(**keys)
    assert result.returncode == 2
    assert message in result.stderr
