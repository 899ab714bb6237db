"""hub_model_id and hf://, with real zrun against a test hub."""

import hashlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from harness import MODELS, Job, logged, random_rows, run, wait_for, write_model_config, write_rows
from hub_harness import BULK, HF, REPO, digests, on_nth
from testhub import Fault, Reply

POINTER = "zrun-latest.json"
RECORD = "zrun-run.json"
CARD = {"README.md", "zrun-loss.svg"}
SHARD = "bf16_zero_pp_rank_0_optim_states.safetensors"
ADDRESS = f"hf://{REPO}"


class Trainer:
    """Runs zrun on the site's machine."""

    def __init__(self, site):
        self.site = site
        self.out = site.folder / "out"
        rows = write_rows(site.folder / "rows.jsonl", random_rows(40, 50, 12))
        settings = {"global_batch_size": 4, "max_steps": 2, "save_steps": 2, "hub_model_id": REPO}
        self.job = Job(site.folder, base_model=MODELS / "llama", datasets=[{"path": rows}], **settings)

    def train(self, ranks=1, status=0, **overrides):
        result = run(self.job.command(ranks, **overrides), self.site.folder, env=self.site.environment)
        assert result.returncode == status, result.stderr
        assert self.site.hub.token not in result.stdout + result.stderr
        return result.stderr

    def resume(self, address=ADDRESS, ranks=1, status=0, output_dir="new", **overrides):
        keys = {"resume_from_checkpoint": address, "output_dir": output_dir, "hub_model_id": "false"}
        return self.train(ranks, status, **keys, **overrides)

    @contextmanager
    def running(self, **overrides):
        """Yields the process, and a function that returns its log so far."""
        path = self.site.folder / "log"
        with path.open("w") as log:
            process = subprocess.Popen(
                self.job.command(1, **overrides), cwd=self.site.folder, env=self.site.environment, stderr=log
            )
        try:
            yield process, path.read_text
        finally:
            process.kill()
            process.wait()

    def checkpoints(self, folder="out"):
        return sorted(int(path.name[11:]) for path in (self.site.folder / folder).glob("checkpoint-*"))


@pytest.fixture
def trainer(site):
    return Trainer(site)


def wait_until(condition, log):
    wait_for(condition, seconds=120, log=log)


def remote(site, folder=""):
    """The digests of the files directly in a folder of the repository."""
    paths = ((path.rpartition("/"), digest) for path, digest in site.hub.files(REPO).items())
    return {name: digest for (parent, _, name), digest in paths if parent == folder and name != RECORD}


def top_of(folder):
    return {name: digest for name, digest in digests(folder).items() if "/" not in name and name[0] != "."}


def uploaded_steps(log):
    return [int(step) for step in re.findall(r"uploaded checkpoint-(\d+)", log)]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 4
    path.write_bytes(data)


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


def test_a_run_continues_from_the_hub_on_other_ranks_to_the_same_bytes(site, trainer):
    keys = {"max_steps": 6, "save_steps": 4, "val_set_size": 4, "eval_steps": 2}
    trainer.train(3, **keys, hub_model_id="false", output_dir="whole")
    site.run("zupload", "whole/checkpoint-4", "org/other", "checkpoint-4")

    trainer.train(3, **keys)
    assert site.hub.repo(REPO).private
    for step in trainer.checkpoints():
        assert remote(site, f"checkpoint-{step}") == digests(trainer.out / f"checkpoint-{step}")
    top = remote(site)
    assert top.pop(POINTER)
    assert top == top_of(trainer.out)
    assert top.keys() > CARD
    assert len(site.hub.commits(REPO)) == len(trainer.checkpoints()) + 2

    for ranks, address in (2, f"{ADDRESS}/checkpoint-4"), (1, "hf://org/other"):
        trainer.resume(address, ranks, output_dir=f"new{ranks}", **keys)
        new, whole = site.folder / f"new{ranks}", site.folder / "whole"
        assert (new / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
        assert logged(new, "loss") == logged(whole, "loss")
        assert not list(new.glob(".zrun-download*"))
    assert digests(site.folder / "new2" / "checkpoint-4") == remote(site, "checkpoint-4")


def test_transformers_loads_the_model_and_a_checkpoint_from_the_hub(site, trainer):
    trainer.train()
    program = f"""
import torch, huggingface_hub, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
local = load("out").state_dict()
for folder in "", "checkpoint-2":
    torch.testing.assert_close(load("{REPO}", subfolder=folder).state_dict(), local, rtol=0, atol=0)
assert huggingface_hub.ModelCard.load("{REPO}").data.library_name == "transformers"
"""
    result = run([sys.executable, "-c", program], site.folder, env=site.environment)
    assert result.returncode == 0, result.stderr
    run([HF, "download", REPO, "--local-dir", "copy"], site.folder, env=site.environment).check_returncode()
    assert digests(site.folder / "copy" / "checkpoint-2") == digests(trainer.out / "checkpoint-2")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("name", "is not a repository's name"), ("none", "no token"), ("wrong", "401"), ("read", "may write")],
)
def test_what_cannot_work_stops_the_run_before_its_first_step(site, trainer, fault, words):
    tokens = {"name": site.hub.token, "none": "", "wrong": "hf_not_a_token", "read": site.hub.read_token}
    site.environment["HF_TOKEN"] = tokens[fault]
    errors = trainer.train(2, status=2, hub_model_id="just-a-name" if fault == "name" else REPO)
    assert errors.count(words) == 1
    assert "hub_model_id" in errors
    assert trainer.checkpoints() == []
    assert site.hub.repos() == []


def test_without_a_hub_the_run_ends_with_its_results_and_the_commands_to_finish(site, trainer):
    trainer.train(max_steps=1, save_steps=1, output_dir="earlier")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        errors = trainer.train(status=75, final_save_timeout=0, output_dir="it's out")
    assert errors.count("uploads are failing") == 1

    site.environment["HF_ENDPOINT"] = site.hub.url
    commands = re.findall(r"^To send [^:]*: (.*)$", errors, re.MULTILINE)
    for program, *words in (shlex.split(part) for command in commands for part in command.split(" && ")):
        site.run(program, *words)
    assert remote(site).items() >= top_of(site.folder / "it's out").items()
    trainer.resume()
    assert digests(site.folder / "new" / "checkpoint-2") == digests(site.folder / "it's out" / "checkpoint-2")


def test_a_silent_hub_does_not_hold_up_the_start(site, trainer):
    site.hub.intercept = on_nth(1, "revision", lambda: Fault.STALL)
    errors = trainer.train()
    assert "has not answered" in errors
    assert "uploads work again" in errors
    assert uploaded_steps(errors) == [2]


@pytest.mark.parametrize("status", [503, 401])
def test_training_goes_on_through_an_outage_that_pins_no_checkpoint(site, trainer, status):
    keys = {"max_steps": 10**6, "save_steps": 50, "logging_steps": 1000, "save_total_limit": 1}
    with trainer.running(**keys) as (process, log):
        wait_until(lambda: uploaded_steps(log()), log)
        site.hub.intercept = lambda request: Reply(status)
        wait_until(lambda: "uploads are failing" in log(), log)
        last = max(trainer.checkpoints())
        wait_until(lambda: min(trainer.checkpoints()) > last, log)
        site.hub.intercept = None
        wait_until(lambda: "uploads work again" in log(), log)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM, log()
    assert log().count("uploads are failing") == log().count("uploads work again") == 1
    newest = f"checkpoint-{max(trainer.checkpoints())}"
    assert remote(site, newest) == digests(trainer.out / newest)
    assert remote(site).keys() == {POINTER}


def test_a_slow_upload_finishes_and_keeps_its_checkpoint_while_newer_ones_are_skipped(site, trainer):
    released = threading.Event()
    site.hub.intercept = on_nth(1, BULK, lambda: released.wait(120) and None)
    keys = {"max_steps": 10**6, "save_steps": 20, "logging_steps": 1000, "save_total_limit": 1}
    with trainer.running(**keys) as (process, log):
        try:
            wait_until(lambda: "skipped the upload of checkpoint-80" in log() and site.requests(*BULK), log)
            kept = trainer.checkpoints()
            assert kept[0] == 20
            assert kept[1] >= 80
            first = digests(trainer.out / "checkpoint-20")
            niceness = {os.getpriority(os.PRIO_PROCESS, int(task.name)) for task in tasks_of(process)}
            assert niceness == {os.nice(0), max(os.nice(0), 10)}
        finally:
            released.set()
        wait_until(lambda: 20 not in trainer.checkpoints(), log)
        process.send_signal(signal.SIGTERM)
        process.wait(120)
    assert remote(site, "checkpoint-20") == first
    assert uploaded_steps(log())[-1] == max(trainer.checkpoints())
    assert not remote(site, "checkpoint-40")


def tasks_of(process):
    return list(Path(f"/proc/{process.pid}/task").iterdir())


@pytest.mark.parametrize(
    ("way", "name", "moment"),
    [
        ("xet", SHARD, "tree"),
        ("xet", "model.safetensors", "preupload"),
        ("xet", "config.json", "tree"),
        ("basic", SHARD, "tree"),
        ("multipart", SHARD, "tree"),
        ("multipart", "model.safetensors", "tree"),
        ("multipart", "manifest.pb", "tree"),
    ],
)
def test_a_flipped_bit_is_named_and_not_committed_but_the_model_goes_up(site, trainer, way, name, moment):
    site.use(way)
    site.hub.settings.part_bytes = 9001
    site.environment["HF_HUB_DISABLE_XET"] = str(int(way != "xet"))
    site.hub.intercept = on_nth(
        1 + (moment == "tree"), moment, lambda: flip_a_bit(trainer.out / "checkpoint-2" / name)
    )
    errors = trainer.train(status=1)
    assert f"out/checkpoint-2/{name} is damaged" in errors
    assert (remote(site), remote(site, "checkpoint-2")) == (top_of(trainer.out), {})


@pytest.mark.parametrize("rots", [False, True])
def test_a_second_attempt_keeps_the_parts_that_arrived_and_checks_the_others(site, trainer, rots):
    site.environment["HF_HUB_DISABLE_XET"] = "1"
    site.hub.settings.part_bytes = 9001
    refused = []

    def refuse_last_part_of_shard(request):
        shard = trainer.out / "checkpoint-2" / SHARD
        if request.kind != "part" or refused or not shard.exists():
            return None
        data = shard.read_bytes()
        if hashlib.sha256(data).hexdigest() not in request.path or request.length == 9001:
            return None
        refused.append(request.path)
        if rots:
            shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        return Reply(429, headers={"Retry-After": "99999"})  # So long that it ends the attempt.

    site.hub.intercept = refuse_last_part_of_shard
    errors = trainer.train(status=int(rots))
    if rots:
        assert f"{SHARD} is damaged" in errors
        assert not remote(site, "checkpoint-2")
    else:
        assert remote(site, "checkpoint-2") == digests(trainer.out / "checkpoint-2")
        numbers = [
            request.query["partNumber"] for request in site.requests("part") if request.path in refused
        ]
        assert len(numbers) < 2 * len(set(numbers))


def test_the_writers_digest_spares_lfs_its_first_pass(site, trainer):
    site.environment["HF_HUB_DISABLE_XET"] = "1"
    sizes = {"vocab_size": 40_000, "hidden_size": 128, "tie_word_embeddings": False}
    model = write_model_config(site.folder / "model", **sizes)
    read_bytes = {}

    def measure(request):
        if request.kind in ("preupload", "commit") and request.kind not in read_bytes:
            read_bytes[request.kind] = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])

    site.hub.intercept = measure
    with trainer.running(base_model=model, reinit_weights=True, max_steps=1, save_steps=1) as (process, log):
        assert process.wait(120) == 0, log()
    shard, weights = (
        (trainer.out / "checkpoint-1" / name).stat().st_size for name in (SHARD, "model.safetensors")
    )
    passes = (read_bytes["commit"] - read_bytes["preupload"] - 2 * weights) / shard
    assert site.requests("part")
    assert passes < 1.4


def test_the_newest_checkpoint_is_not_an_earlier_runs_higher_one(site, trainer):
    trainer.train(2, max_steps=4, output_dir="earlier")
    site.run("zupload", "earlier/checkpoint-2", REPO, "checkpoint-2")
    trainer.train(seed=7, hub_overwrite=True)
    assert remote(site, "checkpoint-2") == digests(trainer.out / "checkpoint-2")
    trainer.resume(max_steps=4, seed=7, save_steps=100)
    assert digests(site.folder / "new" / "checkpoint-2") == remote(site, "checkpoint-2")

    trainer.train(max_steps=1, save_steps=1, hub_model_id="false", output_dir="third")
    site.run("zupload", "third/checkpoint-1", REPO, "checkpoint-1")
    assert "zrun last uploaded checkpoint-2, but checkpoint-1 came" in trainer.resume(
        status=2, output_dir="x"
    )


def test_addresses_name_a_revision_a_folder_or_the_top(site, trainer):
    trainer.train(hub_model_id="false")
    site.run("zupload", "out/checkpoint-2", REPO, "--revision", "a/top")
    site.run("zupload", "out/checkpoint-2", REPO, "checkpoint-2", "--revision", "v1")
    site.run("zupload", "out/checkpoint-2", REPO, "part", "--exclude", "*optim*")
    for number, tail in enumerate(["@a/top", "@v1/checkpoint-2", "/checkpoint-2@v1"]):
        trainer.resume(ADDRESS + tail, output_dir=f"new{number}", max_steps=3)
        assert digests(site.folder / f"new{number}" / "checkpoint-2") == digests(trainer.out / "checkpoint-2")
    flip_a_bit(trainer.out / "checkpoint-2" / SHARD)
    rotten = {f"rotten/{path.name}": path.read_bytes() for path in (trainer.out / "checkpoint-2").iterdir()}
    site.hub.put_files(REPO, rotten)
    for address, words in {
        ADDRESS: "has no manifest.pb at its top",
        f"{ADDRESS}/checkpoint-9": "has no manifest.pb",
        f"{ADDRESS}/part": f"lacks '{SHARD}'",
        f"{ADDRESS}/rotten": f"{SHARD} is damaged",
        f"{ADDRESS}@v2": "check the revision",
        "hf://org": "is not a repository's name",
    }.items():
        assert words in trainer.resume(address, status=2)
        assert trainer.checkpoints("new") == []


def test_a_download_resumes_and_spares_what_output_dir_has(site, trainer):
    trainer.train()
    new = site.folder / "new"
    shard_id = remote(site, "checkpoint-2")[SHARD]

    def refuse_shard(request):
        if request.kind != "download" or shard_id not in request.path:
            return None
        wait_until(lambda: list(new.glob(".zrun-download/*/checkpoint-2/model.safetensors")), str)
        return Reply(429, headers={"Retry-After": "99999"})

    site.hub.intercept = refuse_shard
    trainer.resume(status=75)
    assert trainer.checkpoints("new") == []
    site.hub.intercept = None

    def fetched_by_resume():
        site.hub.requests.clear()
        trainer.resume(max_steps=3, save_steps=100, overwrite_output_dir=True)
        assert digests(new / "checkpoint-2") == remote(site, "checkpoint-2")
        return {request.path.rpartition("/")[2] for request in site.requests("resolve")} - {POINTER}

    names = fetched_by_resume()
    assert SHARD in names
    assert "model.safetensors" not in names
    assert fetched_by_resume() == set()
    flip_a_bit(new / "checkpoint-2" / SHARD)
    different = digests(new / "checkpoint-2")
    assert SHARD in fetched_by_resume()
    assert different in [digests(path) for path in new.glob("superseded-*/checkpoint-2")]


def test_the_card_shows_the_run_and_only_the_model_reaches_the_top(site, trainer):
    site.hub.create_repo("org/base")
    site.hub.put_files("org/base", {path.name: path.read_bytes() for path in (MODELS / "llama").glob("*.*")})
    site.hub.create_repo(REPO, private=False)
    stale = {"model-00001-of-00002.safetensors": b"\0", "model.safetensors.index.json": b"{}"}
    site.hub.put_files(REPO, stale | {"notes.txt": b"mine", "old/model.safetensors": b"\0"})
    trainer.out.mkdir()
    (trainer.out / "secret.txt").write_text("mine")
    keys = {"max_steps": 900, "val_set_size": 4, "eval_steps": 300, "save_steps": 900, "global_batch_size": 1}
    errors = trainer.train(base_model="org/base", hub_strategy="end", hub_overwrite=True, **keys)
    assert "is public" in errors
    assert "hub_private_repo: false" in errors
    wanted = top_of(trainer.out).keys() - {"secret.txt"} | {"notes.txt", "old/model.safetensors", RECORD}
    assert site.hub.files(REPO).keys() == wanted

    card = (trainer.out / "README.md").read_text()
    assert front_matter(trainer.out)["base_model"] == "org/base"
    assert "zrun" in front_matter(trainer.out)["tags"]
    for key in "loss", "eval_loss":
        assert f"| {logged(trainer.out, key)[-1]:.5g} | 900 |" in card
    picture = ElementTree.parse(trainer.out / "zrun-loss.svg")
    lines = [path.get("d") for path in picture.findall("{*}path") if "L" in path.get("d")]
    assert [line.count("L") + 1 for line in lines] == [300, 4]


def test_a_run_that_is_to_be_private_never_writes_to_a_public_repository(site, trainer):
    site.hub.create_repo(REPO, private=False)
    before = site.hub.files(REPO)
    assert "was to be private, but it is public" in trainer.train(hub_private_repo=True, status=2)
    assert site.hub.files(REPO) == before


@pytest.mark.parametrize("rule", [b"checkpoint-*", b"/model.safetensors"])
def test_a_file_that_the_hub_would_ignore_is_an_error(site, trainer, rule):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {".gitignore": rule})
    errors = trainer.train(status=2)
    assert f"the .gitignore of {REPO} excludes" in errors
    assert ("uploaded the model" in errors, "uploaded checkpoint" in errors) == (
        b"*" in rule,
        b"*" not in rule,
    )


def test_a_readme_of_someone_else_is_never_replaced(site, trainer):
    keys = {
        "hub_strategy": "end",
        "overwrite_output_dir": True,
        "hub_overwrite": True,
        "hub_private_repo": False,
    }
    readme = trainer.out / "README.md"
    trainer.train(**keys)
    assert not site.hub.repo(REPO).private
    assert "base_model" not in front_matter(trainer.out)
    assert str(MODELS) not in readme.read_text()
    assert str(site.folder) not in readme.read_text()
    trainer.train(**keys, seed=7)
    assert "| `seed` | 7 |" in readme.read_text()
    assert remote(site) == top_of(trainer.out)

    edited = readme.read_bytes().replace(b"Fine-tuned", b"Made by me")
    readme.write_bytes(edited)
    site.hub.put_files(REPO, {"README.md": edited})
    errors = trainer.train(**keys, seed=8)
    assert "keeps its README.md" in errors
    assert "README.md, because zrun did not write it" in errors
    assert readme.read_bytes() == edited
    assert remote(site) == top_of(trainer.out)


def test_a_run_without_the_hub_renews_only_an_unedited_card(trainer):
    keys = {"hub_model_id": "false", "overwrite_output_dir": True}
    readme = trainer.out / "README.md"
    trainer.train(hub_strategy="end")
    (trainer.out / "zrun-loss.svg").unlink()
    trainer.train(**keys, seed=7)
    assert "| `seed` | 7 |" in readme.read_text()
    readme.write_text("mine")
    assert "README.md, because zrun did not write it" in trainer.train(**keys)
    assert readme.read_text() == "mine"
    readme.unlink()
    trainer.train(**keys)
    assert not top_of(trainer.out).keys() & CARD
    (trainer.out / "zrun-loss.svg").write_text("<svg>mine</svg>")
    trainer.train(**keys)
    trainer.train(hub_strategy="end", overwrite_output_dir=True)
    assert (trainer.out / "zrun-loss.svg").read_text() == "<svg>mine</svg>"


def test_a_card_that_cannot_be_saved_still_goes_up_with_the_model(site, trainer):
    (trainer.out / "zrun-loss.svg" / "in-the-way").mkdir(parents=True)
    assert "the model card is not saved" in trainer.train(hub_strategy="end")
    assert remote(site).keys() == top_of(trainer.out).keys() | CARD


def test_losses_that_are_not_finite_leave_gaps_in_the_curve(site, trainer):
    losses = [3.0, 2.0, None, 1.5, None, None, 1.0, 0.5, None]
    state = {"global_step": 9, "log_history": [{"step": n, "loss": loss} for n, loss in enumerate(losses, 1)]}

    def replace_log():
        wait_until((trainer.out / "config.json").exists, str)
        (trainer.out / "trainer_state.json").write_text(json.dumps(state))

    site.hub.intercept = on_nth(1, "commit", replace_log)
    trainer.train()
    picture = ElementTree.parse(trainer.out / "zrun-loss.svg")
    (line,) = (path.get("d") for path in picture.findall("{*}path") if "L" in path.get("d"))
    assert re.sub(r"[0-9. ]", "", line) == "MLMML"
    assert "| Training | 0.5 | 8 |" in (trainer.out / "README.md").read_text()


def test_nothing_goes_to_a_repository_that_the_hub_made_public_against_our_wish(site, trainer):
    def make_public():
        site.hub.repo(REPO).private = False

    site.hub.intercept = on_nth(1, "revision", lambda: Fault.STALL)
    site.hub.after = on_nth(1, "create_repo", make_public)
    assert "was to be private" in trainer.train(status=1)
    assert site.hub.files(REPO) == {}
