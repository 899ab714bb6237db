"""Writes a fuzz target's first inputs, made from test/fixtures: seeds.py TARGET FOLDER."""

import importlib.metadata
import io
import json
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def safetensors() -> Iterator[bytes]:
    """A few tensors of each file, since most mutations of a whole one would only change its values."""
    for path in sorted(FIXTURES.rglob("*.safetensors")):
        whole = path.read_bytes()
        header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
        yield json.dumps(dict(list(header.items())[:3]), separators=(",", ":")).encode()
        if len(whole) < 1024:
            yield whole


def zip_archives() -> Iterator[bytes]:
    """One archive as torch.save wrote it, and small ones with and without zip64 fields."""
    path = min(FIXTURES.rglob("*.pt"), key=lambda path: (path.stat().st_size, path))
    yield path.read_bytes()
    source = zipfile.ZipFile(path)
    small_entries = [entry for entry in source.infolist() if entry.file_size < 64][:3]
    for limit in (zipfile.ZIP64_LIMIT, 0):
        zipfile.ZIP64_LIMIT = limit
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            archive.writestr(f"{path.stem}/data.pkl", b"N.")
            for entry in small_entries:
                archive.writestr(entry.filename, source.read(entry))
        yield output.getvalue()


def pickles() -> Iterator[bytes]:
    """Each after the byte that tells pickle_fuzz.cpp whose place it takes."""
    for index, path in enumerate(sorted(FIXTURES.glob("deepspeed/**/*.pt"), key=str)):
        archive = zipfile.ZipFile(path)
        pickle = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        yield bytes([index]) + pickle
        if "rank_0_" in path.name:
            yield bytes([index | 0x80]) + pickle


def manifests() -> Iterator[bytes]:
    for path in FIXTURES.rglob("manifest.pb"):
        envelope = path.read_bytes()
        yield envelope
        # The body follows the version, a tag and two bytes of length. A tag, a length and the hash end it.
        yield envelope[5:-34]


def journals() -> Iterator[bytes]:
    for path in FIXTURES.rglob("*.journal"):
        rest = path.read_bytes()
        yield rest
        fields = b""
        while rest:
            size = int.from_bytes(rest[:4], "little")
            fields += b"\n" + varint(size) + rest[12 : 12 + size]
            rest = rest[12 + size :]
        yield fields


def tokenizers() -> Iterator[bytes]:
    """Each normalizer with each pre-tokenizer, around a tiny vocabulary, and then a text."""
    space = "\u2581"
    tokens = ["<unk>", "<0x0A>", "a", "b", "ab", space, f"{space}ab", "\u0120"]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": space}
    metaspace = {"type": "Metaspace", "replacement": space, "prepend_scheme": "always"}
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|(a|b)+|\s+(?!\S)"}, "behavior": "Isolated"}
    file: dict[str, object] = {
        "model": {
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": ["a b", [space, "ab"]],
            "unk_token": "<unk>",
        },
        "added_tokens": [{"id": 8, "content": "<s>", "special": True}, {"id": 9, "content": "b b"}],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"s": {"ids": [8]}},
        },
    }
    for first in ([], [{"type": "NFC"}], [{"type": "Prepend", "prepend": space}, replace]):
        for second in ([], [metaspace], [split, {"type": "ByteLevel"}]):
            file["normalizer"] = {"type": "Sequence", "normalizers": first}
            file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": second}
            yield (json.dumps(file, separators=(",", ":")) + "\0ab  ab\n<s> b b e\u0301 12").encode()


def templates() -> Iterator[bytes]:
    """The shorter ones of the real chat templates that trl ships."""
    for file in importlib.metadata.files("trl") or []:
        if file.suffix == ".jinja" and (file.size or 0) < 5000:
            yield file.read_binary()


SEEDS = {
    "safetensors": safetensors,
    "zip": zip_archives,
    "pickle": pickles,
    "manifest": manifests,
    "journal": journals,
    "template": templates,
    "tokenizer": tokenizers,
}

if __name__ == "__main__":
    target, folder = sys.argv[1:]
    for number, seed in enumerate(SEEDS.get(target, list)()):
        Path(folder, f"seed-{number}").write_bytes(seed)
