"""Named chat templates, against the text that axolotl renders (test/make_golden_prompts.py)."""

import json

import pytest
from chat_model import REAL_TEMPLATES, Chat, turns
from harness import ROOT
from transformers import AutoTokenizer

AXOLOTL = json.loads((ROOT / "test" / "fixtures" / "axolotl_prompts.json").read_text())
# The test tokenizer lacks most formats' end-of-turn tokens.
ANY_END = {"train_on_eos": "none"}
SYSTEM = {"role": "system", "content": "Own."}


def real(name):
    return (REAL_TEMPLATES / f"{name}.jinja").read_text()


def saved_text(output, messages, **options):
    return AutoTokenizer.from_pretrained(output).apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("name", AXOLOTL["templates"])
def test_a_name_gives_the_text_of_axolotl_in_training_and_once_saved(tmp_path, name):
    want = AXOLOTL["templates"][name]
    rows = [AXOLOTL["chats"][key] for key in want]
    chat = Chat(tmp_path, rows, ANY_END, chat_template=name)
    assert [chat.decode(sample["input_ids"]) for sample in chat.samples()] == list(want.values())
    output = chat.train()
    assert [saved_text(output, row["messages"], tools=row.get("tools")) for row in rows] == list(
        want.values()
    )


@pytest.mark.parametrize("name", AXOLOTL["templates"])
def test_only_the_answers_are_trained(tmp_path, name):
    trained = Chat(tmp_path, [turns("A", "B", "C", "D")], ANY_END, chat_template=name).trained()
    special = {"qwen3": ["B", "<think>\n\n</think>\n\nD"], "mistral_v1": [" B", " D"]}
    assert trained == special.get(name, ["B", "D"])


def test_qwen3_prompts_as_the_real_template_does(tmp_path):
    output = Chat(tmp_path, [turns("A", "B")], chat_template="qwen3").train()
    for switch in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
        options = {"add_generation_prompt": True} | switch
        want = saved_text(output, turns("A"), chat_template=real("qwen3"), **options)
        assert saved_text(output, turns("A"), **options) == want


@pytest.mark.parametrize(
    ("name", "own", "is_kept"),
    [
        ("qwen3", "qwen3", True),
        ("qwen_25", "qwen2_5", True),
        ("gemma3", "gemma3", True),
        ("gemma", "gemma", True),
        ("cohere", "cohere", True),
        ("gemma4", "gemma4", True),
        ("qwen3_5", "qwen3_5_think", True),
        ("phi_4", "phi4", True),
        ("llama3_2_vision", "llama3_2", True),
        ("tokenizer_default_fallback_chatml", "gemma", True),
        ("qwen3", "qwen2_5", False),
        ("qwen_25", "qwen2_5_base", False),  # Its default system message is another.
        ("gemma3", "smollm2", False),
        ("llama3", "llama3", False),
    ],
)
def test_the_models_own_template_is_kept_if_it_has_that_format(tmp_path, name, own, is_kept):
    chat = Chat(tmp_path, [turns("A", "B")], ANY_END, {"chat_template": real(own)}, chat_template=name)
    output = chat.train()
    assert ((output / "chat_template.jinja").read_text() == real(own)) == is_kept
    assert chat.text() == saved_text(output, turns("A", "B"))


@pytest.mark.parametrize(
    ("own", "reason"), [({}, "has none"), ({"chat_template": real("qwen3")}, "has another")]
)
def test_a_format_that_only_the_model_can_supply_is_refused_without_it(tmp_path, own, reason):
    chat = Chat(tmp_path, [turns("A", "B")], tokenizer=own, chat_template="llama4")
    for words in ([], ["preview"]):
        assert f"llama4 needs a model whose own template has that format, and this model {reason}" in (
            chat.refusal(*words)
        )
    assert "or one of alpaca, aya, chatml" in chat.refusal(chat_template="tokenizer_default_fallback_vicuna")


def test_a_fallback_yields_to_the_top_level_template(tmp_path):
    chat = Chat(tmp_path, [turns("A", "B")], {"chat_template": "tokenizer_default_fallback_alpaca"})
    assert chat.text() == "<s>### Instruction:\nA\n\n### Response:\nB<|im_end|>"
    assert chat.text(chat_template="chatml").startswith("<|im_start|>user\nA")


@pytest.mark.parametrize("keys", [{"chat_template": "chatml"}, {}], ids=["named", "own"])
def test_the_default_system_message_is_trained_and_saved(tmp_path, keys):
    message = "Say \"é\" {{ and }} %} 'it'\\\n\x01→"
    rows = [turns("A", "B"), [SYSTEM, *turns("A", "B")]]
    chat = Chat(
        tmp_path, rows, tokenizer={"chat_template": real("qwen2_5")}, default_system_message=message, **keys
    )
    rest = "<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n"
    want = [f"<|im_start|>system\n{text}{rest}" for text in (message, "Own.")]
    assert [chat.decode(sample["input_ids"]) for sample in chat.samples()] == want
    assert chat.trained() == ["B<|im_end|>"]
    output = chat.train()
    assert [saved_text(output, row) for row in rows] == want
    assert message not in chat.text(default_system_message="")


def test_a_default_system_message_that_would_be_lost_is_refused(tmp_path):
    chat = Chat(tmp_path, [turns("A", "B")], default_system_message="Be brief.")
    assert "the chat template refuses it" in chat.refusal(chat_template="gemma")
    answers = "{% for m in messages if m.role != 'system' %}{{ m.content + eos_token }}{% endfor %}"
    assert "the chat template leaves it out" in chat.refusal(chat_template_jinja=answers)
