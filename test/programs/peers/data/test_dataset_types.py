"""Dataset types and the keys that choose rows, against axolotl's recorded text, TRL and transformers."""

import json
import random
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from chat_model import Chat, turns
from harness import MODELS, ROOT, TINY_LLAMA, Job, logged, write_rows
from transformers import AutoTokenizer
from transformers.trainer_pt_utils import get_length_grouped_indices

AXOLOTL = json.loads((ROOT / "test" / "fixtures" / "axolotl_prompts.json").read_text())
ALPACA = {"instruction": "Q", "output": "A"}
CHATML = "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n⟦B<|im_end|>⟧\n"


def marked(job, **overrides):
    """Each sample's text, with its trained tokens in brackets."""
    result = job.launch(1, "preview", **overrides)
    assert result.returncode == 0, result.stderr
    return [part.partition("\n")[2][:-1] for part in result.stdout.split("--- sample ")[1:]]


@pytest.mark.parametrize("case", AXOLOTL["types"], ids=lambda case: str(case["type"])[:40])
def test_a_type_gives_the_text_and_the_mask_of_axolotl(tmp_path, case):
    job = Chat(tmp_path, case["rows"], {"type": case["type"]})
    assert marked(job) == case["texts"]
    assert all(sample["labels"] == sample["input_ids"] for sample in job.samples(train_on_inputs=True))
    # The last row has the fewest columns, so a table of it alone has no null.
    pq.write_table(pa.Table.from_pylist(case["rows"][-1:]), tmp_path / "rows.parquet")
    assert marked(job, **job.with_keys(path="rows.parquet")) == case["texts"][-1:]


def test_an_instruction_in_the_column_input_gets_the_format(tmp_path):
    kind = {"field_instruction": "input", "format": "[{instruction}|{input}|{{input}}]"}
    job = Chat(tmp_path, [{"input": "Q", "output": "A"}], {"type": kind})
    assert marked(job) == ["<s>[Q|Q|{input}]⟦A<|im_end|>⟧"]


def test_empty_prompts_are_reported(tmp_path):
    rows = [{"prompt": prompt, "completion": "A"} for prompt in ("Q", "", None)]
    assert (
        "2 empty prompts" in Chat(tmp_path, rows, {"type": "prompt_completion"}).launch(1, "preview").stderr
    )


def test_every_spelling_of_a_prompt_style_gives_that_style(tmp_path):
    job = Chat(tmp_path, [ALPACA], {"type": "alpaca:chatml"})
    want = marked(job)
    assert want != marked(job, **job.with_keys(type="alpaca"))
    assert marked(job, **job.with_keys(type="alpaca_chat", conversation="chatml")) == want
    keys = job.with_keys(type="alpaca", prompt_style="chatml")
    assert marked(job, **keys) == want
    assert "axolotl ignores that key, and needs type: alpaca:chatml" in job.launch(**keys).stderr


def test_sharegpt_is_a_chat_in_the_format_of_its_conversation(tmp_path):
    row = {"conversations": [{"from": "client", "value": "A"}, {"from": "clerk", "value": "B"}]}
    keys = {"type": "sharegpt", "field_human": "client", "field_model": "clerk", "train_on_split": "train"}
    job = Chat(tmp_path, [row], keys, chat_template="alpaca")
    assert marked(job, **job.with_keys(conversation="chatml", strict=False)) == [CHATML]
    assert marked(job) == ["<s>### Instruction:\nA\n\n### Response:\n⟦B<|im_end|>⟧"]


def test_prompts_and_completions_are_tokenized_as_one_text(tmp_path):
    rows = [
        {"q": "The license is", "a": " free."},
        {"q": "Under ", "a": "the terms"},
        {"q": "", "a": "So it is"},
    ]
    source = {"path": write_rows(tmp_path / "rows.jsonl", rows), "field_prompt": "q", "field_completion": "a"}
    tokenizer = AutoTokenizer.from_pretrained(TINY_LLAMA)
    for keys in ({}, {"type": "prompt_completion"}, {"type": "completion"}):
        samples = Job(tmp_path, base_model=TINY_LLAMA, datasets=[source | keys]).samples()
        want = [tokenizer(row["q"] + row["a"] + tokenizer.eos_token).input_ids for row in rows]
        assert [sample["input_ids"] for sample in samples] == want
        trained = [
            tokenizer.decode([label for label in sample["labels"] if label >= 0]) for sample in samples
        ]
        assert trained == [text + tokenizer.eos_token for text in (" free.", " the terms", "So it is")]


def test_of_a_chat_with_a_prompt_only_the_completion_is_trained(tmp_path):
    messages = turns("X", "Y", "A", "B")
    rows = [{"prompt": "A", "completion": "B"}, {"prompt": messages[:3], "completion": messages[3:]}]
    earlier = "<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\nY<|im_end|>\n"
    job = Chat(tmp_path, rows, chat_template="chatml")
    assert marked(job) == [CHATML, earlier + CHATML]
    assert "for messages, write 'type: chat_template'" in job.refusal(
        **job.with_keys(type="prompt_completion")
    )


def test_reasoning_is_found_by_its_key_or_its_tags(tmp_path):
    answers = [
        {"content": "B", "notes": "R"},
        {"content": "<reasoning> R </reasoning> B"},
        {"content": "<|begin_of_thought|>R<|end_of_thought|>\n<|begin_of_solution|> B <|end_of_solution|>"},
    ]
    rows = [[*turns("A"), {"role": "assistant"} | answer] for answer in answers]
    job = Chat(tmp_path, rows, {"field_thinking": "notes", "split_thinking": True}, chat_template="qwen3")
    assert marked(job) == [CHATML.replace("B", "<think>\nR\n</think>\n\nB")] * 3


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (ALPACA, {"type": "alpacca"}, "did you mean 'alpaca'?"),
        (ALPACA, {"type": "chat_template.default"}, "'chat_template.default' is not supported"),
        (ALPACA, {"type": "alpaca:vicuna"}, "must be instruct, chat, chatml or phi, not 'vicuna'"),
        (ALPACA, {"type": "alpaca:chat", "prompt_style": "phi"}, "names the prompt styles 'chat' and 'phi'"),
        (ALPACA, {"type": "alpaca", "field_output": "a"}, "indent it under 'type'"),
        (ALPACA, {"type": "alpaca", "field_prompt": "a"}, "need type: prompt_completion"),
        (ALPACA, {"type": "sharegpt", "conversation": "vicuna_v1.1"}, "give the dataset a chat_template"),
        (ALPACA, {"type": "sharegpt", "conversation": "chatml", "chat_template": "gemma"}, "two formats"),
        (ALPACA, {"type": {"fromat": "x"}}, "unknown key 'type.fromat'"),
        (
            ALPACA,
            {"type": {"format": "{question}"}},
            "'{question}', but can hold only {instruction} and {input}",
        ),
        (ALPACA, {"type": {"no_input_format": "{input}"}}, "type.no_input_format is invalid"),
        (ALPACA, {"type": {"format": "{instruction} {"}}, "write a literal brace twice"),
        (
            ALPACA,
            {"type": {"format": {"instruction": None}}},
            "put quotes around one that starts with a brace",
        ),
        (ALPACA, {"type": {"field_instruction": "input"}}, "rows.jsonl:1: 'input' is missing"),
        (ALPACA, {"type": {"field_input": "a", "field_output": "a"}}, "reads the column 'a' twice"),
        (ALPACA, {"type": {"field_output": "answer"}}, "rows.jsonl:1: 'answer' is missing"),
        (ALPACA, {"type": "alpaca", "shards": 2, "shards_idx": 2}, "must be below shards, which is 2"),
        (ALPACA, {"type": "alpaca", "shards": 2, "shards_idx": 1}, "lower its 'shards'"),
        ({"prompt": "Q", "completion": "A"}, {"type": "completion"}, "write 'type: prompt_completion'"),
        (
            {"segments": [{"text": "A", "label": "no"}]},
            {"type": "input_output"},
            "segment 1: 'label' must be",
        ),
        ({"segments": [{"text": "AB", "label": False}]}, {"type": "input_output"}, "whose label is true"),
    ],
)
def test_refusals_name_the_cause(tmp_path, row, keys, message):
    assert message in Chat(tmp_path, [row], keys).refusal("preview")


def numbers_in(folder, source, **keys):
    job = Job(folder, base_model=MODELS / "llama", datasets=[source], **keys)
    return [sample["input_ids"][1] for sample in job.samples()]


def test_shards_divide_a_split_at_random_into_the_sizes_that_datasets_gives(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, number]} for number in range(60)])
    source = {"path": path, "split": "train[10:]", "shards": 4}
    parts = [numbers_in(tmp_path, source | {"shards_idx": index}) for index in range(4)]
    assert sorted(number for part in parts for number in part) == list(range(10, 60))
    rows = datasets.Dataset.from_dict({"x": range(50)})
    assert [len(part) for part in parts] == [len(rows.shard(4, index)) for index in range(4)]
    assert numbers_in(tmp_path, source) == parts[0] != numbers_in(tmp_path, source, seed=1)


def test_splits_and_subsets_are_chosen_by_their_other_spellings(tmp_path):
    folder = tmp_path / "set"
    card = "---\nconfigs:\n- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b}\n---\n"
    for number, name in enumerate(["a/train", "a/test", "b/train", "b/test"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / f"{name}.jsonl", [{"input_ids": [1, number]}])
    (folder / "README.md").write_text(card)
    assert numbers_in(tmp_path, {"path": folder, "name": ["b", "a"], "train_on_split": "test"}) == [3, 1]
    assert numbers_in(
        tmp_path, {"path": folder, "name": "a", "train_on_split": "test", "split": "train"}
    ) == [0]
    assert numbers_in(tmp_path, {"path": folder / "b" / "train.jsonl", "split": "test"}) == [2]


def lengths_job(folder, lengths, **keys):
    rows = write_rows(folder / "rows.jsonl", [{"input_ids": [1] * length} for length in lengths])
    return Job(folder, base_model=MODELS / "llama", datasets=[{"path": rows}], group_by_length=True, **keys)


def tokens_by_step(output):
    totals = logged(output, "tokens/total")
    return [after - before for before, after in zip([0, *totals], totals, strict=False)]


@pytest.mark.parametrize(("count", "batch"), [(3, 4), (41, 3), (64, 2), (230, 1)])
def test_group_by_length_orders_an_epoch_as_transformers_does(tmp_path, monkeypatch, count, batch):
    generator = random.Random(count)
    lengths = [generator.randint(2, 30) for _ in range(count - 1)] + [31]
    monkeypatch.setattr(torch, "randperm", lambda size, generator: torch.arange(size))
    order = [lengths[index] for index in get_length_grouped_indices(lengths, batch)]
    job = lengths_job(tmp_path, lengths, global_batch_size=batch, shuffle_merged_datasets=False)
    assert tokens_by_step(job.train()) == [sum(order[at : at + batch]) for at in range(0, count, batch)]


def test_grouped_runs_are_the_same_at_any_rank_count_and_a_resume_notices_the_key(tmp_path):
    lengths = list(range(2, 34))
    job = lengths_job(tmp_path, lengths, global_batch_size=4, num_epochs=2, save_steps=5)
    whole = job.train(output_dir="whole")
    steps = tokens_by_step(whole)
    assert sum(steps[:8]) == sum(steps[8:]) == sum(lengths)
    assert steps[:8] != steps[8:]
    shutil.copytree(whole / "checkpoint-5", tmp_path / "out" / "checkpoint-5")
    changed = job.launch(auto_resume_from_checkpoints=True, group_by_length=False)
    assert changed.returncode == 2
    assert "with group_by_length" in changed.stderr
    resumed = job.train(3, auto_resume_from_checkpoints=True)
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
