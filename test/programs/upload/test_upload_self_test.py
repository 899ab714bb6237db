"""zupload --self-test reports what the test hub's switches say, and leaves nothing behind."""

import json
import signal

import pytest
from hub_harness import BULK, REPO, always, on_nth
from testhub import Reply


@pytest.fixture(autouse=True)
def scratch(site):
    folder = site.folder / "scratch"
    folder.mkdir()
    site.environment["TMPDIR"] = str(folder)
    return folder


def findings(site, status=0):
    report = json.loads(site.run("zupload", "--self-test", REPO, "--json", status=status).output)
    assert report["passed"] == (status == 0)
    return {check["name"]: check for check in report["checks"]}


def with_verdict(checks, verdict):
    return {name for name, check in checks.items() if check["verdict"] == verdict}


def test_a_hub_that_does_everything_passes_and_keeps_its_other_repositories(site, scratch):
    site.hub.settings.completion_repeatable = True
    site.hub.create_repo("org/other")
    lines = site.run("zupload", "--self-test", REPO).output.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 18
    for words in ("SHA-1 ids", "parts have 16,000,000 bytes", "86,400 seconds", "its limit is 93.1 GiB"):
        assert any(words in line for line in lines)
    assert [repo.name for repo in site.hub.repos()] == ["org/other"]
    assert not any(scratch.iterdir())
    assert not site.journals.exists()


@pytest.mark.parametrize(
    ("switches", "notes"),
    [
        (
            {"xorb_grants": False, "xorb_head": "referenced", "batch_cancels_earlier_upload": True},
            {"xorb grants", "xorb HEAD", "unreferenced xorbs", "second batch call", "second completion"},
        ),
        (
            {"direct_xorbs": False, "grants_find_unreferenced": False, "multipart": False},
            {"direct POST", "unreferenced xorbs", "multipart"},
        ),
        ({"xet": False, "git_hash": "sha256", "completion_error_in_200": True}, {"xet", "second completion"}),
    ],
)
def test_what_uploads_survive_is_a_note(site, switches, notes):
    for name, value in switches.items():
        setattr(site.hub.settings, name, value)
    assert with_verdict(findings(site), "note") == notes
    assert site.hub.repos() == []


def test_each_failure_is_reported_and_the_other_checks_still_run(site):
    site.hub.settings.xet = site.hub.settings.multipart = False
    refusals = {"lfs_deletion": Reply(200, b"{}"), "delete_repo": Reply(403)}
    site.hub.intercept = lambda request: refusals.get(request.kind)
    checks = findings(site, status=1)
    assert with_verdict(checks, "failed") == {"freeing storage", "removal"}
    assert f"remove it at {site.hub.url}/{REPO}/settings" in checks["removal"]["text"]
    assert checks["stale parent"]["verdict"] == "ok"


def test_a_repository_that_comes_out_public_gets_nothing_and_is_removed(site):
    site.hub.settings.honours_private = False
    assert with_verdict(findings(site, status=1), "failed") == {"private repository"}
    assert not site.requests(*BULK, "commit")
    assert site.hub.repos() == []


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_repository_that_exists_is_refused_and_left_alone(site, is_hidden):
    site.hub.create_repo(REPO)
    site.hub.intercept = always("revision", Reply(404) if is_hidden else None)
    assert "name a new one" in site.run("zupload", "--self-test", REPO, status=2).errors
    assert {request.kind for request in site.hub.requests} <= {"revision", "create_repo"}


def test_an_interrupted_test_removes_its_repository(site):
    site.hub.after = on_nth(1, "commit", lambda: process.send_signal(signal.SIGINT))
    process = site.start("zupload", "--self-test", REPO)
    site.finish(process, status=128 + signal.SIGINT)
    assert site.hub.repos() == []


@pytest.mark.parametrize("word", ["ckpt", "--dry-run", "--public"])
def test_the_options_of_an_upload_are_refused(site, word):
    assert "--self-test excludes" in site.run("zupload", "--self-test", REPO, word, status=2).errors
    assert site.hub.requests == []
