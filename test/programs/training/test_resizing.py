"""A model whose tokenizer has another size than its embedding: its new rows, resuming and merging."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from chat_model import write_chat_model
from harness import ROOT, ZRUN, Job, logged, read_tensors, run, write_rows
from safetensors.numpy import save_file

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = '["<a>", "<b>", "<c>"]'  # The tokenizer has 263 tokens, and the embedding 264 rows.
PAD = {"special_tokens": '{pad_token: "[PAD]"}'}
LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 2, "lora_target_modules": "[q_proj]"}
UNTRAINED = {"max_steps": 1, "warmup_steps": 2}  # The first step of a warm-up has a learning rate of 0.


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_job(folder, **model_config):
    write_chat_model(folder / "config")
    edit(folder / "config" / "config.json", **model_config)
    rows = write_rows(folder / "rows.jsonl", [{"text": f"{n} <b>{n * n}<a><c>"} for n in range(20)])
    job = Job(
        folder,
        base_model="model",
        datasets=[{"path": rows, "type": "completion"}],
        sequence_len=32,
        global_batch_size=4,
        max_steps=4,
        save_steps=2,
        bf16=False,
    )
    job.train(base_model="config", reinit_weights=True, max_steps=1, output_dir="random")
    shutil.copytree(folder / "config", folder / "model")
    shutil.copy(folder / "random" / "model.safetensors", folder / "model")
    return job


def weights_in(folder):
    return read_tensors(folder / "model.safetensors")


def vocab_size(folder):
    return json.loads((folder / "config.json").read_text())["vocab_size"]


def refusal(result):
    assert result.returncode == 2, result.stderr
    return result.stderr


def merge(job, **overrides):
    result = job.launch(1, "merge", **overrides)
    assert result.returncode == 0, result.stderr
    return job.folder / "out" / "merged"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("keys", "stored", "rows"),
    [
        ({"tokens": TOKENS}, 264, 266),
        ({"tokens": TOKENS}, 300, 300),
        ({"resize_token_embeddings_to_32x": True}, 264, 288),
        ({"resize_token_embeddings_to_32x": True}, 300, 300),
        ({"tokens": TOKENS, "shrink_embeddings": True}, 300, 266),
        ({"resize_token_embeddings_to_32x": True, "shrink_embeddings": True}, 300, 288),
    ],
)
def test_old_rows_stay_and_new_ones_start_at_their_mean(tmp_path, tied, keys, stored, rows):
    job = make_job(tmp_path, tie_word_embeddings=tied, vocab_size=stored, pad_token_id=stored - 1)
    output = job.train(**keys, **UNTRAINED)
    before, after = weights_in(tmp_path / "model"), weights_in(output)
    assert (vocab_size(output), before.keys()) == (rows, after.keys())
    for name in (EMBEDDING,) if tied else (EMBEDDING, HEAD):
        mean = before[name].mean(axis=0, dtype="f8").astype("f4")
        np.testing.assert_array_equal(after[name], np.vstack([before[name], *[mean] * 32])[:rows])
    pad = json.loads((output / "config.json").read_text())["pad_token_id"]
    assert pad == (stored - 1 if stored <= rows else None)


def test_random_rows_have_the_models_initial_deviation(tmp_path):
    job = make_job(tmp_path, tie_word_embeddings=False, initializer_range=0.5)
    tokens = json.dumps([f"<{n}>" for n in range(201)])
    weights = weights_in(job.train(tokens=tokens, mean_resizing_embeddings=False, **UNTRAINED))
    new = np.stack([weights[EMBEDDING][264:], weights[HEAD][264:]])
    assert (new.mean(), new.std(), np.mean(abs(new) < 0.5)) == pytest.approx((0, 0.5, 0.683), abs=0.015)
    assert len(np.unique(new.reshape(-1, 32), axis=0)) == 400


@pytest.mark.parametrize(("tied", "from_mean", "bf16"), [(True, True, True), (False, False, False)])
def test_the_same_bits_at_any_rank_count_and_across_a_resume(tmp_path, tied, from_mean, bf16):
    job = make_job(tmp_path, tie_word_embeddings=tied)
    # These rows span several grains, so that ranks share them.
    tokens = json.dumps(["<a>", "<b>", "<c>", *(f"<{n}>" for n in range(300))])
    keys = {"tokens": tokens, "mean_resizing_embeddings": from_mean, "bf16": bf16}
    one = job.train(output_dir="one", **keys)
    three = job.train(3, output_dir="three", zero_stage=3, **keys)
    resumed = job.train(2, output_dir="resumed", resume_from_checkpoint=three / "checkpoint-2", **keys)
    assert len({(output / "model.safetensors").read_bytes() for output in (one, three, resumed)}) == 1
    assert not np.array_equal(*weights_in(one)[EMBEDDING][264:266])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": '["<a>", "<c>", "<b>"]'}, "tokens"),
        ({"mean_resizing_embeddings": False}, "mean_resizing_embeddings (true then, false now)"),
        ({"added_tokens_overrides": "{260: <x>}"}, "added_tokens_overrides"),
        ({"resize_token_embeddings_to_32x": True}, "[288, 32]"),
    ],
)
def test_a_resume_notices_other_tokens(tmp_path, change, message):
    job = make_job(tmp_path)
    keys = {"tokens": TOKENS, "auto_resume_from_checkpoints": True}
    job.train(**keys)
    assert message in refusal(job.launch(**keys | change))


def test_a_checkpoint_without_a_row_for_the_pad_token_still_resumes(tmp_path):
    job = make_job(tmp_path, vocab_size=263)
    plain = job.train(output_dir="plain")
    result = job.launch(resume_from_checkpoint=plain / "checkpoint-2", **PAD)
    assert "no embedding for pad_token '[PAD]'" in result.stderr
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()
    assert json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())["pad_token"] == "<|im_end|>"
    assert vocab_size(job.train(output_dir="new", **PAD)) == 264


def test_tokens_that_only_the_tokenizer_has_get_rows_unless_those_would_stay_frozen(tmp_path):
    job = make_job(tmp_path)
    edit(tmp_path / "model" / "tokenizer_config.json", additional_special_tokens=["<a>", "<b>"])
    assert "list the token in 'tokens'" in refusal(job.launch(**LORA))
    assert vocab_size(job.train()) == 265


def test_the_preview_and_the_plan_see_the_tokens(tmp_path):
    job = make_job(tmp_path, vocab_size=300)
    assert job.samples(tokens=TOKENS)[0]["input_ids"] == [256, 15, 220, 264, 15, 263, 265, 259]
    assert job.samples(tokens='["<b>", "<a>", "<c>"]')[0]["input_ids"][3] == 263  # Not from the same cache.
    total = sum(tensor.size for tensor in weights_in(tmp_path / "model").values())
    plan = job.launch(1, "plan", tokens=json.dumps([f"<{n}>" for n in range(47)]))
    assert f"{total + 10 * 32:,} parameters" in plan.stdout


def test_an_export_with_the_base_models_config_has_the_checkpoints_size(tmp_path):
    make_job(tmp_path).train(tokens=TOKENS)
    words = ["export", "out/checkpoint-2", "export", "--format", "hf", "--model", "model"]
    assert run([Path(ZRUN).with_name("zckpt"), *words], tmp_path).returncode == 0
    assert vocab_size(tmp_path / "export") == 266


def test_an_adapter_records_the_files_digest_and_its_vocabulary(tmp_path):
    job = make_job(tmp_path, vocab_size=263)
    digest = (job.train(output_dir="plain", **LORA) / "zrun-base.txt").read_text().split()[1]
    assert (job.train(**LORA, **PAD) / "zrun-base.txt").read_text() == f"3 {digest} 264 mean\n"
    job.train(output_dir="other")
    assert "trained on other weights" in refusal(job.launch(1, "merge", base_model="other"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("from_mean", [False, True])
def test_a_merge_has_the_rows_that_training_used_without_the_runs_keys(tmp_path, tied, from_mean):
    job = make_job(tmp_path, tie_word_embeddings=tied, initializer_range=0.3)
    keys = {"resize_token_embeddings_to_32x": True, "mean_resizing_embeddings": from_mean, **UNTRAINED}
    full = job.train(output_dir="full", **keys)
    adapter = job.train(2, zero_stage=3, seed=42, **keys, **LORA)
    assert logged(adapter, "loss") == pytest.approx(logged(full, "loss"), rel=1e-6)
    path = adapter / "adapter_model.safetensors"
    row = {"base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta": np.ones((1, 32), "f4")}
    save_file(read_tensors(path) | row, path)
    edit(adapter / "adapter_config.json", trainable_token_indices=[265])
    want = {name: values.copy() for name, values in weights_in(full).items()}
    want[EMBEDDING][265] = 1
    merged = merge(job)
    assert vocab_size(merged) == 288
    np.testing.assert_equal(weights_in(merged), want)


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_an_adapter_with_new_tokens_needs_the_same_tokens(tmp_path, command):
    job = make_job(tmp_path)
    keys = LORA | {"lora_modules_to_save": "[embed_tokens, lm_head]"}
    job.train(tokens=TOKENS, output_dir="start", **keys)
    for tokens in ('["<b>", "<a>", "<c>"]', "[]"):
        result = job.launch(1, command, lora_model_dir="start", tokens=tokens, **keys)
        assert "has '<a>' as token 263, and this run does not" in refusal(result)
    assert job.launch(1, command, lora_model_dir="start", tokens=TOKENS, **keys).returncode == 0


def test_an_adapter_must_train_the_new_tokens(tmp_path):
    job = make_job(tmp_path, tie_word_embeddings=False)
    assert "{embed_tokens: [263, 264, 265], lm_head:" in refusal(job.launch(tokens=TOKENS, **LORA))
    result = job.launch(tokens=TOKENS, peft_trainable_token_indices="[263,264,265]", **LORA)
    assert "cannot learn to write them" in refusal(result)
    both = "{embed_tokens: [263, 264, 265], lm_head: [263, 264, 265]}"
    # Ranks of one host write the trained rows into one shared copy of the frozen table.
    keys = {"tokens": TOKENS, "peft_trainable_token_indices": both, "global_batch_size": 4, **LORA}
    alone, shared = (
        job.train(ranks, output_dir=ranks, **keys) / "adapter_model.safetensors" for ranks in (1, 3)
    )
    assert shared.read_bytes() == alone.read_bytes()


def test_the_frozen_record_of_a_resized_base_gives_the_same_rows(tmp_path):
    models = ROOT / "test" / "fixtures" / "models"
    shutil.copytree(models / "llama-lora", tmp_path / "out", ignore=shutil.ignore_patterns("merged"))
    shutil.copy(models.parent / "zrun-base-v3.txt", tmp_path / "out" / "zrun-base.txt")
    head = weights_in(merge(Job(tmp_path, base_model=models / "llama")))[HEAD]
    assert head.shape == (128, 64)
    assert head[-1, -3:].tolist() == pytest.approx([0.011576213, -0.019754585, -0.021808386], rel=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": "{bos_token: <s>}"}, "tokens must be a list of strings"),
        ({"tokens": '[""]'}, "each entry of tokens"),
        ({"tokens": "x" * 1025}, "at most 1,024 bytes"),
        ({"special_tokens": "{sep_token: <sep>}"}, "the list additional_special_tokens"),
        ({"added_tokens_overrides": "{first: <x>}"}, "each key of added_tokens_overrides"),
        ({"added_tokens_overrides": "{5: <x>}"}, "the id 5, which is not among the added_tokens"),
        ({"added_tokens_overrides": "{260: <s>}"}, "would give '<s>' two ids, 256 and 260"),
        ({"added_tokens_overrides": "{260: <x>, 261: <x>}"}, "would give '<x>' two ids, 260 and 261"),
        ({"eot_tokens": "<x>"}, "or add it with 'tokens'"),
        ({"tokens": "<x>", "base_model": ROOT / "test/fixtures/models/llama"}, "tokenizer.json is missing"),
    ],
)
def test_a_mistake_is_named(tmp_path, keys, message):
    assert message in refusal(make_job(tmp_path).launch(**keys))
