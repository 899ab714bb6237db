"""Xet's hashes, and strict readers of its xorbs and shards.

The keys and limits are from docs/xet in huggingface/hub-docs. The shard tag and the rule that groups
tree nodes are from huggingface/xet-core (shard_format.rs, aggregated_hashes.rs). Both are Apache-2.0.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import lz4.frame  # type: ignore[import-untyped]
from blake3 import blake3

from .messages import Malformed

CHUNK_KEY = bytes.fromhex("6697f5775b9550de3135cbaca597181c9de421109beb2b58b4d0b04b93adf229")
NODE_KEY = bytes.fromhex("017ec5c7a5472996fd946666b48a02e65ddd536f37c76dd2f86352e64a53713f")
VERIFICATION_KEY = bytes.fromhex("7f1857d6ce56ed66127ff913e7a5c3f3a4cd26d5b5db49e64124987f28fb94c3")
FILE_KEY = bytes(32)
SHARD_TAG = bytes.fromhex("48465265706f4d6574614461746100556967456a7b815783a5bdd95ccdd14aa9")

MAX_CHUNK_BYTES = 128 << 10
MAX_XORB_CHUNKS = 8192
MAX_XORB_BYTES = 64 << 20
MAX_SHARD_BYTES = 64 << 20
MAX_TREE_GROUP = 9

CHUNK_HEADER_BYTES = 8
PLAIN, LZ4, GROUPED_LZ4 = range(3)

RECORD = struct.Struct("<32s4I")
END_OF_SECTION = b"\xff" * 32
HAS_VERIFICATION_AND_SHA256 = 0xC000_0000

type Node = tuple[bytes, int]  # A hash, and the size of what it covers.


def text_form(digest: bytes) -> str:
    return struct.pack(">4Q", *struct.unpack("<4Q", digest)).hex()


def chunk_hash(data: bytes) -> bytes:
    return blake3(data, key=CHUNK_KEY).digest()


def verification_hash(chunks: Iterable[Node]) -> bytes:
    return blake3(b"".join(digest for digest, _ in chunks), key=VERIFICATION_KEY).digest()


def tree_root(nodes: list[Node]) -> bytes:
    while len(nodes) > 1:
        parents = []
        start = 0
        while start < len(nodes):
            limit = min(start + MAX_TREE_GROUP, len(nodes))
            end = next((i + 1 for i in range(start + 2, limit) if nodes[i][0][24] % 4 == 0), limit)
            group = nodes[start:end]
            text = "".join(f"{text_form(digest)} : {size}\n" for digest, size in group)
            parents.append((blake3(text.encode(), key=NODE_KEY).digest(), sum(size for _, size in group)))
            start = end
        nodes = parents
    return nodes[0][0]


def file_hash(chunks: list[Node]) -> bytes:
    return blake3(tree_root(chunks), key=FILE_KEY).digest() if chunks else bytes(32)


class Chunk(NamedTuple):
    header: bytes
    payload: bytes
    data: bytes


def read_chunk(read: Callable[[int], bytes]) -> Chunk | None:
    """The next chunk of a xorb, or None at its end."""
    header = read(CHUNK_HEADER_BYTES)
    if not header:
        return None
    if len(header) < CHUNK_HEADER_BYTES or header[0] != 0:
        raise Malformed(f"Bad chunk header {header.hex()}")
    payload_size, size = int.from_bytes(header[1:4], "little"), int.from_bytes(header[5:8], "little")
    if not (0 < size <= MAX_CHUNK_BYTES and payload_size <= MAX_CHUNK_BYTES):
        raise Malformed(f"A chunk of {size} bytes with a payload of {payload_size} is out of bounds")
    payload = read(payload_size)
    if len(payload) < payload_size:
        raise Malformed("The xorb ends inside a chunk")
    data = decode_payload(header[4], payload)
    if len(data) != size:
        raise Malformed(f"A chunk holds {len(data)} bytes, but its header says {size}")
    return Chunk(header, payload, data)


def decode_payload(scheme: int, payload: bytes) -> bytes:
    if scheme == PLAIN:
        return payload
    if scheme not in (LZ4, GROUPED_LZ4):
        raise Malformed(f"Unknown compression scheme {scheme}")
    data: bytes
    try:
        data, frame_size = lz4.frame.decompress(payload, return_bytes_read=True)
    except (RuntimeError, MemoryError) as error:
        raise Malformed(f"Bad LZ4 frame: {error}") from None
    if frame_size != len(payload):
        raise Malformed("A chunk has bytes after its LZ4 frame")
    return ungroup_bytes(data) if scheme == GROUPED_LZ4 else data


def ungroup_bytes(grouped: bytes) -> bytes:
    data = bytearray(len(grouped))
    start = 0
    for lane in range(4):
        end = start + (len(grouped) - lane + 3) // 4
        data[lane::4] = grouped[start:end]
        start = end
    return bytes(data)


@dataclass
class Term:
    xorb_hash: str
    size: int
    first_chunk: int
    end_chunk: int
    verification: bytes


@dataclass
class ShardFile:
    hash: str
    terms: list[Term]
    sha256: str


@dataclass
class Shard:
    files: list[ShardFile]
    xorbs: list[tuple[str, list[Node]]]


class Records:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    @property
    def bytes_left(self) -> int:
        return len(self._data) - self._offset

    def take(self) -> tuple[bytes, int, int, int, int]:
        if self.bytes_left < RECORD.size:
            raise Malformed("The shard ends early")
        self._offset += RECORD.size
        return RECORD.unpack_from(self._data, self._offset - RECORD.size)


def parse_shard(data: bytes) -> Shard:
    if len(data) > MAX_SHARD_BYTES:
        raise Malformed("The shard is larger than 64 MiB")
    records = Records(data)
    tag, version, version_high, footer_size, _ = records.take()
    if (tag, version, version_high) != (SHARD_TAG, 2, 0):
        raise Malformed("Bad shard tag or version")
    files = list(iter(lambda: parse_file(records), None))
    xorbs = list(iter(lambda: parse_xorb_listing(records), None))
    if records.bytes_left < footer_size or (records.bytes_left and not footer_size):
        raise Malformed("The end of the shard does not match its footer size")
    return Shard(files, xorbs)


def parse_file(records: Records) -> ShardFile | None:
    digest, flags, term_count, _, _ = records.take()
    if digest == END_OF_SECTION:
        return None
    if flags != HAS_VERIFICATION_AND_SHA256:
        raise Malformed(f"A file needs verification and SHA-256 records, but its flags are {flags:#x}")
    term_records = [records.take() for _ in range(term_count)]
    terms = [
        Term(text_form(xorb_hash), size, first, end, verification=records.take()[0])
        for xorb_hash, _, size, first, end in term_records
    ]
    return ShardFile(text_form(digest), terms, sha256=text_form(records.take()[0]))


def parse_xorb_listing(records: Records) -> tuple[str, list[Node]] | None:
    xorb_hash, _, chunk_count, size, _ = records.take()
    if xorb_hash == END_OF_SECTION:
        return None
    chunks = []
    end = 0
    for _ in range(chunk_count):
        digest, offset, chunk_size, _, _ = records.take()
        if offset != end:
            raise Malformed(f"Wrong chunk offset in the listing of xorb {text_form(xorb_hash)}")
        chunks.append((digest, chunk_size))
        end += chunk_size
    if end != size:
        raise Malformed(f"Wrong size in the listing of xorb {text_form(xorb_hash)}")
    return text_form(xorb_hash), chunks
