import json
import shutil

import numpy as np
import pytest
from harness import ROOT, Job, logged, read_state, read_tensors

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
    assert "warning" not in result.stderr
    want = json.loads((FROZEN / "expected.json").read_text())[saved_state]
    assert logged(frozen.folder / "out", "tokens/total") == want["tokens/total"]
    assert logged(frozen.folder / "out", "loss") == pytest.approx(want["loss"], rel=3e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"val_set_size": 1}, "the data"), ({"seed": 1}, "seed"), ({"micro_batch_size": 2}, "micro_batch_size")],
)
def test_a_change_that_alters_the_result_is_named(frozen, change, named):
    result = frozen.launch(resume_from_checkpoint="bf16", **change)
    assert result.returncode == 0
    assert f"warning: {named}" in result.stderr


def test_a_run_that_ended_in_its_last_checkpoint_only_writes_the_model(frozen):
    output = frozen.train(resume_from_checkpoint="bf16", max_steps=2)
    assert (output / "model.safetensors").read_bytes() == (FROZEN / "bf16" / "model.safetensors").read_bytes()


def test_resuming_from_an_older_checkpoint_never_removes_the_one_just_written(frozen):
    output = frozen.train(save_steps=1)
    result = frozen.launch(
        resume_from_checkpoint=output / "checkpoint-1", max_steps=3, save_steps=1, save_total_limit=1
    )
    assert result.returncode == 0
    assert sorted(path.name for path in output.glob("checkpoint-*")) == [
        f"checkpoint-{step}" for step in (3, 4, 5, 6)
    ]
