"""Which run a checkpoint belongs to, and which model an adapter does."""

import hashlib
import json
import shutil
import signal

import numpy as np
import pytest
from harness import (
    MODELS,
    MPIRUN,
    ROOT,
    Job,
    checkpoints_in,
    random_rows,
    read_tensors,
    run,
    running,
    write_rows,
)
from safetensors.numpy import save_file

LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_modules": "[q_proj, v_proj]"}


def edited_model(folder, edit):
    shutil.copytree(MODELS / "llama", folder)
    weights = {name: values.copy() for name, values in read_tensors(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def change_last_value(weights):
    weights["lm_head.weight"][-1, -1] += 1


@pytest.fixture
def job(tmp_path):
    shutil.copytree(MODELS / "llama", tmp_path / "base")
    edited_model(tmp_path / "other", change_last_value)
    write_rows(tmp_path / "other.jsonl", random_rows(20, 100, 12, seed=1))
    return Job(
        tmp_path,
        base_model="base",
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(20, 100, 12))}],
        sequence_len=12,
        global_batch_size=4,
        max_steps=2,
        auto_resume_from_checkpoints=True,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(result):
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("keys", "change", "difference"),
    [
        ({}, {"base_model": "other"}, "base_model's weights"),
        ({}, {"reinit_weights": True}, "base_model's weights"),
        ({}, {"datasets": "[{path: other.jsonl}]"}, "datasets"),
        ({}, {"learning_rate": 1e-4}, "learning_rate (0.001 then, 0.0001 now)"),
        ({}, {"seed": 1}, "seed (42 then, 1 now)"),
        ({}, {"warmup_steps": 3}, "the warm-up (the default then, 3 steps now)"),
        ({"sample_packing": True}, {"micro_batch_size": 2}, "micro_batch_size (1 then, 2 now)"),
        (LORA, {"lora_dropout": 0.1}, "lora_dropout (0 then, 0.1 now)"),
    ],
)
def test_an_automatic_resume_refuses_another_run_and_both_ways_out_work(job, keys, change, difference):
    before = contents(job.train(**keys))
    keys = keys | change | {"max_steps": 4}
    said = refusal(job.launch(**keys))
    assert f"out/checkpoint-2 belongs to another run, which differs in {difference};" in said
    assert "choose another output_dir" in said
    assert "--resume_from_checkpoint=out/checkpoint-2" in said
    assert contents(job.folder / "out") == before
    job.train(**keys, output_dir="new")
    assert checkpoints_in(job.train(**keys, resume_from_checkpoint="out/checkpoint-2")) == [2, 4]
    assert "nothing is left to train" in job.launch(**keys).stderr


def test_an_automatic_resume_allows_more_steps_other_ranks_and_less_memory(job):
    job.train(warmup_ratio=0.5)
    (job.folder / "base").rename(job.folder / "moved")
    changes = {"zero_stage": 3, "optimizer_state": "int8", "gradient_dtype": "bf16", "micro_batch_size": 2}
    changes |= {"gradient_checkpointing": True, "offload_optimizer": True, "global_batch_size": 8}
    result = job.launch(2, base_model="moved", warmup_ratio=0.5, max_steps=12, **changes)
    assert result.returncode == 0, result.stderr
    assert "resumed from out/checkpoint-2" in result.stderr


def test_a_named_checkpoint_with_other_data_begins_a_run_that_spares_its_parent(job):
    first = (job.train() / "model.safetensors").read_bytes()
    keys = {
        "resume_from_checkpoint": "out/checkpoint-2",
        "datasets": "[{path: other.jsonl}]",
        "save_total_limit": 1,
    }
    assert "nothing would be trained with the new datasets" in refusal(job.launch(**keys))
    assert checkpoints_in(job.train(**keys, max_steps=4)) == [2, 4]
    assert (job.folder / "out" / "superseded-1" / "model.safetensors").read_bytes() == first


def test_a_restart_does_not_go_back_to_the_named_checkpoint_or_lose_a_later_model(job):
    job.train()
    later = (job.train(max_steps=3, save_strategy="no") / "model.safetensors").read_bytes()
    keys = {"resume_from_checkpoint": "out/checkpoint-2", "save_steps": 10**6}
    with running(job, **keys, max_steps=10**6, logging_steps=2) as process:
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    newest = checkpoints_in(job.folder / "out")[-1]
    assert f"resumed from out/checkpoint-{newest}" in job.launch(2, **keys, max_steps=newest + 1).stderr
    assert (job.folder / "out" / "superseded-1" / "model.safetensors").read_bytes() == later


def test_a_merge_refuses_the_adapter_that_an_unfinished_run_began_with(job):
    job.train(**LORA, output_dir="first")
    job = Job(
        job.folder,
        base_model="base",
        datasets=[{"path": "rows.jsonl"}],
        lora_model_dir="first",
        adapter="lora",
    )
    with running(job, max_steps=10**6) as process:
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    assert "the run in out has not finished" in refusal(job.launch(1, "merge"))
    assert job.launch(1, "merge", lora_model_dir="first").returncode == 0


def test_a_run_remembers_its_base_through_a_resume_without_its_weights(job):
    job.train()
    (job.folder / "base" / "model.safetensors").unlink()
    job.train(max_steps=4)
    assert "differs in base_model's weights" in refusal(job.launch(base_model="other", max_steps=6))


@pytest.mark.parametrize("fixture", ["checkpoint-v1/bf16", "checkpoint-v1-lora/checkpoint"])
def test_a_released_checkpoint_resumes_automatically(tmp_path, fixture):
    source = ROOT / "test" / "fixtures" / fixture
    shutil.copytree(source.parent, tmp_path / "job")
    keys = {"base_model": MODELS / "qwen2"} if "lora" in fixture else {}
    step = json.loads((source / "trainer_state.json").read_text())["global_step"]
    shutil.copytree(source, tmp_path / "job" / "out" / f"checkpoint-{step}")
    result = Job(tmp_path / "job").launch(auto_resume_from_checkpoints=True, output_dir="out", **keys)
    assert result.returncode == 0, result.stderr
    assert f"resumed from out/checkpoint-{step}" in result.stderr


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"lora_alpha": 64}, "lora_alpha (8 then, 64 now)"),
        ({"peft_use_rslora": True}, "lora_alpha (8 then, 16 now)"),
        ({"base_model": "other", "allow_other_base": True}, "base_model's weights"),
        ({"lora_r": 8}, "does not fit this run"),
        ({"lora_target_linear": True}, "does not fit this run"),
    ],
)
def test_not_even_a_named_checkpoint_may_change_what_an_adapter_means(job, change, said):
    job.train(**LORA)
    assert said in refusal(
        job.launch(**LORA | change, resume_from_checkpoint="out/checkpoint-2", max_steps=4)
    )


def test_keys_that_contradict_lora_model_dir_are_errors(job):
    job.train(**LORA, output_dir="first")
    for change, said in [
        ({"lora_r": 8}, "has lora_r 4, not 8"),
        ({"lora_alpha": 16}, "has lora_alpha 8, not 16"),
        ({"peft_use_rslora": True}, "has peft_use_rslora false, not true"),
        ({"lora_target_linear": True}, "other modules than lora_target_linear names: q_proj, v_proj"),
        ({"lora_target_modules": "[q_proj]"}, "other modules than lora_target_modules names"),
        ({"base_model": "other"}, "was trained on other weights"),
    ]:
        assert said in refusal(job.launch(**LORA | change, lora_model_dir="first"))
    job.train(**LORA, lora_model_dir="first")
    job.train(
        adapter="lora", lora_model_dir="first", base_model="other", allow_other_base=True, output_dir="b"
    )
    assert "differs in lora_model_dir" in refusal(job.launch(adapter="lora", lora_model_dir="b", max_steps=4))


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_hosts_whose_copies_differ_in_one_value_are_refused(job, keys):
    def launch(second_model):
        command = job.command(1, **keys)
        second = job.command(1, **keys, base_model=second_model)
        return run([MPIRUN, "-np", "2", *command, ":", "-np", "2", *second], job.folder)

    said = refusal(launch("other"))
    assert "rank 2 on" in said
    assert "its base_model differs from rank 0's, in 'lm_head.weight'" in said
    assert launch(MODELS / "llama").returncode == 0


def test_weights_that_are_not_finite_are_refused_before_step_1(job):
    def spoil(weights):
        weights["model.embed_tokens.weight"][-1, -1] = np.inf

    said = refusal(job.launch(2, base_model=edited_model(job.folder / "spoiled", spoil)))
    assert "'model.embed_tokens.weight' in base_model has values that are not finite" in said


def test_the_record_of_the_base_is_as_the_manual_specifies_and_as_it_was(job):
    digest = hashlib.sha256()
    for _, values in sorted(read_tensors(MODELS / "llama" / "model.safetensors").items()):
        bits = values.view("<u4")
        digest.update(hashlib.sha256(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")).digest())
    record = (job.train(3, **LORA) / "zrun-base.txt").read_text()
    assert record == f"2 {digest.hexdigest()}\n"
    assert record == (ROOT / "test" / "fixtures" / "zrun-base-v2.txt").read_text()


def test_a_merge_refuses_another_base_unless_it_is_meant_or_not_recorded(job):
    output = job.train(**LORA)
    assert "add --allow_other_base=true" in refusal(job.launch(1, "merge", base_model="other"))
    assert not (output / "merged").exists()
    assert job.launch(1, "merge", base_model="other", allow_other_base=True).returncode == 0
    (output / "zrun-base.txt").write_text("3 of a later release")
    assert "upgrade zrun" in refusal(job.launch(1, "merge", overwrite_output_dir=True))
    (output / "zrun-base.txt").unlink()
    assert job.launch(1, "merge", overwrite_output_dir=True).returncode == 0
    assert not list((output / "merged").glob("superseded*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_merge_refuses_an_adapter_that_an_unfinished_run_has_superseded(job, number):
    output = job.train(**LORA)
    with running(job, **LORA, max_steps=10**6, save_steps=10**6) as process:
        process.send_signal(number)
        process.wait(60)
    newest = checkpoints_in(output)[-1]
    said = refusal(job.launch(1, "merge"))
    assert f"merge its newest checkpoint with --lora_model_dir=out/checkpoint-{newest}" in said
    if number == signal.SIGTERM:
        (output / ".zrun-training").unlink()  # As a released version leaves the folder.
        assert "has not finished" in refusal(job.launch(1, "merge"))
    job.train(**LORA, max_steps=newest + 1)
    assert job.launch(1, "merge").returncode == 0
