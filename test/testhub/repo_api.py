"""Accounts, repositories, branches and discussions."""

import re
import secrets
from urllib.parse import parse_qsl

from .file_rules import front_matter_errors
from .messages import Malformed, Refusal, Reply, hub_error, json_reply, optional, required
from .repository import REPO_TYPES, Discussion, Repository
from .state import USER, Call
from .storage_api import used_bytes

NAME = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?", re.ASCII)
BAD_BRANCH = re.compile(r"[\x00-\x20~^:?*\[\\]|\.\.|//|@\{|^[/.-]|^refs/|[/.]$|\.lock$")


def whoami(call: Call) -> Reply:
    call.require_role(write=False)
    token = {"displayName": "test", "role": call.role()}
    auth = {"type": "access_token", "accessToken": token}
    is_paid = call.settings.paid_plan
    account = {"isPro": is_paid, "orgs": [{"type": "org", "name": "org", "isEnterprise": is_paid}]}
    return json_reply({"type": "user", "name": USER, "fullname": USER, "auth": auth} | account)


def renew_login(call: Call) -> Reply:
    call.require_content_type("application/x-www-form-urlencoded")
    form = dict(parse_qsl(call.body.decode(errors="replace")))
    if form.get("grant_type") != "refresh_token" or not form.get("client_id"):
        raise Malformed("A renewal needs its grant type and a client id")
    if form.get("refresh_token") not in call.state.refresh_tokens:
        raise Refusal(json_reply({"error": "invalid_grant"}, 400))
    token, refresh_token = f"hf_oauth_{secrets.token_hex(20)}", secrets.token_urlsafe()
    call.state.refresh_tokens ^= {form["refresh_token"], refresh_token}
    call.state.tokens[token] = "write"
    lifetime_s = call.settings.login_lifetime_s
    return json_reply({"access_token": token, "refresh_token": refresh_token, "expires_in": lifetime_s})


def auth_check(call: Call) -> Reply:
    call.repo(write="write" in call.arguments)
    return Reply(200, b"OK", {"Content-Type": "text/plain"})


def create_repo(call: Call) -> Reply:
    call.require_role(write=True)
    body = call.json()
    namespace, name = optional(body, "organization", str) or USER, required(body, "name", str)
    repo_type, visibility = optional(body, "type", str) or "model", optional(body, "visibility", str)
    if repo_type not in REPO_TYPES or visibility not in (None, "public", "private"):
        raise Malformed("Invalid type or visibility")
    if not (NAME.fullmatch(namespace) and NAME.fullmatch(name)):
        raise Refusal(hub_error(400, "Only regular characters and '-', '_', '.' are accepted in a name"))
    full_name = f"{namespace}/{name}"
    if repo := call.state.repos.get((repo_type, full_name)):
        message = f"You already created this {repo_type} repo: {full_name}"
        raise Refusal(hub_error(409, message, url=call.hub_url + repo.web_path))
    if repo_type == "space" and not optional(body, "sdk", str):
        raise Refusal(hub_error(400, '"sdk" is required to create a Space'))
    private = visibility == "private" if visibility else bool(optional(body, "private", bool))
    repo = call.state.add_repo(full_name, repo_type, private and call.settings.honours_private)
    return json_reply({"url": call.hub_url + repo.web_path, "name": full_name, "id": repo.id})


def delete_repo(call: Call) -> Reply:
    call.require_role(write=True)
    body = call.json()
    name = f"{optional(body, 'organization', str) or USER}/{required(body, 'name', str)}"
    if not call.state.repos.pop((optional(body, "type", str) or "model", name), None):
        raise Refusal(hub_error(404, "Repository not found", "RepoNotFound"))
    return Reply(200, b"OK", {"Content-Type": "text/plain"})


def create_branch(call: Call) -> Reply:
    repo, branch = call.repo(write=True), call.arguments["revision"]
    start = optional(call.json(), "startingPoint", str) or "main"
    if BAD_BRANCH.search(branch):
        raise Refusal(hub_error(400, f"Invalid reference for a branch: {branch}"))
    if branch in repo.refs:
        raise Refusal(hub_error(409, f"Reference already exists: refs/heads/{branch}"))
    repo.refs[branch] = repo.at(start)
    return Reply(200, b"OK", {"Content-Type": "text/plain"})


def revision_info(call: Call) -> Reply:
    repo = call.repo()
    commit = repo.at(call.arguments.get("revision", "main"))
    siblings = [{"rfilename": path} for path in sorted(commit.tree)]
    return json_reply(
        {"_id": repo.id, "id": repo.name, "sha": commit.sha, "private": repo.private, "siblings": siblings}
        | {"usedStorage": used_bytes(repo), "hashAlgorithm": repo.git_hash}
    )


def describe_discussion(repo: Repository, discussion: Discussion) -> dict[str, object]:
    return {
        "num": discussion.num,
        "title": discussion.title,
        "status": discussion.status,
        "isPullRequest": discussion.is_pull_request,
        "createdAt": discussion.created_at,
        "author": {"name": USER},
        "repo": {"name": repo.name, "type": repo.type},
    }


def create_discussion(call: Call) -> Reply:
    repo, body = call.repo(write=True), call.json()
    title, description = required(body, "title", str), optional(body, "description", str) or ""
    if not 3 <= len(title.strip()) <= 200:
        raise Refusal(hub_error(400, '"title" must have 3 to 200 characters'))
    discussion = repo.open_discussion(title, description, bool(optional(body, "pullRequest", bool)), "main")
    return json_reply({"num": discussion.num})


def list_discussions(call: Call) -> Reply:
    repo, query = call.repo(), call.request.query
    page = query.get("p", "0")
    if not page.isdecimal():
        raise Malformed('"p" must be a page number')
    matches = [
        describe_discussion(repo, discussion)
        for discussion in reversed(repo.discussions)
        if query.get("type", "all") in ("all", "pull_request" if discussion.is_pull_request else "discussion")
        and query.get("status", "all") in ("all", "open" if discussion.status == "open" else "closed")
        and query.get("author", USER) == USER
    ]
    start = int(page) * call.settings.page_size
    shown = matches[start : start + call.settings.page_size]
    return json_reply({"discussions": shown, "count": len(matches), "start": start})


def discussion_details(call: Call) -> Reply:
    repo, number = call.repo(), int(call.arguments["number"])
    if not 1 <= number <= len(repo.discussions):
        raise Refusal(hub_error(404, f"No discussion found matching num #{number}"))
    discussion = repo.discussions[number - 1]
    details = {"events": [], "filesWithConflicts": [], "changes": {"base": f"refs/heads/{discussion.base}"}}
    return json_reply(describe_discussion(repo, discussion) | details)


def check_front_matter(readme: str) -> None:
    if messages := front_matter_errors(readme):
        errors = [{"message": message} for message in messages]
        raise Refusal(hub_error(400, messages[0], errors=errors, warnings=[]))


def validate_yaml(call: Call) -> Reply:
    check_front_matter(required(call.json(), "content", str))
    return json_reply({"errors": [], "warnings": []})
