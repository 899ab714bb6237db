"""Exit status 0 means a good model."""

from pathlib import Path

import pytest
from harness import ZRUN, checkpoints_in, logged, run, small_job


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path, auto_resume_from_checkpoints=True, lr_scheduler="constant")


def fails_twice(job, ranks=1, **keys):
    first, again = job.launch(ranks, **keys), job.launch(**keys)
    assert (first.returncode, again.returncode) == (1, 1), first.stderr + again.stderr
    assert not (job.folder / "out" / "config.json").exists()
    return first.stderr, again.stderr


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"learning_rate": 1e39, "max_steps": 1}, "is not finite"),
        ({"learning_rate": 1e39, "max_steps": 2}, "is not finite"),
        ({"learning_rate": 1e36, "max_steps": 1}, "so large that it overflows"),
        ({"learning_rate": 1e39, "max_steps": 7}, "every step from 2 on"),
        ({"learning_rate": 1e39, "max_steps": 100}, "every step from 2 on"),
    ],
)
@pytest.mark.parametrize("saving", [{}, {"save_strategy": "no"}])
def test_a_run_that_has_diverged_writes_no_model_however_often_it_is_started(job, keys, cause, saving):
    for said in fails_twice(job, 2, **keys, **saving):
        assert "the run has diverged" in said
        assert cause in said


def test_neither_another_rate_nor_an_export_makes_a_model_of_a_diverged_run(job):
    fails_twice(job, learning_rate=1e39, max_steps=1)
    assert job.launch(resume_from_checkpoint="out/checkpoint-1", max_steps=1).returncode == 2
    result = run(
        [Path(ZRUN).with_name("zckpt"), "export", "out/checkpoint-1", "copy", "--format", "hf"], job.folder
    )
    assert (result.returncode, "not finite" in result.stderr) == (2, True)
    assert not list(job.folder.glob("[oc]*/model.safetensors"))


def test_the_last_update_is_checked_before_the_sound_checkpoints_go(job):
    output = job.train(max_steps=2)
    keys = {"learning_rate": 1e39, "max_steps": 3, "save_total_limit": 1}
    assert job.launch(resume_from_checkpoint="out/checkpoint-2", **keys).returncode == 1
    assert 2 in checkpoints_in(output)


def test_the_loss_watchdog_stops_a_run_and_keeps_its_sound_checkpoint(job):
    wild = {"learning_rate": 5, "max_steps": 12, "save_steps": 1, "save_total_limit": 1}
    losses = logged(job.train(output_dir="unwatched", **wild), "loss")
    assert [loss > 10 for loss in losses[:5]] == [False, True, True, True, True]

    first, again = fails_twice(job, 2, loss_watchdog_threshold=10, **wild)
    assert "above loss_watchdog_threshold (10) in 3 steps up to step 4" in first
    assert "tokens/s" not in again
    assert checkpoints_in(job.folder / "out") == [1, 2, 3, 4]
    assert logged(job.train(loss_watchdog_threshold=1e9, **wild), "loss") == losses

    patient = job.launch(loss_watchdog_threshold=10, loss_watchdog_patience=4, output_dir="patient", **wild)
    assert "in 4 steps up to step 5" in patient.stderr


def test_the_watchdog_counts_across_a_resume(job):
    job.train(loss_watchdog_threshold=1, max_steps=2)
    assert "in 3 steps up to step 3" in job.launch(loss_watchdog_threshold=1).stderr


def test_save_first_step(job):
    assert checkpoints_in(job.train(2, save_first_step=True)) == [1, 2, 4, 6]


@pytest.mark.parametrize(
    ("key", "refused", "accepted"),
    [
        ("model_type", "AutoModelForSequenceClassification", "LlamaForCausalLM"),
        ("attn_implementation", "s2", "flash_attention_2"),
        ("save_safetensors", False, True),
        ("wandb_log_model", "checkpoint", ""),
        ("hf_mlflow_log_artifacts", True, False),
        ("peft_init_lora_weights", False, True),
        ("peft_autocast_adapter_dtype", False, True),
        ("shuffle_before_merging_datasets", True, False),
    ],
)
def test_a_key_is_ignored_only_with_values_that_change_nothing(job, key, refused, accepted):
    result = job.launch(1, "plan", shuffle_merged_datasets=False, **{key: refused})
    assert (result.returncode, key in result.stderr) == (2, True)
    assert job.launch(1, "plan", shuffle_merged_datasets=False, **{key: accepted}).returncode == 0
