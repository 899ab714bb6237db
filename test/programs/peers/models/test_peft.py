"""Adapters go to PEFT and come from it."""

import json
import random

import pytest
import torch
from harness import MODELS, Job, logged, random_rows, read_state, relative_error, write_rows
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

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


LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def draw_targets(generator):
    """The fields that choose modules."""
    if generator.random() < 0.25:
        config = {"target_modules": generator.choice(["all-linear", r".*\.[01]\..*(q|up)_proj", r".*_proj"])}
    else:
        extras = ["lm_head", "embed_tokens", "model.layers.2.mlp.up_proj", "1.self_attn.o_proj", "proj"]
        config = {"target_modules": generator.sample(LINEARS, 3) + generator.sample(extras, 2)}
        if generator.random() < 0.4:
            config["layers_to_transform"] = generator.choice([1, [0], [0, 2]])
            config["layers_pattern"] = generator.choice([None, "layers", ["h", "layers"]])
    if generator.random() < 0.4:
        config["exclude_modules"] = generator.choice(
            [["0.mlp.up_proj", "k_proj"], r".*\.2\.self_attn.*", "q_proj"]
        )
    return config


def draw_config(generator):
    choices = {
        "use_rslora": [True],
        "rank_pattern": [{"q_proj": 2, r"1\..*": 6}, {r"^model.layers.0.mlp.up_proj": 1, "proj": 9}],
        "alpha_pattern": [{"v_proj": 3, "self_attn.*": 11}, {"lm_head": 1, "embed_tokens": 2.5}],
        "bias": ["all", "lora_only"],
        "modules_to_save": [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"], ["norm"], ["0.mlp"]],
        "ensure_weight_tying": [True],
    }
    config = {key: generator.choice(values) for key, values in choices.items() if generator.random() < 0.4}
    variants = [{}, {}, {"use_dora": True}, {"lora_bias": True}, {"trainable_token_indices": [7, 2, 30]}]
    return {"r": 3, "lora_alpha": 5} | draw_targets(generator) | config | generator.choice(variants)


def randomize(model, is_chosen=lambda parameter: True):
    for parameter in filter(is_chosen, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 10


def logits(model):
    return model(torch.arange(40)[None]).logits


# (tied embedding, adapter saved as safetensors): the seeds from which PEFT's config is drawn.
MERGE_SEEDS = {
    (False, False): [3, 9, 15, 21, 27, 33, 39],
    (False, True): [1, 5, 7, 11, 13, 17, 19, 23, 25, 29, 31, 35, 37],
    (True, False): [0, 6, 12, 18, 24, 30, 36, 96, 414],
    (True, True): [2, 4, 8, 10, 14, 16, 20, 22, 26, 28, 32, 34, 38],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("tied", "as_safetensors", "seed"),
    [(*form, seed) for form, seeds in MERGE_SEEDS.items() for seed in seeds],
)
def test_a_merge_is_pefts_for_any_config(tmp_path, tied, as_safetensors, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": tied}
    base = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", num_attention_heads=2, **sizes, **options)
    )
    randomize(base)
    base.save_pretrained(tmp_path / "base")
    adapter = tmp_path / "out"
    while True:  # PEFT itself rejects some draws.
        try:
            adapted = get_peft_model(load(tmp_path / "base"), LoraConfig(**draw_config(generator)))
            randomize(adapted, lambda parameter: parameter.requires_grad or generator.random() < 0.5)
            embeddings = generator.choice(["auto", "auto", True])
            adapted.save_pretrained(
                adapter, safe_serialization=as_safetensors, save_embedding_layers=embeddings
            )
            if generator.random() < 0.4:
                path = adapter / "adapter_config.json"
                unset = {"layers_to_transform": None, "layers_pattern": None}
                path.write_text(json.dumps(json.loads(path.read_text()) | unset | draw_targets(generator)))
            loaded = PeftModel.from_pretrained(load(tmp_path / "base"), adapter)
            served, applied = logits(loaded), loaded.state_dict()
            want = loaded.merge_and_unload()
            if want.state_dict().keys() != base.state_dict().keys():
                raise ValueError("PEFT left a wrapper in its merged model")
            break
        except (ValueError, RuntimeError, AttributeError, KeyError, TypeError):
            for path in adapter.glob("*"):
                path.unlink()

    result = Job(tmp_path, base_model="base").launch(1, "merge")
    if "holds no LoRA matrix" in result.stderr:
        assert not any(weight.any() for name, weight in applied.items() if "lora_B" in name)
    elif "is all-linear" in result.stderr or "with untrained values" in result.stderr:
        assert not all(weight.any() for name, weight in applied.items() if "lora_" in name)
    elif "is an embedding, where use_dora" in result.stderr:
        assert "embed_tokens" in loaded.peft_config["default"].target_modules
    else:
        assert result.returncode == 0, result.stderr
        merged = load(adapter / "merged")
        # PEFT's own merge is wrong for LoRA on a tied matrix, because it adds the update to both uses.
        if not tied or torch.allclose(logits(want), served, atol=1e-4):
            torch.testing.assert_close(merged.state_dict(), want.state_dict(), rtol=0, atol=1e-6)
        torch.testing.assert_close(logits(merged), served, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_training_starts_from_what_peft_loads_of_a_pickled_adapter(tmp_path):
    start = tmp_path / "start"
    random_adapter(load(MODELS / "qwen2"), start, target_modules=["q_proj", "up_proj"])
    torch.save(load_file(start / "adapter_model.safetensors"), start / "adapter_model.bin")
    (start / "adapter_model.safetensors").unlink()
    config = json.loads((start / "adapter_config.json").read_text())
    changes = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "init_lora_weights": True}
    (start / "adapter_config.json").write_text(json.dumps(config | changes))
    job = make_job(tmp_path, "qwen2", lora_model_dir="start", max_steps=1)
    assert "ignoring 6 tensors" in job.launch().stderr
    want = mean_loss(PeftModel.from_pretrained(load(MODELS / "qwen2"), start))
    assert logged(tmp_path / "out", "loss") == pytest.approx([want.item()], rel=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "has use_dora"),
        ({"lora_bias": True}, "has lora_bias"),
        ({"rank_pattern": {"1.self_attn.q_proj": 2}}, "has a rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "has an alpha_pattern"),
        ({"bias": "all"}, "also replaces"),
        ({"target_modules": ["embed_tokens"]}, "also replaces 'model.embed_tokens.weight'"),
    ],
)
def test_an_adapter_that_only_merges_is_not_trained(tmp_path, config, message):
    random_adapter(load(MODELS / "qwen2"), tmp_path / "start", **{"target_modules": ["q_proj"]} | config)
    result = make_job(tmp_path, "qwen2", lora_model_dir="start").launch()
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
