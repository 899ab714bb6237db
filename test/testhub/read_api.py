"""Listings and downloads."""

import hashlib
import re
from urllib.parse import parse_qs, urlencode

from .content import Segment
from .messages import Malformed, Refusal, Reply, StreamedReply, hub_error, json_reply, s3_error
from .repository import Commit
from .server import HOST
from .state import Call

MAX_INFO_PATHS = 500


def entry_not_found(commit: Commit, path: str) -> Refusal:
    reply = hub_error(404, f"Entry not found: {path}", "EntryNotFound")
    reply.headers["X-Repo-Commit"] = commit.sha
    return Refusal(reply)


def describe_path(call: Call, commit: Commit, path: str) -> dict[str, object]:
    entry = commit.tree.get(path)
    if not entry:
        return {"type": "directory", "oid": hashlib.sha1(path.encode()).hexdigest(), "size": 0, "path": path}
    size = entry.content.size
    description: dict[str, object] = {"type": "file", "oid": entry.blob_id, "size": size, "path": path}
    if entry.lfs_oid:
        description["lfs"] = {"oid": entry.lfs_oid, "size": size, "pointerSize": entry.pointer_size}
    if entry.content.xet_hash and call.settings.xet:
        description["xetHash"] = entry.content.xet_hash
    return description


def paths_info(call: Call) -> Reply:
    commit = call.repo().at(call.arguments["revision"])
    call.require_content_type("application/x-www-form-urlencoded")
    paths = parse_qs(call.body.decode(errors="replace")).get("paths", [])
    if not 1 <= len(paths) <= MAX_INFO_PATHS:
        raise Malformed(f'"paths" must contain 1 to {MAX_INFO_PATHS} items')
    # Sorted, because nothing promises the order of the request.
    found = sorted({path for path in paths if path in commit.tree or path in commit.folders})
    return json_reply([describe_path(call, commit, path) for path in found])


def tree(call: Call) -> Reply:
    commit = call.repo().at(call.arguments["revision"])
    folder = call.arguments.get("path", "").rstrip("/")
    if folder and folder not in commit.folders:
        raise entry_not_found(commit, folder)
    prefix, is_recursive = folder and folder + "/", call.flag("recursive")
    cursor = call.request.query.get("cursor", "")
    paths = sorted(
        path
        for path in [*commit.folders, *commit.tree]
        if path > cursor and path.startswith(prefix) and (is_recursive or "/" not in path[len(prefix) :])
    )
    page, headers = paths[: call.settings.page_size], {}
    if len(page) < len(paths):
        query = urlencode(call.request.query | {"cursor": page[-1]})
        headers["Link"] = f'<{call.hub_url}{call.request.path}?{query}>; rel="next"'
    return json_reply([describe_path(call, commit, path) for path in page], headers=headers)


def requested_range(call: Call, size: int) -> tuple[int, int] | None:
    """Start and exclusive end. A Range that cannot be read is ignored, as HTTP demands."""
    match = re.fullmatch(r"bytes=(?:(\d+)-(\d*)|-(\d+))", call.request.headers.get("Range", ""))
    if not match:
        return None
    first, last, suffix = match.groups()
    start = max(0, size - int(suffix)) if suffix else int(first)
    end = min(size, int(last) + 1) if last else size
    if start >= end:
        reply = s3_error(416, "InvalidRange", "The requested range is not satisfiable")
        reply.headers["Content-Range"] = f"bytes */{size}"
        raise Refusal(reply)
    return start, end


def serve(call: Call, content: Segment, headers: dict[str, str], honours_range: bool) -> Reply:
    if not content.is_kept:
        raise Refusal(s3_error(404, "NoSuchKey", "The test hub has discarded this content"))
    size = content.size
    headers = headers | {"Content-Type": "application/octet-stream"}
    span = None
    if honours_range:
        headers["Accept-Ranges"] = "bytes"
        span = requested_range(call, size)
    start, end = span or (0, size)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    return StreamedReply(206 if span else 200, b"", headers, end - start, content.read(start, end))


def resolve(call: Call) -> Reply:
    repo, path = call.repo(), call.arguments["path"]
    commit = repo.at(call.arguments["revision"])
    entry = commit.tree.get(path)
    if not entry:
        raise entry_not_found(commit, path)
    headers = {"X-Repo-Commit": commit.sha}
    if not entry.lfs_oid:
        return serve(call, entry.content, headers | {"ETag": f'"{entry.blob_id}"'}, call.settings.ranges)
    location = call.state.storage_url("GET", f"/repos/{repo.id}/{entry.lfs_oid}")
    if "hf_hub/" in call.request.headers.get("User-Agent", ""):
        # The official client ignores the port when it decides who may see the token.
        location = location.replace(HOST, "localhost", 1)
    headers |= {
        "Location": location,
        "X-Linked-Etag": f'"{entry.lfs_oid}"',
        "X-Linked-Size": str(entry.content.size),
    }
    if entry.content.xet_hash and call.settings.xet:
        headers["X-Xet-Hash"] = entry.content.xet_hash
        headers["Link"] = f'<{call.hub_url}{repo.api_path}/xet-read-token/{commit.sha}>; rel="xet-auth"'
    return Reply(302, f"Found. Redirecting to {location}".encode(), headers)


def download_file(call: Call) -> Reply:
    oid = call.arguments["oid"]
    content = call.state.repo_with_id(call.arguments["repo_id"]).large_files[oid]
    return serve(call, content, {"ETag": f'"{oid}"'}, call.settings.ranges)


def download_xorb(call: Call) -> Reply:
    return serve(call, call.state.xorbs[call.arguments["hash"]].blob, {}, honours_range=True)
