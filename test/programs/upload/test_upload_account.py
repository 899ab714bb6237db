"""Kinds of repository, visibility, logins and rights."""

import base64
import configparser
import json
import stat
import time

import pytest
from hub_harness import BULK, REPO, always, digests, noise, on_nth
from testhub import Reply

WRITES = (*BULK, "branch", "commit", "shard")
HOUR_S = 3600


@pytest.fixture(autouse=True)
def files(site):
    site.write({"a.bin": noise(1000), "config.json": b"{}"})


def test_a_repository_with_sha256_ids_takes_and_gives_files(site, transport):
    site.hub.settings.git_hash = "sha256"
    commit = site.report()["commit"]
    assert len(commit) == 64
    site.assert_uploaded()
    assert not site.report()["committed"]
    assert {file["action"] for file in site.report("--dry-run")["files"]} == {"unchanged"}
    assert "must be a branch" in site.upload("--revision", commit, status=2).errors
    for fetched in (3, 0):
        report = json.loads(site.run("zckpt", "pull", REPO, "copy", "--revision", commit, "--json").output)
        assert report["fetched_files"] == fetched
    assert digests(site.source).items() <= digests(site.folder / "copy").items()


@pytest.mark.parametrize("words", [[], ["--revision", "new"], ["--create-pr"], ["--dry-run"]], ids=str)
def test_private_never_writes_to_a_public_repository(site, words):
    site.hub.create_repo(REPO, private=False)
    assert "was to be private, but it is public" in site.upload("--private", *words, status=1).errors
    assert not site.requests(*WRITES)


def test_private_commits_nothing_to_a_repository_that_turns_public_meanwhile(site):
    site.hub.after = on_nth(1, BULK, lambda: setattr(site.hub.repo(REPO), "private", False))
    assert "has become public" in site.upload("--private", status=1).errors
    assert not site.requests("commit")


def test_private_and_public_contradict_each_other(site):
    assert "contradict" in site.upload("--private", "--public", status=2).errors
    assert site.hub.requests == []


def test_a_repository_that_came_out_public_stays_refused_until_it_has_been_private(site):
    site.hub.settings.honours_private = False
    site.upload_until_killed(1, "create_repo")
    for _ in range(2):
        assert "the Hub made it public" in site.upload(status=1).errors
    assert not site.requests(*WRITES)
    site.hub.repo(REPO).private = True
    site.upload("--private")
    site.assert_uploaded()
    site.hub.repo(REPO).private = False
    assert "warning: org/model is public" in site.upload().errors


def test_the_author_of_a_pull_request_needs_no_right_to_the_repository(site, transport):
    site.hub.create_repo(REPO)
    site.hub.tokens[site.hub.token] = "contributor"
    site.upload(status=2)
    site.upload("--create-pr")
    site.write({"b.bin": noise(1000, 1)})
    site.upload("--revision", "refs/pr/1")
    assert site.hub.files(REPO, "refs/pr/1") == digests(site.source)


def test_a_list_of_errors_is_shown(site):
    site.hub.intercept = always("commit", Reply(400, b'{"error": ["First", {"message": "Second"}]}'))
    assert '"First; Second"' in site.upload(status=1).errors


def test_a_demand_for_payment_is_not_blamed_on_the_token(site):
    site.hub.intercept = always("create_repo", Reply(402, b'{"error": "Subscribe first"}'))
    errors = site.upload("--repo-type", "space", status=2).errors
    assert "Subscribe first" in errors
    assert "plan does not include" in errors
    assert "token" not in errors


def log_in(site, seconds_left, refresh_token="refresh/me+once"):
    """Leaves what `hf auth login` does, and returns the folder."""
    home = site.folder / "home"
    home.mkdir()
    del site.environment["HF_TOKEN"]
    (home / "token").write_text(site.hub.token)
    login = {"hf_token": site.hub.token, "expires_at": str(int(time.time()) + seconds_left)}
    logins = configparser.ConfigParser(interpolation=None)
    logins["other"] = {"hf_token": "hf_other"}
    logins["größe v1.0"] = login | ({"refresh_token": refresh_token} if refresh_token else {})
    with (home / "stored_tokens").open("w") as file:
        logins.write(file)
    site.hub.refresh_tokens.add("refresh/me+once")
    return home


@pytest.mark.parametrize("seconds_left", [-HOUR_S, 23 * HOUR_S])
def test_a_login_near_its_end_is_renewed_once_and_saved_for_the_official_client(site, seconds_left):
    home = log_in(site, seconds_left)
    del site.hub.tokens[site.hub.token]
    first, second = site.start_upload(), site.start_upload("--dry-run")
    errors = site.finish(first).errors + site.finish(second).errors
    site.assert_uploaded()
    assert len(site.requests("login")) == 1
    logins = configparser.ConfigParser(interpolation=None)
    logins.read(home / "stored_tokens")
    login = logins["größe v1.0"]
    assert login["hf_token"] == (home / "token").read_text()
    assert {login["refresh_token"]} == site.hub.refresh_tokens
    assert int(login["expires_at"]) > time.time() + 29 * 24 * HOUR_S
    assert dict(logins["other"]) == {"hf_token": "hf_other"}
    assert {stat.S_IMODE((home / name).stat().st_mode) for name in ("token", "stored_tokens")} == {0o600}
    assert not any(secret in errors for secret in (login["hf_token"], login["refresh_token"], "warning"))


def test_a_renewal_does_not_undo_a_switch_of_accounts(site):
    home = log_in(site, HOUR_S)
    site.hub.after = on_nth(1, "login", lambda: (home / "token").write_text("hf_other") and None)
    site.upload()
    assert (home / "token").read_text() == "hf_other"


def test_a_signal_during_a_renewal_does_not_lose_the_login(site):
    home = log_in(site, HOUR_S)

    def interrupt():
        process.terminate()
        time.sleep(0.5)

    site.hub.after = on_nth(1, "login", interrupt)
    process = site.start_upload()
    site.finish(process, status=143)
    [refresh_token] = site.hub.refresh_tokens
    assert refresh_token in (home / "stored_tokens").read_text()


def test_a_login_with_days_left_is_left_alone(site):
    log_in(site, 48 * HOUR_S)
    assert "login" not in site.upload().errors
    assert not site.requests("login")


@pytest.mark.parametrize("refresh_token", ["revoked-secret", None])
def test_a_login_that_cannot_be_renewed_is_warned_of_and_still_used(site, refresh_token):
    home = log_in(site, HOUR_S, refresh_token)
    before = (home / "stored_tokens").read_text()
    errors = site.upload("--quiet").errors
    assert errors.count("warning: the login in") == 1
    assert "revoked-secret" not in errors
    assert (home / "stored_tokens").read_text() == before
    site.assert_uploaded()


def test_an_expiring_login_in_a_variable_is_warned_of(site):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": 946_684_800}).encode()).decode().rstrip("=")
    site.environment["HF_TOKEN"] = token = f"hf_oauth_head.{claims}.signature"
    site.hub.tokens[token] = "write"
    assert "warning: the login in HF_TOKEN ends at 2000-01-01 00:00 UTC" in site.upload().errors
