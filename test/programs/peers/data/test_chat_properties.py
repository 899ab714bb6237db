"""Random chats in TRL's templates and every kind of tokenizer, against transformers and TRL's masks."""

import functools
import itertools
import json
import random
import re

import pytest
from chat_model import REAL_TEMPLATES
from harness import Job, write_model_config, write_rows
from jinja2 import TemplateError
from tokenizer_kinds import END, KINDS, START, train_tokenizer
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

NAMES = sorted(path.stem for path in REAL_TEMPLATES.glob("*.jinja"))
# What each family's generation_config.json lists.
STOPS = """<|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|END_OF_TURN_TOKEN|>
<|return|> <|call|> <|eot|> <|eom|> <｜end▁of▁sentence｜> <end_of_utterance> </assistant>
<|content_model_end_sampling|>"""
FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
TAG = re.compile(r"<[^<>\s'\"={}]{2,40}>|\[/?[A-Z_]{4,}\]")
WORD = re.compile(r"w\d+x")
FILLERS = ["the tide", "e\u0301te\u0301", "東京", 'a "b"', "1 < 2", "x\ny", "12345", "don't"]
LOSSES = ["content", "reasoning", "tool_calls", "system", "user", "assistant", "tool", "rows"]
TOOL = {
    "name": "tide",
    "description": "The tide.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "A port."}},
        "required": ["port"],
    },
}


def random_chat(generator, *, reasons, calls):
    """Each text has words of its own, so a search shows whether it was rendered."""
    numbers = itertools.count()

    def text():
        return f"w{next(numbers)}x {generator.choice(FILLERS)} w{next(numbers)}x"

    def answer(**fields):
        reasoning = dict.fromkeys(["reasoning_content", "thinking"], text()) if reasons else {}
        return {"role": "assistant"} | fields | reasoning

    messages = [{"role": "system", "content": text()}] if generator.random() < 0.3 else []
    for _ in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if calls and generator.random() < 0.7:
            function = {"name": "tide", "arguments": {"port": text()}}
            call = {"id": f"call{next(numbers):05}", "type": "function", "function": function}
            messages.append(answer(content="", tool_calls=[call]))
            messages.append({"role": "tool", "name": "tide", "tool_call_id": call["id"], "content": text()})
        messages.append(answer(content=text()))
    return {"messages": messages} | ({"tools": [{"type": "function", "function": TOOL}]} if calls else {})


@functools.cache
def trained_kind(kind):
    return train_tokenizer(
        kind, [(REAL_TEMPLATES / "README.md").read_text()[:20_000], *FILLERS], 1500
    ).to_str()


class Family:
    """A model folder whose tokenizer has the template's tags as tokens."""

    def __init__(self, folder, name, kind):
        self.template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
        self.folder = folder
        self.tokenizer = Tokenizer.from_str(trained_kind(kind))
        stops = STOPS.split() + next(
            (own for start, own in FAMILY_STOPS.items() if name.startswith(start)), []
        )
        tags = sorted({*TAG.findall(self.template), *stops} - {START, END})
        strips = name.startswith("phi3")
        self.tokenizer.add_tokens([AddedToken(tag, normalized=False, rstrip=strips) for tag in tags])
        self.stops = [self.tokenizer.token_to_id(token) for token in [END, *stops]]
        model = folder / "model"
        write_model_config(model, vocab_size=self.tokenizer.get_vocab_size(), eos_token_id=self.stops)
        self.tokenizer.save(str(model / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": START, "eos_token": END}
        (model / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": self.template}))

    def render(self, row, template=None, **options):
        """The text and its marked spans, or nothing if the template refuses."""
        template = template or self.template
        messages = row["messages"]
        if re.search(r"for \w+ in message\[?.content", template) and " is string" not in template:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            texts, spans = render_jinja_template(
                [messages],
                tools=row.get("tools"),
                chat_template=template,
                return_assistant_tokens_mask=has_markers(template),
                bos_token=START,
                eos_token=END,
                **options,
            )
        except (TemplateError, TypeError, AttributeError):
            return None, None
        return texts[0], spans[0] if spans else None

    def rows(self, seed):
        """Those that the template renders as they are; other forms have tests of their own."""
        generator = random.Random(seed)
        rows = []
        for reasons, calls, _ in itertools.product([False, True], [False, True], range(2)):
            row = random_chat(generator, reasons=reasons, calls=calls)
            text, _ = self.render(row)
            if text is not None and not self.needs_another_form(row, text):
                rows.append(row)
        return rows

    def needs_another_form(self, row, text):
        last = row["messages"][-1]
        if "thinking" in last and last["thinking"].split()[0] not in text and "<think>" in self.template:
            return True
        has_calls = any("tool_calls" in message for message in row["messages"])
        return has_calls and (
            "{'port'" in text or re.search(r"content.{0,3} is none", self.template) is not None
        )

    def job(self, rows, **dataset):
        source = {"path": write_rows(self.folder / "rows.jsonl", rows), "type": "chat_template"} | dataset
        return Job(self.folder, base_model="model", sequence_len=8192, datasets=[source])

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def show(self, ids, mask):
        tokens = zip(map(self.tokenizer.id_to_token, ids), mask, strict=True)
        runs = itertools.groupby(tokens, lambda pair: pair[1])
        return ["".join(token for token, _ in run) for trained, run in runs if trained]


def has_markers(template):
    return re.search(r"\{%-?\s*generation\s*-?%\}", template) is not None


def mask_of(encoding, spans):
    return [
        any(start < last and first < end for first, last in spans if first < last)
        for start, end in encoding.offsets
    ]


def words_of(value):
    return set(WORD.findall(json.dumps(value)))


def turn_spans(family, row, text):
    """Each answer that the chat renders as it was written: from its prompt through the first stop token."""
    encoding = family.encode(text)
    for index, message in enumerate(row["messages"]):
        if message["role"] != "assistant":
            continue
        prompt, _ = family.render(row | {"messages": row["messages"][:index]}, add_generation_prompt=True)
        places = [text.find(word) for word in words_of(message) if word in text]
        if prompt is None or not text.startswith(prompt) or not places:
            continue
        later = [text.find(word) for word in words_of(row["messages"][index + 1 :]) if word in text]
        limit = min((place for place in later if place > max(places)), default=len(text))
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in family.stops and max(places) < start < limit:
                yield len(prompt), end
                break


def is_lossy(family, row, text):
    for index, message in enumerate(row["messages"]):
        lost = {word for word in words_of(message) if word not in text}
        if lost & words_of(message.get("thinking")) and index + 1 < len(row["messages"]):
            as_last, _ = family.render(row | {"messages": row["messages"][: index + 1]})
            lost -= {word for word in words_of(message["thinking"]) if word in (as_last or "")}
        if lost:
            return True
    return False


# The templates that each kind of tokenizer is tested with, by how their names begin. All others get "qwen".
TEMPLATES_BY_KIND = {
    "llama2": ("diffusion_gemma", "gemma", "llava", "phi3"),
    "llama3": ("deepseek", "glm", "lfm", "llama3", "phi4"),
    "mistral": ("cohere", "idefics", "mistral", "muse", "nemotron"),
}


def cases():
    """Every template once, and every kind of tokenizer with templates of each sort."""
    for name in NAMES:
        yield name, next((kind for kind, own in TEMPLATES_BY_KIND.items() if name.startswith(own)), "qwen")
    sorts = ["qwen3", "qwen3_training", "mistral", "mistral_training", "phi3", "gptoss"]
    yield from itertools.product(sorts, KINDS)


@pytest.mark.parametrize(("name", "kind"), list(dict.fromkeys(cases())))
def test_ids_masks_and_losses(tmp_path, name, kind):
    family = Family(tmp_path, name, kind)
    rows = family.rows(name + kind)
    assert rows
    texts = [family.render(row)[0] for row in rows]
    lossy = [is_lossy(family, row, text) for row, text in zip(rows, texts, strict=True)]
    if any(lossy):
        refusal = family.job(rows).launch(1, "preview")
        assert refusal.returncode == 2
        assert f"{sum(lossy)} of {len(rows)} rows would lose part of their content" in refusal.stderr
        assert f"first at {tmp_path}/rows.jsonl:{lossy.index(True) + 1};" in refusal.stderr

    samples = family.job(rows, allow_dropped=LOSSES if any(lossy) else []).samples()
    for row, text, sample, loses in zip(rows, texts, samples, lossy, strict=True):
        encoding = family.encode(text)
        assert sample["input_ids"] == encoding.ids
        mask = [label >= 0 for label in sample["labels"]]
        trained = family.show(encoding.ids, mask)
        if loses:
            continue
        if has_markers(family.template):
            assert trained == family.show(encoding.ids, mask_of(encoding, family.render(row)[1]))
            continue
        for span in turn_spans(family, row, text):
            (turn,) = family.show(encoding.ids, mask_of(encoding, [span]))
            if kind == "never, no unknown":
                # The library's offsets slip after a letter that it drops.
                turn = "".join(map(family.tokenizer.id_to_token, family.encode(text[slice(*span)]).ids))
            assert any(run == turn or (run.startswith(turn) and run.endswith(END)) for run in trained)
        trained_words = words_of("".join(trained).replace("Ġ", ""))
        for message in row["messages"]:
            rendered = {word for word in words_of(message) if word in text}
            assert rendered & trained_words == (rendered if message["role"] == "assistant" else set())


# In these, TRL's markers do not start where the generation prompt ends, and zrun goes by the prompt.
OTHER_STARTS = {"deepseekv4_1_flash", "deepseekv4_1_flash_1017", "diffusion_gemma", "gemma4_v10"}
WITH_MARKED_COPY = [
    name
    for name in NAMES
    if f"{name}_training" in NAMES and not has_markers((REAL_TEMPLATES / f"{name}.jinja").read_text())
]


def without_spaces(run):
    """TRL also trains the line feed after a turn, which the model never gets to write."""
    return run.strip("Ċ").replace("Ċ" + END, END)


@pytest.mark.parametrize("name", WITH_MARKED_COPY)
def test_a_template_without_markers_gets_the_mask_of_trls_copy_with_them(tmp_path, name):
    family = Family(tmp_path, name, "qwen")
    marked = (REAL_TEMPLATES / f"{name}_training.jinja").read_text()
    rows = family.rows(name)
    samples = family.job(rows, allow_dropped=LOSSES).samples()
    for row, sample in zip(rows, samples, strict=True):
        text, spans = family.render(row, marked)
        if text != family.render(row)[0] or is_lossy(family, row, text):
            continue  # TRL's copy changes the text too.
        encoding = family.encode(text)
        got = family.show(encoding.ids, [label >= 0 for label in sample["labels"]])
        want = family.show(encoding.ids, mask_of(encoding, spans))
        for ours, theirs in zip(map(without_spaces, got), map(without_spaces, want), strict=True):
            if name in OTHER_STARTS:
                assert ours.endswith(theirs) or theirs.endswith(ours)
            else:
                assert ours == theirs


@pytest.mark.parametrize(
    ("name", "stop", "advised"),
    [
        ("gemma4", "<turn|>", "<|tool_response>"),
        ("gptoss", "<|return|>", "<|call|>"),
        ("deepseek_r1_distill", "<｜end▁of▁sentence｜>", None),
    ],
)
def test_only_a_token_that_ends_a_turn_is_advised_for_calls(tmp_path, name, stop, advised):
    family = Family(tmp_path, name, "qwen")
    family.tokenizer.add_tokens(['<|"|>'])
    family.tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    config = json.loads((tmp_path / "model/config.json").read_text())
    config |= {"vocab_size": 4096, "eos_token_id": family.tokenizer.token_to_id(stop)}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    row = next(
        row
        for seed in itertools.count()
        if "tool_calls" in json.dumps(row := random_chat(random.Random(seed), reasons=False, calls=True))
    )
    for message in row["messages"]:
        if "tool_calls" in message and name == "gemma4":
            message["content"] = "Wait."
    result = family.job([row]).launch(1, "preview")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"with '(.+)' \(first at .+ add it to eot_tokens", result.stderr) == [advised] * bool(
        advised
    )


def test_an_untrained_answer_after_an_empty_result_leaves_the_call_trained(tmp_path):
    family = Family(tmp_path, "gptoss_training", "qwen")
    call = {"function": {"name": "tide", "arguments": {}}}
    said = [
        ("user", "Tide?", {}),
        ("assistant", "", {"tool_calls": [call]}),
        ("tool", "", {}),
        ("assistant", "No.", {"weight": 0}),
    ]
    (sample,) = family.job(
        [{"messages": [{"role": role, "content": text} | keys for role, text, keys in said]}]
    ).samples()
    (trained,) = family.show(sample["input_ids"], [label >= 0 for label in sample["labels"]])
    assert trained.endswith("tide<|channel|>commentaryĠjson<|message|>{}<|call|>")
