"""Preupload and commit."""

import base64
import math
import re
import time

from .file_rules import SAMPLE_BYTES, LfsPatterns, checked_path, is_ignored, needs_lfs
from .messages import (
    Malformed,
    Refusal,
    Reply,
    hub_error,
    json_reply,
    optional,
    parse_json,
    required,
)
from .repo_api import check_front_matter
from .repository import GITATTRIBUTES, Commit, Entry, Repository, Tree, text_of
from .state import Call

MAX_PREUPLOAD_FILES = 256
HOUR_S = 3600


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise Malformed(f"Invalid base64: {error}") from None


def preupload(call: Call) -> Reply:
    repo, body = call.repo(write=True), call.json()
    tree = repo.refs[repo.writable_ref(call.arguments["revision"])].tree
    files = required(body, "files", list)
    if len(files) > MAX_PREUPLOAD_FILES:
        raise Malformed(f'"files" must contain at most {MAX_PREUPLOAD_FILES} items')

    def rules(member: str, path: str) -> str:
        given = optional(body, member, str)
        return text_of(tree, path) if given is None else given

    gitignore = rules("gitIgnore", ".gitignore")
    lfs_patterns = LfsPatterns(rules("gitAttributes", GITATTRIBUTES))
    answers = []
    for file in files:
        path, size = checked_path(required(file, "path", str)), required(file, "size", int)
        sample = decode_base64(required(file, "sample", str))
        if len(sample) != min(size, SAMPLE_BYTES):
            raise Malformed(f"The sample of {path} must be its first {SAMPLE_BYTES} bytes")
        # An empty file with a tracked name is called "lfs" too, which the client has to overrule.
        mode = "lfs" if needs_lfs(path, size, sample) or lfs_patterns.match(path) else "regular"
        answer = {"path": path, "uploadMode": mode, "shouldIgnore": is_ignored(gitignore, path)}
        if entry := tree.get(path):
            answer["oid"] = entry.lfs_oid or entry.blob_id
        answers.append(answer)
    return json_reply({"files": answers})


def regular_entry(repo: Repository, path: str, value: object) -> Entry:
    if optional(value, "encoding", str) != "base64":
        raise Malformed('"encoding" must be base64')
    data = decode_base64(required(value, "content", str))
    if needs_lfs(path, len(data), data):
        raise Malformed(f"Your push was rejected because {path} is large or binary. Please use LFS or Xet")
    if path == "README.md":
        check_front_matter(data.decode(errors="replace"))
    return repo.regular_entry(data)


def large_entry(repo: Repository, path: str, value: object) -> Entry:
    if optional(value, "algo", str) != "sha256":
        raise Malformed('"algo" must be sha256')
    oid, size = required(value, "oid", str), optional(value, "size", int)  # A copy has no size.
    content = repo.large_files.get(oid)
    if not content:
        message = (
            f"Your push was rejected because an LFS pointer pointed to a file that does not exist: {path}"
        )
        raise Refusal(hub_error(400, message))
    if size not in (None, content.size):
        raise Malformed(f"The LFS object of {path} has {content.size} bytes, not {size}")
    return repo.large_entry(oid, content)


def delete(tree: Tree, path: str, is_folder: bool) -> None:
    doomed = [other for other in tree if other.startswith(path + "/")] if is_folder else [path]
    if not doomed or doomed[0] not in tree:
        message = f'A {"folder" if is_folder else "file"} with this name doesn\'t exist: "{path}"'
        raise Refusal(hub_error(404, message, "EntryNotFound"))
    for other in doomed:
        del tree[other]


def apply_operation(repo: Repository, tree: Tree, line: object) -> None:
    key, value = required(line, "key", str), required(line, "value", dict)
    path = required(value, "path", str)
    match key:
        case "file":
            tree[checked_path(path)] = regular_entry(repo, path, value)
        case "lfsFile":
            tree[checked_path(path)] = large_entry(repo, path, value)
        case "deletedFile":
            delete(tree, checked_path(path), is_folder=False)
        case "deletedFolder":
            delete(tree, checked_path(path.removesuffix("/")), is_folder=True)
        case _:
            raise Malformed(f"Unknown operation {key!r}")


def check_commit_rate(call: Call) -> None:
    limit, now = call.settings.commits_per_hour, time.monotonic()
    recent = [then for then in call.state.commit_times if now - then < HOUR_S]
    if limit is not None and len(recent) >= limit:
        minutes = math.ceil((min(recent, default=now) + HOUR_S - now) / 60)
        wait = "about 1 hour" if minutes > 44 else f"{minutes} minutes"
        message = f"You have exceeded the rate limit for repository commits ({limit} per hour)."
        reply = hub_error(429, f"{message} You can retry this action in {wait}.")
        reply.headers["RateLimit"] = '"api";r=900;t=200'  # That limit is another one, and not used up.
        raise Refusal(reply)


def choose_parent(repo: Repository, ref: str, wanted: str | None, opens_pull_request: bool) -> Commit:
    head = repo.refs[ref]
    if wanted is None:
        return head
    if not re.fullmatch(r"[0-9a-f]+", wanted) or len(wanted) != len(head.sha):
        raise Malformed(f'"parentCommit" must be {len(head.sha)} hex digits')
    if opens_pull_request:
        return repo.at(wanted)
    if wanted != head.sha:
        raise Refusal(hub_error(412, "A commit has happened since. Please refresh and try again."))
    return head


def commit(call: Call) -> Reply:
    repo = call.repo(write=True)
    ref = repo.writable_ref(call.arguments["revision"])
    call.require_content_type("application/x-ndjson")
    lines = [parse_json(line) for line in call.body.split(b"\n") if line]
    if not lines or required(lines[0], "key", str) != "header":
        raise Malformed("The first line of a commit must be its header")
    header = required(lines[0], "value", dict)
    summary, description = required(header, "summary", str), optional(header, "description", str) or ""
    if not summary.strip():
        raise Malformed('"summary" is not allowed to be empty')
    check_commit_rate(call)
    call.state.check_quota()
    if (most := call.settings.commit_timeout_files) is not None and len(lines) - 1 > most:
        raise Refusal(hub_error(504, "Gateway Time-out"))

    opens_pull_request = call.flag("create_pr")
    parent = choose_parent(repo, ref, optional(header, "parentCommit", str), opens_pull_request)
    tree = dict(parent.tree)
    for line in lines[1:]:
        apply_operation(repo, tree, line)
    new = repo.new_commit(parent, tree, summary, description)

    web_url = call.hub_url + repo.web_path
    answer = {"success": True, "commitOid": new.sha, "commitUrl": f"{web_url}/commit/{new.sha}"}
    if opens_pull_request:
        pull_request = repo.open_discussion(summary, description, is_pull_request=True, base=ref)
        ref = pull_request.ref
        answer["pullRequestUrl"] = f"{web_url}/discussions/{pull_request.num}"
    repo.refs[ref] = new
    call.state.commit_times.append(time.monotonic())
    return json_reply(answer)
