"""Merging PEFT's adapters that change the embedding or the head, on tied and resized models."""

import itertools
import json

import pytest
import torch
from chat_model import write_chat_model
from harness import Job
from peft import LoraConfig, PeftModel, get_peft_model
from test_peft import load, randomize
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

STORED_ROWS = 270  # The tokenizer has 263 tokens.
CONFIGS = {
    "plain": {},
    "both saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "embedding saved": {"modules_to_save": ["embed_tokens"]},
    "embedding saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head saved": {"modules_to_save": ["lm_head"]},
    "rows": {"trainable_token_indices": [-1, 7]},
    "rows of each": {"trainable_token_indices": {"embed_tokens": [-1, 7], "lm_head": [-2, 7]}},
    "rows of the head": {"trainable_token_indices": {"lm_head": [-1]}},
    "embedding adapted": {"target_modules": ["embed_tokens"]},
    "head adapted": {"target_modules": ["lm_head"]},
    "both adapted": {"target_modules": ["embed_tokens", "lm_head"]},
    "embedding adapted, head saved": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
}


def write_base(folder, tied):
    write_chat_model(folder)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, vocab_size=STORED_ROWS, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_config(config)
    randomize(base)
    base.save_pretrained(folder)


def resized(folder, rows, at_mean=True):
    """transformers adds a little noise to the mean, so this sets the new rows itself."""
    model = load(folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.lm_head) if at_mean else ():
        layer.weight.data[STORED_ROWS:] = layer.weight[:STORED_ROWS].mean(0)
    return model


def counted_from_end(indices, rows):
    if isinstance(indices, dict):
        return {module: counted_from_end(own, rows) for module, own in indices.items()}
    return indices and [index % rows for index in indices]


def write_adapter(folder, rows, config, **options):
    config = {"r": 3, "target_modules": ["q_proj"]} | config
    config["trainable_token_indices"] = counted_from_end(config.get("trainable_token_indices"), rows)
    adapted = get_peft_model(resized(folder / "base", rows, at_mean=False), LoraConfig(**config))
    randomize(adapted, lambda parameter: parameter.requires_grad)
    adapted.save_pretrained(folder / "out", **options)


def assert_merge_is_served(folder, rows):
    result = Job(folder, base_model="base").launch(1, "merge")
    assert result.returncode == 0, result.stderr
    ids = torch.arange(rows).flip(0)[None]
    want = PeftModel.from_pretrained(resized(folder / "base", rows), folder / "out")(ids).logits
    torch.testing.assert_close(load(folder / "out" / "merged")(ids).logits, want, rtol=0, atol=1e-4)
    return result.stderr


# PEFT cannot run a tied model in which each use has trained rows of its own.
CASES = [case for case in itertools.product(CONFIGS, [False, True]) if case != ("rows of each", True)]


@pytest.mark.parametrize("rows", [264, STORED_ROWS, 280])
@pytest.mark.parametrize(("name", "tied"), CASES)
def test_the_merged_model_has_the_logits_of_the_peft_model(tmp_path, name, tied, rows):
    write_base(tmp_path / "base", tied)
    write_adapter(tmp_path, rows, CONFIGS[name])
    assert_merge_is_served(tmp_path, rows)
    config = json.loads((tmp_path / "out" / "merged" / "config.json").read_text())
    stays_tied = tied and name in ("plain", "embedding saved and tied", "rows")
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (rows, stays_tied)


@pytest.mark.parametrize("name", ["plain", "rows", "head saved", "both adapted"])
def test_rows_that_the_adapter_lacks_get_the_mean_and_a_note(tmp_path, name):
    write_base(tmp_path / "base", tied=False)
    write_adapter(tmp_path, 273, CONFIGS[name], save_embedding_layers=False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens([f"<{number}>" for number in range(9)])
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.save_pretrained(tmp_path / "out")
    assert "of 'model.embed_tokens.weight'; the mean" in assert_merge_is_served(tmp_path, 273)
    merged = tmp_path / "out" / "merged"
    assert AutoTokenizer.from_pretrained(merged).eos_token_id == load(merged).config.eos_token_id == 272


def test_an_adapter_with_fewer_rows_than_tokens_is_of_another_model(tmp_path):
    write_base(tmp_path / "base", tied=False)
    write_adapter(tmp_path, 200, CONFIGS["both saved"])
    result = Job(tmp_path, base_model="base").launch(1, "merge")
    assert (result.returncode, "rows for 200 tokens, but the tokenizer has 263" in result.stderr) == (2, True)
