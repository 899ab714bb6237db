"""The hub as a test sees it."""

import math
import os
import random
import secrets
from pathlib import Path
from typing import Self

from .content import store_bytes
from .dispatch import Dispatcher
from .file_rules import checked_path, needs_lfs
from .messages import Origin
from .repository import GITATTRIBUTES, Commit, Repository
from .server import Server
from .settings import Settings
from .state import State


class Hub(Dispatcher):
    """Serves from threads of this process while its `with` block lasts.

    `intercept` runs before a request's body is read, and may block or return a Reply or a Fault.
    `after` runs between a request's effect and its reply, so not for a refused request.
    An exception in either closes that connection, and is raised again when the block ends.
    """

    def __init__(self, folder: str | Path, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        data_folder = Path(folder).absolute() / "blobs"
        data_folder.mkdir(parents=True, exist_ok=True)
        self._server = Server(self._serve, settings.tls)
        self.url = self._server.urls[Origin.HUB]
        self.token, self.read_token = (f"hf_{secrets.token_hex(17)}" for _ in range(2))
        tokens = {self.token: "write", self.read_token: "read"}
        super().__init__(State(data_folder, settings, self._server.urls, tokens))

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        errors = list(self._errors)
        self._server.close()
        if errors and not error_type:
            raise errors[0]

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._state.settings = settings

    @property
    def tokens(self) -> dict[str, str]:
        """Each token with its role: "write", "read", or "contributor" (only to pull requests)."""
        return self._state.tokens

    @tokens.setter
    def tokens(self, tokens: dict[str, str]) -> None:
        self._state.tokens = tokens

    @property
    def refresh_tokens(self) -> set[str]:
        """Each renews a login once."""
        return self._state.refresh_tokens

    @property
    def violations(self) -> list[str]:
        """What no correct client would have sent."""
        return self._state.violations

    @property
    def unverified(self) -> set[str]:
        """The declared SHA-256 of each file that was accepted unchecked, because of Settings.discard."""
        return self._state.unverified

    def client_environment(self, home: Path, xet: bool = True) -> dict[str, str]:
        """An environment in which a client knows this hub only, and keeps its files below `home`."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING_FACE_", "HUGGINGFACE_"))
            and not name.lower().endswith("_proxy")
        }
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": self.token,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "XDG_STATE_HOME": str(home / "state"),
        }

    def create_repo(self, name: str, private: bool = True, repo_type: str = "model") -> Repository:
        with self._state.lock:
            if self.repo(name, repo_type):
                raise ValueError(f"{name} exists already")
            return self._state.add_repo(name, repo_type, private)

    def repo(self, name: str, repo_type: str = "model") -> Repository | None:
        return self._state.repos.get((repo_type, name))

    def repos(self) -> list[Repository]:
        return list(self._state.repos.values())

    def put_files(
        self, name: str, files: dict[str, bytes], revision: str = "main", repo_type: str = "model"
    ) -> Commit:
        """Makes one commit, as another user would."""
        with self._state.lock:
            repo = self._state.repos[repo_type, name]
            ref = repo.writable_ref(revision)
            tree = dict(repo.refs[ref].tree)
            for path, data in files.items():
                if needs_lfs(checked_path(path), len(data), data):
                    content = store_bytes(self._state.folder, data)
                    repo.large_files[content.sha256] = content
                    tree[path] = repo.large_entry(content.sha256, content)
                else:
                    tree[path] = repo.regular_entry(data)
            repo.refs[ref] = repo.new_commit(repo.refs[ref], tree, "Commit of another user")
            return repo.refs[ref]

    def files(self, name: str, revision: str = "main", repo_type: str = "model") -> dict[str, str]:
        """The SHA-256 of each file but .gitattributes."""
        tree = self._state.repos[repo_type, name].at(revision).tree
        return {path: entry.content.sha256 for path, entry in tree.items() if path != GITATTRIBUTES}

    def commits(self, name: str, revision: str = "main", repo_type: str = "model") -> list[Commit]:
        """Oldest first, without the initial commit."""
        return self._state.repos[repo_type, name].at(revision).history()

    def xet_hash(self, name: str, path: str, revision: str = "main", repo_type: str = "model") -> str | None:
        return self._state.repos[repo_type, name].at(revision).tree[path].content.xet_hash

    def drop_xorbs(self, share: float = 1.0) -> int:
        """Collects this share, rounded up, of the xorbs that no shard names. Returns how many."""
        xorbs = self._state.xorbs
        with self._state.lock:
            garbage = sorted(x.hash for x in xorbs.values() if not (x.is_referenced or x.shards_in_progress))
            dropped = random.Random(self.settings.seed).sample(garbage, math.ceil(share * len(garbage)))
            for name in dropped:
                xorbs.pop(name).blob.discard()
        return len(dropped)

    def expire_urls(self) -> None:
        with self._state.lock:
            self._state.signer.generation += 1

    def expire_xet_tokens(self) -> None:
        self._state.cas_grants.clear()

    def drop_multipart_uploads(self) -> None:
        with self._state.lock:
            for upload in self._state.uploads.values():
                with upload.lock:
                    upload.abort()
                    upload.is_complete = False

    def client_restarted(self) -> None:
        """Voids the multipart URLs handed out so far, unless Settings.urls_survive_restart."""
        with self._state.lock:
            self._state.client_restarts += 1
