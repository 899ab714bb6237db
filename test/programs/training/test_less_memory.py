"""int8 state and bf16 gradients train as fp32 does, and pass through checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from golden import Golden
from harness import PROSE, ROOT, TINY_LLAMA, ZRUN, Job, logged, read_state, read_tensors, run

FIXTURES = ROOT / "test" / "fixtures"
FROZEN = FIXTURES / "checkpoint-v2"


def test_the_loss_on_real_text_ends_within_two_percent(tmp_path):
    job = Job(
        tmp_path,
        base_model=TINY_LLAMA,
        reinit_weights=True,
        datasets=[{"path": PROSE, "type": "completion"}],
        sequence_len=32,
        micro_batch_size=2,
        global_batch_size=4,
        max_steps=150,
        learning_rate=5e-4,
        warmup_steps=20,
        val_set_size=0.15,
        save_strategy="no",
    )
    wide = logged(job.train(optimizer_state="fp32", output_dir="wide"), "eval_loss")
    narrow = logged(job.train(optimizer="paged_adamw_8bit", gradient_dtype="bf16"), "eval_loss")
    assert wide[-1] < 0.8 * wide[0]
    assert narrow[-1] == pytest.approx(wide[-1], rel=0.02)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_every_stage_follows_the_golden_curve(tmp_path, stage):
    golden = Golden(tmp_path, "llama-tied")
    offload = {"offload_optimizer": True, "activation_offloading": True, "zero_stage": stage}
    golden.check(3, **offload, output_dir="offloaded")
    rounded = golden.job.train(3, gradient_dtype="bf16", max_steps=1, output_dir="rounded", **offload)
    assert 1e-4 < max(golden.gradient_errors(rounded)) < 2e-2
    output = golden.job.train(3, optimizer_state="int8", **offload)
    assert logged(output, "loss")[:10] == pytest.approx(golden.figures["training"]["losses"], rel=5e-3)


@pytest.fixture
def frozen(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FROZEN / "int8", tmp_path / "int8")
    return Job(tmp_path)


def zckpt(job, *words):
    result = run([Path(ZRUN).with_name("zckpt"), *words], job.folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_version_2_checkpoint_opens_whole(frozen):
    assert json.loads(zckpt(frozen, "inspect", "int8", "--json"))["optimizer_state"] == "int8"
    zckpt(frozen, "verify", "int8")
    zckpt(frozen, "export", "int8", "ds", "--format", "deepspeed", "--ranks", "7")  # Cuts through blocks.
    for source in ("int8", "ds"):
        zckpt(frozen, "export", source, f"{source}-state", "--format", "state")
        exported = read_tensors(frozen.folder / f"{source}-state" / "state.safetensors")
        saved = read_state(FROZEN / "int8")
        assert len(exported) == 3 * len(saved) // 2
        for name, values in saved.items():
            assert np.count_nonzero(values) > 0
            np.testing.assert_array_equal(exported[name].ravel(), values[: exported[name].size])


@pytest.mark.parametrize(("saved", "resumed"), [("int8", "int8"), ("int8", "fp32"), ("fp32", "int8")])
def test_a_version_2_checkpoint_goes_on_as_its_run_did(frozen, saved, resumed):
    output = frozen.train(2, optimizer_state=resumed, resume_from_checkpoint=saved)
    assert logged(output, "loss") == pytest.approx(
        json.loads((FROZEN / "expected.json").read_text())["loss"], rel=3e-3
    )
