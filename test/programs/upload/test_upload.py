"""What zupload sends, and its command line."""

import contextlib
import fcntl
import json
import os
import pty
import random
import re
import struct
import subprocess
import termios
import unicodedata

import hf_xet
import numpy as np
import pytest
from hub_harness import HF, MIB, REPO, XORB_BYTES, always, digests, noise
from testhub import Reply


def bf16_weights(count):
    values = np.random.default_rng(0).normal(0, 0.02, count).astype("<f4")
    return (values.view("<u4") >> 16).astype("<u2").tobytes()


FILES = {
    "noise.bin": noise(20 * MIB + 1),
    "step 1/weights.safetensors": bf16_weights(5 * MIB) + b"odd",
    "step 1/text.pt": b"".join(b"line %d\n" % number for number in range(200_000)),
    "zeros.bin": bytes(40 * MIB),
    "config.json": b"{}",
    "empty.bin": b"",
    ".hidden/.rc": b"a=b\r\n",
    "größe #1 [a]+b%20&c?\"'.bin": noise(100, seed=1),
    "日本語 😀.txt": "\ufeffテキスト".encode(),
    "-dash": b"x",
}


@pytest.mark.parametrize("kind", ["xet", "multipart", "basic"])
def test_the_official_client_downloads_what_was_sent(site, kind):
    site.use(kind)
    site.write(FILES)
    (site.source / "link.bin").symlink_to("noise.bin")
    result = site.upload()
    site.assert_uploaded()
    assert result.output == f"{site.hub.url}/{REPO}/commit/{site.hub.commits(REPO)[0].sha}\n"
    assert site.hub.repo(REPO).private
    assert site.requests({"xet": "xorb", "multipart": "part", "basic": "basic"}[kind])

    command = [HF, "download", REPO, "--local-dir", site.folder / "copy"]
    subprocess.run(command, env=site.environment, check=True, capture_output=True, timeout=120)
    assert bool(site.requests("reconstruction")) == (kind == "xet")
    copied = {path: digest for path, digest in digests(site.folder / "copy").items() if ".cache" not in path}
    assert copied == digests(site.source)


def test_hf_xet_hashes_random_files_as_we_do(site):
    generator = random.Random(3)
    sizes = [1, 8191, 8192, 131_072, 131_073, XORB_BYTES, XORB_BYTES + 1]
    sizes += [int(2 ** generator.uniform(0, 24.5)) for _ in range(25)]
    for number, size in enumerate(sizes):
        period = generator.choice([size, size, 1, 70_001])
        site.write({f"{number}.bin": (noise(min(period, size), number) * (size // period + 1))[:size]})
    site.upload()
    paths = sorted(site.source.iterdir())
    theirs = [info.hash for info in hf_xet.hash_files([str(path) for path in paths])]
    assert [site.hub.xet_hash(REPO, path.name) for path in paths] == theirs
    assert max(request.length for request in site.requests("xorb")) <= XORB_BYTES + 8 * 1025


def test_weights_are_compressed_and_repeated_xorbs_sent_once(site):
    site.write({"weights.bin": bf16_weights(4 * MIB), "zeros.bin": bytes(5 * XORB_BYTES)})
    assert site.report()["sent_bytes"] == site.received_bytes() < 0.88 * 8 * MIB
    assert len(site.requests("xorb")) <= 3


def test_an_unchanged_folder_sends_and_commits_nothing(site, transport):
    site.write({"a.bin": noise(9 * MIB), "b.json": b"{}", ".gitattributes": b"*.txt text\n"})
    site.upload()
    site.hub.requests.clear()
    assert not site.report()["committed"]
    for journal in site.journals.iterdir():
        journal.unlink()
    assert {file["action"] for file in site.report()["files"]} == {"unchanged"}
    assert not site.requests("xorb", "part", "basic", "shard", "batch", "commit")

    site.write({"b.json": b"[]", "c.bin": b"\0"})
    actions = {file["path"]: file["action"] for file in site.report()["files"]}
    assert actions == {
        ".gitattributes": "unchanged",
        "a.bin": "unchanged",
        "b.json": "updated",
        "c.bin": "added",
    }
    site.assert_uploaded(commits=2)


def test_a_rule_that_was_taken_out_of_gitattributes_is_a_change(site):
    rules = [b"*.%s filter=lfs diff=lfs merge=lfs -text\n" % extension for extension in (b"bin", b"json")]
    for count in (2, 1):
        site.write({".gitattributes": b"".join(rules[:count])})
        assert site.report()["committed"]


def test_patterns_choose_what_is_sent_and_deleted(site):
    site.hub.create_repo(REPO)
    site.hub.put_files(
        REPO, {"out/old.txt": b"1", "out/keep.md": b"2", "out/a.txt": b"3", "other/old.txt": b"4"}
    )
    site.write(
        {"a.txt": b"a", "é.txt": b"e", "ab.txt": b"", "sub/b.json": b"b", "logs/c.json": b"c", "1": b"1"}
    )
    flags = ["--include", "?.txt", "--include", "*.json", "--include", "[12]", "--exclude", "logs/"]
    site.upload("./out/", *flags, "--delete", "*.txt")
    assert set(site.hub.files(REPO)) == {
        "other/old.txt",
        *(f"out/{name}" for name in ["a.txt", "é.txt", "1", "sub/b.json", "keep.md"]),
    }


@pytest.mark.parametrize(
    ("place", "path"), [("", "a.txt"), ("sub/", "sub/a.txt"), ("/sub//b.txt", "sub/b.txt")]
)
def test_a_single_file_goes_where_it_is_told(site, place, path):
    site.write({"a.txt": b"a"})
    site.run("zupload", "ckpt/a.txt", REPO, place)
    assert list(site.hub.files(REPO)) == [path]


@pytest.mark.parametrize("repo_type", ["dataset", "space"])
def test_type_visibility_branch_and_message(site, repo_type):
    site.write({"a.bin": noise(1000)})
    site.upload(
        "--repo-type", repo_type, "--public", "--revision", "run/1", "--commit-message", 'Ünï "x"\nmore'
    )
    assert not site.hub.repo(REPO, repo_type).private
    assert site.hub.files(REPO, repo_type=repo_type) == {}
    assert site.hub.files(REPO, "run/1", repo_type) == digests(site.source)
    assert [commit.summary for commit in site.hub.commits(REPO, "run/1", repo_type)] == ['Ünï "x"']


def test_hundreds_of_files_make_one_commit(site):
    site.hub.settings.page_size = 100
    site.write({f"{number % 7}/{number}.txt": b"%d" % number for number in range(600)})
    site.upload()
    site.assert_uploaded()
    (site.source / "4" / "599.txt").unlink()
    site.upload("--delete", "*")
    site.assert_uploaded(commits=2)


def test_a_dry_run_lists_the_changes_and_makes_none(site):
    site.write({"new.bin": b"\0", "same.bin": b"\1", "changed.txt": b"new"})
    assert "would create the private repository" in site.upload("--dry-run").errors
    assert site.hub.repo(REPO) is None
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {"same.bin": b"\1", "changed.txt": b"old", "gone.txt": b""})
    lines = site.upload("--dry-run", "--delete", "*", "--revision", "new").output.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("updated", "changed.txt"),
        ("added", "new.bin"),
        ("unchanged", "same.bin"),
        ("deleted", "gone.txt"),
    ]
    assert not site.requests("create_repo", "branch", "commit", "xorb", "batch")
    assert not site.journals.exists()


def test_what_is_left_out_is_named_even_when_quiet(site):
    site.write(
        {".git/HEAD": b"", ".cache/x": b"", ".gitignore": b"*.log\n", "run.log": b"x", "d/a.txt": b"a"}
    )
    (site.source / "linked").symlink_to("d")
    os.mkfifo(site.source / "pipe")
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {"linked/a.txt": b"not deleted"})
    errors = site.upload("--quiet", "--delete", "*").errors
    assert set(site.hub.files(REPO)) == {".gitignore", "d/a.txt", "linked/a.txt"}
    assert all(
        name in errors for name in ["ckpt/.cache", "ckpt/linked", "ckpt/pipe", "NOT uploading run.log"]
    )
    assert all(line.startswith("warning:") for line in errors.splitlines())


def test_a_total_above_the_free_private_quota_is_warned_of_first(site):
    with (site.source / "huge.bin").open("wb") as file:
        file.truncate(111 * 10**9)
    site.hub.intercept = always("create_repo", Reply(403))
    assert site.upload(status=2).errors.startswith("warning: these files have 111.0 GB")
    assert "warning" not in site.upload("--public", status=2).errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing", REPO], "cannot read missing"),
        (["ckpt", "model"], "write ORG/REPO"),
        (["ckpt", "org/a b"], "write ORG/REPO"),
        (["ckpt", REPO, "../up"], "allows no '..'"),
        (["ckpt", REPO, "--include", "*.none"], "no file to upload"),
        (["ckpt", REPO, "--limit-rate", "fast"], "--limit-rate must be"),
        (["ckpt", REPO, "--limit-rate", "5Mb"], "--limit-rate must be"),
        (["ckpt", REPO, "--timeout", "nan"], "is not a number from"),
        (["ckpt", REPO, "--connections", "0"], "--connections"),
        (["ckpt", REPO, "--repo-type", "models"], "model, dataset or space"),
        (["ckpt", REPO, "--revision", ".."], "cannot be the name"),
        (["ckpt", REPO, "--revision", "a" * 40], "must be a branch"),
        (["ckpt", REPO, "--commit-message", " "], "not blank"),
        (["ckpt/a.txt", REPO, "--delete", "*"], "needs a folder"),
        (["ckpt"], "REPO is required"),
    ],
)
def test_wrong_usage_is_refused_before_any_request(site, words, message):
    site.write({"a.txt": b"a"})
    assert message in site.run("zupload", *words, status=2).errors
    assert site.hub.requests == []


def test_a_token_on_the_command_line_is_refused_and_not_repeated(site):
    for words in (
        ["--token", site.hub.token],
        [f"--token={site.hub.token}"],
        [".", "--token", site.hub.token],
    ):
        assert "HF_TOKEN" in site.upload(*words, status=2).errors


def test_files_that_cannot_be_sent_are_named_and_can_be_excluded(site):
    site.write({"a.txt": b"a", os.fsdecode(b"latin\xe9"): b""})
    (site.source / "dangling").symlink_to("nowhere")
    assert "broken symbolic link" in site.upload(status=2).errors
    failure = json.loads(site.upload("--exclude", "dangling", "--json", status=2).output)
    assert "'latin\\xe9' is not UTF-8" in failure["error"]
    site.upload("--exclude", "dangling", "--exclude", "latin*")


@pytest.mark.parametrize("columns", [140, 80, 50, 24])
def test_progress_lines_fit_the_terminal(site, columns):
    site.write({f"模型/{'long_' * 9}rank_{rank}\x1b[31m.bin": noise(3 * MIB, rank) for rank in range(3)})
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    site.environment["TERM"] = "xterm"
    process = site.start_upload("--limit-rate", "6M", stderr=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # That is how a terminal ends.
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert process.wait() == 0
    text = screen.decode().replace("\x1b[A\r\x1b[K", "")
    assert "\x1b" not in text
    bars = [line for line in text.split("\r\n") if re.search(r"\d%", line)]
    widths = {sum(1 + (unicodedata.east_asian_width(letter) == "W") for letter in line) for line in bars}
    assert max(widths) < columns
    assert any("k_2" in line for line in bars)
    assert any(line.startswith("total") for line in bars)
    if columns >= 80:
        assert any(re.search(r"sending +\d+%.*iB/s +0:0\d left", line) for line in bars)
