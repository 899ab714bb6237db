"""The Xet transport: the Hub's token endpoint, and the content store (CAS)."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import xet_format
from .content import ChunkRun, Content, Xorb, new_blob, overlaps, sha256_of
from .messages import Malformed, Origin, Refusal, Reply, hub_error, json_reply
from .read_api import requested_range
from .state import Call, CasGrant, State
from .xet_format import MAX_XORB_BYTES, MAX_XORB_CHUNKS, Node, Shard, ShardFile, text_form


class MissingXorb(Exception):
    """Not a violation: the garbage collector may have taken it."""


def issue_token(call: Call) -> Reply:
    if not call.settings.xet:
        raise Refusal(hub_error(404, "Sorry, we can't find the page you are looking for."))
    may_write = call.arguments["access"] == "write"
    repo = call.repo(write=may_write)
    repo.at(call.arguments["revision"])
    if may_write:
        call.state.check_quota()
    token, cas_url = f"xet_{secrets.token_urlsafe(300)}", call.state.urls[Origin.CAS]
    expires_at = int(time.time() + call.settings.xet_token_lifetime_s)
    call.state.cas_grants[token] = CasGrant(repo, may_write, expires_at)
    headers = {
        "X-Xet-Cas-Url": cas_url,
        "X-Xet-Access-Token": token,
        "X-Xet-Token-Expiration": str(expires_at),
    }
    return json_reply({"casUrl": cas_url, "accessToken": token, "exp": expires_at}, headers=headers)


def authorise(call: Call, write: bool = False) -> CasGrant:
    grant = call.state.cas_grants.get(call.bearer)
    if not grant or time.time() > grant.expires_at:
        raise Refusal(hub_error(401, "The token is missing, invalid or expired"))
    if write and not grant.may_write:
        message = "A read token cannot upload"
        raise Refusal(hub_error(403, message), violation=message)
    return grant


def receive_xorb(call: Call, name: str, observe: Callable[[bytes], object] = len) -> Xorb:
    """Reads and checks the request's body, which `observe` sees too."""
    chunks: list[Node] = []
    offsets, size = [0], 0
    with new_blob(call.state.folder, keep=not call.settings.discard) as (blob, append):
        while chunk := xet_format.read_chunk(call.connection.read_body):
            for piece in (chunk.header, chunk.payload):
                append(piece)
                observe(piece)
            chunks.append((xet_format.chunk_hash(chunk.data), len(chunk.data)))
            offsets.append(blob.size)
            size += len(chunk.data)
            # hf_xet bounds only the uncompressed size, so the headers may come on top of it.
            payload_size = blob.size - len(chunks) * xet_format.CHUNK_HEADER_BYTES
            if len(chunks) > MAX_XORB_CHUNKS or max(size, payload_size) > MAX_XORB_BYTES:
                raise Malformed("The xorb has more than 8192 chunks or 64 MiB")
        if not chunks:
            raise Malformed("The xorb is empty")
        xorb = Xorb(text_form(xet_format.tree_root(chunks)), blob, chunks, offsets)
        if xorb.hash != name:
            raise Malformed(f"The hash of the xorb is {xorb.hash}")
    return xorb


def insert_xorb(state: State, xorb: Xorb) -> Reply:
    with state.lock:
        was_inserted = state.xorbs.setdefault(xorb.hash, xorb) is xorb
    if not was_inserted:
        xorb.blob.discard()
    return json_reply({"was_inserted": was_inserted})


def post_xorb(call: Call) -> Reply:
    authorise(call, write=True)
    if not call.settings.direct_xorbs:
        raise Refusal(hub_error(404, "Not found"))
    return insert_xorb(call.state, receive_xorb(call, call.arguments["hash"]))


def head_xorb(call: Call) -> Reply:
    authorise(call)
    if call.settings.xorb_head == "unsupported":
        raise Refusal(Reply(405, headers={"Allow": "POST"}))
    xorb = call.state.xorbs.get(call.arguments["hash"])
    if not xorb or (call.settings.xorb_head == "referenced" and not xorb.is_referenced):
        raise Refusal(hub_error(404, "Xorb not found"))
    return Reply(200)


@contextmanager
def pinned_xorbs(state: State, shard: Shard) -> Iterator[dict[str, Xorb]]:
    names = {name for name, _ in shard.xorbs} | {term.xorb_hash for f in shard.files for term in f.terms}
    with state.lock:
        if missing := names - state.xorbs.keys():
            words = f"The shard names a xorb that does not exist: {min(missing)}"
            raise MissingXorb(state.settings.shard_refusal or words)
        xorbs = {name: state.xorbs[name] for name in names}
        for xorb in xorbs.values():
            xorb.shards_in_progress += 1
    try:
        yield xorbs
    finally:
        with state.lock:
            for xorb in xorbs.values():
                xorb.shards_in_progress -= 1


def verified_runs(file: ShardFile, xorbs: dict[str, Xorb]) -> list[ChunkRun]:
    runs = []
    file_chunks: list[Node] = []
    for index, term in enumerate(file.terms):
        xorb = xorbs[term.xorb_hash]
        chunks = xorb.chunks[term.first_chunk : term.end_chunk]
        if not chunks or term.end_chunk > len(xorb.chunks):
            raise Malformed(f"Term {index} of file {file.hash} has a bad chunk range")
        if term.size != sum(size for _, size in chunks):
            raise Malformed(f"Term {index} of file {file.hash} has the wrong size")
        if term.verification != xet_format.verification_hash(chunks):
            raise Malformed(f"Term {index} of file {file.hash} has the wrong verification hash")
        runs.append(ChunkRun(xorb, term.first_chunk, term.end_chunk, term.size))
        file_chunks += chunks
    if (actual := text_form(xet_format.file_hash(file_chunks))) != file.hash:
        raise Malformed(f"The terms of file {file.hash} have the hash {actual}")
    return runs


def register_shard(call: Call, grant: CasGrant) -> bool:
    """Returns whether it held anything new."""
    state, shard = call.state, xet_format.parse_shard(call.body)
    with pinned_xorbs(state, shard) as xorbs:
        for name, chunks in shard.xorbs:
            if chunks != xorbs[name].chunks:
                raise Malformed(f"The listing of xorb {name} differs from its chunks")
        unannounced = {name for name, xorb in xorbs.items() if not xorb.is_referenced}
        if unlisted := unannounced - {name for name, _ in shard.xorbs}:
            raise Malformed(f"No shard lists xorb {min(unlisted)}")
        verified = []
        for file in shard.files:
            if runs := verified_runs(file, xorbs):
                actual = sha256_of(runs) if all(run.is_kept for run in runs) else None
                verified.append((file, runs, call.accept_sha256(file.sha256, actual)))
        with state.lock:
            is_new = bool(unannounced) or any(file.hash not in state.xet_files for file, _, _ in verified)
            for xorb in xorbs.values():
                xorb.is_referenced = True
            for file, runs, sha256 in verified:
                state.xet_files[file.hash] = runs
                grant.repo.large_files[file.sha256] = Content(runs, sha256, file.hash)
    return is_new


def post_shard_v1(call: Call) -> Reply:
    try:
        return json_reply({"result": int(register_shard(call, authorise(call, write=True)))})
    except MissingXorb as error:
        raise Refusal(hub_error(400, str(error))) from None


def event_reply(*events: dict[str, object]) -> Reply:
    lines = [{"type": "validating", "verified": 0, "total": 1}, *events]
    body = "".join(json.dumps(line) + "\n" for line in lines)
    return Reply(200, body.encode(), {"Content-Type": "application/x-ndjson"})


def post_shard_v2(call: Call) -> Reply:
    if not call.settings.shards_v2:
        raise Refusal(hub_error(404, "Not found"))
    try:
        is_new = register_shard(call, authorise(call, write=True))
    except (MissingXorb, Malformed) as error:
        reply = event_reply({"type": "error", "message": str(error), "retryable": False})
        raise Refusal(reply, violation=str(error) if isinstance(error, Malformed) else None) from None
    return event_reply(
        {"type": "validating", "verified": 1, "total": 1},
        {"type": "committing", "stage": "uploading"},
        {"type": "committing", "stage": "syncing"},
        {"type": "result", "result": int(is_new)},
    )


def addressed_file(call: Call) -> list[ChunkRun]:
    authorise(call)
    if runs := call.state.xet_files.get(call.arguments["hash"]):
        return runs
    raise Refusal(hub_error(404, "File not found"))


def head_file(call: Call) -> Reply:
    return Reply(200, headers={"Content-Length": str(sum(run.size for run in addressed_file(call)))})


def query_chunk(call: Call) -> Reply:
    authorise(call)
    raise Refusal(hub_error(404, "Chunk not found"))  # There is no global deduplication.


def reconstruction(call: Call) -> Reply:
    runs = addressed_file(call)
    size = sum(run.size for run in runs)
    wanted = overlaps(runs, *(requested_range(call, size) or (0, size)))
    narrowed = [run.narrowed(start, end) for run, start, end in wanted]
    terms = []
    sources: dict[str, list[object]] = {}
    for run, _ in narrowed:
        xorb, chunks = run.xorb, {"start": run.first, "end": run.end}
        terms.append({"hash": xorb.hash, "unpacked_length": run.size, "range": chunks})
        span = {"start": xorb.chunk_offsets[run.first], "end": xorb.chunk_offsets[run.end] - 1}
        url = call.state.storage_url("GET", f"/xorbs/default/{xorb.hash}")
        sources.setdefault(xorb.hash, []).append({"url": url, "ranges": [{"chunks": chunks, "bytes": span}]})
    return json_reply({"offset_into_first_range": narrowed[0][1], "terms": terms, "xorbs": sources})
