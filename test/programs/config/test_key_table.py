"""docs/configuration.md is generated from the key table, and a resume does what its last table says."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import MODELS, ROOT, ZRUN, Job, random_rows, run, write_rows

KEY_TABLES = Path(ZRUN).parents[1] / "test" / "key_tables"
PAGE = ROOT / "docs" / "configuration.md"
LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_modules": "q_proj"}


def test_the_page_is_current(tmp_path):
    stale = tmp_path / PAGE.name
    stale.write_text(re.sub(r"(?:^\|.*\n)+", "| stale |\n", PAGE.read_text(), flags=re.MULTILINE))
    assert run([KEY_TABLES, stale], tmp_path).returncode == 0
    assert stale.read_text() == PAGE.read_text(), "run: ./dev exec ninja -C build update_key_tables"


def test_a_page_that_lacks_a_table_is_left_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("| only one |\n")
    assert run([KEY_TABLES, page], tmp_path).returncode == 1
    assert page.read_text() == "| only one |\n"


def documented_effect(key):
    rows = run([KEY_TABLES], ROOT).stdout.partition("| A change to |")[2].splitlines()
    return next((row.split(" | ")[1].rstrip(" |") for row in rows if f"`{key}`" in row), "None")


def small_run(folder, **keys):
    return Job(
        folder,
        base_model=MODELS / "llama",
        datasets=[{"path": write_rows(folder / "rows.jsonl", random_rows(12, 100, 12))}],
        sequence_len=12,
        max_steps=4,
        save_steps=2,
        **keys,
    )


@pytest.fixture(scope="module", params=[{}, LORA], ids=["full", "lora"])
def stopped_run(request, tmp_path_factory):
    """A folder whose output holds only the checkpoint of step 2."""
    job = small_run(tmp_path_factory.mktemp("run"), **request.param)
    job.train(output_dir="first")
    shutil.copytree(job.folder / "first" / "checkpoint-2", job.folder / "out" / "checkpoint-2")
    return job.folder


CHANGES = {
    "zero_stage": 3,
    "tf32": True,
    "tiled_mlp": True,
    "gradient_checkpointing": True,
    "loss_watchdog_threshold": 100,
    "global_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 5,
    "optimizer": "adamw_8bit",
    "gradient_dtype": "bf16",
    "sequence_len": 11,
    "val_set_size": 2,
    "sample_packing": True,
    "shuffle_merged_datasets": False,
    "lr_scheduler": "linear",
    "cosine_min_lr_ratio": 0.1,
    "lr_scheduler_kwargs": "{num_cycles: 1}",
    "warmup_ratio": 0.5,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.1,
    "max_grad_norm": 2,
}
LORA_CHANGES = {"lora_r": 4, "lora_alpha": 8, "peft_use_rslora": True, "loraplus_lr_ratio": 2, "adapter": ""}


def test_a_resume_has_the_documented_effect(stopped_run, tmp_path):
    def resume(name, **keys):
        shutil.copytree(stopped_run / "out", tmp_path / name)
        return Job(stopped_run).launch(output_dir=tmp_path / name, **keys)

    def effect(key, value):
        result = resume(key, auto_resume_from_checkpoints=True, **{key: value})
        if result.returncode == 0:
            assert "checkpoint-2" in result.stderr
            if "keeping the checkpoint's" in result.stderr:
                return "Ignored"
            return "A warning" if "changed since the checkpoint" in result.stderr else "None"
        checkpoint = tmp_path / f"{key}-named" / "checkpoint-2"
        named = resume(f"{key}-named", resume_from_checkpoint=checkpoint, **{key: value})
        if named.returncode == 0 and "changed since the checkpoint" in named.stderr:
            return "Stops an automatic resume; otherwise a warning"
        return "Stops any resume" if result.returncode == named.returncode == 2 else named.stderr

    changes = LORA_CHANGES if "adapter" in json.loads((stopped_run / "train.cfg").read_text()) else CHANGES
    assert {key: effect(key, value) for key, value in changes.items()} == {
        key: documented_effect(key) for key in changes
    }


def test_checkpoints_spell_their_settings_as_released_ones_do(tmp_path):
    """A resume compares them as text."""
    checkpoint = small_run(tmp_path, sample_packing=True).train() / "checkpoint-2"
    described = run([Path(ZRUN).with_name("zckpt"), "inspect", checkpoint, "--json"], tmp_path)
    released = {
        "adam_beta1": "0.9",
        "adam_beta2": "0.999",
        "adam_epsilon": "1e-08",
        "bf16": "true",
        "gradient_dtype": "fp32",
        "learning_rate": "0.001",
        "lr_scheduler": "cosine",
        "max_grad_norm": "1",
        "max_steps": "4",
        "micro_batch_size": "1",
        "optimizer_state": "bf16",
        "sample_packing": "12 200 100000",
        "seed": "42",
        "shuffle_merged_datasets": "true",
        "val_set_size": "0",
        "warmup_steps": "0",
        "weight_decay": "0",
    }
    assert json.loads(described.stdout)["settings"].items() >= released.items()
