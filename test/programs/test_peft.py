"""Adapters go to PEFT and come from it."""

import pytest
import torch
from harness import MODELS, Job, logged, random_rows, read_state, relative_error, write_rows
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

ROWS = random_rows(4, 97, 20)


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def mean_loss(model):
    targets = sum(label >= 0 for row in ROWS for label in row["labels"][1:])
    tensors = [{key: torch.tensor([values]) for key, values in row.items()} for row in ROWS]
    return sum(model(**row, num_items_in_batch=targets).loss for row in tensors)


def make_job(folder, case, **config):
    source = {"path": write_rows(folder / "rows.jsonl", ROWS)}
    base = {"base_model": MODELS / case, "datasets": [source], "adapter": "lora", "bf16": False}
    return Job(folder, **base, global_batch_size=4, lr_scheduler="constant", max_grad_norm=0, **config)


def random_adapter(model, folder, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=5, lora_alpha=7, init_lora_weights=False, **config))
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("qwen2", {"target_modules": "all-linear"}),
        ("olmo2", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3", {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}),
    ],
)
def test_pefts_adapter_has_its_gradients_here_and_goes_back(tmp_path, case, config):
    adapted = random_adapter(load(MODELS / case), tmp_path / "start", **config)
    loss = mean_loss(adapted)
    loss.backward()
    output = make_job(tmp_path, case, lora_model_dir="start").train(2, zero_stage=3, max_steps=2)
    state = read_state(output / "checkpoint-1")
    trained = {
        name.replace(".default", ""): weight
        for name, weight in adapted.named_parameters()
        if weight.requires_grad
    }
    assert len(state) == 2 * len(trained)
    for name, weight in trained.items():
        assert relative_error(10 * state[f"exp_avg.{name}"], weight.grad.numpy()) < 1e-4, name
    after = mean_loss(PeftModel.from_pretrained(load(MODELS / case), output / "checkpoint-1"))
    assert logged(output, "loss") == pytest.approx([loss.item(), after.item()], rel=1e-5)


def test_named_modules_are_those_that_peft_adapts(tmp_path):
    targets = ["v_proj", "0.mlp.up_proj"]
    random_adapter(load(MODELS / "mistral"), tmp_path / "theirs", target_modules=targets)
    output = make_job(tmp_path, "mistral", lora_r=5, lora_alpha=7, lora_target_modules=targets).train()
    ours, theirs = (
        load_file(folder / "adapter_model.safetensors") for folder in (output, tmp_path / "theirs")
    )
    assert {name: ours[name].shape for name in ours} == {name: theirs[name].shape for name in theirs}


def test_the_gradient_under_dropout_is_that_of_the_loss(tmp_path):
    """A step's masks depend on the seed alone, so a small move along the gradient shows its length."""
    random_adapter(load(MODELS / "llama"), tmp_path / "start", target_modules="all-linear")
    job = make_job(tmp_path, "llama", lora_dropout=0.4, max_steps=1)
    first = job.train(lora_model_dir="start")
    [norm] = logged(first, "grad_norm")
    # With a huge epsilon, AdamW's first step is plain descent at the rate learning_rate / epsilon.
    rate = 2e-3 / norm**2
    moved = job.train(lora_model_dir="start", adam_epsilon=1e6, learning_rate=rate * 1e6, output_dir="moved")
    second = job.train(lora_model_dir=moved, output_dir="second")
    assert logged(first, "loss")[0] - logged(second, "loss")[0] == pytest.approx(2e-3, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_merge_adds_in_fp32_and_rounds_once(tmp_path, dtype):
    load(MODELS / "llama", dtype).save_pretrained(tmp_path / "base", max_shard_size="50KB")
    adapted = get_peft_model(
        load(tmp_path / "base"),
        LoraConfig(
            r=1, init_lora_weights=False, target_modules=["q_proj", "lm_head"], modules_to_save=["model.norm"]
        ),
    )
    adapted.base_model.model.model.norm.modules_to_save.default.weight.data *= 1.1
    adapted.save_pretrained(tmp_path / "out")
    result = Job(tmp_path, base_model="base").launch(1, "merge")
    assert result.returncode == 0, result.stderr
    want = adapted.merge_and_unload().to(dtype).state_dict()
    torch.testing.assert_close(load(tmp_path / "out" / "merged", "auto").state_dict(), want, rtol=0, atol=0)
