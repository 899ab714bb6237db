"""Which handler answers which request, and the checks that a whole origin shares."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from . import commit_api, grant_api, lfs_api, read_api, repo_api, storage_api, xet_api
from .messages import Malformed, Origin, Refusal, Reply, Request, hub_error, origin_error, s3_error
from .state import Call

STREAMED_KINDS = ("basic", "part", "xorb")
BULK_KINDS = (*STREAMED_KINDS, "download")
# These hash whole files, so they take the state's lock only where they need it.
SELF_LOCKING_KINDS = (*STREAMED_KINDS, "complete", "shard")

API = r"/api/(?P<type>model|dataset|space)s/(?P<repo>[^/]+/[^/]+)"
WEB = r"(?:/(?P<type>dataset|space)s)?/(?P<repo>[^/]+/[^/]+)"
REVISION = r"(?P<revision>[^/]+)"
HASH = r"(?P<hash>[0-9a-f]{64})"
GRANT = r"(?P<grant>[^/]+)"
OBJECT = r"/repos/(?P<repo_id>[0-9a-f]+)/(?P<oid>[0-9a-f]{64})"


@dataclass
class Route:
    kind: str
    methods: str
    path: str
    handler: Callable[[Call], Reply]
    query_key: str | None = None  # One that the request must have.


ROUTES = {
    Origin.HUB: [
        Route("whoami", "GET", "/api/whoami-v2", repo_api.whoami),
        Route("create_repo", "POST", "/api/repos/create", repo_api.create_repo),
        Route("delete_repo", "DELETE", "/api/repos/delete", repo_api.delete_repo),
        Route("login", "POST", "/oauth/token", repo_api.renew_login),
        Route("validate_yaml", "POST", "/api/validate-yaml", repo_api.validate_yaml),
        Route("complete", "POST", "/api/complete_multipart", lfs_api.complete),
        Route("auth_check", "GET", f"{API}/auth-check(?P<write>/write)?", repo_api.auth_check),
        Route("branch", "POST", f"{API}/branch/{REVISION}", repo_api.create_branch),
        Route("revision", "GET", f"{API}(?:/revision/{REVISION})?", repo_api.revision_info),
        Route("discussions", "POST", f"{API}/discussions", repo_api.create_discussion),
        Route("discussions", "GET", f"{API}/discussions", repo_api.list_discussions),
        Route("discussions", "GET", f"{API}/discussions/(?P<number>[0-9]+)", repo_api.discussion_details),
        Route(
            "storage",
            "GET",
            "/api(?:/organizations/(?P<owner>[^/]+))?/settings/repositories",
            storage_api.list_repositories,
        ),
        Route("refs", "GET", f"{API}/refs", storage_api.list_refs),
        Route("lfs_files", "GET", f"{API}/lfs-files", storage_api.list_large_files),
        Route("lfs_deletion", "POST", f"{API}/lfs-files/batch", storage_api.delete_large_files),
        Route("preupload", "POST", f"{API}/preupload/{REVISION}", commit_api.preupload),
        Route("commit", "POST", f"{API}/commit/{REVISION}", commit_api.commit),
        Route("paths_info", "POST", f"{API}/paths-info/{REVISION}", read_api.paths_info),
        Route("tree", "GET", f"{API}/tree/{REVISION}(?:/(?P<path>.*))?", read_api.tree),
        Route("xet_token", "GET", f"{API}/xet-(?P<access>read|write)-token/{REVISION}", xet_api.issue_token),
        Route("batch", "POST", rf"{WEB}\.git/info/lfs/objects/batch", lfs_api.batch),
        Route("verify", "POST", rf"{WEB}\.git/info/lfs/objects/verify", lfs_api.verify),
        Route("resolve", "GET HEAD", f"{WEB}/resolve/{REVISION}/(?P<path>.+)", read_api.resolve),
    ],
    Origin.CAS: [
        Route("xorb", "POST", f"/v1/xorbs/default/{HASH}", xet_api.post_xorb),
        Route("xorb_grant", "POST", f"/v1/xorb-grants/default/{HASH}", grant_api.grant_xorb),
        Route("xorb_commit", "POST", f"/v1/xorb-commits/default/{HASH}/grant/{GRANT}", grant_api.commit_xorb),
        Route("xorb_head", "HEAD", f"/v1/xorbs/default/{HASH}", xet_api.head_xorb),
        Route("shard", "POST", "/v1/shards", xet_api.post_shard_v1),
        Route("shard", "POST", "/v2/shards", xet_api.post_shard_v2),
        Route("file_head", "HEAD", f"/v1/files/{HASH}", xet_api.head_file),
        Route("chunks", "GET", f"/v1/chunks/default(?:-merkledb)?/{HASH}", xet_api.query_chunk),
        Route("reconstruction", "GET", f"/v2/reconstructions/{HASH}", xet_api.reconstruction),
    ],
    Origin.STORAGE: [
        Route("part", "PUT", OBJECT, lfs_api.put_part, query_key="partNumber"),
        Route("xorb", "PUT", f"/grants/{GRANT}", grant_api.put_xorb),
        Route("basic", "PUT", OBJECT, lfs_api.put_whole_file),
        Route("download", "GET HEAD", OBJECT, read_api.download_file),
        Route("download", "GET HEAD", f"/xorbs/default/{HASH}", read_api.download_xorb),
    ],
}


def find_route(origin: Origin, request: Request) -> tuple[Route | None, dict[str, str]]:
    for route in ROUTES[origin]:
        applies = request.method in route.methods.split() and route.query_key in (None, *request.query)
        if applies and (match := re.fullmatch(route.path, request.path)):
            return route, {name: unquote(value) for name, value in match.groupdict().items() if value}
    return None, {}


def leaked_credentials(origin: Origin, call: Call) -> Refusal | None:
    authorization = call.request.headers.get("Authorization")
    if origin is Origin.STORAGE and authorization is not None:
        reply = s3_error(400, "InvalidArgument", "Only one auth mechanism allowed")
        return Refusal(reply, violation="An Authorization header was sent to storage")
    if origin is Origin.CAS and call.bearer in call.state.tokens:
        return Refusal(hub_error(401, "Not a CAS token"), violation="The Hub token was sent to the CAS")
    return None


def handle(origin: Origin, route: Route | None, call: Call) -> Reply:
    """Raises Refusal unless the request took effect."""
    if not route:
        raise Refusal(origin_error(origin, 404, "Sorry, we can't find the page you are looking for."))
    if origin is Origin.STORAGE:
        call.state.signer.check_storage_url(call.request)
    if route.kind not in STREAMED_KINDS:
        call.body = call.connection.read_body()
    try:
        if route.kind in SELF_LOCKING_KINDS:
            return route.handler(call)
        with call.state.lock:
            return route.handler(call)
    except Malformed as error:
        raise Refusal(origin_error(origin, 400, str(error)), violation=str(error)) from None
