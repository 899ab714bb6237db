"""One run to a repository: pre-emption, other runs, strategies and storage."""

import json
import re
import shutil
import signal
import socket

import pytest
from harness import MODELS, ROOT, logged, run
from hub_harness import REPO, always, digests, on_nth
from test_publishing import POINTER, RECORD, SHARD, Trainer, remote, top_of, uploaded_steps, wait_until
from test_upload_account import HOUR_S, log_in
from testhub import Reply

AUTO = {"auto_resume_from_checkpoints": True}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
FIXTURES = ROOT / "test" / "fixtures"


@pytest.fixture
def trainer(site):
    return Trainer(site)


def remote_json(site, path):
    content = site.hub.repo(REPO).at("main").tree[path].content
    return json.loads(b"".join(content.read(0, content.size)))


def remote_steps(site):
    return sorted(int(path[11:-12]) for path in site.hub.files(REPO) if path.endswith("/manifest.pb"))


def stop_after_a_step(trainer, **keys):
    """The run is far too long to end by itself, and saves only for the signal."""
    with trainer.running(max_steps=10**6, save_steps=10**6, **keys) as (process, log):
        wait_until(lambda: "tokens/s" in log(), log)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM, log()
    return log()


def test_a_run_that_is_killed_five_times_on_empty_disks_ends_with_the_same_bytes(site, trainer):
    keys = {"max_steps": 8, "save_steps": 1, "logging_steps": 1, **AUTO}
    trainer.train(**keys, hub_model_id="false", output_dir="whole")
    command = trainer.job.command(1, **keys)[1:]
    pointers = []
    site.hub.create_repo(REPO)
    for count, kind, hook in (
        (1, "commit", "after"),
        (1, "resolve", "intercept"),
        (1, "shard", "after"),
        (2, "commit", "intercept"),
        (1, "commit", "after"),
    ):
        site.run_until_killed(count, kind, "zrun", *command, hook=hook)
        pointers.append(int(remote_json(site, POINTER)["checkpoint"][11:]))
        for folder in "out", "home", "last_run_prepared":
            shutil.rmtree(site.folder / folder, ignore_errors=True)
    assert pointers == sorted(pointers)
    assert f"resumed from out/checkpoint-{pointers[-1]}" in trainer.train(2, **keys)
    assert remote(site)["model.safetensors"] == top_of(site.folder / "whole")["model.safetensors"]
    assert logged(trainer.out, "loss") == logged(site.folder / "whole", "loss")


def test_the_newest_checkpoint_wins_wherever_it_is(site, trainer):
    trainer.train(**AUTO)
    assert "downloading" in trainer.train(**AUTO, max_steps=4, output_dir="other")
    assert "resumed from out/checkpoint-4" in trainer.train(**AUTO, max_steps=4)
    trainer.train(**AUTO, max_steps=6, hub_model_id="false")
    errors = trainer.train(**AUTO, max_steps=6)
    assert ("resumed from out/checkpoint-6" in errors, "downloading" in errors) == (True, False)
    assert remote_steps(site) == [2, 4, 6]


def test_a_hub_that_cannot_be_asked_is_not_guessed_at(site, trainer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot tell whether" in trainer.train(**AUTO, final_save_timeout=0, status=75)
    site.environment["HF_ENDPOINT"] = site.hub.url
    site.hub.intercept = always("tree", Reply(429, headers={"Retry-After": "99999"}))
    trainer.train(**AUTO, status=75)
    assert trainer.checkpoints() == []


def test_the_pointer_moves_back_only_with_hub_overwrite(site, trainer):
    trainer.train(max_steps=4)
    before = site.hub.files(REPO)
    for keys in {}, {"resume_from_checkpoint": "out/checkpoint-2"}:
        assert "this run up to step 4" in trainer.train(status=2, max_steps=4, output_dir="new", **keys)
    assert site.hub.files(REPO) == before
    trainer.train(max_steps=3, resume_from_checkpoint="out/checkpoint-2", hub_overwrite=True)
    assert (remote_steps(site), remote_json(site, POINTER)["checkpoint"]) == ([2, 3], "checkpoint-3")


def test_a_job_that_gets_there_during_an_upload_is_not_overwritten(site, trainer):
    def publish_another_run():
        trainer.train(seed=7, output_dir="rival")

    site.hub.intercept = on_nth(1, "preupload", publish_another_run)
    errors = trainer.train(status=2)
    assert "checkpoints of another run" in errors
    assert not re.search(f"zupload .*{REPO}", errors)
    assert remote(site, "checkpoint-2") == digests(site.folder / "rival" / "checkpoint-2")
    assert remote(site)["model.safetensors"] == top_of(site.folder / "rival")["model.safetensors"]


@pytest.mark.parametrize("change", [{"seed": 7}, LORA, {**AUTO, "seed": 7}, AUTO | LORA], ids=str)
def test_another_run_is_refused_before_any_download_or_is_replaced_whole(site, trainer, change):
    trainer.train(2, max_steps=4, output_dir="earlier")
    site.hub.put_files(
        REPO,
        {
            "notes.txt": b"mine",
            "checkpoint-4/notes.txt": b"mine",
            "pytorch_model.bin": b"\0",
            "additional_chat_templates/tool_use.jinja": b"old",
        },
    )
    before = site.hub.files(REPO)
    assert "--hub_overwrite=true" in trainer.train(2, status=2, **change)
    assert (site.hub.files(REPO), trainer.checkpoints()) == (before, [])
    assert not [request for request in site.requests("resolve") if request.path.endswith(".safetensors")]

    trainer.train(2, hub_overwrite=True, **change)
    assert remote_steps(site) == [2]
    assert remote(site).keys() == top_of(trainer.out).keys() | {POINTER, "notes.txt"}
    assert remote(site, "checkpoint-4").keys() == {"notes.txt"}
    again = trainer.train(hub_overwrite=True, **change | AUTO, max_steps=3, output_dir="new")
    assert "resumed from new/checkpoint-2" in again


def test_the_base_model_is_refused_and_an_adapter_may_only_join_it(site, trainer):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {path.name: path.read_bytes() for path in (MODELS / "llama").glob("*.*")})
    before = site.hub.files(REPO)
    assert "hub_model_id is base_model" in trainer.train(base_model=REPO, status=2)
    assert "holds another model" in trainer.train(status=2)
    trainer.train(base_model=REPO, hub_overwrite=True, **LORA)
    assert remote(site).items() >= before.items()
    assert remote_json(site, "adapter_config.json")["base_model_name_or_path"] == REPO


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_that_a_released_version_published_continues(site, trainer, has_checkpoint):
    shutil.copytree(FIXTURES / "checkpoint-v1", site.folder, dirs_exist_ok=True)
    files = {path.name: path.read_bytes() for path in (site.folder / "bf16").iterdir()}
    folder = f"checkpoint-{json.loads(files['trainer_state.json'])['global_step']}"
    pointer = {POINTER: json.dumps({"format_version": 1, "checkpoint": folder, "earlier": {}}).encode()}
    site.hub.create_repo(REPO)
    if has_checkpoint:
        site.hub.put_files(REPO, {f"{folder}/{name}": data for name, data in files.items()} | pointer)
    else:
        site.hub.put_files(REPO, {name: files[name] for name in ("config.json", "trainer_state.json")})
    keys = {"hub_model_id": REPO, "output_dir": "out"}
    assert "--hub_overwrite=true" in trainer.train(status=2, **keys)
    if has_checkpoint:
        trainer.train(**keys, **AUTO, max_steps=folder[11:])  # As when the finished run is started again.
    trainer.train(**keys, **AUTO if has_checkpoint else {"resume_from_checkpoint": "bf16"})
    assert remote(site)["model.safetensors"] == top_of(trainer.out)["model.safetensors"]


def test_a_login_that_would_end_during_the_run_is_warned_of_before_step_1(site, trainer):
    log_in(site, 72 * HOUR_S, refresh_token=None)
    errors = trainer.train()
    assert errors.index("warning: the login in") < errors.index("step 1/2")


def test_a_commit_that_times_out_keeps_the_pointer_with_its_checkpoint(site, trainer):
    site.hub.intercept = on_nth(1, "commit", lambda: Reply(504))
    trainer.train()
    assert site.hub.commits(REPO)[0].tree.keys() > {POINTER, RECORD, "checkpoint-2/manifest.pb"}


def test_adapters_of_other_ranks_are_other_runs(trainer):
    trainer.train(hub_strategy="end", **LORA)
    assert "another model" in trainer.train(
        status=2, hub_strategy="end", output_dir="new", **LORA | {"lora_r": 8}
    )


def test_an_unrecorded_run_is_not_continued_by_one_whose_log_says_nothing(site, trainer):
    trainer.train(hub_model_id="false", seed=7, max_steps=4, logging_steps=4, output_dir="theirs")
    site.run("zupload", "theirs", REPO, "--exclude", "*/")
    trainer.train(hub_model_id="false", max_steps=4, logging_steps=4)
    keys = {"resume_from_checkpoint": "out/checkpoint-2", "max_steps": 4}
    assert "another model" in trainer.train(status=2, **keys)


def test_files_that_others_put_beside_the_model_stay(site, trainer):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {"tokenizer.model": b"mine"})
    assert "keeps tokenizer.model" in trainer.train(**LORA)
    site.hub.put_files(REPO, {"config.json": b"{}", "model.safetensors": b"merged"})
    trainer.train(**LORA, **AUTO, max_steps=4)
    assert remote(site).keys() >= {"tokenizer.model", "config.json", "model.safetensors"}


def test_a_named_checkpoint_is_the_way_out_when_the_newest_is_gone(site, trainer):
    trainer.train(**AUTO)
    trainer.train(**AUTO, max_steps=4)
    del site.hub.repo(REPO).at("main").tree["checkpoint-4/manifest.pb"]
    keys = {"max_steps": 4, "output_dir": "new", **AUTO}
    assert "name one" in trainer.train(status=2, **keys)
    trainer.train(resume_from_checkpoint=f"hf://{REPO}/checkpoint-2", **keys)
    assert remote_steps(site) == [2, 4]


@pytest.mark.parametrize("limit", ["", 1])
def test_rolling_checkpoints_go_up_only_where_they_cannot_cost_the_model(site, trainer, limit):
    site.hub.settings.paid_plan = True
    keys = {"max_steps": 10**6, "save_steps": 10**6, "max_unsaved_minutes": 0.005, "logging_steps": 1000}
    with trainer.running(hub_total_limit=limit, **keys, **AUTO) as (_, log):
        wait_until(lambda: uploaded_steps(log()) if limit else log().count("saved out/") > 4, log)
    assert ("stay on the disk" in log(), not site.requests("preupload")) == (not limit, not limit)


def test_the_record_is_read_as_it_was_written_and_a_later_one_protects_its_run(site, trainer):
    frozen = (FIXTURES / "zrun-run-v1.json").read_bytes()
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, {RECORD: frozen, "config.json": b"{}", "helpers.py": b"", "train.py": b""})
    trainer.train(hub_overwrite=True)
    assert remote(site).keys() - top_of(trainer.out).keys() == {POINTER, "train.py"}
    record = remote_json(site, RECORD)
    assert record.keys() == json.loads(frozen).keys()
    site.hub.put_files(REPO, {RECORD: json.dumps(record | {"format_version": 2}).encode()})
    assert "--hub_overwrite=true" in trainer.train(status=2, **AUTO)


def test_the_published_model_has_its_code_and_no_local_path(site, trainer):
    base = shutil.copytree(MODELS / "llama", site.folder / "base")
    fields = {"auto_map": {"AutoModelForCausalLM": "net.Model"}, "_name_or_path": "/home/someone/base"}
    fields["text_config_source"] = {"_name_or_path": "/home/someone/text"}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | fields))
    (base / "net.py").write_text("from .helpers import x\n")
    (base / "helpers.py").write_text("x = 1\n")
    for keys in {}, LORA:
        trainer.train(base_model=base, hub_overwrite=True, overwrite_output_dir=True, **keys)
        assert remote(site).keys() - {POINTER} == top_of(trainer.out).keys()
        assert ({"net.py", "helpers.py"} <= remote(site).keys()) == (not keys)
        copy = site.folder / f"copy{len(keys)}"
        site.run("zckpt", "pull", REPO, copy)
        site.run("zckpt", "verify", copy / "checkpoint-2")
        published = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
        assert str(site.folder).encode() not in published
        assert b"someone" not in published
    assert json.loads((trainer.out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )
    assert "resumed from" in trainer.train(base_model=base, **LORA, **AUTO, max_steps=3, output_dir="new")


def test_a_merge_writes_a_card_and_says_how_to_upload_it(site, trainer):
    trainer.train(hub_model_id="false", **LORA)
    merged = trainer.out / "merged"
    (merged / "superseded-1").mkdir(parents=True)
    (merged / "superseded-1" / "model.safetensors").write_text("old")
    said = run(trainer.job.command(1, "merge"), site.folder, env=site.environment).stderr
    words = re.search(r"to upload it: (.*)", said)[1].replace("ORG/REPO", REPO).split()
    assert ".zrun-" not in site.run(*words).errors
    assert site.hub.files(REPO) == top_of(merged)
    assert "library_name: transformers" in (merged / "README.md").read_text()


@pytest.mark.parametrize(
    ("keys", "checkpoints", "has_model"),
    [
        ({}, 2, False),
        ({"hub_strategy": "all_checkpoints"}, 2, True),
        ({"hub_strategy": "checkpoint"}, 1, True),
        ({"hub_strategy": "every_save"}, 0, True),
        ({"hub_strategy": "every_save", **AUTO}, 1, True),
        ({"hub_strategy": "end", **AUTO}, 0, False),
    ],
    ids=str,
)
def test_hub_strategy(site, trainer, keys, checkpoints, has_model):
    stop_after_a_step(trainer, **keys)
    stop_after_a_step(trainer, **keys, resume_from_checkpoint=f"out/checkpoint-{trainer.checkpoints()[0]}")
    assert remote_steps(site) == trainer.checkpoints()[2 - checkpoints :]
    newest = digests(trainer.out / f"checkpoint-{trainer.checkpoints()[-1]}")
    model = {name: digest for name, digest in newest.items() if "optim" not in name and name != "manifest.pb"}
    assert {name: digest for name, digest in remote(site).items() if name != POINTER} == (
        model if has_model else {}
    )


def plan(site, trainer, **keys):
    return json.loads(
        run(trainer.job.command(1, "plan", "--json", **keys), site.folder, env=site.environment).stdout
    )


def test_the_storage_of_a_free_account_is_forecast(site, trainer):
    site.hub.create_repo("org/other")
    site.hub.put_files("org/other", {"a.bin": bytes(5000)})
    report = plan(site, trainer, max_steps=6)
    assert report["hub_bytes"] == 3 * report["checkpoint_bytes"] + report["model_bytes"]
    assert report["hub_available_bytes"] == 10**11 - 5000
    assert plan(site, trainer, hub_private_repo=False)["hub_available_bytes"] is None
    assert site.hub.repo(REPO) is None
    assert "too little for the model" in trainer.train(status=2, hub_storage_limit="6KiB")
    assert re.search(
        r"hub +1 checkpoint and the model take up to .*; the account has 93.1 GiB left", trainer.train()
    )
    site.hub.settings.paid_plan = True
    assert plan(site, trainer)["hub_available_bytes"] is None


@pytest.mark.parametrize("room", [0, 1])
def test_checkpoints_never_cost_the_model(site, trainer, room):
    report = plan(site, trainer)
    site.hub.settings.quota_bytes = limit = report["model_bytes"] + room * report["checkpoint_bytes"]
    errors = trainer.train(max_steps=8, hub_storage_limit=f"{limit}B")
    assert f"so at most {room} checkpoint" in errors
    assert len(uploaded_steps(errors)) == room
    assert 2 not in remote_steps(site)
    assert remote(site)["model.safetensors"] == top_of(trainer.out)["model.safetensors"]


def test_hub_total_limit_frees_only_what_this_run_has_superseded_and_nothing_holds(site, trainer):
    trainer.train(seed=7, output_dir="earlier")
    foreign = set(site.hub.repo(REPO).large_files)
    keys = {"hub_total_limit": 1, "hub_overwrite": True, **AUTO}
    trainer.train(**keys)
    site.hub.repo(REPO).refs["kept"] = site.hub.repo(REPO).at("main")
    trainer.train(**keys, max_steps=4)
    doomed = remote(site, "checkpoint-4")[SHARD]
    trainer.train(**keys, max_steps=6, hub_model_id="false")
    site.run_until_killed(1, "lfs_files", "zrun", *trainer.job.command(1, **keys, max_steps=6)[1:])
    assert doomed in site.hub.repo(REPO).large_files
    trainer.train(**keys, max_steps=6)
    assert remote_steps(site) == [6]
    stored = site.hub.repo(REPO).large_files.keys()
    assert doomed not in stored
    assert foreign <= stored
    assert site.hub.files(REPO, "kept")["checkpoint-2/model.safetensors"] in stored
