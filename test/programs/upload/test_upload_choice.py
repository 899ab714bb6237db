"""What zupload leaves out, refuses and spares."""

import json
import random
import shutil
import subprocess

import pytest
from harness import ROOT
from hub_harness import REPO, digests

KEY = b"-----BEGIN OPENSSH PRIVATE KEY-----\n" + b"bWFkZSB1cA" * 7 + b"\n-----END OPENSSH PRIVATE KEY-----\n"
FOREIGN_TOKEN = "hf_" + "MadeUp" * 5 + "abcd"
CHECKPOINT = ROOT / "test" / "fixtures" / "checkpoint-v1" / "bf16"


def test_credentials_are_left_out_and_named_unless_include_names_them(site):
    secret = {
        ".env": site.hub.token.encode(),
        "a/.env.local": b"x",
        ".ssh/config": b"x",
        "a/.aws/credentials": b"x",
    }
    secret |= {".netrc": b"x", "id_ed25519": b"x", "deploy.pem": KEY}
    secret |= {"account.json": json.dumps({"private_key": KEY.decode()}).encode()}
    harmless = {
        ".env.example": b"HF_TOKEN=hf_" + b"x" * 34,
        "id_ed25519.pub": b"x",
        "env.py": KEY[:35] + b'" in text',
    }
    site.write(secret | harmless)
    (site.folder / ".aws").mkdir()
    (site.folder / ".aws" / "config").write_text("x")
    (site.source / "settings").symlink_to("../.aws/config")
    (site.folder / "dotfile").write_text("x")
    (site.folder / ".netrc").symlink_to("dotfile")
    (site.source / "auth").symlink_to("../.netrc")
    for words in [], ["--include", "*"]:
        errors = site.upload("--quiet", *words).errors
        assert site.hub.files(REPO).keys() == harmless.keys()
        assert all(f"leaving out ckpt/{name}: it" in errors for name in [*secret, "settings", "auth"])
    site.upload(
        "--include", "*.pem", "--include", ".ssh/*", "--include", "account.json", "--include", "settings"
    )
    assert site.hub.files(REPO).keys() - harmless.keys() == {".ssh/config", "account.json", "settings"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("words", [[], ["--include", "notes.ipynb"], ["--dry-run"]])
def test_a_hub_token_stops_the_upload_before_any_request(site, encoding, words):
    for token in site.hub.token, FOREIGN_TOKEN:
        site.write({"a.txt": b"a", "notes.ipynb": (" " * 600 + f'"login\\n{token}"').encode(encoding)})
        errors = site.upload(*words, status=2).errors
        assert "ckpt/notes.ipynb holds a Hub token" in errors
        assert token not in errors
    assert "holds a Hub token" in site.run("zupload", "ckpt/notes.ipynb", REPO, status=2).errors
    assert site.hub.requests == []


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_folders_gitignore_counts_with_a_path_in_the_repository(site, newline):
    rules = newline.join(["\ufeff/private/", "*.log", "!keep.log"]).encode()
    site.write(
        {".gitignore": rules, "private/a": b"a", "b/private/a": b"a", "run.log": b"ab", "keep.log": b""}
    )
    files = site.report("deep/down", "--exclude", ".gitignore")["files"]
    assert site.hub.files(REPO).keys() == {"deep/down/b/private/a", "deep/down/keep.log"}
    assert {"path": "deep/down/run.log", "size": 2, "action": "ignored"} in files


@pytest.mark.skipif(shutil.which("git") is None, reason="git is the reference")
@pytest.mark.parametrize("seed", range(20))
def test_a_gitignore_means_what_it_means_to_git(site, seed):
    draw = random.Random(seed)
    folders = ["/".join(draw.choices(["a", "b", "ab"], k=draw.randrange(4))) for _ in range(30)]
    site.write({f"./{folder}/{draw.choice(['x', 'a.c', '#y', 'x '])}": b"" for folder in folders})
    parts = ["a", "b", "*", "**", "a*", "?", "[!a]", "*.c", "x", "\\#y", "x\\ ", "#y"]
    rules = [
        draw.choice(["", "", "!", "/", "!/"])
        + "/".join(draw.choices(parts, k=draw.randint(1, 3)))
        + draw.choice(["", "", "/", " "])
        for _ in range(5)
    ]
    site.write({".gitignore": "\n".join([*rules, "!/.gitignore"]).encode()})
    files = site.report("in", "--dry-run")["files"]
    subprocess.run(["git", "init", "--quiet", site.source], check=True)
    command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    want = subprocess.check_output(command, cwd=site.source, text=True).split("\0")[:-1]
    assert {file["path"][3:] for file in files if file["action"] == "added"} == set(want), rules


def test_delete_spares_what_was_only_filtered_out_and_refuses_an_empty_folder(site):
    site.write({"a.txt": b"a", "big.bin": b"b", "logs/run": b"c", "gone.txt": b"d"})
    site.upload()
    (site.source / "gone.txt").unlink()
    site.upload("--delete", "*", "--include", "*.txt", "--exclude", "logs/")
    assert site.hub.files(REPO) == digests(site.source)
    (site.folder / "unmounted" / "empty").mkdir(parents=True)
    assert "unmounted is empty" in site.run("zupload", "unmounted", REPO, "--delete", "*", status=2).errors
    assert site.hub.files(REPO) == digests(site.source)


@pytest.mark.parametrize("way", ["xet", "basic"])
@pytest.mark.parametrize(
    "name",
    [
        *(path.name for path in sorted(CHECKPOINT.glob("*_0_*"))),
        "model.safetensors",
        "config.json",
        "manifest.pb",
    ],
)
def test_a_damaged_checkpoint_is_not_committed(site, way, name):
    site.use(way)
    file = shutil.copytree(CHECKPOINT, site.source / "run" / "checkpoint-2") / name
    sound = file.read_bytes()
    for damaged in sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:], sound[:-1], sound + b"\n":
        file.write_bytes(damaged)
        assert f"checkpoint-2/{name} " in site.upload(status=1).errors
    if name != "manifest.pb":
        file.unlink()
        assert "is missing" in site.upload(status=1).errors
    assert not site.requests("commit")
    file.write_bytes(sound)
    site.upload()
    site.assert_uploaded()


def test_without_its_manifest_a_checkpoint_is_a_model_whose_weights_are_still_checked(site):
    shutil.copytree(CHECKPOINT, site.source, dirs_exist_ok=True)
    site.write({"config.json": b"{}", "other/manifest.pb": b"of another program"})
    site.upload("--exclude", "manifest.pb")
    with (site.source / "model.safetensors").open("r+b") as file:
        file.write(b"!")
    assert "model.safetensors is damaged" in site.upload("copy", "--include", "model*", status=1).errors
