"""The LFS transport: batch, basic, Hugging Face's multipart extension, and verify."""

import hashlib
import re

from blake3 import blake3

from .content import Content, new_blob
from .messages import (
    Malformed,
    Refusal,
    Reply,
    hub_error,
    json_reply,
    optional,
    parse_json,
    required,
    s3_error,
)
from .multipart import MultipartUpload, Part, no_such_upload
from .repository import Repository
from .state import Call

LFS_JSON = "application/vnd.git-lfs+json"
MAX_FILE_BYTES = 500 * 10**9
MAX_PARTS = 10_000  # S3's limit.


def batch(call: Call) -> Reply:
    repo, body = call.repo(write=True), call.json(LFS_JSON)
    if LFS_JSON not in call.request.headers.get("Accept", ""):
        raise Malformed(f"Accept must be {LFS_JSON}")
    if required(body, "operation", str) != "upload" or optional(body, "hash_algo", str) not in (
        None,
        "sha256",
    ):
        raise Malformed("Only uploads by sha256 are supported")
    if ref := optional(body, "ref", dict):
        repo.writable_ref(required(ref, "name", str))
    objects = [(required(o, "oid", str), required(o, "size", int)) for o in required(body, "objects", list)]
    if not all(re.fullmatch(r"[0-9a-f]{64}", oid) and size > 0 for oid, size in objects):
        raise Malformed("An object needs an oid of 64 hex digits and a positive size")
    call.state.check_quota(sum(size for oid, size in set(objects) if oid not in repo.large_files))
    allows_multipart = call.settings.multipart and "multipart" in (optional(body, "transfers", list) or [])
    answers = [
        {"oid": oid, "size": size, **instructions(call, repo, oid, size, allows_multipart)}
        for oid, size in objects
    ]
    answer = {"transfer": "multipart" if allows_multipart else "basic", "objects": answers}
    return json_reply(answer, headers={"Content-Type": LFS_JSON})


def instructions(
    call: Call, repo: Repository, oid: str, size: int, allows_multipart: bool
) -> dict[str, object]:
    if stored := repo.large_files.get(oid):
        return {} if stored.size == size else {"error": {"code": 422, "message": "Object size mismatch"}}
    limit = MAX_FILE_BYTES if call.settings.lfs_max_bytes is None else call.settings.lfs_max_bytes
    if size > limit:
        return {"error": {"code": 422, "message": f"Maximum individual file size is {limit} bytes"}}
    if allows_multipart and size > call.settings.part_bytes:
        upload = multipart_action(call, choose_upload(call, repo, oid, size))
    else:
        upload = {"href": call.state.storage_url("PUT", f"/repos/{repo.id}/{oid}", size=size)}
    verify_action = {"href": f"{call.hub_url}{repo.web_path}.git/info/lfs/objects/verify"}
    return {"authenticated": True, "actions": {"upload": upload, "verify": verify_action}}


def choose_upload(call: Call, repo: Repository, oid: str, size: int) -> MultipartUpload:
    settings, uploads = call.settings, call.state.uploads
    earlier = [u for u in uploads.values() if u.is_open and (u.repo, u.oid, u.size) == (repo, oid, size)]
    if earlier and not settings.batch_gives_new_upload_id:
        return earlier[-1]
    if settings.batch_cancels_earlier_upload:
        for upload in earlier:
            with upload.lock:
                upload.abort()
    part_bytes = max(settings.part_bytes, -(-size // MAX_PARTS))
    upload = MultipartUpload(repo, oid, size, part_bytes, keeps_data=not settings.discard)
    uploads[upload.id] = upload
    return upload


def multipart_action(call: Call, upload: MultipartUpload) -> dict[str, object]:
    state, path = call.state, f"/repos/{upload.repo.id}/{upload.oid}"
    identity = {"uploadId": upload.id, "restarts": state.client_restarts}
    header = {"chunk_size": str(upload.part_bytes)}
    for number in range(1, upload.part_count + 1):
        header[f"{number:05}"] = state.storage_url("PUT", path, partNumber=number, **identity)
    completion = state.signer.completion_target(
        "/api/complete_multipart", call.settings.url_lifetime_s, bucket="testhub", prefix=path[1:], **identity
    )
    return {"href": call.hub_url + completion, "header": header}


def check_length(call: Call, expected: int) -> None:
    if "Content-Length" not in call.request.headers or "Transfer-Encoding" in call.request.headers:
        message = "You must provide the Content-Length HTTP header."
        raise Refusal(s3_error(411, "MissingContentLength", message), violation=message)
    if call.request.length != expected:
        raise Malformed(f"Expected {expected} bytes, not {call.request.length}")


def put_whole_file(call: Call) -> Reply:
    check_length(call, int(call.request.query["size"]))
    oid, digest = call.arguments["oid"], hashlib.sha256()
    with new_blob(call.state.folder, keep=not call.settings.discard) as (blob, append):
        for piece in call.connection.body_pieces():
            digest.update(piece)
            append(piece)
        sha256 = call.accept_sha256(oid, digest.hexdigest())
    call.state.repo_with_id(call.arguments["repo_id"]).large_files[oid] = Content([blob], sha256)
    return Reply(200, headers={"ETag": f'"{sha256[:32]}"'})


def addressed_upload(call: Call) -> MultipartUpload:
    query = call.request.query
    if not call.settings.urls_survive_restart and int(query["restarts"]) < call.state.client_restarts:
        raise Refusal(s3_error(403, "AccessDenied", "Access Denied"))
    return call.state.uploads[query["uploadId"]]


def put_part(call: Call) -> Reply:
    upload, number = addressed_upload(call), int(call.request.query["partNumber"])
    if not upload.is_open:
        raise no_such_upload()
    check_length(call, upload.size_of_part(number))
    # An opaque ETag still follows the content, so a late duplicate of a part does not void the first.
    digest = hashlib.md5() if call.settings.etag_is_md5 else blake3(f"{upload.id} {number}".encode())
    with new_blob(call.state.folder, keep=upload.wants_bytes) as (blob, append):
        for piece in call.connection.body_pieces():
            digest.update(piece)
            append(piece)
    etag = f'"{digest.hexdigest()[:32]}"'
    with upload.lock:
        upload.add(number, Part(blob, etag))
    return Reply(200, headers={"ETag": etag})


def check_part_list(upload: MultipartUpload, body: object) -> None:
    if required(body, "oid", str) != upload.oid:
        raise Malformed("The oid is not that of this upload")
    parts = [
        (required(p, "partNumber", int), required(p, "etag", str)) for p in required(body, "parts", list)
    ]
    if [number for number, _ in parts] != list(range(1, upload.part_count + 1)):
        message = f"Expected parts 1 to {upload.part_count} in ascending order"
        raise Refusal(s3_error(400, "InvalidPartOrder", message), violation=message)
    for number, etag in parts:
        if number not in upload.parts or upload.parts[number].etag != etag:
            message = f"Part {number} was not uploaded, or its ETag does not match"
            raise Refusal(s3_error(400, "InvalidPart", message), violation=message)


def complete(call: Call) -> Reply:
    if "Authorization" in call.request.headers:
        call.state.record_violation(call.request, "The completion URL is signed and takes no token")
    call.state.signer.check_completion_url(call.request)
    upload, body = addressed_upload(call), call.json(LFS_JSON)
    with upload.lock:
        if not (upload.is_open or (upload.is_complete and call.settings.completion_repeatable)):
            raise no_such_upload()
        check_part_list(upload, body)
        if call.settings.completion_error_in_200 and not upload.has_failed_in_200:
            upload.has_failed_in_200 = True
            raise Refusal(
                s3_error(200, "InternalError", "We encountered an internal error. Please try again.")
            )
        if upload.is_open:
            content = Content(upload.blobs(), call.accept_sha256(upload.oid, upload.sha256()))
            # Stored before the upload closes, so that whoever meets NoSuchUpload also finds the file.
            upload.repo.large_files[upload.oid] = content
            upload.is_open, upload.is_complete = False, True
    return json_reply({"success": True})


def verify(call: Call) -> Reply:
    repo = call.repo(write=True)
    call.require_content_type(LFS_JSON, "application/json")
    body = parse_json(call.body)
    content = repo.large_files.get(required(body, "oid", str))
    if not content:
        raise Refusal(hub_error(404, "Object does not exist"))
    if content.size != required(body, "size", int):
        raise Malformed(f"The object has {content.size} bytes")
    return json_reply({"success": True})
