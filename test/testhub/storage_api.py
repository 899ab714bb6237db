"""What large files take, and deleting them for good."""

from .messages import Refusal, Reply, hub_error, json_reply, required
from .repository import Repository, timestamp
from .state import USER, Call


def used_bytes(repo: Repository) -> int:
    return sum(file.size for file in repo.large_files.copy().values())


def list_repositories(call: Call) -> Reply:
    call.require_role(write=False)
    owner = call.arguments.get("owner", USER)
    return json_reply(
        [
            {
                "id": repo.name,
                "type": repo.type,
                "updatedAt": timestamp(),
                "visibility": "private" if repo.private else "public",
                "storage": used_bytes(repo),
            }
            for repo in call.state.repos.values()
            if repo.name.startswith(f"{owner}/")
        ]
    )


def list_refs(call: Call) -> Reply:
    refs = call.repo().refs
    described = {
        name: {
            "name": name,
            "ref": name if "refs/" in name else f"refs/heads/{name}",
            "targetCommit": commit.sha,
        }
        for name, commit in refs.items()
    }
    pull_requests = [described.pop(name) for name in refs if name.startswith("refs/pr/")]
    reply = {"branches": list(described.values()), "converts": [], "tags": []}
    return json_reply(reply | ({"pullRequests": pull_requests} if call.flag("include_prs") else {}))


def list_large_files(call: Call) -> Reply:
    return json_reply(
        [
            {"fileOid": oid, "oid": oid[:40], "filename": oid, "pushedAt": timestamp(), "size": file.size}
            for oid, file in call.repo(write=True).large_files.copy().items()
        ]
    )


def delete_large_files(call: Call) -> Reply:
    repo = call.repo(write=True)
    digests = set(required(required(call.json(), "deletions", dict), "sha", list))
    if missing := digests - repo.large_files.keys():
        raise Refusal(hub_error(404, f"No such LFS file: {min(missing)}"))
    if any(entry.lfs_oid in digests for commit in repo.refs.values() for entry in commit.tree.values()):
        call.state.record_violation(call.request, "A large file that a branch still holds was deleted")
    for digest in digests:
        del repo.large_files[digest]
    return json_reply({})
