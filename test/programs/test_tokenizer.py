"""Token ids against those of the tokenizers library."""

import json
import random
import shutil

import pytest
from harness import PROSE, Job, write_model_config, write_rows
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

END = "<|endoftext|>"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *PROSE.read_text().split()[:200],
    *["'s", "'LL", "don't", "’s", "1", "2024", "1234567", "3.14", "٣٤", "½", "Ⅷ"],
    *["!!!", "...", "<", "<|", "_", "\\"],
    *[" ", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x00", "\x1c", "\x7f", "\x85"],
    *["\u00a0", "\u180e", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff", "\U0010ffff"],
    *["é", "e\u0301", "Å", "\u212b", "ﬁ", "ſ", "İ", "Straße"],
    *["Привет", "γειά", "שלום", "مرحبا", "नमस्ते", "สวัสดี"],
    *["你好", "。", "，", "こんにちは", "ｶﾀｶﾅ", "한국어", "\u1112\u1161\u11ab", "😀", "👩‍👩‍👧", "🇯🇵"],
    *[END, "<left>", "<right>", "<right>s", "lone", "café"],
]  # fmt: skip


def random_texts(count, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(2, 30))) for _ in range(count)]


def split_then_bytes(digits, **options):
    split = pre.Split(Regex(WORDS.replace("DIGITS", digits)), **options)
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


# The pipelines of these families, around a vocabulary trained here.
PIPELINES = {
    "llama3": {"pre_tokenizer": split_then_bytes(r"\p{N}{1,3}", behavior="isolated")},
    "qwen": {
        "pre_tokenizer": split_then_bytes(r"\p{N}", behavior="isolated"),
        "normalizer": normalizers.NFC(),
    },
    "olmo2": {"pre_tokenizer": split_then_bytes(r"\p{N}{1,3}", behavior="removed", invert=True)},
    "prefix space": {
        "pre_tokenizer": pre.Sequence(
            [pre.Digits(), pre.Split("\\", "contiguous"), pre.ByteLevel(add_prefix_space=True)]
        ),
        "normalizer": normalizers.Sequence([normalizers.NFKD()]),
    },
}
PUBLISHED = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]


def train_tokenizer(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    for part, value in PIPELINES[kind].items():
        setattr(tokenizer, part, value)
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=[END], initial_alphabet=pre.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(random_texts(500, seed=0), trainer)
    tokenizer.add_special_tokens(
        [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), "<right>s"]
    )
    tokenizer.add_tokens([AddedToken("lone", single_word=True), AddedToken("café", normalized=True)])
    if kind == "llama3":
        start = processors.TemplateProcessing(
            "<left> $A", special_tokens=[("<left>", tokenizer.token_to_id("<left>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    return tokenizer


class Pair:
    """The same tokenizer.json, in the library and in a zrun job."""

    def __init__(self, folder):
        self.library = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
        self.job = Job(folder, base_model="model", sequence_len=1000)

    def rows_of(self, text):
        ids = self.library.encode(text).ids
        end = self.library.token_to_id(END)
        ids += [] if ids[-1:] == [end] else [end]
        return [ids[start : start + 1000] for start in range(0, len(ids) - 1, 1000)]

    def zrun_rows(self, name):
        samples = self.job.samples(datasets=f"[{{path: {name}, type: completion}}]")
        assert all(sample["labels"] == sample["input_ids"] for sample in samples)
        return [sample["input_ids"] for sample in samples]


@pytest.fixture(scope="module", params=[*PIPELINES, *PUBLISHED])
def pair(request, tmp_path_factory, download):
    folder = tmp_path_factory.mktemp("tokenizer")
    model = write_model_config(folder / "model", vocab_size=60_000)
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": END}}))
    if request.param in PUBLISHED:
        shutil.copy(download(request.param, "tokenizer.json") / "tokenizer.json", model)
    else:
        train_tokenizer(request.param).save(str(model / "tokenizer.json"))
    return Pair(folder)


def test_rows_of_text_in_many_scripts(pair):
    texts = [*random_texts(3000, seed=1), "a" * 50_000, " " * 50_000 + "a", "你" * 20_000]
    write_rows(pair.job.folder / "rows.jsonl", [{"text": text} for text in texts])
    got = iter(pair.zrun_rows("rows.jsonl"))
    for text in texts:
        for want in pair.rows_of(text):
            assert next(got) == want, repr(text[:300])
    assert next(got, None) is None


def test_a_text_file_read_in_blocks_has_the_ids_of_the_whole(pair):
    text = (
        "x"
        + "".join(random_texts(9000, seed=2)).replace("\x00", "").replace("\r", "")
        + "你好，世界。" * 30_000
    )
    (pair.job.folder / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    same = pair.zrun_rows("windows.txt") == pair.rows_of(
        text
    )  # Kept out of the assert, whose diff would take minutes.
    assert same


def test_a_sentencepiece_tokenizer_is_refused_by_name(tmp_path):
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Metaspace()
    tokenizer.save(str(write_model_config(tmp_path / "model") / "tokenizer.json"))
    result = Job(tmp_path, base_model="model", datasets=[{"path": PROSE, "type": "completion"}]).launch(
        1, "preview"
    )
    assert result.returncode == 2
    assert "'Metaspace' is not supported" in result.stderr
