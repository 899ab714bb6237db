"""The examples on the real SmolLM2 models. ZRUN_TEST_TEXT names another text for examples/smollm2.cfg."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, Job, logged
from peft import PeftModel
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROW_TOKENS = 128


@pytest.fixture(scope="module")
def cache(tmp_path_factory, download):
    download(MODEL, "config.json", listed=True)
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def job(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))  # It starts empty, so zrun downloads the model itself.
    shutil.copy(ROOT / "examples" / "smollm2.cfg", tmp_path / "train.cfg")
    # Our own source is text that the model cannot know by heart, as it does a licence.
    sources = (
        [Path(os.environ["ZRUN_TEST_TEXT"])]
        if "ZRUN_TEST_TEXT" in os.environ
        else sorted(ROOT.glob("sharding/*.cpp"))
    )
    (tmp_path / "input.txt").write_text("".join(path.read_text() for path in sources))
    return Job(tmp_path)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-3)])
def test_token_ids_and_the_first_loss_equal_those_of_hugging_face(job, cache, bf16, tolerance):
    got = [token for sample in job.samples() for token in sample["input_ids"]]
    model_folder = next(cache.glob("*/snapshots/*"))
    ids = (
        Tokenizer.from_file(str(model_folder / "tokenizer.json"))
        .encode((job.folder / "input.txt").read_text())
        .ids
    )
    assert got == [*ids, 0][: len(got)]
    assert len(got) >= len(ids)

    output = job.train(
        2,
        bf16=bf16,
        sequence_len=ROW_TOKENS,
        max_steps=1,
        val_set_size=0,
        shuffle_merged_datasets=False,
        save_strategy="no",
        output_dir="out",
    )
    batch = torch.tensor(ids[: 4 * ROW_TOKENS]).view(4, ROW_TOKENS)
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)(
            batch, labels=batch
        ).loss.item()
    print(f"zrun {logged(output, 'loss')[0]}, transformers {want}")
    assert logged(output, "loss") == pytest.approx([want], rel=tolerance)


def test_the_evaluation_loss_falls_and_transformers_generates_from_the_result(job):
    output = job.train(2, sequence_len=64, max_steps=6, val_set_size=6, save_strategy="no", output_dir="out")
    first, last = logged(output, "eval_loss")
    assert last < first
    prompt = AutoTokenizer.from_pretrained(output)("one, two, three, four,", return_tensors="pt")
    generated = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32).generate(
        **prompt, max_new_tokens=3, do_sample=False
    )
    assert AutoTokenizer.from_pretrained(output).decode(generated[0]).endswith("five, six")


def test_the_lora_example_teaches_its_answers(tmp_path, download):
    # Here the official client fills the cache, with the files that from_pretrained needs below as well.
    tokenizer_files = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    download(
        f"{MODEL}-Instruct", "config.json", "generation_config.json", "model.safetensors", *tokenizer_files
    )
    shutil.copy(ROOT / "examples" / "lora.cfg", tmp_path / "train.cfg")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    job = Job(tmp_path)
    output = job.train(2, output_dir="out")
    assert job.launch(1, "merge", output_dir="out").returncode == 0
    chats = [
        json.loads(line)["messages"] for line in (ROOT / "examples" / "chat.jsonl").read_text().splitlines()
    ]
    tokenizer = AutoTokenizer.from_pretrained(output / "merged", padding_side="left")
    assert [sample["input_ids"] for sample in job.samples()] == tokenizer.apply_chat_template(chats)[
        "input_ids"
    ]
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def answers(model):
        ids = model.generate(**prompts, max_new_tokens=16, do_sample=False)
        return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

    want = [chat[-1]["content"] for chat in chats]
    assert answers(AutoModelForCausalLM.from_pretrained(output / "merged", dtype=torch.float32)) == want
    base = AutoModelForCausalLM.from_pretrained(f"{MODEL}-Instruct", dtype=torch.float32)
    assert answers(PeftModel.from_pretrained(base, output)) == want


def test_the_qlora_example_stops_early_and_answers_with_its_new_token(tmp_path, download):
    download(f"{MODEL}-Instruct", "config.json", listed=True)
    shutil.copy(ROOT / "examples" / "qlora.cfg", tmp_path / "train.cfg")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    job = Job(tmp_path)
    output = job.train(1, output_dir="out")
    state = json.loads((output / "trainer_state.json").read_text())
    assert state["best_global_step"] < state["global_step"] < state["max_steps"]

    rows = (ROOT / "examples" / "facts" / "validation.jsonl").read_text().splitlines()
    chats = [json.loads(row)["messages"] for row in rows[:-1]]
    want = [chat[-1]["content"] for chat in chats]
    prompts = [f"--prompt={chat[1]['content']}" for chat in chats]
    generated = job.launch(1, "generate", f"--system={chats[0][0]['content']}", *prompts, output_dir="out")
    assert generated.stdout.splitlines() == want, generated.stderr

    assert job.launch(1, "merge", output_dir="out").returncode == 0
    tokenizer = AutoTokenizer.from_pretrained(output / "merged", padding_side="left")
    inputs = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(output / "merged", dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    assert ids[:, 0].tolist() == [49152] * len(chats)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == want
