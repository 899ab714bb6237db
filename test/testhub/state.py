"""What the hub holds, and the view of it that a handler gets."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from .connection import Connection
from .content import ChunkRun, Xorb
from .messages import Malformed, Origin, Refusal, Request, hub_error, parse_json
from .multipart import MultipartUpload
from .repository import Repository
from .settings import Settings
from .signing import Signer

USER = "tester"


@dataclass
class CasGrant:
    repo: Repository
    may_write: bool
    expires_at: int


@dataclass
class XorbGrant:
    hash: str
    length: int
    checksum: int
    xorb: Xorb | None = None  # Once storage has it.


@dataclass
class State:
    folder: Path
    settings: Settings
    urls: dict[Origin, str]
    tokens: dict[str, str]
    # Guards repositories and the tables below. Never held while a socket is read or written.
    lock: threading.RLock = field(default_factory=threading.RLock)
    signer: Signer = field(default_factory=Signer)
    repos: dict[tuple[str, str], Repository] = field(default_factory=dict)
    uploads: dict[str, MultipartUpload] = field(default_factory=dict)
    cas_grants: dict[str, CasGrant] = field(default_factory=dict)
    xorbs: dict[str, Xorb] = field(default_factory=dict)
    xorb_grants: dict[str, XorbGrant] = field(default_factory=dict)
    refresh_tokens: set[str] = field(default_factory=set)
    xet_files: dict[str, list[ChunkRun]] = field(default_factory=dict)
    commit_times: list[float] = field(default_factory=list)
    client_restarts: int = 0
    violations: list[str] = field(default_factory=list)
    unverified: set[str] = field(default_factory=set)

    def add_repo(self, name: str, repo_type: str, private: bool) -> Repository:
        repo = Repository(self.folder, name, repo_type, private, self.settings.git_hash)
        self.repos[repo_type, name] = repo
        return repo

    def repo_with_id(self, repo_id: str) -> Repository:
        with self.lock:
            return next(repo for repo in self.repos.values() if repo.id == repo_id)

    def check_quota(self, extra_bytes: int = 0) -> None:
        quota = self.settings.quota_bytes
        if quota is None:
            return
        # Copied, because uploads add files without the lock.
        used = sum(file.size for repo in self.repos.values() for file in repo.large_files.copy().values())
        if used + extra_bytes > quota:
            message = "Private repository storage limit reached, please upgrade your plan to increase it"
            raise Refusal(hub_error(403, message))

    def storage_url(self, method: str, path: str, **query: object) -> str:
        target = self.signer.storage_target(method, path, self.settings.url_lifetime_s, **query)
        return self.urls[Origin.STORAGE] + target

    def record_violation(self, request: Request, text: str) -> None:
        self.violations.append(f"{request.kind}: {text} ({request.method} {request.path})")


@dataclass
class Call:
    """One request on its way through a handler."""

    state: State
    request: Request
    connection: Connection
    arguments: dict[str, str]  # The decoded groups of the route.
    body: bytes = b""  # Handlers of bulk data read the connection instead.

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def hub_url(self) -> str:
        return self.state.urls[Origin.HUB]

    @property
    def bearer(self) -> str:
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        return token if scheme == "Bearer" else ""

    def flag(self, name: str) -> bool:
        return self.request.query.get(name, "").lower() in ("1", "true")

    def require_content_type(self, *accepted: str) -> None:
        if self.request.headers.get_content_type() not in accepted:
            raise Malformed(f"Content-Type must be {' or '.join(accepted)}")

    def json(self, content_type: str = "application/json") -> object:
        self.require_content_type(content_type)
        return parse_json(self.body)

    def role(self) -> str | None:
        """None without a token."""
        if "Authorization" not in self.request.headers:
            return None
        if role := self.state.tokens.get(self.bearer):
            return role
        raise Refusal(hub_error(401, "Invalid credentials in Authorization header"))

    def require_role(self, write: bool) -> None:
        role = self.role()
        if role is None:
            raise Refusal(hub_error(401, "Invalid username or password."))
        if write and role != "write":
            raise Refusal(hub_error(403, "Forbidden: you must use a write token to upload to a repository."))

    def repo(self, write: bool = False) -> Repository:
        repo = self.state.repos.get((self.arguments.get("type", "model"), self.arguments["repo"]))
        if self.role() is None and (not repo or repo.private):
            raise Refusal(hub_error(401, "Invalid username or password.", "RepoNotFound"))
        if not repo:
            raise Refusal(hub_error(404, "Repository not found", "RepoNotFound"))
        if write:
            self.require_role(write=not (self.role() == "contributor" and self.is_for_pull_request()))
        return repo

    def is_for_pull_request(self) -> bool:
        # The LFS calls store content, but change no ref.
        is_lfs = self.request.kind in ("batch", "verify")
        return is_lfs or self.flag("create_pr") or self.arguments.get("revision", "").startswith("refs/pr/")

    def accept_sha256(self, declared: str, actual: str | None) -> str:
        """Returns the best knowledge of the digest. `actual` is None if the bytes are gone."""
        if actual is None:
            self.state.unverified.add(declared)
        elif actual != declared:
            message = f"The SHA-256 of the content is {actual}, not {declared}"
            if self.settings.checks_sha256:
                raise Malformed(message)
            self.state.record_violation(self.request, message)
        return actual or declared
