"""Quantized, offloaded and frozen weights, and NEFTune: a run's bits, checkpoints, memory and refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import MODELS, ROOT, ZRUN, Job, logged, random_rows, read_state, read_tensors, run, write_rows

ZCKPT = Path(ZRUN).with_name("zckpt")
LORA = {"adapter": "lora", "lora_r": 3, "lora_alpha": 5, "lora_target_linear": True}
QLORA = LORA | {"adapter": "qlora"}
UNFROZEN = {"unfrozen_parameters": ["model.layers.1.mlp", "model.layers.2", "model.norm"]}
KINDS = {
    "nf4": QLORA | {"peft_trainable_token_indices": [5, 6, 70], "neftune_noise_alpha": 5},
    "int8": LORA | {"load_in_8bit": True, "lora_modules_to_save": ["embed_tokens", "norm"]},
    "unfrozen": UNFROZEN,
}


def make_job(folder, **config):
    rows = write_rows(folder / "rows.jsonl", random_rows(45, 101, 24))
    base = {"base_model": MODELS / "llama-tied", "datasets": [{"path": rows}], "sequence_len": 24}
    steps = {"global_batch_size": 7, "max_steps": 4, "save_steps": 2, "val_set_size": 3}
    return Job(folder, **base | steps | {"overwrite_output_dir": True} | config)


def result_of(output):
    [weights] = output.glob("*model.safetensors")
    return weights.read_bytes(), logged(output, "loss"), logged(output, "eval_loss")


@pytest.fixture(scope="module", params=KINDS)
def tuned(request, tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp(request.param), **KINDS[request.param])
    return job, job.train(output_dir="reference")


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (5, {"zero_stage": 3, "gradient_checkpointing": True, "activation_offloading": True}),
        (3, {"zero_stage": 3, "layer_offloading": True, "save_from_copy": True}),
        (2, {"threads": 2, "layer_offloading": True}),
    ],
)
def test_the_bits_do_not_depend_on_the_cluster_or_a_resume(tuned, ranks, options):
    job, reference = tuned
    assert result_of(job.train(ranks, output_dir="first", **options)) == result_of(reference)
    assert result_of(job.train(4, resume_from_checkpoint="first/checkpoint-2")) == result_of(reference)


@pytest.mark.parametrize(("stage", "offloads"), [(0, True), (1, False), (1, True)])
def test_the_lower_stages_are_close(tuned, stage, offloads):
    job, reference = tuned
    output = job.train(3, zero_stage=stage, layer_offloading=offloads)
    assert logged(output, "loss") == pytest.approx(logged(reference, "loss"), rel=1e-3)
    assert run([ZCKPT, "verify", output / "checkpoint-2"], job.folder).returncode == 0


def test_frozen_tensors_are_saved_unchanged_and_without_state(tmp_path):
    job = make_job(tmp_path, **UNFROZEN, bf16=False)
    output = job.train(3)
    before = read_tensors(MODELS / "llama-tied" / "model.safetensors")
    after = read_tensors(output / "model.safetensors")
    trained = {name for name in before if name.startswith(tuple(UNFROZEN["unfrozen_parameters"]))}
    assert {name for name in before if not np.array_equal(after[name], before[name])} == trained
    assert {name.partition(".")[2] for name in read_state(output / "checkpoint-4")} == trained
    plan = json.loads(job.launch(1, "plan", "--json").stdout)
    assert plan["trained_parameters"] == sum(before[name].size for name in trained)

    for form in ("hf", "deepspeed"):
        exported = run([ZCKPT, "export", output / "checkpoint-2", form, "--format", form], tmp_path)
        assert exported.returncode == 0, exported.stderr
    resumed = job.train(2, resume_from_checkpoint="deepspeed", output_dir="resumed")
    assert (resumed / "model.safetensors").read_bytes() == (output / "model.safetensors").read_bytes()
    thawed = job.train(resume_from_checkpoint="out/checkpoint-2", unfrozen_parameters="", output_dir="thawed")
    after = read_tensors(thawed / "model.safetensors")
    assert not any(np.array_equal(after[name], before[name]) for name in before)


def test_a_thawed_tensor_takes_adams_first_step(tmp_path):
    job = make_job(tmp_path, bf16=False, lr_scheduler="constant", learning_rate=1e-3, weight_decay=0)
    job.train(**UNFROZEN, max_steps=20, save_steps=20)
    thawed = job.train(resume_from_checkpoint="out/checkpoint-20", max_steps=21, output_dir="thawed")
    name = "model.layers.0.mlp.up_proj.weight"
    before = read_tensors(MODELS / "llama-tied" / "model.safetensors")[name]
    change = read_tensors(thawed / "model.safetensors")[name] - before
    assert np.median(np.abs(change)) == pytest.approx(1e-3, rel=1e-2)


def test_a_key_that_an_older_checkpoint_lacks_counts_as_off(tmp_path):
    shutil.copytree(ROOT / "test/fixtures/checkpoint-v1", tmp_path, dirs_exist_ok=True)
    sample = ROOT / "test/fixtures/checkpoint-v4"
    result = Job(tmp_path).launch(resume_from_checkpoint=sample, neftune_noise_alpha=5)
    assert "neftune_noise_alpha changed since the checkpoint" in result.stderr


def test_the_sample_of_version_4_with_frozen_tensors_resumes(tmp_path):
    shutil.copytree(ROOT / "test/fixtures/checkpoint-v1", tmp_path, dirs_exist_ok=True)
    sample = ROOT / "test/fixtures/checkpoint-v4-frozen"
    output = Job(tmp_path).train(
        2, unfrozen_parameters="model.layers", resume_from_checkpoint=sample / "checkpoint"
    )
    assert logged(output, "loss") == pytest.approx(json.loads((sample / "losses.json").read_text()), rel=3e-3)


def test_neftune_acts_in_training_only_and_weakens_with_padding(tmp_path):
    job = make_job(tmp_path, bf16=False, learning_rate=0, sequence_len=96, max_steps=2)
    plain = job.train(output_dir="plain")
    noisy = job.train(neftune_noise_alpha=1e-2, output_dir="noisy")
    assert logged(noisy, "eval_loss") == logged(plain, "eval_loss")
    assert logged(noisy, "loss") != logged(plain, "loss")
    # The bound is alpha / sqrt(length * hidden size), so four times the length undoes twice the alpha.
    short = job.train(neftune_noise_alpha=1, pad_to_sequence_len=True, sequence_len=24, output_dir="short")
    long = job.train(neftune_noise_alpha=2, pad_to_sequence_len=True, output_dir="long")
    assert logged(long, "loss") == logged(short, "loss") != logged(plain, "loss")


@pytest.mark.parametrize(
    ("first", "change", "cause"),
    [
        (LORA, {"load_in_4bit": True}, "load_in_4bit"),
        (QLORA, {"bnb_config_kwargs": "{bnb_4bit_use_double_quant: false}"}, "load_in_4bit"),
        (
            LORA | {"peft_trainable_token_indices": [1, 2]},
            {"peft_trainable_token_indices": "[1,3]"},
            "trained tokens",
        ),
        (UNFROZEN, {"unfrozen_parameters": "model.norm"}, "unfrozen_parameters"),
        ({}, {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
    ],
)
def test_an_automatic_resume_notices_a_change(tmp_path, first, change, cause):
    job = make_job(tmp_path, **first, auto_resume_from_checkpoints=True, overwrite_output_dir=False)
    job.train(max_steps=2)
    result = job.launch(**change)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"load_in_4bit": True}, "need adapter: lora"),
        (QLORA | {"load_in_8bit": True}, "for 8 bits, use adapter: lora"),
        (QLORA | {"load_in_4bit": False}, "for a 16-bit base"),
        (QLORA | {"bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"}}, "nf4"),
        (LORA | UNFROZEN, "lora_modules_to_save"),
        (LORA | {"lora_target_modules": "layers.*q_proj"}, "must match a whole name"),
        (LORA | {"lora_target_modules": "(q_proj"}, "valid regular expressions"),
        (LORA | {"lora_modules_to_save": ["wte"]}, "no such module"),
        (LORA | {"lora_modules_to_save": ["proj"]}, "no linear layer is left"),
        (LORA | {"peft_trainable_token_indices": [103]}, "the last token of the model is 102"),
        (LORA | {"peft_trainable_token_indices": [3, 3]}, "all differ"),
        (LORA | {"peft_trainable_token_indices": {"lm_head": [3]}}, "shares the embedding's trained tokens"),
        (
            LORA | {"peft_trainable_token_indices": [3], "lora_modules_to_save": "embed_tokens"},
            "choose one way",
        ),
        ({"unfrozen_parameters": ["model.norm", "embed_tokens"]}, "from the start of a name"),
        ({"unfrozen_parameters": ["model.norm.weight[48:]"]}, "has 48 rows"),
        ({"unfrozen_parameters": ["lm_head"]}, "add model.embed_tokens.weight"),
    ],
)
def test_a_config_that_cannot_work_is_refused_with_advice(tmp_path, config, advice):
    result = make_job(tmp_path, **config).launch()
    assert (result.returncode, advice in result.stderr) == (2, True), result.stderr


def plan_of(tmp_path, shape, *words):
    model = tmp_path / "model"
    model.mkdir()
    config = json.loads((ROOT / "examples/llama-8b/config.json").read_text()) | shape
    (model / "config.json").write_text(json.dumps(config))
    keys = QLORA | {"lora_r": 32, "sequence_len": 4096, "gradient_checkpointing": True, "device": "cuda"}
    result = make_job(tmp_path, base_model=model, **keys).launch(1, "plan", "--json", *words)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_an_8b_qlora_fits_10_gib(tmp_path):
    plan = plan_of(tmp_path, {}, "--memory=10GiB")
    assert plan["peak_bytes"] < 10 * 2**30


def test_a_70b_qlora_fits_two_ranks_of_24_gib(tmp_path):
    shape = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    plan = plan_of(
        tmp_path, shape, "--memory=24GiB", "--ranks=2", "--zero_stage=3", "--layer_offloading=true"
    )
    assert plan["parameters"] == 70_553_706_496
    assert plan["peak_bytes"] < 24 * 2**30
