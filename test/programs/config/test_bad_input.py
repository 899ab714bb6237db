"""Bad input gives one clear message from one rank, before step 1, with exit status 2."""

import fcntl
import json
import os
import shutil

import pytest
from harness import MODELS, PROSE, ROOT, TINY_LLAMA, ZRUN, Job, random_rows, run, write_rows

RANKS = 3


@pytest.fixture
def job(tmp_path):
    shutil.copytree(MODELS / "llama", tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", random_rows(6, 101, 12))
    (tmp_path / "train.cfg").write_text(
        "base_model: model\nlearning_rate: 1e-3\noutput_dir: out\ndatasets:\n  - path: rows.jsonl\n"
    )
    return Job(tmp_path)


def assert_refused(result, *words):
    assert result.returncode == 2, result.stderr
    assert result.stderr.count("zrun: error:") == 1, result.stderr
    assert "tokens/s" not in result.stderr
    for word in words:
        assert word in result.stderr.partition("zrun: error:")[2]


def append(path, text):
    path.write_text(path.read_text() + text)


def change_model(job, **changes):
    path = job.folder / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("train.cfg", "sequence_length: 8", ["train.cfg:6", "did you mean 'sequence_len'"]),
        ("train.cfg", "max_steps = 8", ["train.cfg:6", "max_steps: 8"]),
        ("train.cfg", "max_steps: many", ["train.cfg:6", "whole number", "'many'"]),
        ("train.cfg", "gptq: true", ["gptq is not supported"]),
        ("train.cfg", "device: cuda", ["device is cuda, but", "device: cpu"]),
        ("train.cfg", "sequence_len: 2", ["6 rows dropped", "raise sequence_len"]),
        ("train.cfg", "val_set_size: 6", ["val_set_size"]),
        ("train.cfg", "resume_from_checkpoint: model", ["has no manifest.pb"]),
        ("train.cfg", "  - path: gone.jsonl", ["gone.jsonl", "matches no file"]),
        ("train.cfg", "    type: completion", ["tokenizer.json is missing"]),
        ("rows.jsonl", '{"input_ids": [1, 2', ["rows.jsonl:7", "truncated"]),
        ("rows.jsonl", "{'input_ids': [1, 2]}", ["rows.jsonl:7", "invalid JSON at column 2"]),
        ("rows.jsonl", '{"input_ids": [1, 101], "labels": [1, 2]}', ["rows.jsonl:7", "101", "vocabulary"]),
    ],
)
def test_a_bad_line(job, name, line, words):
    append(job.folder / name, line + "\n")
    assert_refused(job.launch(RANKS), *words)


@pytest.mark.parametrize("name", ["train.cfg", "rows.jsonl", "model/config.json", "model/model.safetensors"])
def test_a_missing_file(job, name):
    (job.folder / name).unlink()
    assert_refused(job.launch(RANKS), name.split("/")[-1])


@pytest.mark.parametrize("name", ["rows.jsonl", "model/config.json", "model/model.safetensors"])
def test_a_truncated_file(job, name):
    os.truncate(job.folder / name, (job.folder / name).stat().st_size - 20)
    assert_refused(job.launch(RANKS), name, "truncated")


def test_a_pipe_in_place_of_a_file(job):
    (job.folder / "rows.jsonl").unlink()
    os.mkfifo(job.folder / "rows.jsonl")
    assert_refused(job.launch(RANKS), "rows.jsonl is a pipe")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mixtral"}, ["'mixtral' is not supported"]),
        ({"intermediate_size": 80}, ["gate_proj", "[72, 64]", "[80, 64]"]),
        ({"num_hidden_layers": 3}, ["lack model.layers.2"]),
        ({"num_hidden_layers": 1}, ["model.layers.1", "no place"]),
        ({"transformers_weights": "other.safetensors"}, ["transformers_weights"]),
    ],
)
def test_a_model_that_is_not_what_its_config_says(job, change, words):
    change_model(job, **change)
    assert_refused(job.launch(RANKS), *words)


def test_a_tokenizer_with_more_tokens_than_the_model(job):
    shutil.copy(TINY_LLAMA / "tokenizer.json", job.folder / "model")
    assert_refused(
        job.launch(RANKS, datasets=f"[{{path: {PROSE}, type: completion}}]"), "LICENSE", "vocabulary"
    )


def test_damage_that_only_one_rank_reads(job):
    checkpoint = job.train(RANKS) / "checkpoint-2"
    shard = checkpoint / "bf16_zero_pp_rank_2_optim_states.safetensors"
    contents = bytearray(shard.read_bytes())
    contents[-1] ^= 1
    shard.write_bytes(contents)
    assert_refused(job.launch(RANKS, resume_from_checkpoint=checkpoint), "rank 2", shard.name, "damaged")
    shard.write_bytes(contents[:-1])
    assert_refused(job.launch(RANKS, resume_from_checkpoint=checkpoint), shard.name, "truncated")


def test_a_checkpoint_of_another_model(job):
    other = ROOT / "test" / "fixtures" / "checkpoint-v1" / "bf16"
    assert_refused(job.launch(RANKS, resume_from_checkpoint=other), "another model")


def test_earlier_results_are_kept_unless_overwriting_is_asked_for_and_the_run_can_start(job):
    output = job.train()
    assert_refused(
        job.launch(RANKS), "--resume_from_checkpoint=out/checkpoint-6", "--overwrite_output_dir=true"
    )
    assert_refused(job.launch(overwrite_output_dir=True, base_model="gone"), "gone")
    assert_refused(job.launch(overwrite_output_dir=True, base_model="out/checkpoint-6"), "holds base_model")
    assert [path.name for path in output.glob("checkpoint-*")] == ["checkpoint-6"]
    job.train(overwrite_output_dir=True, max_steps=1)
    assert [path.name for path in output.glob("checkpoint-*")] == ["checkpoint-1"]


def test_an_output_folder_that_cannot_be_used(job):
    assert_refused(job.launch(RANKS, output_dir="rows.jsonl/out"), "output_dir")
    (job.folder / "out").mkdir()
    with (job.folder / "out" / ".zrun-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert_refused(job.launch(RANKS), "another job")
    (job.folder / "out" / "config.json").write_text("{}")
    assert_refused(job.launch(), "already holds config.json")


@pytest.mark.parametrize("key", ["save_steps", "learning_rate", "zero_stage"])
def test_ranks_with_different_configs(job, key):
    result = run([*job.command(2), ":", "-np", "1", *job.command(1, **{key: 1})], job.folder)
    assert_refused(result, "rank 2", f"differs from rank 0 in {key}")


def test_ranks_that_do_not_share_their_files(job, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("other_host")
    shutil.copytree(job.folder, elsewhere, dirs_exist_ok=True)
    append(elsewhere / "rows.jsonl", '{"input_ids": [1, 2], "labels": [1, 2]}\n')

    def launch(**overrides):
        return run(
            [
                *job.command(2, **overrides),
                ":",
                "-np",
                "1",
                "--wdir",
                elsewhere,
                *job.command(1, **overrides),
            ],
            job.folder,
        )

    assert_refused(launch(), "rank 2", "does not see output_dir")
    assert_refused(launch(output_dir=job.folder / "out"), "rank 2", "datasets")


def test_wrong_usage(job):
    assert_refused(run([ZRUN], job.folder), "no config file")
    assert_refused(run([*job.command(RANKS), "--max_steps"], job.folder), "needs a value")
    assert_refused(job.launch(RANKS, max_step=3), "--max_step", "did you mean 'max_steps'")


def test_a_launcher_without_mpi_does_not_train_many_times_over(job):
    result = run(job.command(1), job.folder, env=os.environ | {"RANK": "0", "WORLD_SIZE": "2"})
    assert_refused(result, "torchrun started 2 processes")
