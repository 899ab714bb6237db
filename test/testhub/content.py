"""The bytes of files and xorbs, kept on disk."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from .xet_format import Node, read_chunk

READ_BYTES = 1 << 20


class Segment(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def is_kept(self) -> bool: ...

    def read(self, start: int, end: int) -> Iterator[bytes]: ...


@dataclass
class Blob:
    """One file in the hub's folder. It has no path if its bytes were discarded."""

    path: Path | None
    size: int = 0

    @property
    def is_kept(self) -> bool:
        return self.path is not None

    def read(self, start: int, end: int) -> Iterator[bytes]:
        assert self.path
        with self.path.open("rb") as file:
            file.seek(start)
            for offset in range(start, end, READ_BYTES):
                yield file.read(min(READ_BYTES, end - offset))

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        self.path = None


@contextmanager
def new_blob(folder: Path, keep: bool) -> Iterator[tuple[Blob, Callable[[bytes], None]]]:
    """Gives a blob and the function that appends to it. Leaves nothing behind if the block fails."""
    blob = Blob(folder / uuid4().hex if keep else None)
    file = blob.path.open("wb") if blob.path else None

    def append(piece: bytes) -> None:
        blob.size += len(piece)
        if file:
            file.write(piece)

    try:
        yield blob, append
    except BaseException:
        blob.discard()
        raise
    finally:
        if file:
            file.close()


@dataclass(eq=False)
class Xorb:
    hash: str
    blob: Blob  # As it was sent, so that hf_xet can judge the encoding too.
    chunks: list[Node]
    chunk_offsets: list[int]  # In the blob, with its size as the last.
    is_referenced: bool = False
    shards_in_progress: int = 0  # Keeps the garbage collector away.


@dataclass
class ChunkRun:
    """A term of a Xet file."""

    xorb: Xorb
    first: int
    end: int
    size: int

    @property
    def is_kept(self) -> bool:
        return self.xorb.blob.is_kept

    def narrowed(self, start: int, end: int) -> tuple["ChunkRun", int]:
        """The chunks that hold these bytes of the run, and where `start` lies in them."""
        first = self.first
        while start >= (size := self.xorb.chunks[first][1]):
            first, start, end = first + 1, start - size, end - size
        end_chunk, covered = first, 0
        while covered < end:
            covered += self.xorb.chunks[end_chunk][1]
            end_chunk += 1
        return ChunkRun(self.xorb, first, end_chunk, covered), start

    def read(self, start: int, end: int) -> Iterator[bytes]:
        run, skip = self.narrowed(start, end)
        left = end - start
        assert self.xorb.blob.path
        with self.xorb.blob.path.open("rb") as file:
            file.seek(self.xorb.chunk_offsets[run.first])
            while left and (chunk := read_chunk(file.read)):
                piece = chunk.data[skip : skip + left]
                skip, left = 0, left - len(piece)
                yield piece


def overlaps[S: Segment](segments: Iterable[S], start: int, end: int) -> Iterator[tuple[S, int, int]]:
    """The segments that hold a range of their concatenation, each with its own share of the range."""
    for segment in segments:
        if max(start, 0) < min(end, segment.size):
            yield segment, max(start, 0), min(end, segment.size)
        start, end = start - segment.size, end - segment.size


def sha256_of(segments: Iterable[Segment]) -> str:
    digest = hashlib.sha256()
    for segment in segments:
        for piece in segment.read(0, segment.size):
            digest.update(piece)
    return digest.hexdigest()


@dataclass
class Content:
    segments: Sequence[Segment]
    sha256: str  # Computed by the hub wherever it could; otherwise as declared.
    xet_hash: str | None = None

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def is_kept(self) -> bool:
        return all(segment.is_kept for segment in self.segments)

    def read(self, start: int, end: int) -> Iterator[bytes]:
        for segment, segment_start, segment_end in overlaps(self.segments, start, end):
            yield from segment.read(segment_start, segment_end)


def store_bytes(folder: Path, data: bytes) -> Content:
    with new_blob(folder, keep=True) as (blob, append):
        append(data)
    return Content([blob], hashlib.sha256(data).hexdigest())
