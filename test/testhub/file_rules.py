"""What the Hub makes of a file: valid path, large or regular, ignored, valid front matter."""

import codecs
import re
from functools import lru_cache

from .messages import Malformed

SAMPLE_BYTES = 512
MAX_REGULAR_BYTES = 10 << 20
LFS_ATTRIBUTES = "filter=lfs diff=lfs merge=lfs -text"
LFS_SUFFIXES = (
    *(".7z", ".arrow", ".bin", ".bz2", ".ckpt", ".gguf", ".gz", ".h5", ".model", ".msgpack", ".npy", ".npz"),
    *(".onnx", ".parquet", ".pb", ".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar", ".zip", ".zst"),
)
INITIAL_GITATTRIBUTES = "".join(f"*{suffix} {LFS_ATTRIBUTES}\n" for suffix in LFS_SUFFIXES)
BLANK = "[[:space:]]"
GLOB_TOKEN = re.compile(r"(?:^|(?<=/))\*\*/|(?<=/)\*\*$|\\.|\[[!^]?[^\]]+\]|.", re.DOTALL)
GLOB_WILDCARDS = {"**/": "(?:.*/)?", "**": ".+", "*": "[^/]*", "?": "[^/]"}


def checked_path(path: str) -> str:
    if "\0" in path or {"", ".", "..", ".git", ".cache"} & set(path.split("/")):
        raise Malformed(f"Invalid path {path!r}")
    return path


def is_binary(sample: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)  # The sample may end inside a character.
    except UnicodeDecodeError:
        return True
    return b"\0" in sample


def needs_lfs(path: str, size: int, data: bytes) -> bool:
    """Whether a commit may not carry the file itself."""
    has_lfs_suffix = size > 0 and path.endswith(LFS_SUFFIXES)
    return has_lfs_suffix or size > MAX_REGULAR_BYTES or is_binary(data[:SAMPLE_BYTES])


@lru_cache(maxsize=4096)
def compile_glob(pattern: str) -> re.Pattern[str]:
    """Git's dialect: a pattern without a slash matches at any depth."""
    expression = "" if "/" in pattern else "(?:.*/)?"
    for token in GLOB_TOKEN.findall(pattern.removeprefix("/")):
        if token in GLOB_WILDCARDS:
            expression += GLOB_WILDCARDS[token]
        elif token.startswith("[") and len(token) > 1:
            negation, members = ("^/", token[2:-1]) if token[1] in "!^" else ("", token[1:-1])
            expression += "[" + negation + re.escape(members).replace(r"\-", "-") + "]"
        else:
            expression += re.escape(token[-1])
    try:
        return re.compile(expression, re.DOTALL)
    except re.error:  # Such as [z-a], which matches nothing in git.
        return re.compile("(?!)")


def is_ignored(gitignore: str, path: str) -> bool:
    rules = [line.rstrip() for line in gitignore.splitlines() if line.strip() and not line.startswith("#")]
    parts = path.split("/")
    for depth in range(1, len(parts) + 1):  # Nothing brings back a file below an ignored folder.
        ignored = False
        for rule in rules:
            applies = depth < len(parts) or not rule.endswith("/")
            if applies and compile_glob(rule.removeprefix("!").rstrip("/")).fullmatch(
                "/".join(parts[:depth])
            ):
                ignored = not rule.startswith("!")
        if ignored:
            return True
    return False


class LfsPatterns:
    """The patterns that a .gitattributes sends to LFS."""

    def __init__(self, gitattributes: str) -> None:
        lines = [line.split() for line in gitattributes.splitlines() if not line.startswith("#")]
        patterns = {words[0].replace(BLANK, " ") for words in lines if "filter=lfs" in words[1:]}
        # Each large file can add a line, so plain names must not cost a match each.
        self._names = {pattern for pattern in patterns if not re.search(r"[*?\[\\]|^/", pattern)}
        self._globs = [compile_glob(pattern) for pattern in patterns - self._names]

    def match(self, path: str) -> bool:
        is_named = path in self._names or path.rpartition("/")[2] in self._names
        return is_named or any(glob.fullmatch(path) for glob in self._globs)


def with_lfs_paths(gitattributes: str, paths: list[str]) -> str:
    patterns = LfsPatterns(gitattributes)
    for path in paths:
        if not patterns.match(path):
            pattern = re.sub(r"\s", BLANK, re.sub(r"[*?\[\\]|^[#!]", r"\\\g<0>", path))
            separator = "\n" if gitattributes and not gitattributes.endswith("\n") else ""
            gitattributes += f"{separator}{pattern} {LFS_ATTRIBUTES}\n"
    return gitattributes


def front_matter_errors(readme: str) -> list[str]:
    """No YAML parser: finds indenting tabs, open brackets and top-level lines that are not keys."""
    block = re.match(r"\s*---\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|$)", readme, re.DOTALL)
    if not block:
        return []
    errors = []
    depth = 0
    for number, line in enumerate(block[1].splitlines(), start=2):
        if not depth and not re.match(r"$|[ #]|-( |$)|[^\t][^:]*:( |$)", line):
            errors.append(f"Invalid YAML in README.md: line {number} is not a mapping entry")
        if depth or re.match(r"[^\s#][^:]*: +[\[{]", line):
            bare = re.sub(r"\"[^\"]*\"|'[^']*'| #.*", "", line)
            depth += sum(map(bare.count, "[{")) - sum(map(bare.count, "]}"))
    if depth:
        errors.append("Invalid YAML in README.md: a flow collection is not closed")
    return errors
