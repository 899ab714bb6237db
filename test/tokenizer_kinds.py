"""Trains a tokenizer with the pipeline of a family of models, for those whose own cannot be downloaded."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

START = "<s>"
END = "<|endoftext|>"
UNKNOWN = "<unk>"
SPACE = "▁"

CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + WHITE_SPACE
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + WHITE_SPACE
)


@dataclass
class ByteLevelKind:
    pre_tokenizer: Any
    normalizer: Any = None
    has_start: bool = False
    ignore_merges: bool = False

    def train_model(self, texts: Iterable[str], size: int) -> models.BPE:
        vocabulary, merges = learn(
            texts,
            self.normalizer,
            self.pre_tokenizer,
            vocab_size=size,
            initial_alphabet=pre.ByteLevel.alphabet(),
        )
        if self.ignore_merges:
            del merges[-size // 10 :]  # Leaves words that only a look-up finds.
        return models.BPE(numbered(vocabulary), merges, ignore_merges=self.ignore_merges)


@dataclass
class SentencePieceKind:
    pre_tokenizer: Any = None
    normalizer: Any = None
    has_start: bool = True
    fallback_bytes: range = range(256)
    unknown: str | None = UNKNOWN
    fuses_unknown: bool = True
    crosses_words: bool = False

    def train_model(self, texts: Iterable[str], size: int) -> models.BPE:
        """Like Llama 2's: single digits, runs of spaces, no line feed, and only the common characters."""
        words = [
            pre.Metaspace(),
            pre.Digits(individual_digits=True),
            pre.Split(Regex(r"[\n\t\r]"), "removed"),
        ]
        pieces, _ = learn(
            texts,
            None,
            pre.Metaspace(split=False) if self.crosses_words else pre.Sequence(words),
            vocab_size=size,
            limit_alphabet=size // 14,
            max_token_length=16,
        )
        pieces += [SPACE * length for length in range(2, 17)]
        vocabulary = numbered(
            [UNKNOWN, START, END, *(f"<0x{byte:02X}>" for byte in self.fallback_bytes), *pieces]
        )
        # SentencePiece keeps no merges, so a converted model lists every way to make each piece from two.
        halves = (
            (piece[:cut], piece[cut:]) for piece in dict.fromkeys(pieces) for cut in range(1, len(piece))
        )
        return models.BPE(
            vocabulary,
            [(left, right) for left, right in halves if left in vocabulary and right in vocabulary],
            unk_token=self.unknown,
            fuse_unk=self.fuses_unknown,
            byte_fallback=bool(self.fallback_bytes),
        )


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def learn(
    texts: Iterable[str], normalizer: Any, pre_tokenizer: Any, **options: Any
) -> tuple[list[str], list[tuple[str, str]]]:
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizer
    learner.pre_tokenizer = pre_tokenizer
    learner.train_from_iterator(texts, trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(learner.to_str())["model"]
    return list(model["vocab"]), [(left, right) for left, right in model["merges"]]


def split_then_bytes(pattern: str, behavior: str = "isolated", invert: bool = False) -> Any:
    split = pre.Split(Regex(pattern), behavior, invert)
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


KINDS: dict[str, ByteLevelKind | SentencePieceKind] = {
    "llama2": SentencePieceKind(
        normalizer=normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    ),
    "mistral": SentencePieceKind(pre.Metaspace(prepend_scheme="first", split=False)),
    "tekken": ByteLevelKind(split_then_bytes(TEKKEN_PATTERN), has_start=True, ignore_merges=True),
    "llama3": ByteLevelKind(split_then_bytes(LLAMA3_PATTERN), has_start=True, ignore_merges=True),
    "qwen": ByteLevelKind(split_then_bytes(QWEN_PATTERN), normalizers.NFC()),
    "olmo": ByteLevelKind(pre.ByteLevel(add_prefix_space=False), normalizers.NFC()),
    "olmo2": ByteLevelKind(split_then_bytes(LLAMA3_PATTERN, "removed", invert=True)),
    # The rest are no family's, and cover the other options.
    "prefix space": ByteLevelKind(
        pre.Sequence([pre.Digits(), pre.Split("\\", "contiguous"), pre.ByteLevel(add_prefix_space=True)]),
        normalizers.Sequence([normalizers.NFKD()]),
    ),
    "always, tokens across words": SentencePieceKind(
        pre.Metaspace(prepend_scheme="always", split=False), crosses_words=True
    ),
    "always, split, some bytes": SentencePieceKind(
        pre.Metaspace(prepend_scheme="always"),
        normalizers.NFKC(),
        fallback_bytes=range(0xE0),
        crosses_words=True,
    ),
    "first, split, unfused": SentencePieceKind(
        pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first")]),
        fallback_bytes=range(0),
        fuses_unknown=False,
    ),
    "never, no unknown": SentencePieceKind(
        pre.Metaspace(prepend_scheme="never", split=False), fallback_bytes=range(0), unknown=None
    ),
    "never, split": SentencePieceKind(pre.Metaspace(prepend_scheme="never"), crosses_words=True),
}


def train_tokenizer(name: str, texts: Iterable[str], size: int) -> Tokenizer:
    kind = KINDS[name]
    tokenizer = Tokenizer(kind.train_model(texts, size))
    tokenizer.normalizer = kind.normalizer
    tokenizer.pre_tokenizer = kind.pre_tokenizer
    tokenizer.add_special_tokens([START, END])
    if kind.has_start:
        start = processors.TemplateProcessing(
            f"{START} $A", special_tokens=[(START, tokenizer.token_to_id(START))]
        )
        byte_level = isinstance(kind, ByteLevelKind)
        tokenizer.post_processor = (
            processors.Sequence([processors.ByteLevel(), start]) if byte_level else start
        )
    return tokenizer
