import json
import shutil

import numpy as np
import pytest
from harness import ROOT, Job, checkpoints_in, logged, read_state, read_tensors

FROZEN = ROOT / "test" / "fixtures" / "checkpoint-v1"


@pytest.fixture
def frozen(tmp_path):
    """A copy of the frozen checkpoints, with the job that wrote them."""
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    return Job(tmp_path)


@pytest.mark.parametrize("state", ["bf16", "fp32"])
def test_a_version_1_checkpoint_opens_whole(frozen, state):
    """Saving again after a step at rate 0 with betas of almost 1 shows every value that was loaded."""
    almost_one = 1 - 1e-12
    output = frozen.train(
        2,
        optimizer_state=state,
        resume_from_checkpoint=state,
        max_steps=3,
        learning_rate=0,
        adam_beta1=almost_one,
        adam_beta2=almost_one,
    )
    saved = read_state(FROZEN / state) | read_tensors(FROZEN / state / "model.safetensors")
    loaded = read_state(output / "checkpoint-3") | read_tensors(output / "model.safetensors")
    assert saved.keys() == loaded.keys()
    for name, values in saved.items():
        np.testing.assert_allclose(loaded[name], values, rtol=1e-6, atol=1e-11)


@pytest.mark.parametrize("resumed_state", ["bf16", "fp32"])
@pytest.mark.parametrize("saved_state", ["bf16", "fp32"])
def test_a_version_1_checkpoint_goes_on_as_its_run_did(frozen, saved_state, resumed_state):
    result = frozen.launch(optimizer_state=resumed_state, resume_from_checkpoint=saved_state, zero_stage=0)
    assert result.returncode == 0
    assert ("warning" in result.stderr) == (saved_state != resumed_state)
    want = json.loads((FROZEN / "expected.json").read_text())[saved_state]
    assert logged(frozen.folder / "out", "tokens/total") == want["tokens/total"]
    assert logged(frozen.folder / "out", "loss") == pytest.approx(want["loss"], rel=3e-3)


@pytest.mark.parametrize("key", ["val_set_size", "seed", "micro_batch_size", "weight_decay", "learning_rate"])
def test_a_change_that_alters_the_result_is_named(frozen, key):
    result = frozen.launch(resume_from_checkpoint="bf16", **{key: 2})
    assert result.returncode == 0
    assert f"warning: {key} changed" in result.stderr


def test_a_model_with_the_same_shapes_and_other_arithmetic_is_refused(frozen):
    config = frozen.folder / "model" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 4, "rope_theta": 5})
    )
    result = frozen.launch(resume_from_checkpoint="bf16")
    assert result.returncode == 2
    assert "differ in head_dim, rope_theta" in result.stderr


def test_a_lost_log_does_not_cost_the_checkpoint(frozen):
    (frozen.folder / "bf16" / "trainer_state.json").unlink()
    assert logged(frozen.train(resume_from_checkpoint="bf16"), "step") == [3, 4, 5, 6]


def test_a_run_that_ended_in_its_last_checkpoint_only_writes_the_model(frozen):
    output = frozen.train(resume_from_checkpoint="bf16", max_steps=2)
    assert (output / "model.safetensors").read_bytes() == (FROZEN / "bf16" / "model.safetensors").read_bytes()


def test_resuming_from_an_older_checkpoint_sets_the_later_ones_aside(frozen):
    output = frozen.train()
    frozen.train(
        resume_from_checkpoint=output / "checkpoint-2", max_steps=4, save_steps=1, save_total_limit=2
    )
    assert checkpoints_in(output) == [3, 4]
    assert checkpoints_in(output / "superseded-1") == [4, 6]


def test_a_checkpoint_that_was_moved_and_linked_back_resumes_in_place(frozen):
    (frozen.folder / "out").mkdir()
    (frozen.folder / "out" / "checkpoint-2").symlink_to("../bf16")
    assert checkpoints_in(frozen.train(resume_from_checkpoint="out/checkpoint-2", save_total_limit=1)) == [6]
    assert (frozen.folder / "bf16" / "manifest.pb").exists()


def test_overwriting_deletes_only_zruns_checkpoints_and_only_once_the_run_has_succeeded(frozen):
    output = frozen.train()
    assert frozen.launch(overwrite_output_dir=True, learning_rate=1e39, save_steps=3).returncode == 1
    assert checkpoints_in(output / "superseded-1") == [2, 4, 6]

    (output / "checkpoint-500").mkdir()
    frozen.train(overwrite_output_dir=True, max_steps=1)
    assert checkpoints_in(output) == [1]
    assert checkpoints_in(output / "superseded-2") == [500]


@pytest.mark.parametrize("max_steps", [10, 10**9])
def test_a_diverged_run_stops_and_keeps_the_last_good_checkpoint_and_model(frozen, max_steps):
    output = frozen.train()
    model = (output / "model.safetensors").read_bytes()
    result = frozen.launch(
        2,
        resume_from_checkpoint=output / "checkpoint-6",
        learning_rate=1e39,
        max_steps=max_steps,
        save_steps=1,
        save_total_limit=1,
    )
    assert result.returncode == 1
    assert "every step from 8 on" in result.stderr
    assert checkpoints_in(output)[-2:] == [6, 7]
    assert (output / "model.safetensors").read_bytes() == model
