"""Added tokens get the ids that transformers gives them under axolotl, and are saved with the model."""

import json
import random

import pytest
from chat_model import turns, write_chat_model
from harness import logged, write_rows
from test_saved_tokenizer import (
    LORA,
    add_weights,
    declare,
    edit,
    for_each_tokenizer_class,
    ids_of,
    make_job,
    merge,
    read_json,
    stops_at,
    trained_ids,
    write_model,
)
from tokenizer_kinds import END, START
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer


def add_like_axolotl(tokenizer, special_tokens=(), tokens=()):
    special = dict(special_tokens)
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        if name in special:
            tokenizer.add_special_tokens({name: AddedToken(special[name], normalized=False)})
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in tokens])
    if "additional_special_tokens" in special:
        tokenizer.add_special_tokens({"additional_special_tokens": special["additional_special_tokens"]})
    return tokenizer


NEW = ["<a>", "<ab>", "[PAD]", "two words", " lead", "né", "日本", "the", "e", "\n\n", START, END]


def draw_keys(generator):
    names = generator.sample(["unk_token", "pad_token", "eos_token", "bos_token"], generator.randint(0, 4))
    special = {name: generator.choice(NEW) for name in names}
    if generator.random() < 0.5:
        special["additional_special_tokens"] = generator.choices([*NEW, "<strips>"], k=3)
    return {"special_tokens": special, "tokens": generator.choices([*NEW, "<strips>"], k=4)}


@pytest.mark.parametrize("seed", range(4))
@for_each_tokenizer_class
def test_any_keys_give_the_ids_of_transformers(tmp_path, kind, model_type, tokenizer_class, seed):
    generator = random.Random(f"{kind} {seed}")
    model = tmp_path / "model"
    tokenizer = write_model(
        model, kind, model_type, tokenizer_class=tokenizer_class, unk_token=None, pad_token=None
    )
    declare(model, tokenizer, [AddedToken("<strips>", rstrip=True, normalized=False)], "tokenizer.json")
    edit(model / "config.json", vocab_size=tokenizer.get_vocab_size())
    keys = draw_keys(generator)
    words = [*NEW, "<strips>", " ", " ", "other", "License"]
    texts = ["So" + "".join(generator.choices(words, k=20)) + "." for _ in range(8)]
    want = add_like_axolotl(AutoTokenizer.from_pretrained(model), **keys)

    job = make_job(tmp_path, texts=texts, **keys)
    assert trained_ids(job) == ids_of(want, texts=texts)
    output = job.train()
    served = AutoTokenizer.from_pretrained(output)
    assert ids_of(served, texts=texts) == ids_of(want, texts=texts)
    assert served.get_vocab() == want.get_vocab()
    for name in keys["special_tokens"].keys() - {"additional_special_tokens"}:
        assert getattr(served, name) == getattr(want, name)
    assert set(keys["special_tokens"].get("additional_special_tokens", [])) <= set(served.all_special_tokens)
    assert read_json(output / "config.json")["vocab_size"] == len(want)


def test_a_chat_uses_the_new_tokens_and_the_model_stops_at_them(tmp_path):
    write_chat_model(tmp_path / "model")
    template = "{% for m in messages %}{{ bos_token }}<role>{{ m.content + eos_token }}{% endfor %}"
    keys = {"special_tokens": {"eos_token": "<stop>", "bos_token": "<go>"}, "tokens": ["<role>"]}
    job = make_job(tmp_path, [turns("A", "B")], chat_template_jinja=template, **keys)
    assert trained_ids(job) == [[263, 265, 32, 264, 263, 265, 33, 264]]
    assert "<go><role>B<stop>⟧" in job.launch(1, "preview").stdout
    output = job.train()
    assert ids_of(AutoTokenizer.from_pretrained(output), [turns("A", "B")]) == trained_ids(job)
    model = AutoModelForCausalLM.from_pretrained(output)
    assert (model.config.bos_token_id, model.config.eos_token_id, stops_at(model, 264)) == (263, 264, True)


@pytest.mark.parametrize("is_in_vocabulary", [False, True])
def test_overrides_rename_reserved_tokens_in_place(tmp_path, is_in_vocabulary):
    tokenizer = write_chat_model(tmp_path / "model")
    if is_in_vocabulary:
        file = json.loads(tokenizer.to_str())
        file["model"]["vocab"] = tokenizer.get_vocab()
        (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(file))
    overrides = {259: "<stop>", 260: "<|end_header_id|>", 261: "<think>"}
    texts = ["<think><|end_header_id|><new>", "<|start_header_id|>"]
    job = make_job(tmp_path, texts=texts, added_tokens_overrides=overrides, tokens=["<new>"])
    trained = trained_ids(job)
    assert (trained[0], len(trained[1])) == ([256, 261, 260, 263, 259], 21)
    served = AutoTokenizer.from_pretrained(job.train())
    assert (ids_of(served, texts=texts), served.eos_token, len(served)) == (trained, "<stop>", 264)


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_pre_tokenized_rows_may_use_new_tokens_and_keep_the_class(tmp_path, tokenizer_class):
    write_chat_model(tmp_path / "model", tokenizer_class=tokenizer_class, unk_token="</s>")
    (tmp_path / "model" / "added_tokens.json").write_text("{}")
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 264, 265]}])
    keys = {"special_tokens": {"pad_token": "[PAD]"}, "tokens": ["<a>", "<b>"]}
    output = make_job(tmp_path, datasets=[{"path": rows}], **keys).train()
    served = AutoTokenizer.from_pretrained(output)
    assert served.encode("<a><b>[PAD]", add_special_tokens=False) == [264, 265, served.pad_token_id]
    assert read_json(output / "tokenizer_config.json")["tokenizer_class"] == tokenizer_class
    assert read_json(output / "added_tokens.json")["<b>"] == 265


@pytest.mark.parametrize("tied", [False, True])
def test_the_first_loss_is_that_of_transformers_after_mean_resizing(tmp_path, tied):
    write_chat_model(tmp_path / "model")
    edit(tmp_path / "model" / "config.json", tie_word_embeddings=tied, initializer_range=0.3, head_dim=8)
    add_weights(tmp_path / "model")
    keys = {"tokens": ["<a>", "<b>", "<c>"], "resize_token_embeddings_to_32x": True}
    job = make_job(tmp_path, texts=["x<b>y<c><a>"], reinit_weights=False, bf16=False, **keys)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model.resize_token_embeddings(288, mean_resizing=True)
    ids = model.dummy_inputs["input_ids"].new_tensor(trained_ids(job))
    output = job.train()
    assert logged(output, "loss") == pytest.approx([model(ids, labels=ids).loss.item()], rel=1e-4)
    assert AutoModelForCausalLM.from_pretrained(output).lm_head.weight.shape == (288, 32)


def test_a_new_pad_token_under_an_adapter_pads_the_merged_model(tmp_path):
    write_chat_model(tmp_path / "model")
    edit(tmp_path / "model" / "config.json", vocab_size=263)
    add_weights(tmp_path / "model")
    job = make_job(tmp_path, texts=["High."], special_tokens={"pad_token": "[PAD]"}, **LORA)
    job.train()
    merged = merge(job)
    batch = AutoTokenizer.from_pretrained(merged)(["a", "abc"], padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(merged)
    assert (model.config.pad_token_id, batch.input_ids.max()) == (263, 263)
    assert model(**batch).logits.shape == (2, 4, 264)
