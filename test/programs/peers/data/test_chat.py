"""Which tokens of chats and instructions are trained, and what is reported about them."""

import json

import pytest
from chat_model import REAL_TEMPLATES, Chat, turns
from transformers import AutoTokenizer

ABCD = turns("A", "B", "C", "D")


def flagged(index, flag):
    return [turn | ({"train": flag} if place == index else {}) for place, turn in enumerate(ABCD)]


@pytest.mark.parametrize(
    ("messages", "dataset", "config", "want"),
    [
        (ABCD, {}, {}, "B$ D$"),
        (ABCD, {"train_on_eos": "last"}, {}, "B D$"),
        (ABCD, {"train_on_eos": "all"}, {}, "$ B$ $ D$"),
        (ABCD, {"train_on_eos": "none"}, {}, "B D"),
        (ABCD, {}, {"train_on_inputs": True}, "A$ B$ C$ D$"),
        (ABCD, {"roles_to_train": []}, {}, None),
        (flagged(3, True), {"roles_to_train": []}, {}, "D$"),
        (flagged(1, False), {}, {}, "D$"),
        (flagged(1, 0), {"roles_to_train": ["gpt", "human"]}, {}, "A$ C$ D$"),
        (turns("A", "[[1]]", "C", "@]"), {}, {}, "[[1]]$ @]$"),
    ],
)
def test_the_label_table(tmp_path, messages, dataset, config, want):
    chat = Chat(
        tmp_path, [messages], dataset | {"message_field_training": "train"}, chat_template="chatml", **config
    )
    if want is None:
        assert "nothing is left to train on, so check that its messages have a role" in chat.refusal()
    else:
        assert " ".join(chat.trained()).replace("<|im_end|>", "$") == want


TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "<é>", "parameters": {"z": 1.0, "a": {}}}}
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "sky", "arguments": {"town": "東京", "days": 2}},
}
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "dry", "tool_call_id": "abcdefghi"},
    *turns("", "No, да.", "Sure?", "Yes.")[1:],
]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("mistral_medium_3_5", "</s>"),
    ],
)
def test_real_templates_give_the_ids_of_transformers_and_train_the_answers(tmp_path, name, end):
    template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
    # As such data is often kept: with nulls for missing keys, and with JSON in strings.
    stored = [{"tool_calls": None} | turn for turn in WITH_TOOLS]
    stored[2]["tool_calls"] = [
        CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    ]
    row = {"messages": stored, "tools": json.dumps(TOOLS)}
    chat = Chat(tmp_path, [row], tokenizer={"eos_token": end, "chat_template": template})
    want = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(WITH_TOOLS, tools=TOOLS)
    assert chat.samples()[0]["input_ids"] == want["input_ids"]
    call, *answers = chat.trained()
    assert '{"town": "東京", "days": 2}' in call
    assert call.endswith(end)
    assert "dry" not in call
    opening = "<think>\n\n</think>\n\n" if name == "qwen3" else ""
    assert answers == [f"No, да.{end}", f"{opening}Yes.{end}"]


@pytest.mark.parametrize(
    ("name", "end"), [("llama3_1", "<|eot_id|>"), ("qwen3", "<|im_end|>"), ("mistral_medium_3_5", "</s>")]
)
def test_a_long_chat_is_trained_as_its_parts_are_without_a_render_for_each(tmp_path, name, end):
    """The template refuses every long chat but the real one, so the work for a turn must be bounded."""
    messages = WITH_TOOLS + WITH_TOOLS[1:] * 19
    is_other = "messages | map(attribute='content') | join('|') != real"
    guard = "{% if messages | length > 40 and " + is_other + " %}{{ raise_exception('long') }}{% endif %}"
    tokenizer = {"eos_token": end, "chat_template": guard + (REAL_TEMPLATES / f"{name}.jinja").read_text()}

    def trained(said):
        (folder := tmp_path / str(len(said))).mkdir()
        real = "|".join(message["content"] for message in said)
        keys = {"chat_template_kwargs": {"real": real}, "sequence_len": 20_000}
        return Chat(folder, [{"messages": said, "tools": TOOLS}], tokenizer=tokenizer, **keys).trained()

    short = trained(WITH_TOOLS + WITH_TOOLS[1:])
    assert trained(messages) == short[:3] * 19 + short[3:]


@pytest.mark.parametrize(
    "header", ["{{ loop.index }}", "{{ '#' * (loop.index % 7) }}", "{% if loop.index == 50 %}!{% endif %}"]
)
@pytest.mark.parametrize("trained_turns", [range(100), range(1, 100, 2), [3, 60, 61, 99]])
def test_a_long_chat_is_trained_rightly_where_the_prompts_differ(tmp_path, header, trained_turns):
    said = turns(*("ab"[: index % 3] for index in range(100)))
    messages = [turn | {"train": index in trained_turns} for index, turn in enumerate(said)]
    template = (
        "{% for m in messages + [none] * add_generation_prompt %}" + header + ":"
        "{% if m %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    chat = Chat(tmp_path, [messages], {"message_field_training": "train"}, chat_template_jinja=template)
    want = [m["content"] for m in messages if m["train"] and (m["content"] or m["role"] == "assistant")]
    assert chat.trained() == [f"{content}<|im_end|>" for content in want]


def test_the_built_in_llama3_template_is_the_real_one(tmp_path):
    chat = Chat(tmp_path, [turns(" A", "B\n")], chat_template="llama3", eot_tokens=["<|eot_id|>"])
    real = chat.samples(chat_template="jinja", chat_template_jinja=REAL_TEMPLATES / "llama3.jinja")
    assert chat.samples() == real
    assert chat.trained() == ["B<|eot_id|>"]


def test_other_names_for_fields_and_roles(tmp_path):
    said = [{"from": "human", "value": [{"type": "text", "text": "A"}]}, {"from": "bot", "value": "B"}]
    dataset = {
        "field_messages": "conversations",
        "message_property_mappings": {"role": "from", "content": "value"},
        "roles": {"user": ["human"], "assistant": ["bot"]},
    }
    template = "{% for m in messages %}{{ m.role + sign + m.content + eos_token }}{% endfor %}"
    chat = Chat(
        tmp_path,
        [{"system": "S", "conversations": said}],
        dataset,
        chat_template_jinja=template,
        chat_template_kwargs={"sign": "="},
    )
    assert (
        chat.decode(chat.samples()[0]["input_ids"])
        == "system=S<|im_end|>user=A<|im_end|>assistant=B<|im_end|>"
    )


def test_the_top_level_template_replaces_the_tokenizers_and_is_saved(tmp_path):
    dataset = {"chat_template": "tokenizer_default"}
    chat = Chat(
        tmp_path,
        [ABCD],
        dataset,
        {"chat_template": "{{ raise_exception('unused') }}"},
        chat_template="chatml",
    )
    saved = AutoTokenizer.from_pretrained(chat.train())
    assert saved.apply_chat_template(ABCD)["input_ids"] == chat.samples()[0]["input_ids"]


def test_turns_without_a_trained_terminator_stop_the_run_but_not_the_preview(tmp_path):
    chat = Chat(tmp_path, [ABCD], tokenizer={"eos_token": "</s>"}, chat_template="chatml")
    assert "ends 2 trained turns with '<|im_end|>'" in chat.refusal()
    assert "add it to eot_tokens" in chat.refusal()
    assert "2 trained turns without an end-of-turn token" in chat.launch(1, "preview").stderr
    for remedy, stops in (
        ({"eot_tokens": "<|im_end|>"}, [257, 0, 259]),
        ({"special_tokens": '{eos_token: "<|im_end|>", bos_token: <s>}'}, [259, 0]),
    ):
        output = chat.train(overwrite_output_dir=True, **remedy)
        assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == stops
    assert AutoTokenizer.from_pretrained(output).eos_token == "<|im_end|>"


@pytest.mark.parametrize(
    ("closing", "cause"),
    [("|end|\n", "ends a turn with '|end|', which is ordinary text"), ("", "writes nothing")],
)
def test_ordinary_text_is_never_advised_as_a_stop_token(tmp_path, closing, cause):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}CLOSING{% endfor %}"
    chat = Chat(tmp_path, [ABCD], chat_template_jinja=template.replace("CLOSING", closing))
    assert cause in chat.refusal()
    assert "eot_tokens" not in chat.refusal()
    chat.train(chat_template_jinja=json.dumps(template.replace("CLOSING", "{{ eos_token }}")))


def test_a_stop_token_that_the_tokenizer_spells_out_is_named(tmp_path):
    chat = Chat(tmp_path, [ABCD], chat_template="chatml")
    path = tmp_path / "model/tokenizer_config.json"

    def declare(single_word):
        token = {"content": "<|im_end|>", "special": True, "normalized": False, "single_word": single_word}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": {"259": token}}))

    declare(True)
    assert "with 'normalized' and 'single_word' false" in chat.refusal()
    declare(False)
    chat.train()


def test_the_stop_tokens_of_generate_end_turns_without_configuration(tmp_path):
    chat = Chat(tmp_path, [ABCD], tokenizer={"eos_token": "</s>"}, chat_template="chatml")
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": [257, 259]}')
    assert chat.trained() == ["B<|im_end|>", "D<|im_end|>"]
    chat.train()


def test_calls_that_end_in_another_token_than_answers_need_it_as_a_stop_token(tmp_path):
    template = """{% for m in messages %}{{ m.role }}:{{ m.content }}
        {%- if m.tool_calls %}({{ m.tool_calls[0].function | tojson }})<|eot_id|>
        {%- else %}<|im_end|>{% endif %}
        {%- endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
    chat = Chat(tmp_path, [WITH_TOOLS], chat_template_jinja=template)
    call = f"({json.dumps(CALL['function'], ensure_ascii=False)})<|eot_id|>"
    assert chat.trained() == [call, "No, да.<|im_end|>", "Yes.<|im_end|>"]
    assert "ends 1 trained turn with '<|eot_id|>'" in chat.refusal()
    chat.train(eot_tokens="<|eot_id|>")


MARKED = """{% macro turn(m) %}{% if m.role == 'assistant' %}A:
{%- generation %}{{ m.content }}END{% endgeneration %}REST
{% else %}U:{{ m.content }}<|im_end|>{% endif %}{% endmacro %}
{%- for m in messages %}{{ '' + turn(m) }}{% endfor %}"""


@pytest.mark.parametrize(
    ("end", "rest", "messages", "dataset", "want"),
    [
        ("<|im_end|>!", "", ABCD, {}, "B$! D$!"),
        ("<|im_end|>!", "", flagged(1, False), {}, "D$!"),
        ("<|im_end|>!", "", flagged(0, True), {}, "A$ B$! D$!"),
        ("<|im_end|>!", "", ABCD, {"train_on_eos": "none"}, "B D"),
        ("<|im_end|>", "", ABCD, {"train_on_eos": "last"}, "B D$"),
        ("", " <|im_end|>", ABCD, {}, "B $ D $"),
        ("<|im_end|>", "", [ABCD[0], ABCD[1] | {"train": False}, ABCD[3]], {}, "D$"),
    ],
)
def test_generation_markers_decide_within_the_trained_turns(tmp_path, end, rest, messages, dataset, want):
    template = MARKED.replace("END", end).replace("REST", rest)
    chat = Chat(
        tmp_path, [messages], dataset | {"message_field_training": "train"}, chat_template_jinja=template
    )
    assert " ".join(chat.trained()).replace("<|im_end|>", "$") == want


@pytest.mark.parametrize(
    ("variables", "want"),
    [({}, "<think>\n\n</think>\n\nD<|im_end|>"), ({"enable_thinking": False}, "D<|im_end|>")],
)
def test_what_the_generation_prompt_writes_is_not_trained(tmp_path, variables, want):
    row = {"messages": ABCD, "chat_template_kwargs": variables}
    chat = Chat(tmp_path, [row], chat_template_jinja=REAL_TEMPLATES / "qwen3.jinja")
    assert chat.trained() == ["B<|im_end|>", want]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "smollm2"])
def test_answers_that_open_a_chat_follow_each_other_or_are_empty(tmp_path, name):
    said = [ABCD[1], ABCD[0], *turns("", "", "", "E")[1::2], ABCD[2], ABCD[3]]
    chat = Chat(tmp_path, [said], chat_template_jinja=REAL_TEMPLATES / f"{name}.jinja")
    assert chat.trained()[:3] == ["B<|im_end|>", "<|im_end|>", "E<|im_end|>"]
    assert "1 empty answer" in chat.launch(1, "preview").stderr


def test_the_preview_refuses_the_special_tokens_that_a_run_refuses(tmp_path):
    chat = Chat(tmp_path, [ABCD], chat_template="chatml", tokenizer={"split_special_tokens": True})
    assert "sets split_special_tokens" in chat.refusal("preview")


def test_terminators_that_are_cut_off_do_not_count(tmp_path):
    chat = Chat(
        tmp_path,
        [turns("A", "B" * 99)],
        chat_template="chatml",
        sequence_len=64,
        excess_length_strategy="truncate",
    )
    assert "all trained turns are cut off; raise sequence_len" in chat.refusal()


def test_a_flag_that_no_message_has_is_reported(tmp_path):
    chat = Chat(tmp_path, [ABCD], {"message_field_training": "trian"}, chat_template="chatml")
    assert "no message has the flag 'trian'" in chat.launch(1, "preview").stderr


def test_a_template_that_checks_calls_and_moves_the_tools(tmp_path):
    template = """{% for m in messages %}
        {% if m.role == "tool" and not (m.tool_call_id and loop.previtem.tool_calls) %}
        {{ raise_exception("no call") }}{% endif %}{% if loop.revindex == 2 %}TOOLS{% endif %}
        {{ m.role }}:{{ m.content }}{{ m.tool_calls or "" }}{{ eos_token }}{% endfor %}
        {%- if add_generation_prompt %}        assistant:{% endif %}"""
    chat = Chat(
        tmp_path, [WITH_TOOLS], {"roles_to_train": ["assistant", "tool"]}, chat_template_jinja=template
    )
    assert chat.trained() == [f"{text}<|im_end|>" for text in ([CALL], "dry", "No, да.", "Yes.")]


def test_each_dataset_reports_its_rows(tmp_path):
    rows = [ABCD, turns("A", "B" * 99), turns("A" * 99, "B"), turns("A"), []]
    chat = Chat(tmp_path, rows, {"allow_dropped": "rows"}, chat_template="chatml", sequence_len=64)
    report = chat.launch().stderr
    assert "1 row, 46 tokens, 4 trained; 2 rows dropped as longer than sequence_len; 2 rows dropped" in report
    report = chat.launch(1, "preview", excess_length_strategy="truncate").stderr
    assert (
        "2 rows, 110 tokens, 48 trained; 2 rows cut to sequence_len; 3 rows dropped for having no" in report
    )
    assert (
        "rows.jsonl:2: the row has 121 tokens"
        in chat.launch(1, "preview", excess_length_strategy="raise").stderr
    )


def test_the_preview_marks_or_colours_the_trained_tokens(tmp_path, monkeypatch):
    chat = Chat(tmp_path, [turns("A", "\x1b[2JB")], chat_template="chatml")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    plain = chat.launch(1, "preview").stdout
    assert "\x1b" not in plain
    assert "assistant\n⟦" in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert chat.launch(1, "preview").stdout == plain.replace("⟦", "\x1b[1;32m").replace("⟧", "\x1b[0m")


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"turns": ABCD}, "chatml", "rows.jsonl:2: 'messages' is missing; set the dataset's field_messages"),
        ([{"speaker": "gpt"}], "chatml", "rows.jsonl:2: message 1 has no 'role'; name the key"),
        ([{"role": "user", "said": "A"}], "chatml", "message_property_mappings: {content: said}"),
        ([{"role": "assistant", "tool_calls": [{}]}], "chatml", "message 1: a tool call must be an object"),
        (turns("A", [{"text": "B", "weight": 0}]), "chatml", "message 2: 'weight' on a part of a message"),
        (flagged(1, "yes"), "chatml", "'train' must be true, false, 1 or 0"),
        (ABCD, "tokenizer_default", "the model's tokenizer has none"),
        ({"messages": [dict.fromkeys(map(str, range(1025)))]}, "chatml", "more keys than the limit"),
        (ABCD, "vicuna", "chat_template 'vicuna' is not supported"),
        (ABCD, "\n{% include 'x' %}", "chat_template_jinja:2:"),
        (ABCD, "{{ raise_exception('no such role') }}", "rows.jsonl:1: chat_template_jinja:1:"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, row, template, message):
    key = "chat_template_jinja" if "{" in template else "chat_template"
    assert message in Chat(
        tmp_path, [ABCD, row], {"message_field_training": "train"}, **{key: template}
    ).refusal("preview")


def test_alpaca(tmp_path):
    rows = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Sing.", "input": "", "output": "La"},
    ]
    chat = Chat(tmp_path, rows, {"type": "alpaca"})
    opening = (
        "<s>Below is an instruction that describes a task{}. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\n"
    )
    assert [chat.decode(sample["input_ids"]) for sample in chat.samples()] == [
        opening.format(", paired with an input that provides further context")
        + "Add.\n\n### Input:\n1, 2\n\n### Response:\n3<|im_end|>",
        opening.format("") + "Sing.\n\n### Response:\nLa<|im_end|>",
    ]
    assert chat.trained() == ["3<|im_end|>"]
    assert all(sample["labels"] == sample["input_ids"] for sample in chat.samples(train_on_inputs=True))
