"""The best model and early stopping, with real zrun against a test hub."""

import hashlib
import shutil

import pytest
from harness import run
from hub_harness import REPO
from overfitting import LORA, overfitting_job, state_of, weights_of


def train(site, job, **overrides):
    result = run(job.command(1, **overrides), site.folder, env=site.environment)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("keys", [{"hub_total_limit": 1}, LORA | {"hub_strategy": "checkpoint"}], ids=str)
def test_the_hub_gets_the_best_model_and_what_another_machine_needs_to_resume(site, keys):
    job = overfitting_job(
        site.folder,
        hub_model_id=REPO,
        early_stopping_patience=3,
        save_steps=100,
        auto_resume_from_checkpoints=True,
        max_unsaved_minutes=0,
        **keys,
    )
    out = site.folder / "out"
    train(site, job)
    state = state_of(out)
    best, last = state["best_model_checkpoint"], f"checkpoint-{state['global_step']}"
    weights = weights_of(out / best)
    assert weights != weights_of(out / last)
    assert str(site.folder) not in (out / "trainer_state.json").read_text()
    assert f"| Weights of step | {state['best_global_step']} |" in (out / "README.md").read_text()

    def assert_published():
        files = site.hub.files(REPO)
        assert {path.split("/")[0] for path in files if "/" in path} == {best, last}
        [name] = [path.name for path in out.glob("*model.safetensors")]
        assert files[name] == hashlib.sha256(weights).hexdigest()

    assert_published()
    shutil.rmtree(out)
    assert "tokens/s" not in train(site, job)
    assert weights_of(out) == weights
    assert_published()

    resumed = {"resume_from_checkpoint": f"hf://{REPO}", "hub_model_id": "false", "output_dir": "new"}
    train(site, job, auto_resume_from_checkpoints=False, **resumed)
    assert weights_of(site.folder / "new") == weights
