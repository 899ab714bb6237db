"""Saved modules, token rows, adapters on the vocabulary and frozen tensors, against transformers and PEFT."""

import pytest
import torch
from harness import MODELS, logged
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from trained_by_peers import curve_of, load, make_job, mean_loss, require_curve

ADAPTER = "adapter_model.safetensors"
TOKENS = [40, 41, 42, 7, 90, 91, 0, 13, 14, 15, 16, 60]
KEYS = {
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "trainable_token_indices": "peft_trainable_token_indices",
}


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
        (
            "qwen2",
            {"modules_to_save": ["lm_head", "1.self_attn.v_proj"], "target_modules": ["v_proj", "lm_head"]},
        ),
        ("llama-tied", {"trainable_token_indices": TOKENS}),
        ("olmo2", {"trainable_token_indices": list(range(97))}),
        ("llama", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[2:]}}),
        ("olmo2", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("llama-tied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3", {"target_modules": r"model.layers.[1-9]\d*.(mlp|self_attn).(up|q|o)_proj"}),
    ],
)
def test_an_adapter_trains_as_in_peft_and_goes_back(tmp_path, case, config):
    config = {"target_modules": ["q_proj"]} | config
    keys = {KEYS[name]: value for name, value in config.items()}
    job = make_job(tmp_path, MODELS / case, adapter="lora", lora_r=3, lora_alpha=5, **keys)
    start = job.train(max_steps=1, learning_rate=0, output_dir="start")
    assert logged(start, "loss") == pytest.approx([mean_loss(load(MODELS / case)).item()], rel=1e-5)

    theirs = get_peft_model(load(MODELS / case), LoraConfig(r=3, lora_alpha=5, **config))
    peer = PeftModel.from_pretrained(load(MODELS / case), start, is_trainable=True)
    counts = {sum(each.numel() for each in one.parameters() if each.requires_grad) for one in (theirs, peer)}
    assert counts == {sum(each.numel() for each in load_file(start / ADAPTER).values())}

    output = job.train(3, zero_stage=3, max_steps=4)
    require_curve(output, curve_of(peer, 4))
    want = mean_loss(peer).item()
    assert mean_loss(PeftModel.from_pretrained(load(MODELS / case), output)).item() == pytest.approx(
        want, rel=1e-4
    )
    assert job.launch(1, "merge").returncode == 0
    assert mean_loss(load(output / "merged")).item() == pytest.approx(want, rel=1e-4)

    peer.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    further = job.train(
        2, zero_stage=1, lora_model_dir="theirs", bf16=True, max_steps=1, output_dir="further"
    )
    require_curve(further, curve_of(peer, 1), 2e-2)


@pytest.mark.parametrize(
    ("case", "patterns", "prefixes", "frozen_rows"),
    [
        ("llama", ["^lm_head.weight$", r"model.layers.1+.mlp"], ("lm_head", "model.layers.1.mlp"), []),
        ("qwen2", ["model.norm"], ("model.norm",), []),
        (
            "llama-tied",
            [
                "^model.embed_tokens.weight$[:30]",
                "model.embed_tokens.weight[50]",
                "lm_head",
                "model.layers.[02].",
            ],
            ("model.embed_tokens", "model.layers.0", "model.layers.2"),
            [*range(30, 50), *range(51, 103)],
        ),
    ],
)
def test_only_unfrozen_parameters_are_trained(tmp_path, case, patterns, prefixes, frozen_rows):
    model = load(MODELS / case)
    for name, weight in model.named_parameters():
        weight.requires_grad = name.startswith(prefixes)
    if frozen_rows:
        rows = torch.tensor(frozen_rows)
        model.get_input_embeddings().weight.register_hook(lambda gradient: gradient.index_fill(0, rows, 0))
    output = make_job(tmp_path, MODELS / case, unfrozen_parameters=patterns).train(3, max_steps=4)
    require_curve(output, curve_of(model, 4))
    result = dict(load(output).named_parameters())
    start = dict(load(MODELS / case).named_parameters())
    # Adam magnifies the rounding of a gradient that is nearly zero, so single elements cannot be compared.
    for name, want in model.named_parameters():
        assert (result[name] - want).norm() <= 5e-3 * (want - start[name]).norm(), name
