"""Every dialect of a chat gives the samples of its standard form, and nothing in a row is lost silently."""

import json
import re

import pytest
from chat_model import REAL_TEMPLATES, Chat, turns
from harness import write_rows
from transformers import AutoTokenizer

ARGUMENTS = {"port": "Brest", "days": 2}
FUNCTION = {"name": "tide", "arguments": ARGUMENTS}
TOOL = {
    "name": "tide",
    "description": "The tide.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}},
}
TOOLS = [{"type": "function", "function": TOOL}]
QUESTION, ANSWER = turns("Tide?", "High.")
RESULT = {"role": "tool", "name": "tide", "content": "3.1 m"}
SYSTEM = {"role": "system", "content": "Be brief."}


def calling(*functions, **fields):
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def share_gpt(*said):
    return [{"from": role, "value": value} for role, value in said]


def parts(role, *typed):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in typed]}


def real(name):
    return {"chat_template_jinja": REAL_TEMPLATES / f"{name}.jinja"}


STANDARD = [SYSTEM, QUESTION, calling(FUNCTION), RESULT, ANSWER]
CALL_DIALECTS = {
    "LLaMA-Factory": {
        "system": "Be brief.",
        "conversations": share_gpt(
            ("human", "Tide?"),
            ("function_call", json.dumps(FUNCTION)),
            ("observation", "3.1 m"),
            ("gpt", "High."),
        ),
    },
    "other names, in any case": {
        "conversations": share_gpt(
            ("System", "Be brief."),
            ("USER", "Tide?"),
            ("Tool_Call", f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"),
            ("function_response", "3.1 m"),
            ("Model", "High."),
        )
    },
    "OpenAI": {
        "messages": [
            SYSTEM,
            QUESTION,
            calling(FUNCTION | {"arguments": json.dumps(ARGUMENTS)}, content=None, refusal=None, weight=1),
            RESULT | {"content": [{"type": "text", "text": "3.1 m"}]},
            ANSWER | {"tool_calls": None},
        ]
    },
    "OpenAI's functions": {
        "messages": [
            SYSTEM,
            QUESTION,
            {"role": "assistant", "function_call": FUNCTION | {"arguments": json.dumps(ARGUMENTS)}},
            RESULT | {"role": "function"},
            ANSWER | {"tool_calls": []},
        ]
    },
    "typed parts": {
        "messages": [
            parts("system", ("text", "Be "), ("text", "brief.")),
            parts("user", ("input_text", "Tide?")),
            parts("assistant", ("tool_call", json.dumps(FUNCTION))),
            parts("tool", ("text", "3.1 m")) | {"name": "tide"},
            parts("assistant", ("output_text", "High.")),
        ]
    },
    "strings of JSON": {
        "messages": json.dumps(
            [
                SYSTEM,
                QUESTION,
                calling() | {"tool_calls": json.dumps([{"type": "function", "function": FUNCTION}])},
                RESULT,
                ANSWER,
            ]
        )
    },
}


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "llama3_1",
        "gptoss",
        "gemma4",
        "glm4moe",
        "deepseekv3",
        "mistral_large_4",
    ],
)
def test_each_dialect_of_a_tool_call_gives_the_same_sample(tmp_path, name):
    rows = [{"messages": STANDARD, "tools": TOOLS}]
    rows += [row | {"tools": json.dumps(TOOLS)} for row in CALL_DIALECTS.values()]
    chat = Chat(tmp_path, rows, {"train_on_eos": "none"}, **real(name))
    standard, *others = chat.samples()
    assert dict(zip(CALL_DIALECTS, others, strict=True)) == dict.fromkeys(CALL_DIALECTS, standard)
    call, answer = chat.trained()
    assert re.search("tide.+Brest", call, re.DOTALL)
    assert not re.search(r"3\.1|\\", call)
    assert "High." in answer
    assert "None" not in chat.text()


def test_anthropics_parts_and_parallel_calls(tmp_path):
    other = {"name": "tide", "arguments": {"port": "Cork"}}
    results = [RESULT, RESULT | {"content": "2 m"}]
    standard = [
        QUESTION,
        calling(FUNCTION, other, content="Wait.", reasoning_content="Hm."),
        *results,
        ANSWER,
    ]
    uses = [
        {"type": "tool_use", "id": "a", "name": "tide", "input": call["arguments"]}
        for call in (FUNCTION, other)
    ]
    anthropic = [
        QUESTION,
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}, *uses],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": m["content"]} for m in results
            ],
        },
        ANSWER,
    ]
    separate = [
        QUESTION,
        {"role": "assistant", "content": "Wait.", "thinking": "Hm."},
        *({"role": "tool_call", "content": call} for call in (FUNCTION, other)),
        *(result | {"role": "tool_response"} for result in results),
        ANSWER,
    ]
    chat = Chat(
        tmp_path,
        [standard, anthropic, separate],
        tokenizer={"chat_template": (REAL_TEMPLATES / "qwen3.jinja").read_text()},
    )
    want = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(standard)["input_ids"]
    assert [sample["input_ids"] for sample in chat.samples()] == [want] * 3


TURNS = (
    "{% for m in messages %}{{ m.role }}:BODY<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def with_calls(call, when="m.tool_calls", content="m.content"):
    body = "{% if WHEN %}{% for c in m.tool_calls %}{{ CALL }}{% endfor %}{% else %}{{ CONTENT }}{% endif %}"
    return TURNS.replace("BODY", body).replace("WHEN", when).replace("CALL", call).replace("CONTENT", content)


@pytest.mark.parametrize(
    "template",
    [
        with_calls("c.function.name + c.function.arguments"),
        with_calls("c.function.name ~ c.function.arguments"),
        with_calls("c.function.name + c.function.arguments | tojson"),
        with_calls("c.name + c.arguments | tojson"),
        with_calls("c.function.name + c.function.arguments | tojson", "m.content is none"),
        with_calls("c.function.name + c.function.arguments | tojson", "m.content is undefined"),
        with_calls("m.content ~ c.function.name + c.function.arguments | tojson"),
        with_calls("c.id[:0] + c.function.name + c.function.arguments | tojson"),
    ],
)
def test_a_call_takes_the_form_that_the_template_needs(tmp_path, template):
    arguments = {"port": "Brést", "day": None}
    text = json.dumps(arguments, ensure_ascii=False)
    forms = [
        calling(FUNCTION | {"arguments": given}, content=content)
        for given in (arguments, text)
        for content in ("", None)
    ]
    forms.append({"role": "assistant", "tool_calls": [FUNCTION | {"arguments": arguments}]})
    without = [calling(FUNCTION | {"arguments": given}) for given in (None, "", {})] + [
        calling({"name": "tide"})
    ]
    chat = Chat(tmp_path, [[QUESTION, form] for form in forms + without], chat_template_jinja=template)
    got = [chat.decode([label for label in sample["labels"] if label >= 0]) for sample in chat.samples()]
    assert got == [f"tide{text}<|im_end|>"] * len(forms) + ["tide{}<|im_end|>"] * len(without)


def test_a_template_without_tool_calls_trains_a_call_turn_as_text(tmp_path):
    chat = Chat(tmp_path, [CALL_DIALECTS["LLaMA-Factory"] | {"tools": [TOOL]}], chat_template="chatml")
    assert chat.trained() == [json.dumps(FUNCTION) + "<|im_end|>", "High.<|im_end|>"]
    assert "<|im_start|>tool\n3.1 m" in chat.text()
    assert "the template leaves out the tool definitions of 1 row" in chat.report()


@pytest.mark.parametrize("result", [{"height": 3.1}, [{"text": "high", "score": 1}], 3.1])
def test_a_result_that_is_data_is_written_as_json(tmp_path, result):
    chat = Chat(
        tmp_path, [[QUESTION, calling(FUNCTION), RESULT | {"content": result}, ANSWER]], **real("qwen2_5")
    )
    assert f"<tool_response>\n{json.dumps(result)}\n" in chat.text()


def test_a_role_that_the_template_knows_is_kept(tmp_path):
    said = [
        QUESTION,
        {"role": "function_call", "content": "tide()"},
        {"role": "Observation", "content": "3"},
        ANSWER,
    ]
    template = TURNS.replace(
        "in messages", "in messages if m.role in ['user', 'assistant', 'function_call', 'observation']"
    )
    chat = Chat(tmp_path, [said], chat_template_jinja=template.replace("BODY", "{{ m.content }}"))
    assert "function_call:tide()<|im_end|>observation:3" in chat.text()
    assert chat.trained() == ["function_call:tide()<|im_end|>", "High.<|im_end|>"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "olmo3_think", "mistral_medium_3_5"])
def test_reasoning_reaches_the_template_under_any_of_its_names(tmp_path, name, key):
    chat = Chat(tmp_path, [[QUESTION, ANSWER | {key: "Full moon."}]], {"train_on_eos": "none"}, **real(name))
    assert re.search(r"Full moon\..+High\.", *chat.trained(), re.DOTALL)


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"weight": 0.0}, {"loss_weight": 0}, {"train": False}, {"loss": False}]
)
def test_an_answer_of_weight_0_is_not_trained(tmp_path, flag):
    said = [
        QUESTION | {"weight": 1},
        ANSWER | {"content": "No idea."} | flag,
        QUESTION,
        ANSWER | {"weight": None},
    ]
    assert Chat(tmp_path, [said], chat_template="chatml").trained() == ["High.<|im_end|>"]


def test_a_missing_answer_is_not_trained(tmp_path):
    chat = Chat(tmp_path, [[QUESTION, ANSWER | {"content": None}, QUESTION, ANSWER]], chat_template="chatml")
    assert chat.trained() == ["High.<|im_end|>"]
    assert "1 empty answer" in chat.report()


PLAIN = [QUESTION, ANSWER]
THREE_ROLES = TURNS.replace(
    "in messages", "in messages if m.role in ['system', 'user', 'assistant']"
).replace("BODY", "{{ m.content }}")
THOUGHT = ANSWER | {"content": "<think>Full moon.</think>High."}
LOSSES = {
    "narrator": (
        [{"role": "narrator", "content": "Dusk."}, *PLAIN],
        THREE_ROLES,
        "1 turn with the role 'narrator'",
    ),
    "observation": (
        [QUESTION, {"role": "observation", "content": "3"}, ANSWER],
        THREE_ROLES,
        "roles: {user: [observation]}",
    ),
    "tool_calls": ([QUESTION, calling(FUNCTION), *PLAIN], THREE_ROLES, "the 'tool_calls' of 1 turn"),
    "reasoning": (
        [QUESTION, THOUGHT],
        TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}"),
        "the 'reasoning' of 1 turn",
    ),
    "content": (
        turns("Tide?", "High." * 9),
        TURNS.replace("BODY", "{{ m.content[:20] }}"),
        "the 'content' of 1 turn",
    ),
    "image_url": (
        [parts("user", ("image_url", "sea.jpg"), ("text", "Tide?")), ANSWER],
        THREE_ROLES,
        "1 content part of the type 'image_url'",
    ),
    "weight": ([QUESTION, ANSWER | {"weight": 0.5}], THREE_ROLES, "'weight' other than 0 or 1"),
    "system": ({"system": "Other.", "messages": [SYSTEM, *PLAIN]}, THREE_ROLES, "the column 'system'"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stops_the_run_until_it_is_allowed(tmp_path, name):
    row, template, words = LOSSES[name]
    chat = Chat(tmp_path, [PLAIN, row, PLAIN], chat_template_jinja=template)
    for _ in ("made", "cached"):
        refusal = chat.refusal()
        assert "1 of 3 rows would lose part of their content" in refusal
        assert words in refusal
        assert "rows.jsonl:2;" in refusal
        assert f"'allow_dropped: [{name}]'" in refusal
    assert not (tmp_path / "out" / "model.safetensors").exists()
    allowed = chat.with_keys(allow_dropped=[name])
    assert "rows.jsonl:2)" in chat.report(**allowed)
    samples = chat.samples(**allowed)
    assert len(samples) == 3
    assert sum(label >= 0 for label in samples[1]["labels"]) == (21 if name == "content" else 6)


def test_the_advice_for_a_lost_role_keeps_the_turn(tmp_path):
    chat = Chat(tmp_path, [LOSSES["observation"][0]], chat_template_jinja=THREE_ROLES)
    assert "user:3<|im_end|>" in chat.text(**chat.with_keys(roles={"user": ["observation"]}))


def test_a_second_call_that_the_template_skips_is_a_loss(tmp_path):
    said = [QUESTION, calling(FUNCTION, FUNCTION | {"arguments": {"port": "Cork"}})]
    assert "the 'tool_calls' of 1 turn" in Chat(tmp_path, [said], **real("gptoss")).refusal()


@pytest.mark.parametrize(("rows", "stops"), [(1000, True), (1001, False)])
def test_under_a_thousandth_of_the_rows_are_dropped_and_reported(tmp_path, rows, stops):
    chat = Chat(tmp_path, [PLAIN] * (rows - 1) + [LOSSES["narrator"][0]], chat_template_jinja=THREE_ROLES)
    if stops:
        assert "1 of 1,000 rows" in chat.refusal()
    else:
        assert len(chat.samples()) == 1000
        assert "1 row dropped for a part that would be lost" in chat.report()
        assert "the role 'narrator' (first at" in chat.report()


@pytest.mark.parametrize("earlier", [THOUGHT, ANSWER | {"reasoning_content": "Full moon."}])
def test_reasoning_that_is_stripped_from_earlier_turns_is_only_reported(tmp_path, earlier):
    chat = Chat(tmp_path, [[QUESTION, earlier, QUESTION, earlier]], **real("qwen3"))
    assert chat.trained() == ["High.<|im_end|>", "<think>\nFull moon.\n</think>\n\nHigh.<|im_end|>"]
    assert "the template strips the reasoning of 1 earlier turn" in chat.report()


def test_what_nothing_reads_is_named(tmp_path):
    said = [{"role": "narrator", "content": "Dusk."}, QUESTION | {"name": "Ann"}, ANSWER | {"why": "Moon."}]
    report = Chat(tmp_path, [{"id": 7, "messages": said}], chat_template="chatml").report()
    assert "1 turn with the role 'narrator', not trained" in report
    assert "unused message keys: 'name', 'why'; unused columns: 'id'" in report


@pytest.mark.parametrize(
    ("dropped", "advice", "choice"),
    [
        (turns("A" * 99, "B"), "raise sequence_len", {"excess_length_strategy": "drop"}),
        (turns("A"), "a role of roles_to_train", {"allow_dropped": ["rows"]}),
    ],
)
def test_more_than_half_is_dropped_only_by_choice(tmp_path, dropped, advice, choice):
    chat = Chat(tmp_path, [PLAIN, dropped], chat_template="chatml", sequence_len=64)
    assert len(chat.samples()) == 1
    write_rows(tmp_path / "rows.jsonl", [{"messages": said} for said in (PLAIN, dropped, dropped)])
    refusal = chat.refusal()
    assert "more than half of its 3 rows" in refusal
    assert advice in refusal
    assert next(iter(choice)) in refusal.partition("To train on the rest")[2]
    assert len(chat.samples(**chat.with_keys(**choice) if "allow_dropped" in choice else choice)) == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([QUESTION, QUESTION, ANSWER], "roles must alternate"),
        ([QUESTION, calling({"name": "tide", "kwargs": ARGUMENTS})], "has 'kwargs' but no 'arguments'"),
    ],
)
def test_invalid_chats_stop_the_run_unless_they_are_rare_or_allowed(tmp_path, bad, cause):
    chat = Chat(tmp_path, [PLAIN, bad, PLAIN], {"train_on_eos": "none"}, **real("gemma3"))
    refusal = chat.refusal()
    assert re.search(f"rows.jsonl:2: .*{cause}", refusal)
    assert "'allow_dropped: [invalid]'" in refusal
    assert len(chat.samples(**chat.with_keys(allow_dropped="invalid"))) == 2
    write_rows(tmp_path / "rows.jsonl", [{"messages": said} for said in [bad] + [PLAIN] * 1000])
    assert "1,000 rows" in chat.report()
    assert "1 row dropped as invalid" in chat.report()


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        ({"content": None, "function_calls": "tide(port=1)"}, "function_calls"),
        ({"content": "High.", "refusal": "No."}, "refusal"),
        ({"content": "", "reply": "High."}, "reply"),
        ({"content": [{"text": "High.", "image": "sea.png"}]}, "image"),
    ],
)
def test_text_under_a_key_that_nothing_renders_is_a_loss(tmp_path, answer, name):
    chat = Chat(tmp_path, [[QUESTION, {"role": "assistant"} | answer]], **real("qwen2_5"))
    assert f"'allow_dropped: [{name}]'" in chat.refusal()


@pytest.mark.parametrize("keys", [{"weight": 1}, {"language": "English"}])
def test_a_missing_answer_with_metadata_is_not_trained(tmp_path, keys):
    said = [turn | keys for turn in (QUESTION, ANSWER | {"content": None}, *PLAIN)]
    assert Chat(tmp_path, [said], chat_template="chatml").trained() == ["High.<|im_end|>"]


REASONED = [QUESTION, ANSWER | {"reasoning_content": "Hm."}]
LISTING = SYSTEM | {"content": f"<tools>{json.dumps(TOOLS)}</tools>"}
FOUND = {"type": "text", "url": "u", "content": "3.1 m"}


def answered(content):
    return [QUESTION, ANSWER | {"content": content}]


@pytest.mark.parametrize(
    ("row", "standard"),
    [
        ([QUESTION, calling({"name": "tide", "params": ARGUMENTS})], [QUESTION, calling(FUNCTION)]),
        (
            [QUESTION, calling() | {"tool_calls": [{"function": {"name": "tide"}, "arguments": ARGUMENTS}]}],
            [QUESTION, calling(FUNCTION)],
        ),
        ([QUESTION, ANSWER | {"content": "", "refusal": "High."}], PLAIN),
        (answered([{"text": "Hm.", "thought": True}, {"text": "High."}]), REASONED),
        (answered([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "High."]), REASONED),
        ([QUESTION, REASONED[1] | {"content": "<think>\nHm.\n</think>\n\nHigh."}], REASONED),
        ({"system": [{"type": "text", "text": "Be brief."}], "messages": PLAIN}, [SYSTEM, *PLAIN]),
        ({"system": "Be brief.", "messages": [SYSTEM | {"content": ""}, *PLAIN]}, [SYSTEM, *PLAIN]),
        ({"messages": [LISTING, *PLAIN], "tools": TOOLS}, [LISTING, *PLAIN]),
        (
            [*PLAIN, RESULT | {"content": "<tool_response>\n3.1 m\n</tool_response>\n" * 2}],
            [*PLAIN, RESULT, RESULT],
        ),
        ([*PLAIN, RESULT | {"content": [FOUND]}], [*PLAIN, RESULT | {"content": json.dumps([FOUND])}]),
    ],
)
def test_rarer_forms_give_the_sample_of_the_standard_one(tmp_path, row, standard):
    got, want = Chat(tmp_path, [row, standard], **real("qwen3")).samples()
    assert got == want


def test_alpacas_other_columns(tmp_path):
    standard = {"instruction": "Add.", "input": "1, 2", "output": "3"}
    same = [
        {"instruction": "Add.", "context": "1, 2", "response": "3", "category": "sums"},
        {"Instruction": "Add.", "Input": "1, 2", "Output": 3, "system": "", "history": []},
    ]
    longer = standard | {"system": "Be brief.", "history": [["Hi.", "Hello."]], "context": "In decimal."}
    chat = Chat(
        tmp_path, [longer, longer | {"history": '[["Hi.", "Hello."]]'}, standard, *same], {"type": "alpaca"}
    )
    assert chat.text() == (
        "<s>Be brief.\n\n### Instruction:\nHi.\n\n### Response:\nHello.<|im_end|>"
        "\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2\n\nIn decimal.\n\n### Response:\n3<|im_end|>"
    )
    assert chat.trained() == ["Hello.<|im_end|>", "3<|im_end|>"]
    first, second, *rest = chat.samples()
    assert first == second
    assert rest == [rest[0]] * 3
    assert "unused columns: 'category'" in chat.report()

    write_rows(tmp_path / "rows.jsonl", [standard | {"reasoning": "One and two."}])
    assert "no place for the column 'reasoning' of 1 row" in chat.refusal()
