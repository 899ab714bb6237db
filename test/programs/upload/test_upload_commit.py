"""One commit, exactly once; and refusals come early."""

import json

import pytest
from hub_harness import BULK, MIB, REPO, always, digests, noise, on_nth
from testhub import Fault, Reply

UNSURE = [Fault.LOSE_REPLY, Fault.ERROR_AFTER_EFFECT, Fault.CUT_REPLY, Fault.RESET]


@pytest.fixture
def files(site):
    site.write({"a.bin": noise(9 * MIB), "config.json": b"{}"})


pytestmark = pytest.mark.usefixtures("files")


@pytest.mark.parametrize("fault", UNSURE)
def test_a_lost_reply_makes_no_second_commit(site, transport, fault):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {"old.txt": b"old"})
    site.hub.intercept = on_nth(1, "commit", lambda: fault)
    report = site.report("--delete", "*")
    site.assert_uploaded(commits=2)
    assert report["committed"]
    assert report["commit"] == site.hub.commits(REPO)[-1].sha
    assert [file["action"] for file in report["files"]] == ["added", "added", "deleted"]


@pytest.mark.parametrize("fault", UNSURE)
def test_a_lost_reply_opens_no_second_pull_request(site, fault):
    site.hub.intercept = on_nth(1, "commit", lambda: fault)
    assert site.upload("--create-pr", "--timeout", "1").output.endswith("/discussions/1\n")
    assert site.upload("--create-pr").output.endswith("/discussions/1\n")
    assert len(site.hub.repo(REPO).pull_requests) == 1
    assert site.hub.files(REPO, "refs/pr/1") == digests(site.source)
    assert site.hub.commits(REPO) == []


def test_a_pull_request_that_appears_late_is_not_opened_twice(site):
    def fail_and_hide(request):
        if request.kind == "discussions" and len(site.requests("discussions")) <= 3:
            return Reply(200, b'{"discussions": [], "count": 0}')
        return Fault.ERROR_AFTER_EFFECT if request.kind == "commit" else None

    site.hub.intercept = fail_and_hide
    assert site.report("--create-pr", "--timeout", "2")["committed"]
    assert len(site.hub.repo(REPO).pull_requests) == 1


def test_a_commit_that_cannot_be_read_back_is_said_to_exist(site):
    site.hub.intercept = lambda request: (
        Reply(404) if request.kind == "paths_info" and site.hub.commits(REPO) else None
    )
    assert "was made, but not checked" in site.upload(status=75).errors
    site.assert_uploaded()


def test_a_pull_request_can_be_added_to(site, transport):
    site.upload("--create-pr")
    site.write({"b.bin": noise(1000)})
    site.upload("--revision", "refs/pr/1")
    assert site.hub.files(REPO, "refs/pr/1") == digests(site.source)


def test_a_branch_that_moves_is_committed_to_on_its_new_head(site):
    site.hub.intercept = on_nth(1, "commit", lambda: site.hub.put_files(REPO, {"theirs.txt": b"x"}) and None)
    site.upload()
    assert [request.status for request in site.requests("commit")] == [412, 200]
    assert site.hub.files(REPO).keys() == {"a.bin", "config.json", "theirs.txt"}


def test_a_commit_that_the_hub_only_claims_is_noticed(site):
    site.hub.create_repo(REPO)
    other = site.hub.put_files(
        REPO, {"a.bin": b"\0other", "config.json": (site.source / "config.json").read_bytes()}
    )
    site.hub.intercept = always("commit", Reply(200, json.dumps({"commitOid": other.sha}).encode()))
    assert "'a.bin' differs from what was sent" in site.upload(status=1).errors


def test_a_refused_commit_keeps_what_was_sent(site, transport):
    site.hub.intercept = always(
        "commit", Reply(403, b'{"error": "Storage limit reached"}', {"X-Request-Id": "r1"})
    )
    errors = site.upload(status=1).errors
    assert 'answered 403: "Storage limit reached" (request r1)' in errors
    assert "the same command resumes" in errors
    site.hub.intercept = None
    assert site.report()["sent_bytes"] == 0
    site.assert_uploaded()


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("token", ["hf_wrong_token", "read"])
def test_a_token_that_may_not_write_is_reported_before_anything_is_sent(site, token, exists):
    if exists:
        site.hub.create_repo(REPO)
    site.environment["HF_TOKEN"] = site.hub.read_token if token == "read" else token
    errors = site.upload(status=2).errors
    assert f"answered {403 if token == 'read' else 401}" in errors
    assert "check that the token in HF_TOKEN is valid and may write there" in errors
    assert site.environment["HF_TOKEN"] not in errors
    assert not site.requests("preupload", *BULK)


def test_a_full_quota_is_reported_in_the_words_of_the_server(site, transport):
    site.upload()
    site.hub.settings.quota_bytes = MIB
    site.write({"b.bin": noise(MIB, 1)})
    site.hub.requests.clear()
    errors = site.upload(status=1).errors
    assert "answered 403" in errors
    assert "storage limit" in errors.lower()
    assert not site.requests(*BULK)


def test_a_file_too_large_for_lfs_is_reported(site):
    site.use("multipart")
    site.hub.settings.lfs_max_bytes = MIB
    assert "cannot send a.bin" in site.upload(status=1).errors


def test_a_bad_model_card_is_reported_before_anything_is_sent(site):
    site.write({"README.md": b"---\ntags: [a\n---\n"})
    assert "--exclude README.md" in site.upload(status=2).errors
    assert not site.requests(*BULK)


def test_nothing_is_sent_to_a_repository_that_came_out_public(site):
    site.hub.intercept = on_nth(
        1, "create_repo", lambda: site.hub.create_repo(REPO, private=False) and Reply(200)
    )
    assert "was to be private" in site.upload(status=1).errors
    assert not site.requests("preupload", *BULK)
    site.hub.intercept = None
    assert "was to be private" in site.upload(status=1).errors
    assert site.upload("--quiet", "--public").errors == ""
    assert "warning: org/model is public" in site.upload("--quiet").errors
