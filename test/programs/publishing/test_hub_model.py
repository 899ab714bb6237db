"""base_model names a model on the Hub, which is kept in the standard cache."""

import io
import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import MODELS, Job, logged, random_rows, run, write_rows
from hub_harness import HF, REPO, always
from safetensors.torch import load
from testhub import Reply

MODEL = {name: (MODELS / "llama" / name).read_bytes() for name in ("config.json", "model.safetensors")}


@pytest.fixture
def job(site):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, MODEL | {"pytorch_model.bin": b"\0not needed"})
    rows = write_rows(site.folder / "rows.jsonl", random_rows(8, 50, 12))
    settings = {"global_batch_size": 4, "max_steps": 2, "overwrite_output_dir": True}
    return Job(site.folder, base_model=REPO, datasets=[{"path": rows}], **settings)


def train(site, job, ranks=1, status=0, **overrides):
    result = run(job.command(ranks, **overrides), site.folder, env=site.environment)
    assert result.returncode == status, result.stderr
    return result.stderr


def fetched(site):
    return Counter(request.path.rpartition("/")[2] for request in site.requests("resolve"))


def test_ranks_fetch_each_needed_file_once_and_train_as_from_a_folder(site, job):
    train(site, job, 3)
    assert fetched(site) == {"config.json": 1, "model.safetensors": 1}
    assert len(site.requests("revision")) == 1
    losses = logged(site.folder / "out", "loss")
    train(site, job, base_model=MODELS / "llama")
    assert logged(site.folder / "out", "loss") == losses


def test_named_chat_templates_are_fetched_and_saved(site, job):
    templates = {"chat_template.jinja": b"{{ 1 }}", "additional_chat_templates/tool_use.jinja": b"{{ 2 }}"}
    site.hub.put_files(REPO, templates | {"tokenizer_config.json": b"{}"})
    train(site, job)
    saved = json.loads((site.folder / "out/tokenizer_config.json").read_text())["chat_template"]
    assert {entry["name"]: entry["template"] for entry in saved} == {
        "default": "{{ 1 }}",
        "tool_use": "{{ 2 }}",
    }


def test_a_base_model_with_sha256_ids_is_fetched_and_found_again_offline(site, job):
    site.hub.settings.git_hash = "sha256"
    site.hub.create_repo("org/new")
    commit = site.hub.put_files("org/new", MODEL).sha
    train(site, job, base_model="org/new")
    assert (site.folder / "home/hub/models--org--new/refs/main").read_text() == commit
    site.environment["HF_HUB_OFFLINE"] = "1"
    train(site, job, base_model="org/new")


def test_the_official_client_finds_our_files_offline(site, job):
    train(site, job)
    environment = site.environment | {"HF_HUB_OFFLINE": "1"}
    path = subprocess.check_output(
        [HF, "download", "--quiet", REPO, "model.safetensors"], env=environment, text=True
    )
    assert Path(path.strip()).read_bytes() == MODEL["model.safetensors"]


def test_files_of_the_official_client_are_used_with_or_without_the_hub(site, job):
    subprocess.run([HF, "download", REPO], env=site.environment, check=True, capture_output=True)
    site.hub.put_files(REPO, {"README.md": b"A new commit with the same weights."})
    site.hub.requests.clear()
    train(site, job)
    assert not fetched(site)

    site.hub.intercept = always("revision", Reply(401))
    assert "using the cached copy" in train(site, job)
    site.hub.requests.clear()
    site.environment["HF_HUB_OFFLINE"] = "1"
    train(site, job, 2)
    assert site.hub.requests == []


def test_weights_are_fetched_only_if_they_will_be_read(site, job):
    train(site, job, reinit_weights=True)
    site.hub.put_files(REPO, {"config.json": b'{"model_type": "mamba"}'})
    assert "mamba" in train(site, job, status=2)
    assert "model.safetensors" not in fetched(site)


def test_a_newer_commit_without_its_weights_does_not_hide_a_whole_copy(site, job):
    train(site, job)
    site.hub.put_files(REPO, {"README.md": b"A new commit."})
    train(site, job, reinit_weights=True)
    site.environment["HF_HUB_OFFLINE"] = "1"
    assert "error" not in train(site, job)


def test_a_model_in_several_files_is_fetched_by_its_index(site, job):
    site.hub.create_repo("org/split")
    index = b'{"weight_map": {"any": "part.safetensors"}}'
    files = {"part.safetensors": MODEL["model.safetensors"], "consolidated.safetensors": b"\0"}
    site.hub.put_files(
        "org/split", files | {"config.json": MODEL["config.json"], "model.safetensors.index.json": index}
    )
    train(site, job, base_model="org/split")
    assert fetched(site).keys() == {"config.json", "model.safetensors.index.json", "part.safetensors"}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "part.safetensors"])
def test_a_file_that_only_the_cached_copy_lacks_is_not_blamed_on_the_model(site, job, missing, listed):
    files = MODEL
    if missing == "part.safetensors":
        index = b'{"weight_map": {"any": "part.safetensors"}}'
        files = {"config.json": MODEL["config.json"], "model.safetensors.index.json": index, missing: b"\0"}
    site.hub.create_repo("org/part")
    site.hub.put_files("org/part", files)
    download = [HF, "download", "org/part", "--exclude", missing]
    subprocess.run(download, env=site.environment, check=True, capture_output=True)
    (listing,) = site.folder.glob("**/trees/*.json")
    if not listed:
        listing.unlink()
    site.hub.intercept = always("tree", Reply(404))
    errors = train(site, job, 2, status=2, base_model="org/part")
    assert errors.count(f"lacks '{missing}'; to fetch it, run again when the Hub serves") == 1


@pytest.mark.parametrize("name", ["pytorch_model.bin", "part.bin"])
def test_pickled_weights_are_fetched_if_there_are_no_others(site, job, name):
    torch.save(load(MODEL["model.safetensors"]), weights := io.BytesIO())
    files = {"config.json": MODEL["config.json"], name: weights.getvalue()}
    if name == "part.bin":
        files["pytorch_model.bin.index.json"] = b'{"weight_map": {"any": "part.bin"}}'
    site.hub.create_repo("org/pickled")
    site.hub.put_files("org/pickled", files | {"training_args.bin": b"\0"})
    train(site, job, 2, base_model="org/pickled")
    assert fetched(site) == dict.fromkeys(files, 1)
    losses = logged(site.folder / "out", "loss")
    train(site, job, base_model=MODELS / "llama")
    assert logged(site.folder / "out", "loss") == losses


def test_a_tied_head_with_its_own_values_is_untied_after_the_download(site, job):
    config = json.dumps(json.loads(MODEL["config.json"]) | {"tie_word_embeddings": True})
    site.hub.put_files(REPO, {"config.json": config.encode()})
    assert train(site, job, 2).count("so the two are trained separately") == 1
    losses = logged(site.folder / "out", "loss")
    train(site, job, base_model=MODELS / "llama")
    assert logged(site.folder / "out", "loss") == losses


def test_a_model_without_weights_is_refused(site, job):
    site.hub.create_repo("org/other")
    site.hub.put_files("org/other", {"config.json": MODEL["config.json"], "model.gguf": b"\0"})
    assert "has none of model.safetensors, " in train(site, job, status=2, base_model="org/other")


def test_a_name_that_is_neither_a_folder_nor_a_model_is_refused_once(site, job):
    errors = train(site, job, 2, status=2, base_model="models/typo")
    assert errors.count("base_model 'models/typo' is not a folder, so it was looked for on the Hub") == 1
