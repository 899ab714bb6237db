"""zrun merge: its values, its refusals, and full disks."""

import json
import shutil

import numpy as np
import pytest
from golden import Golden
from harness import MODELS, Job, logged, read_tensors, run
from safetensors.numpy import save_file

LORA = MODELS / "llama-lora"
PREFIX = "base_model.model."


def read_model(folder):
    return {
        name: values
        for path in folder.glob("*model*.safetensors")
        for name, values in read_tensors(path).items()
    }


@pytest.fixture
def job(tmp_path):
    """The golden model in four files, with its adapter in `adapter`."""
    tensors = read_model(MODELS / "llama")
    files = {
        name: f"model-0000{index % 4 + 1}-of-00004.safetensors" for index, name in enumerate(sorted(tensors))
    }
    base = tmp_path / "base"
    base.mkdir()
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, base / file)
    (base / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {"total_size": 21}, "weight_map": files})
    )
    shutil.copy(MODELS / "llama" / "config.json", base)
    for name in ("modeling.py", "LICENSE", "pytorch_model.bin", "chat_template.jinja"):
        (base / name).write_text("of the model")
    shutil.copytree(LORA, tmp_path / "adapter", ignore=shutil.ignore_patterns("merged", "expected*"))
    (tmp_path / "adapter" / "chat_template.jinja").write_text("of the adapter")
    return Job(tmp_path, base_model="base", lora_model_dir="adapter", adapter="lora", peft_use_dora=True)


def edit_adapter(job, tensors=lambda old: old, **config):
    folder = job.folder / "adapter"
    save_file(tensors(read_model(folder)), folder / "adapter_model.safetensors")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def merge(job, ranks=1, **overrides):
    result = job.launch(ranks, "merge", **overrides)
    assert result.returncode == 0, result.stderr
    return job.folder / "out" / "merged"


def assert_equals_pefts_merge(folder):
    got, want = read_model(folder), read_model(LORA / "merged")
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=1e-7)


@pytest.mark.parametrize("ranks", [1, 5])
def test_the_merged_model_is_pefts_and_has_its_loss(job, ranks):
    merged = merge(job, ranks)
    assert_equals_pefts_merge(merged)
    assert (
        json.loads((merged / "model.safetensors.index.json").read_text())["metadata"]["total_size"] == 261888
    )
    assert [(merged / name).exists() for name in ("modeling.py", "LICENSE", "pytorch_model.bin")] == [
        True,
        True,
        False,
    ]
    assert (merged / "chat_template.jinja").read_text() == "of the adapter"
    golden = Golden(job.folder, "llama-lora")
    output = golden.job.train(
        ranks, base_model=merged, adapter="", lora_model_dir="", max_steps=1, output_dir="again"
    )
    assert logged(output, "loss") == pytest.approx([golden.figures["merged_loss"]], rel=1e-5)


def test_a_rerun_keeps_the_result_and_another_adapter_replaces_it_only_if_asked(job):
    merged = merge(job)
    assert "already merged" in job.launch(1, "merge").stderr
    edit_adapter(job, lora_alpha=24)
    assert "--overwrite_output_dir=true" in job.launch(1, "merge").stderr
    assert_equals_pefts_merge(merged)
    name = "model.layers.1.mlp.up_proj.weight"
    base, once = read_model(MODELS / "llama")[name], read_model(merged)[name]
    twice = read_model(merge(job, overwrite_output_dir=True))[name]
    np.testing.assert_allclose(twice - base, 2 * (once - base), atol=1e-6)


def with_pair(module, out, width):
    pair = {"lora_A": np.ones((4, width), "f4"), "lora_B": np.ones((out, 4), "f4")}
    return lambda old: old | {f"{PREFIX}{module}.{kind}.weight": values for kind, values in pair.items()}


def test_an_adapter_on_the_head_is_merged_and_unties_it(job):
    edit_adapter(job, with_pair("lm_head", 101, 64), target_modules=["lm_head"])
    np.testing.assert_array_equal(
        read_model(merge(job))["lm_head.weight"], read_model(MODELS / "llama")["lm_head.weight"] + 12
    )
    edit_adapter(job, with_pair("lm_head", 103, 48))
    merged = read_model(merge(job, base_model=MODELS / "llama-tied", overwrite_output_dir=True))
    embedding = read_model(MODELS / "llama-tied")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(merged["model.embed_tokens.weight"], embedding)
    np.testing.assert_array_equal(merged["lm_head.weight"], embedding + 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": lambda old: {name.replace("layers", "blocks"): old[name] for name in old}}, "has none"),
        ({"tensors": with_pair("model.layers.0.mlp.up_proj", 73, 64)}, "has one of [72, 64]"),
        ({"tensors": lambda old: dict(sorted(old.items())[1:])}, "down_proj.lora_A.weight'; save"),
        ({"tensors": lambda old: {}}, "holds no LoRA matrix"),
        ({"tensors": lambda old: {name: old[name] * np.nan for name in old}}, "not finite"),
        (
            {"tensors": lambda old: {name.removeprefix(PREFIX): old[name] for name in old}},
            "does not start with",
        ),
        ({"tensors": lambda old: old | {PREFIX + "score.weight": np.ones(1, "f4")}}, "has none"),
        (
            {"tensors": lambda old: dict(sorted(old.items())[2:]), "init_lora_weights": False},
            "untrained values",
        ),
        ({"r": 8}, "but r is 8"),
        ({"rank_pattern": {"q_proj": 1}}, "but r is 1"),
        ({"use_dora": True}, "lacks the vector that use_dora needs"),
        ({"lora_bias": True}, "lacks the vector that lora_bias needs"),
        ({"modules_to_save": ["lm_head"]}, "which modules_to_save needs"),
        ({"trainable_token_indices": [1]}, "lacks the rows of trainable_token_indices"),
        ({"target_modules": ["other"]}, "holds no LoRA matrix for the target_modules"),
        ({"target_modules": "(q_proj"}, "valid regular expressions"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out true is not supported"),
        ({"alora_invocation_tokens": [1]}, "an activated LoRA cannot be merged"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters"),
        ({"use_qalora": True}, "use_qalora true is not supported"),
        ({"of_a_later_peft": 3}, "of_a_later_peft 3 is not supported"),
        ({"init_lora_weights": "olora"}, "'olora' is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' is not supported"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(job, change, message):
    edit_adapter(job, **change)
    result = job.launch(1, "merge")
    assert result.returncode == 2
    assert message in result.stderr
    assert not list(job.folder.glob("out/merged/[!.]*"))


def test_two_adapters_need_a_choice(job):
    shutil.copytree(job.folder / "adapter", job.folder / "out")
    assert "choose with --lora_model_dir=out or" in job.launch(1, "merge").stderr
    assert_equals_pefts_merge(merge(job, lora_model_dir="out"))


def on_small_disk(job, options, script):
    """In the script, "$@" merges."""
    (job.folder / "out").mkdir()
    if run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "out"], job.folder).returncode != 0:
        pytest.skip("this user may not mount a file system")
    script = f"mount -t tmpfs -o {options} none out && {script}"
    return run(["unshare", "-rm", "sh", "-c", script, "-", *job.command(1, "merge")], job.folder)


def test_a_disk_that_is_too_small_is_refused_before_anything_is_written(job):
    result = on_small_disk(job, "size=200k", '"$@"; echo $?; ls -A out')
    assert result.stdout == "1\n"
    assert "has 200.0 KiB free" in result.stderr


def test_a_disk_that_fills_midway_keeps_the_finished_files_for_the_rerun(job):
    """It runs out of inodes, which free bytes do not foretell. The rerun has room for the rest only."""
    script = (
        '"$@"; echo $?; ls out/merged; mount -o remount,nr_inodes=99 out && "$@" && cp -r out/merged result'
    )
    result = on_small_disk(job, "size=330k,nr_inodes=8", script)
    assert result.stdout == "1\nsaved the merged model in out/merged\n"
    assert "No space left on device" in result.stderr
    assert "keeping 2 finished weight files" in result.stderr
    assert_equals_pefts_merge(job.folder / "result")
