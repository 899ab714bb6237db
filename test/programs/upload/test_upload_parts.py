"""The Hub's limits are checked before sending, and what is too much for one commit goes in parts."""

import random
import shutil
import signal
from pathlib import Path

import pytest
from hub_harness import BULK, REPO, digests, noise, on_nth
from testhub import Fault, Reply

CHECKPOINT = Path(__file__).parents[2] / "fixtures/checkpoint-v1/bf16"


def texts(count, folder=""):
    return {f"{folder}{number}.txt": b"%d" % number for number in range(count)}


def test_a_very_large_folder_goes_in_parts(site):
    site.write(texts(1200))
    report = site.report("--commit-message", "Add\n\nWhy")
    site.assert_uploaded(commits=2)
    assert [(c.summary, c.description) for c in site.hub.commits(REPO)] == [
        ("Add (part 1)", "Why"),
        ("Add (part 2)", "Why"),
    ]
    assert report["commit"] == site.hub.commits(REPO)[-1].sha
    assert {file["action"] for file in report["files"]} == {"added"}


def test_a_commit_that_times_out_is_split_but_never_inside_a_checkpoint(site):
    for name in ("step-1", "step-2", "step-3"):
        shutil.copytree(CHECKPOINT, site.source / name)
    site.write({"latest": b"step-3"})
    each = len(digests(CHECKPOINT))
    site.hub.settings.commit_timeout_files = each
    assert {file["action"] for file in site.report()["files"]} == {"added"}
    site.assert_uploaded(commits=4)
    sizes = [len(site.hub.files(REPO, commit.sha)) for commit in site.hub.commits(REPO)]
    assert sizes == [each, 2 * each, 3 * each, 3 * each + 1]
    refused = [request.length for request in site.requests("commit") if request.status == 504]
    assert len(set(refused)) == len(refused) > 0


def test_a_model_that_times_out_is_never_left_half_replaced(site):
    names = ["config.json", "tokenizer.json", *(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))]
    site.write({name: noise(100, seed) for seed, name in enumerate(names)} | texts(3))
    site.hub.intercept = on_nth(1, "commit", lambda: Reply(504))
    site.upload()
    assert {len(commit.tree.keys() & names) for commit in site.hub.commits(REPO)} <= {0, len(names)}
    site.assert_uploaded(commits=2)


def test_one_checkpoint_that_times_out_is_repeated_whole(site):
    shutil.copytree(CHECKPOINT, site.source, dirs_exist_ok=True)
    site.hub.intercept = on_nth(1, "commit", lambda: Reply(504))
    site.upload()
    site.assert_uploaded(commits=1)


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_turns_into_any_other_one_file_at_a_time(site, seed):
    generator = random.Random(seed)

    def tree():
        paths = {"/".join(generator.choices("abc", k=generator.randint(1, 2))) for _ in range(7)}
        leaves = sorted(path for path in paths if not any(other.startswith(path + "/") for other in paths))
        return {path: generator.choice([b"x", b"y"]) for path in leaves}

    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, tree() | {"0-old": b""})
    site.write(tree() | {"new": b""})
    site.hub.settings.commit_timeout_files = 1
    site.upload("--delete", "*")
    assert site.hub.files(REPO) == digests(site.source)
    assert all({"0-old", "new"} & commit.tree.keys() for commit in site.hub.commits(REPO))


@pytest.mark.parametrize("mishap", ["none", "lost reply", "kill"])
def test_all_parts_go_into_one_pull_request(site, mishap):
    site.write(texts(1001))
    if mishap == "lost reply":
        site.hub.intercept = on_nth(1, "commit", lambda: Fault.LOSE_REPLY)
    if mishap == "kill":
        site.upload_until_killed(1, "commit", "--create-pr")
    assert site.upload("--create-pr", "--timeout", "5").output.endswith("/discussions/1\n")
    assert not site.report("--create-pr")["committed"]
    assert len(site.hub.repo(REPO).pull_requests) == 1
    assert site.hub.files(REPO, "refs/pr/1") == digests(site.source)


def test_another_uploads_unfinished_pull_request_is_left_alone(site):
    site.write({"theirs.txt": b"x"})
    site.upload("--create-pr", "--commit-message", "Add (part 1)")
    (site.source / "theirs.txt").rename(site.source / "ours.txt")
    assert site.upload("--create-pr", "--commit-message", "Add").output.endswith("/discussions/2\n")


def test_a_folder_that_would_be_too_full_is_refused_before_anything_is_sent(site):
    site.hub.create_repo(REPO)
    entry = site.hub.put_files(REPO, {"d/0.txt": b""}).tree["d/0.txt"]
    site.hub.commits(REPO)[-1].tree |= dict.fromkeys(texts(9999, "d/"), entry)
    site.write({"d/sub/a.bin": noise(10), "d/b.bin": noise(11)})
    for words in ([], ["--dry-run"]):
        assert "'d/' would have 10,001 entries" in site.upload(*words, status=2).errors
    assert not site.requests(*BULK, "commit")
    site.upload("--delete", "d/0.txt")
    assert len(site.hub.files(REPO)) == 10_000


@pytest.mark.parametrize(("words", "wait"), [(None, "1:00:00"), ("Too many (128 per hour)", "5:00")])
def test_the_limit_on_commits_is_waited_for_although_no_header_tells(site, words, wait):
    site.write(texts(1))
    site.hub.settings.commits_per_hour = 0
    if words:
        site.hub.intercept = on_nth(1, "commit", lambda: Reply(429, words.encode()))
    process = site.start_upload()
    assert any(f"again in {wait}" in line for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    site.finish(process, status=128 + signal.SIGTERM)
    assert len(site.requests("commit")) == 1
