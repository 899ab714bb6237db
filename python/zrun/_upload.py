"""zupload, as a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal

from zrun import _native


@dataclass(frozen=True)
class FileProgress:
    path: str  # In the repository.
    phase: str  # One word for display, such as "hashing".
    done_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Progress:
    done_bytes: int
    size_bytes: int  # 0 until the files are known.
    active: tuple[FileProgress, ...]


@dataclass(frozen=True)
class UploadResult:
    url: str
    commit: str
    committed: bool  # False if the repository already held the files.
    sent_bytes: int  # Of large files.


def _patterns(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def upload(
    source: str | PathLike[str],
    repo: str,
    path_in_repo: str = "",
    *,
    repo_type: Literal["model", "dataset", "space"] = "model",
    revision: str = "main",
    commit_message: str = "Upload with zupload",
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    delete: str | Sequence[str] = (),
    public: bool = False,
    private: bool = False,
    create_pr: bool = False,
    token: str | None = None,
    progress: Callable[[Progress], object] | None = None,
) -> UploadResult:
    """Sends a folder or a file to the Hugging Face Hub. The options are zupload's flags.

    Other threads run meanwhile. `progress` is called on this one, ten times a second. Ctrl-C, or an exception
    from `progress`, stops the upload; whatever stops it, the same call resumes it.
    Failures are zrun.Error.
    """

    def report(done_bytes: int, size_bytes: int, active: list[tuple[str, str, int, int]]) -> None:
        if progress is not None:
            progress(Progress(done_bytes, size_bytes, tuple(FileProgress(*file) for file in active)))

    options: dict[str, object] = {
        "path_in_repo": path_in_repo,
        "repo_type": repo_type,
        "revision": revision,
        "commit_message": commit_message,
        "include": _patterns(include),
        "exclude": _patterns(exclude),
        "delete": _patterns(delete),
        "public": bool(public),
        "private": bool(private),
        "create_pr": bool(create_pr),
        "token": token or "",
    }
    return UploadResult(*_native.upload(source, repo, options, report))
