"""Token ids against those of the tokenizers library."""

import functools
import json
import random

import pytest
from harness import PROSE, Job, write_model_config, write_rows
from tokenizer_kinds import END, KINDS, SPACE, START, UNKNOWN, train_tokenizer
from tokenizers import AddedToken, Tokenizer

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
ROW_TOKENS = 1000
ADDED_TOKENS = [
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<right>s", special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("<plain>", normalized=True, special=True),
    AddedToken("lone", single_word=True),
    AddedToken("solo", single_word=True, normalized=False),
    AddedToken("café", normalized=True),
    AddedToken("two words", normalized=False),
    AddedToken("    ", normalized=True),
]
FRAGMENTS = [
    *PROSE.read_text().split()[:200],
    *["'s", "'LL", "don't", "’s", "1", "2024", "1234567", "3.14", "٣٤", "½", "Ⅷ", "camelCase", "ǅ"],
    *["!!!", "...", "<", "<|", "_", "\\", "/", SPACE, SPACE * 2, "<0x0A>"],
    *[" "] * 40,
    *["  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x00", "\x1c", "\x7f", "\x85"],
    *["\u00a0", "\u180e", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff", "\U0010ffff"],
    *["é", "e\u0301", "\u0301\u0323", "Å", "\u212b", "ﬁ", "ſ", "İ", "Straße"],
    *["Привет", "γειά", "שלום", "مرحبا", "नमस्ते", "สวัสดี"],
    *["你好", "。", "，", "こんにちは", "ｶﾀｶﾅ", "한국어", "\u1112\u1161\u11ab", "😀", "👩‍👩‍👧", "🇯🇵"],
    *[START, END, UNKNOWN, "cafe\u0301", *(token.content for token in ADDED_TOKENS)],
]  # fmt: skip


@functools.cache
def random_texts(count, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(2, 30))) for _ in range(count)]


def long_text(rows):
    return "x" + "".join(random_texts(rows, seed=2)).replace("\x00", "").replace("\r", "")


@functools.cache
def trained_file(kind):
    tokenizer = train_tokenizer(kind, random_texts(300, seed=0), size=1200)
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer.to_str()


def write_model(folder, tokenizer_file):
    model = write_model_config(folder / "model", vocab_size=60_000)
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": END}}))
    (model / "tokenizer.json").write_text(tokenizer_file)
    return Job(folder, base_model="model", sequence_len=ROW_TOKENS, threads=3)


def datasets(*names):
    return json.dumps([{"path": name, "type": "completion"} for name in names])


def library_rows(tokenizer_file, texts):
    library = Tokenizer.from_str(tokenizer_file)
    end = library.token_to_id(END)
    for text, encoding in zip(texts, library.encode_batch_fast(texts), strict=True):
        ids = encoding.ids
        ids += [] if ids[-1:] == [end] else [end]
        for start in range(0, len(ids) - 1, ROW_TOKENS):
            yield text, ids[start : start + ROW_TOKENS]


def check_ids(folder, tokenizer_file, rows, file_text, **overrides):
    write_rows(folder / "rows.jsonl", [{"text": text} for text in rows])
    (folder / "windows.txt").write_bytes(file_text.replace("\n", "\r\n").encode("utf-8-sig"))
    job = write_model(folder, tokenizer_file)
    samples = iter(job.samples(datasets=datasets("windows.txt", "rows.jsonl"), **overrides))
    for text, ids in library_rows(tokenizer_file, [file_text, *rows]):
        assert next(samples) == {"input_ids": ids, "labels": ids}, repr(text[:300])
    assert next(samples, None) is None


@pytest.mark.parametrize("kind", [*KINDS, *PUBLISHED])
def test_rows_and_a_file_read_in_blocks_in_many_scripts(tmp_path, download, kind):
    file = (
        trained_file(kind)
        if kind in KINDS
        else (download(kind, "tokenizer.json") / "tokenizer.json").read_text()
    )
    rows = [*random_texts(2000, seed=1), "a" * 5000, " " * 5000 + "a", "你" * 2000]
    check_ids(tmp_path, file, rows, long_text(3400))


def changed_file(kind, **parts):
    """A trained file with other parts. Those of `model` are set one by one."""
    file = json.loads(trained_file(kind))
    return json.dumps(file | parts | {"model": file["model"] | parts.get("model", {})})


def small_model(tokens, merges, **options):
    vocabulary = {token: number for number, token in enumerate([UNKNOWN, END, SPACE, *tokens])}
    return {
        "added_tokens": [],
        "post_processor": None,
        "model": {"vocab": vocabulary, "merges": merges} | options,
    }


def test_a_file_of_several_batches_is_cut_only_where_no_merge_can_cross(tmp_path):
    """Whether "a!" forms depends on the number of letters before it, too many to try a cut on."""
    model = small_model(["a", "!", "你", "。", "aa", "a!"], ["a a", "a !"])
    check_ids(tmp_path, changed_file("llama2", **model), ["a!"], ("a" * 2001 + "!你。") * 700, threads=1)


@pytest.mark.parametrize("seed", range(4))
def test_words_that_cannot_be_cut_under_merges_in_any_order(tmp_path, seed):
    """A merge may offer one of a lower rank. The queue of merges gains a level above each of `full`."""
    generator = random.Random(seed)
    tokens = ["a", "b", "aa", "ab", "ba", "bb"]
    merges = ["a a", "a b", "b a", "b b"]
    while len(merges) < 60:
        left, right = generator.choices(tokens[:20], k=2)
        if f"{left} {right}" not in merges:
            merges.append(f"{left} {right}")
            tokens += [] if left + right in tokens else [left + right]
    generator.shuffle(merges)
    full = [64, 64 * 16, 64 * 16**2]
    lengths = [*range(1, 40), *(length + more for length in full for more in range(-2, 3)), 2**20 + 1]
    generator.shuffle(lengths)
    *rows, text = ("".join(generator.choices("ab", k=length)) for length in lengths)
    check_ids(tmp_path, changed_file("llama2", **small_model(tokens, merges)), rows, text)


def test_merges_of_the_tokens_of_bytes(tmp_path):
    every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
    model = small_model([*every_byte, "a", "a<0x62>", "<0x62><0x63>"], ["<0x62> <0x63>", "a <0x62>"])
    check_ids(tmp_path, changed_file("llama2", **model), ["ab abc"], "bca bb a")


def test_a_long_run_of_marks_is_normalized_promptly(tmp_path):
    check_ids(tmp_path, trained_file("qwen"), ["a"], "a" + "\u0301" * 60_000 + "\u0323" * 60_000)


def test_preview_shows_the_text_of_sentencepiece_tokens(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": "the  License\n𝄞"}])
    result = write_model(tmp_path, trained_file("llama2")).launch(
        1, "preview", datasets=datasets("rows.jsonl")
    )
    assert f"{START} the  License\n𝄞{END}" in result.stdout


def replace(pattern, content, syntax="String"):
    return {"type": "Replace", "pattern": {syntax: pattern}, "content": content}


def sequence(list_key, *steps):
    return {"type": "Sequence", list_key: steps}


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


def template(*pieces):
    single = [
        {"Sequence": {"id": "A"}} if piece == "A" else {"SpecialToken": {"id": piece}} for piece in pieces
    ]
    return {"type": "TemplateProcessing", "single": single, "special_tokens": {START: {"ids": [1] * 200}}}


def added(*tokens):
    return small_model(["a", " "], []) | {"added_tokens": tokens}


METASPACE = {"type": "Metaspace", "replacement": SPACE}
REFUSALS = {
    "'Unigram' is not supported": {"model": {"type": "Unigram"}},
    "replaces a String": {"normalizer": replace(" +", " ", "Regex")},
    "16 times as long": {"normalizer": sequence("normalizers", *[replace("e", "e" * 9)] * 32)},
    "only without a normalizer": {"pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
    "only once": {"pre_tokenizer": sequence("pretokenizers", METASPACE, METASPACE)},
    "matches an empty string": {"pre_tokenizer": split(r"\d*")},
    "up to 256 tokens": {"post_processor": template(START, START, "A")},
    "the tokenizers library gives it 5": added({"content": "new", "id": 9}),
    "same text as an earlier token": added({"content": "b b", "id": 5}, {"content": f"b{SPACE}b", "id": 6}),
    "lies in space that the token before it strips": added(
        {"content": "a", "id": 3, "special": True, "rstrip": True},
        {"content": " ", "id": 4, "special": True, "lstrip": True},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_lacking_or_has_no_bound_is_refused(tmp_path, message):
    write_rows(tmp_path / "rows.jsonl", [{"text": "a 𝄞 here"}])
    job = write_model(tmp_path, changed_file("llama2", **REFUSALS[message]))
    result = job.launch(1, "preview", datasets=datasets("rows.jsonl"))
    assert result.returncode == 2
    assert message in result.stderr
