"""tiled_mlp trains as an untiled run does, in less memory, and with the same bits on any cluster."""

import json

import pytest
from golden import Golden
from harness import (
    MODELS,
    ROOT,
    Job,
    logged,
    random_rows,
    read_state,
    relative_error,
    write_model_config,
    write_rows,
)

GIB = 1 << 30
TILED = {"tiled_mlp": True, "tiled_mlp_num_shards": 3}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True, "lora_dropout": 0.3}
CASES = {
    "full": ("qwen2", {}),
    "lora": ("llama-tied", LORA | {"lora_target_modules": ["embed_tokens"]}),
    "qlora": ("llama", LORA | {"adapter": "qlora"}),
    "packed": ("mistral", {"sample_packing": True}),
    "post-norms": ("olmo2", {}),
}


def make_job(folder, case):
    model, keys = CASES[case]
    return Job(
        folder,
        base_model=MODELS / model,
        datasets=[{"path": write_rows(folder / "rows.jsonl", random_rows(60, 90, 24))}],
        sequence_len=24,
        micro_batch_size=2,
        global_batch_size=10,
        val_set_size=3,
        max_steps=3,
        save_steps=1,
        optimizer_state="fp32",
        **keys,
    )


def bits_of(output):
    state = {name: values.tobytes() for name, values in read_state(output / "checkpoint-3").items()}
    return state, logged(output, "loss"), logged(output, "eval_loss")[-1]


@pytest.mark.parametrize("case", CASES)
def test_a_tiled_run_agrees_with_an_untiled_one(tmp_path, case):
    job = make_job(tmp_path, case)
    plain = job.train(bf16=False, output_dir="plain")
    tiled = job.train(bf16=False, output_dir="tiled", **TILED)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(tiled, key) == pytest.approx(logged(plain, key), rel=1e-5)
    want = read_state(plain / "checkpoint-3")
    moments = {name: got for name, got in read_state(tiled / "checkpoint-3").items() if "exp_avg." in name}
    assert 0 < max(relative_error(got, want[name]) for name, got in moments.items()) < 1e-4


@pytest.mark.parametrize("case", ["qlora", "post-norms"])
def test_tiles_have_the_same_bits_on_any_ranks_and_after_a_resume(tmp_path, case):
    job = make_job(tmp_path, case)
    alone = job.train(output_dir="alone", **TILED)
    lean = {"zero_stage": 3, "gradient_checkpointing": True, "activation_offloading": True, "threads": 2}
    assert bits_of(job.train(3, resume_from_checkpoint=alone / "checkpoint-1", **lean, **TILED)) == bits_of(
        alone
    )
    result = job.launch(resume_from_checkpoint=alone / "checkpoint-2", output_dir="untiled")
    assert (result.returncode, "tiled_mlp, tiled_mlp_num_shards changed since" in result.stderr) == (0, True)


@pytest.mark.parametrize(("case", "stage"), [("qwen3", 0), ("llama-lora", 2)])
def test_tiles_follow_the_golden_curve(tmp_path, case, stage):
    Golden(tmp_path, case).check(2, 3, zero_stage=stage, **TILED)


def plan_of(job, **overrides):
    result = job.launch(1, "plan", "--json", **overrides)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_an_8b_qlora_of_131072_tokens_fits_in_21_gib(tmp_path):
    lora = LORA | {"adapter": "qlora", "lora_r": 32, "gradient_checkpointing": "offload"}
    job = Job(tmp_path, base_model=ROOT / "examples/llama-8b", device="cuda", sequence_len=131072, **lora)
    tiled = plan_of(job, memory="21GiB", tiled_mlp=True)
    assert tiled["fits"]
    assert tiled["peak_bytes"] < 19 * GIB
    untiled = plan_of(job, memory="21GiB")
    assert not untiled["fits"]
    assert untiled["remedies"][0]["flags"] == ["--tiled_mlp=true"]
    assert plan_of(job, memory="21GiB", micro_batch_size="auto")["peak_bytes"] == tiled["peak_bytes"]
    for keys in ({"memory": "80GiB"}, {"memory": "21GiB", "tiled_mlp": False}):
        assert plan_of(job, micro_batch_size="auto", **keys)["peak_bytes"] == untiled["peak_bytes"]


def test_auto_tiles_a_sample_that_does_not_fit_and_a_resume_keeps_that(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2}
    rows = [{"input_ids": [(7 * i + row) % 100 for i in range(1500)]} for row in range(3)]
    job = Job(
        tmp_path,
        base_model=write_model_config(tmp_path / "model", **sizes),
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", rows)}],
        sequence_len=8192,
        global_batch_size=1,
        val_set_size=1,
        max_steps=3,
        save_steps=1,
    )
    want = bits_of(job.train(tiled_mlp=True, output_dir="asked"))
    assert bits_of(job.train(output_dir="untiled")) != want
    chosen = job.launch(micro_batch_size="auto", memory=f"{plan_of(job)['peak_bytes']}B")
    assert "micro_batch_size is 1 with tiled_mlp, chosen by the plan" in chosen.stderr
    assert bits_of(tmp_path / "out") == want
    resumed = job.launch(
        micro_batch_size="auto", resume_from_checkpoint="out/checkpoint-1", output_dir="resumed"
    )
    assert (resumed.returncode, "warning" in resumed.stderr) == (0, False)
    assert bits_of(tmp_path / "resumed") == want


def test_a_number_of_tiles_is_checked(tmp_path):
    job = make_job(tmp_path, "full")
    result = job.launch(1, "plan", tiled_mlp=True, tiled_mlp_num_shards=-2)
    assert (result.returncode, "tiled_mlp_num_shards" in result.stderr) == (2, True)
    assert "tiled_mlp_num_shards has no effect" in job.launch(1, "plan", tiled_mlp_num_shards=2).stderr
