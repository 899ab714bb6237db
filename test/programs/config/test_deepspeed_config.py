"""The `deepspeed` key: a ds_config.json decides the run as it would under DeepSpeed and the HF Trainer."""

import json
import shutil

import pytest
from harness import ROOT, Job, logged, random_rows, write_rows

FIXTURES = ROOT / "test" / "fixtures"
# The kinds of keys that axolotl's presets have.
PRESET = {
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 0,
        "reduce_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "gather_16bit_weights_on_model_save": True,
    },
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "wall_clock_breakdown": False,
}


def make_job(folder, ds_config, **config):
    (folder / "ds.json").write_text(json.dumps(ds_config))
    rows = write_rows(folder / "rows.jsonl", random_rows(40, 100, 8))
    model = FIXTURES / "checkpoint-v1" / "model"
    return Job(
        folder,
        base_model=model,
        reinit_weights=True,
        datasets=[{"path": rows}],
        deepspeed="ds.json",
        **config,
    )


def test_a_preset_trains_as_the_keys_that_it_stands_for(tmp_path):
    job = make_job(tmp_path, PRESET, micro_batch_size=2, gradient_accumulation_steps=2, max_steps=3)
    result = job.launch(2)
    assert result.returncode == 0, result.stderr
    assert "ZeRO stage 3" in result.stderr
    assert "3, global batch size 8" in result.stderr
    assert "offloaded" in result.stderr
    assert result.stderr.count("no effect") == 1
    plain = job.train(2, deepspeed="", zero_stage=3, optimizer_state="fp32", output_dir="plain")
    manifests = [output / "checkpoint-3" / "manifest.pb" for output in (tmp_path / "out", plain)]
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()
    assert not any(b"warmup_type" in manifest.read_bytes() for manifest in manifests)


@pytest.mark.parametrize("case", ["zero1-world5", "zero2-world5-tied", "zero3-world3-frozen"])
def test_the_rates_are_those_that_deepspeed_logged(tmp_path, case):
    fixture = FIXTURES / "deepspeed" / case
    job = make_job(tmp_path, {}, learning_rate=None)
    shutil.copyfile(fixture / "ds_config.json", tmp_path / "ds.json")
    rates = logged(job.train(), "learning_rate")
    assert len(rates) == 10
    assert rates[:5] == [step["lr"] for step in json.loads((fixture / "trace.json").read_text())["steps"]]


def test_a_resume_keeps_the_schedule_and_notices_a_change_of_it(tmp_path):
    params = {"warmup_num_steps": "auto", "total_num_steps": "auto", "cos_min_ratio": 0.1}
    ds_config = {"scheduler": {"type": "WarmupCosineLR", "params": params}}
    job = make_job(tmp_path, ds_config, max_steps=8, warmup_steps=3, save_steps=4)
    whole = job.train()
    resumed = job.train(resume_from_checkpoint=whole / "checkpoint-4", output_dir="resumed")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert logged(whole, "learning_rate")[4] == pytest.approx(1e-3 * (0.1 + 0.9 * 0.9045084971874737))

    params["cos_min_ratio"] = 0.2
    (tmp_path / "ds.json").write_text(json.dumps(ds_config))
    result = job.launch(resume_from_checkpoint=whole / "checkpoint-4", output_dir="changed")
    assert "cos_min_ratio changed since the checkpoint" in result.stderr


def test_epochs_may_not_outlast_the_schedule(tmp_path):
    scheduler = {"type": "WarmupCosineLR", "params": {"total_num_steps": 10, "warmup_num_steps": 2}}
    result = make_job(tmp_path, {"scheduler": scheduler}, num_epochs=1).launch()
    assert result.returncode == 2
    assert "total_num_steps is 10, but num_epochs 1 makes 40 steps" in result.stderr


def test_the_faults_of_both_files_are_listed_together(tmp_path):
    ds_config = {"amp": {"enabled": True}, "gradient_clipping": 0.5, "bf16": {"\x1b[2J": 1}}
    result = make_job(tmp_path, ds_config, max_grad_norm=1, seed="x").launch()
    assert result.returncode == 2
    for part in ("4 errors", "seed must be", "amp.enabled", "sets max_grad_norm to '1'", "unknown key"):
        assert part in result.stderr
    assert "\x1b" not in result.stderr
