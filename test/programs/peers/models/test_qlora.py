"""QLoRA against transformers with PEFT and bitsandbytes."""

import functools
import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from harness import MODELS, logged
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from trained_by_peers import curve_of, load, make_job, mean_loss, require_curve
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

ADAPTER = "adapter_model.safetensors"
QLORA = {"adapter": "qlora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its MLP's matrices end inside a block, and have several nested scales."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 300, "num_hidden_layers": 2, "vocab_size": 97}
    config = AutoConfig.for_model("qwen2", num_attention_heads=4, num_key_value_heads=2, **sizes)
    folder = tmp_path_factory.mktemp("base")
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def nearest_scale_codes(monkeypatch):
    """Selects the portable kernel of bitsandbytes for the scales, which takes the nearest code, as on a GPU.

    Its CPU kernel looks codes up in a coarse table, and so differs in under 1% of the blocks.
    """
    operator = torch.ops.bitsandbytes.quantize_blockwise
    portable = functools.partial(operator.default._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    monkeypatch.setattr(operator, "default", portable)


def load_in_4bit(folder, **options):
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(load_in_4bit=True, **defaults | options)
    return load(folder, quantization_config=config, device_map="cpu")


def with_adapter(model, folder):
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    adapted.save_pretrained(folder)
    return adapted


def base_of_merge(job, **overrides):
    """A new adapter adds nothing, so its merge shows the weights that it was added to."""
    job.train(max_steps=1, learning_rate=0, **overrides)
    merged = job.launch(1, "merge", **overrides)
    assert merged.returncode == 0, merged.stderr
    return load_file(job.folder / "out" / "merged" / "model.safetensors"), merged.stderr


def test_ten_steps_follow_the_peers_on_one_and_five_ranks(tmp_path, base):
    curve = curve_of(with_adapter(load_in_4bit(base), tmp_path / "start"), 10)
    job = make_job(tmp_path, base, adapter="qlora", lora_model_dir="start", max_steps=10)
    alone = job.train(output_dir="alone")
    require_curve(alone, curve)
    assert (job.train(5, zero_stage=3) / ADAPTER).read_bytes() == (alone / ADAPTER).read_bytes()
    unquantized = logged(job.train(adapter="lora", max_steps=1), "grad_norm")[0]
    assert unquantized != pytest.approx(curve["grad_norm"][0], rel=1e-3)


def test_peft_and_the_merged_model_give_the_trained_loss(tmp_path, base):
    job = make_job(tmp_path, base, **QLORA)
    want = logged(job.train(max_steps=4, output_dir="longer"), "loss")[-1]
    output = job.train(max_steps=3)
    tuned = PeftModel.from_pretrained(load_in_4bit(base), output).train()
    assert mean_loss(tuned).item() == pytest.approx(want, rel=1e-4)
    assert job.launch(1, "merge").returncode == 0
    assert mean_loss(load(output / "merged")).item() == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("twice", [False, True])
def test_the_values_are_those_of_bitsandbytes(tmp_path, base, twice):
    job = make_job(tmp_path, base, **QLORA, bnb_config_kwargs={"bnb_4bit_use_double_quant": twice})
    got, messages = base_of_merge(job)
    assert "rounded to NF4" in messages
    for name, weight in load_file(base / "model.safetensors").items():
        if not name.endswith("proj.weight"):
            assert torch.equal(got[name], weight)
            continue
        want = dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=twice))
        if not twice:
            assert torch.equal(got[name], want)
        # The mean of the scales is summed in another order.
        assert torch.allclose(got[name], want, rtol=1e-6, atol=0)


def test_a_merge_without_quantization_adds_to_the_original_weights(tmp_path, base):
    job = make_job(tmp_path, base, **QLORA)
    job.train(max_steps=1, learning_rate=0)
    assert job.launch(1, "merge", adapter="lora").returncode == 0
    got = load_file(tmp_path / "out" / "merged" / "model.safetensors")
    assert all(torch.equal(got[name], want) for name, want in load_file(base / "model.safetensors").items())


def test_int8_rounds_each_block_to_the_nearest_of_255_levels(tmp_path):
    job = make_job(tmp_path, MODELS / "llama", **QLORA | {"adapter": "lora"}, load_in_8bit=True)
    name = "model.layers.1.mlp.up_proj.weight"
    blocks = load_file(MODELS / "llama" / "model.safetensors")[name].view(-1, 256)
    scales = blocks.float().abs().amax(1, keepdim=True) / 127
    want = ((blocks * (1 / scales)).round() * scales).to(blocks.dtype)
    assert torch.equal(base_of_merge(job)[0][name].view(-1, 256), want)


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_quant_storage": torch.bfloat16},
        {"bnb_4bit_use_double_quant": False, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
        {"llm_int8_skip_modules": ["o_proj"]},  # This list replaces the default, so the head is quantized.
    ],
)
def test_a_model_that_was_saved_in_4_bits_trains_and_merges(tmp_path, base, options):
    model = load_in_4bit(base, **options)
    model.save_pretrained(tmp_path / "packed")
    want = {
        f"{name}.weight": dequantize_4bit(module.weight.data, module.weight.quant_state)
        for name, module in model.named_modules()
        if hasattr(getattr(module, "weight", None), "quant_state")
    }
    curve = curve_of(with_adapter(model, tmp_path / "start"), 3)
    job = make_job(tmp_path, "packed", adapter="lora", lora_model_dir="start", max_steps=3)
    require_curve(job.train(3, zero_stage=3), curve, 1e-5)

    got, _ = base_of_merge(make_job(tmp_path, "packed", **QLORA))
    assert got.keys() == load_file(base / "model.safetensors").keys()
    assert all(torch.equal(got[name], values) for name, values in want.items())
    assert "quantization_config" not in json.loads((tmp_path / "out/merged/config.json").read_text())


def test_other_and_damaged_4_bit_models_are_refused(tmp_path, base):
    def refusal(model, **config):
        result = make_job(tmp_path, model, **config).launch()
        assert result.returncode == 2, result.stderr
        return result.stderr

    load_in_4bit(base, bnb_4bit_quant_type="fp4").save_pretrained(tmp_path / "fp4")
    assert "only bitsandbytes' NF4" in refusal("fp4", **QLORA)
    load_in_4bit(base).save_pretrained(tmp_path / "nf4")
    assert "set adapter: qlora" in refusal("nf4")

    tensors = load_file(tmp_path / "nf4" / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    for part in ("", ".absmax", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4"):
        shutil.copytree(tmp_path / "nf4", tmp_path / "cut", dirs_exist_ok=True)
        cut = tensors[name + part][:-1].clone()
        save_file(tensors | {name + part: cut}, tmp_path / "cut" / "model.safetensors")
        assert name + part in refusal("cut", **QLORA)
    shutil.copy(base / "model.safetensors", tmp_path / "cut")
    assert "is not stored as the quantization_config" in refusal("cut", **QLORA)
