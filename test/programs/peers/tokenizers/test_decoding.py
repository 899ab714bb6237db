"""Decoded text against that of the tokenizers library."""

import json
import random
from pathlib import Path

import pytest
from harness import PROSE, ZRUN, run
from tokenizer_kinds import SPACE, train_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders

DECODE_TOKENS = Path(ZRUN).parents[1] / "test" / "decode_tokens"
WORDS = [*PROSE.read_text().split()[:300], "é", "你好", "😀", "Привет", "\n", "\t", "  ", SPACE, "\ufffd"]
SENTENCE_PIECE = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "byte level": ("llama3", decoders.ByteLevel()),
    "byte level with NFC": ("qwen", decoders.ByteLevel()),
    "llama 2": ("llama2", decoders.Sequence([*SENTENCE_PIECE, decoders.Strip(" ", 1, 0)])),
    "no prefix space": ("mistral", decoders.Sequence(SENTENCE_PIECE)),
    "metaspace": ("mistral", decoders.Metaspace(prepend_scheme="first")),
    "metaspace, never": ("mistral", decoders.Metaspace(prepend_scheme="never")),
    "replaces across tokens": ("mistral", decoders.Sequence([*SENTENCE_PIECE, decoders.Replace("e ", "E")])),
    "none": ("llama3", None),
}


def random_texts(generator, count):
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, 8))) for _ in range(count)]


def decode(folder, tokenizer, lists):
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = "".join(json.dumps(ids) + "\n" for ids in lists)
    return run([DECODE_TOKENS, "tokenizer.json"], folder, input=lines)


@pytest.mark.parametrize("name", [*DECODERS, "HuggingFaceTB/SmolLM2-135M"])
def test_any_ids_give_the_text_of_the_library_and_its_settled_start_never_changes(tmp_path, download, name):
    generator = random.Random(0)
    if name in DECODERS:
        kind, decoder = DECODERS[name]
        tokenizer = train_tokenizer(kind, random_texts(generator, 200), size=700)
        tokenizer.decoder = decoder
    else:
        tokenizer = Tokenizer.from_file(str(download(name, "tokenizer.json") / "tokenizer.json"))
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in ("<think>", "two words", "café", "你们")]
    )
    size = tokenizer.get_vocab_size()
    lists = [tokenizer.encode(text).ids for text in random_texts(generator, 100)]
    # A model may write any ids: broken characters, special tokens, and the ids of unused embeddings.
    pool = [*range(300), *generator.sample(range(size), 100), *list(range(size - 6, size + 2)) * 8]
    lists += [generator.choices(pool, k=generator.randint(1, 12)) for _ in range(300)]
    starts = [(ids[:length], ids) for ids in lists for length in range(len(ids) + 1)]

    result = decode(tmp_path, tokenizer, [start for start, _ in starts])
    assert result.returncode == 0, result.stderr
    answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    letter = tokenizer.token_to_id("a")
    for (start, ids), answer in zip(starts, answers, strict=True):
        assert answer["text"] == tokenizer.decode(start), start
        assert "a" + answer["continued"] == tokenizer.decode([letter, *start]), start
        assert tokenizer.decode(ids).startswith(answer["settled"]), start
    if name != "replaces across tokens":
        assert sum(answer["settled"] == answer["text"] for answer in answers) > len(answers) / 3


@pytest.mark.parametrize("decoder", [decoders.WordPiece(), decoders.Replace(Regex("a+"), "b")])
def test_another_decoder_is_refused(tmp_path, decoder):
    tokenizer = train_tokenizer("olmo", ["some text"], size=300)
    tokenizer.decoder = decoder
    result = decode(tmp_path, tokenizer, [[1]])
    assert result.returncode == 2
    assert "decoder" in result.stderr
