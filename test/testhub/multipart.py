"""The parts of one multipart upload, and their SHA-256."""

import hashlib
import secrets
import threading
from dataclasses import dataclass

from .content import Blob, sha256_of
from .messages import Refusal, s3_error
from .repository import Repository

# When data is discarded, this much may wait on disk for an earlier part. Beyond it the SHA-256 is unknown.
REORDER_WINDOW_BYTES = 2 << 30


def no_such_upload() -> Refusal:
    return Refusal(s3_error(404, "NoSuchUpload", "The specified upload does not exist."))


@dataclass
class Part:
    blob: Blob
    etag: str


class MultipartUpload:
    """Hashes parts as soon as they are in order, so that completion is quick and parts can be discarded.

    Hold `lock` to use it.
    """

    def __init__(self, repo: Repository, oid: str, size: int, part_bytes: int, keeps_data: bool) -> None:
        self.id = secrets.token_urlsafe(24)
        self.repo = repo
        self.oid = oid
        self.size = size
        self.part_bytes = part_bytes
        self.part_count = -(-size // part_bytes)
        self.parts: dict[int, Part] = {}
        self.lock = threading.Lock()
        self.is_open = True
        self.is_complete = False
        self.has_failed_in_200 = False
        self._keeps_data = keeps_data
        self._digest = hashlib.sha256()
        self._hashed_parts = 0
        self._digest_is_lost = False

    @property
    def wants_bytes(self) -> bool:
        return self._keeps_data or not self._digest_is_lost

    def size_of_part(self, number: int) -> int:
        return min(self.part_bytes, self.size - (number - 1) * self.part_bytes)

    def add(self, number: int, part: Part) -> None:
        earlier = self.parts.get(number)
        if not self.is_open:
            part.blob.discard()
            raise no_such_upload()
        if earlier and earlier.etag == part.etag:
            part.blob.discard()
            return
        if earlier:
            earlier.blob.discard()
            self._digest_is_lost |= number <= self._hashed_parts
        self.parts[number] = part
        self._hash_parts_in_order()
        if not self._keeps_data:
            waiting_bytes = (len(self.parts) - self._hashed_parts) * self.part_bytes
            self._digest_is_lost |= waiting_bytes > REORDER_WINDOW_BYTES
            if self._digest_is_lost:
                self._discard_parts()

    def _hash_parts_in_order(self) -> None:
        while not self._digest_is_lost and (part := self.parts.get(self._hashed_parts + 1)):
            for piece in part.blob.read(0, part.blob.size):
                self._digest.update(piece)
            self._hashed_parts += 1
            if not self._keeps_data:
                part.blob.discard()

    def blobs(self) -> list[Blob]:
        return [self.parts[number].blob for number in sorted(self.parts)]

    def sha256(self) -> str | None:
        if not self._digest_is_lost:
            return self._digest.hexdigest()
        return sha256_of(self.blobs()) if self._keeps_data else None

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self._discard_parts()

    def _discard_parts(self) -> None:
        for part in self.parts.values():
            part.blob.discard()
