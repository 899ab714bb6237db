"""A repository: commits, branches, pull requests and its large files."""

import hashlib
import re
import secrets
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from .content import Content, store_bytes
from .file_rules import INITIAL_GITATTRIBUTES, with_lfs_paths
from .messages import Refusal, hub_error

GITATTRIBUTES = ".gitattributes"
REPO_TYPES = ("model", "dataset", "space")
MAX_FOLDER_ENTRIES = 10_000


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")


@dataclass
class Entry:
    content: Content
    blob_id: str
    lfs_oid: str | None = None
    pointer_size: int = 0


type Tree = dict[str, Entry]


def folders_of(tree: Tree) -> set[str]:
    return {path[: slash.start()] for path in tree for slash in re.finditer("/", path)}


def text_of(tree: Tree, path: str) -> str:
    if path not in tree or not (content := tree[path].content).is_kept:
        return ""
    return b"".join(content.read(0, content.size)).decode(errors="replace")


def check_shape(tree: Tree) -> None:
    folders = folders_of(tree)
    if clashes := folders & tree.keys():
        raise Refusal(hub_error(400, f"{min(clashes)} would be both a file and a folder"))
    for folder, count in Counter(path.rpartition("/")[0] for path in [*tree, *folders]).items():
        if count > MAX_FOLDER_ENTRIES:
            message = f"Too many files in /{folder}: a directory can contain up to {MAX_FOLDER_ENTRIES}"
            raise Refusal(hub_error(400, message))


@dataclass(eq=False)
class Commit:
    summary: str
    description: str = field(repr=False)
    tree: Tree = field(repr=False)
    parent: "Commit | None" = field(repr=False)
    sha: str

    @cached_property
    def folders(self) -> set[str]:
        return folders_of(self.tree)

    def history(self) -> list["Commit"]:
        """Oldest first, without the initial commit."""
        commits, commit = [], self
        while commit.parent:
            commits.append(commit)
            commit = commit.parent
        return commits[::-1]


@dataclass
class Discussion:
    num: int
    title: str
    description: str
    is_pull_request: bool
    base: str
    status: str = "open"
    created_at: str = field(default_factory=timestamp)

    @property
    def ref(self) -> str:
        return f"refs/pr/{self.num}"


class Repository:
    def __init__(self, folder: Path, name: str, repo_type: str, private: bool, git_hash: str) -> None:
        self.git_hash = git_hash
        self.name = name
        self.type = repo_type
        self.private = private
        self.id = secrets.token_hex(12)
        self.discussions: list[Discussion] = []
        self.large_files: dict[str, Content] = {}  # By declared SHA-256, committed or not.
        self._folder = folder
        tree = {GITATTRIBUTES: self.regular_entry(INITIAL_GITATTRIBUTES.encode())}
        initial = Commit("initial commit", "", tree, None, self.git_id(secrets.token_bytes()))
        self.refs = {"main": initial}  # Branches by their short name, and refs/pr/N.
        self._commits = {initial.sha: initial}

    @property
    def web_path(self) -> str:
        return f"/{self.name}" if self.type == "model" else f"/{self.type}s/{self.name}"

    @property
    def api_path(self) -> str:
        return f"/api/{self.type}s/{self.name}"

    @property
    def pull_requests(self) -> list[Discussion]:
        return [discussion for discussion in self.discussions if discussion.is_pull_request]

    def git_id(self, data: bytes) -> str:
        return hashlib.new(self.git_hash, b"blob %d\0%b" % (len(data), data)).hexdigest()

    def regular_entry(self, data: bytes) -> Entry:
        return Entry(store_bytes(self._folder, data), self.git_id(data))

    def large_entry(self, oid: str, content: Content) -> Entry:
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {content.size}\n"
        return Entry(content, self.git_id(pointer.encode()), oid, len(pointer))

    def at(self, revision: str) -> Commit:
        commit = self.refs.get(revision.removeprefix("refs/heads/")) or self._commits.get(revision)
        if not commit:
            raise Refusal(hub_error(404, f"Invalid rev id: {revision}", "RevisionNotFound"))
        return commit

    def writable_ref(self, revision: str) -> str:
        ref = revision.removeprefix("refs/heads/")
        if ref not in self.refs:
            raise Refusal(hub_error(404, f"Invalid rev id: {revision}", "RevisionNotFound"))
        return ref

    def open_discussion(self, title: str, description: str, is_pull_request: bool, base: str) -> Discussion:
        discussion = Discussion(len(self.discussions) + 1, title, description, is_pull_request, base)
        self.discussions.append(discussion)
        if is_pull_request:
            self.refs[discussion.ref] = self.refs[base]
        return discussion

    def new_commit(self, parent: Commit, tree: Tree, summary: str, description: str = "") -> Commit:
        """Moves no ref."""
        check_shape(tree)
        new_large = [
            path for path, entry in tree.items() if entry.lfs_oid and entry is not parent.tree.get(path)
        ]
        attributes = text_of(tree, GITATTRIBUTES)
        if (extended := with_lfs_paths(attributes, new_large)) != attributes:
            tree = tree | {GITATTRIBUTES: self.regular_entry(extended.encode())}
        commit = Commit(summary, description, tree, parent, self.git_id(secrets.token_bytes()))
        self._commits[commit.sha] = commit
        return commit
