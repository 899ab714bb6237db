"""bf16 state, which has no master weights, trains as fp32 state does."""

import numpy as np
import pytest
from harness import PROSE, TINY_LLAMA, Job, logged, read_state, read_tensors


@pytest.fixture
def job(tmp_path):
    datasets = [{"path": PROSE, "type": "completion"}]
    return Job(
        tmp_path,
        base_model=TINY_LLAMA,
        datasets=datasets,
        sequence_len=32,
        micro_batch_size=4,
        save_strategy="no",
    )


def test_updates_far_below_one_bf16_step_add_up(job):
    start = job.train(reinit_weights=True, max_steps=30, output_dir="start")
    small = {"base_model": start, "learning_rate": 1e-5, "lr_scheduler": "constant", "max_steps": 50}
    narrow = job.train(**small, optimizer_state="bf16", output_dir="bf16")
    wide = job.train(**small, optimizer_state="fp32", output_dir="fp32", save_strategy="steps", save_steps=50)

    before = read_tensors(start / "model.safetensors")
    after = read_tensors(narrow / "model.safetensors")
    masters = read_state(wide / "checkpoint-50")
    change = np.concatenate([(after[name] - before[name]).ravel() for name in before])
    exact_change = np.concatenate([masters[f"master.{name}"] - before[name].ravel() for name in before])
    slope = np.polyfit(exact_change.astype(float), change.astype(float), 1)[0]
    print(f"slope {slope:.4f}")
    assert slope == pytest.approx(1, abs=0.05)


def test_the_loss_on_real_text_ends_within_one_percent(job):
    def losses(state):
        output = job.train(
            reinit_weights=True,
            max_steps=150,
            learning_rate=5e-4,
            warmup_steps=20,  # With less, early steps are chaotic, and any two runs drift apart.
            val_set_size=0.15,
            optimizer_state=state,
            output_dir=state,
            logging_steps=25,
        )
        assert logged(output, "eval_loss")[-1] < 0.8 * logged(output, "eval_loss")[0]
        return logged(output, "loss")[-1], logged(output, "eval_loss")[-1]

    narrow, wide = losses("bf16"), losses("fp32")
    print(f"bf16 {narrow}, fp32 {wide}")
    assert narrow == pytest.approx(wide, rel=0.01)
