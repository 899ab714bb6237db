"""LoRA and packing as a run sees them: its bits, its checkpoints, its memory and its refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import MODELS, ROOT, ZRUN, Job, logged, random_rows, read_tensors, run, write_rows

ZCKPT = Path(ZRUN).with_name("zckpt")
FROZEN = ROOT / "test" / "fixtures" / "checkpoint-v1-lora"
ADAPTER = "adapter_model.safetensors"
ROWS = random_rows(45, 101, 24)
LORA = {"adapter": "lora", "lora_r": 3, "lora_alpha": 5, "lora_target_linear": True}


def make_job(folder, **config):
    rows = write_rows(folder / "rows.jsonl", ROWS)
    base = {"base_model": MODELS / "llama-tied", "datasets": [{"path": rows}], "sequence_len": 24}
    return Job(folder, **base | {"global_batch_size": 7, "overwrite_output_dir": True} | config)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    job = make_job(
        tmp_path_factory.mktemp("tuned"),
        **LORA,
        lora_dropout=0.2,
        sample_packing=True,
        sample_packing_group_size=10,
        val_set_size=3,
        num_epochs=3,
    )
    return job, job.train(output_dir="reference")


def result_of(output):
    return (output / ADAPTER).read_bytes(), logged(output, "loss"), logged(output, "eval_loss")


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (5, {"zero_stage": 3, "gradient_checkpointing": True}),
        (2, {"threads": 2, "offload_optimizer": True, "activation_offloading": True}),
    ],
)
def test_the_bits_do_not_depend_on_the_cluster(tuned, ranks, options):
    job, reference = tuned
    assert result_of(job.train(ranks, **options)) == result_of(reference)


def test_a_resume_on_other_ranks_has_the_same_bits(tuned):
    job, reference = tuned
    first = min(reference.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    assert result_of(job.train(3, zero_stage=3, resume_from_checkpoint=first)) == result_of(reference)


def test_dropout_acts_in_training_only(tuned):
    job, reference = tuned
    plain = job.train(lora_dropout=0)
    assert logged(plain, "loss")[-1] != logged(reference, "loss")[-1]
    again = {"lora_model_dir": reference, "max_steps": 1, "learning_rate": 0}
    assert (
        logged(job.train(lora_dropout=0.9, **again), "eval_loss") == logged(reference, "eval_loss")[-1:] * 2
    )


def test_results_hold_the_adapter_alone_in_fp32(tuned):
    job, reference = tuned
    last = reference / f"checkpoint-{len(logged(reference, 'loss'))}"
    for folder in (reference, last):
        assert not {"config.json", "model.safetensors"} & {path.name for path in folder.iterdir()}
        assert b"BF16" not in (folder / ADAPTER).read_bytes()[:4096]
    assert "library_name: peft" in (reference / "README.md").read_text()
    assert run([ZCKPT, "verify", last], job.folder).returncode == 0
    assert run([ZCKPT, "export", last, "hf", "--format", "hf"], job.folder).returncode == 0
    for name in (ADAPTER, "adapter_config.json"):
        assert (job.folder / "hf" / name).read_bytes() == (reference / name).read_bytes()
    refusal = run([ZCKPT, "export", last, "ds", "--format", "deepspeed"], job.folder)
    assert (refusal.returncode, "LoRA adapter" in refusal.stderr) == (2, True)


def test_a_new_adapter_starts_as_in_peft(tmp_path):
    job = make_job(tmp_path, **LORA | {"lora_r": 32}, max_steps=1, learning_rate=0)
    adapter = read_tensors(job.train(2) / ADAPTER)
    assert not any(values.any() for name, values in adapter.items() if "lora_B" in name)
    firsts = [values * values.shape[1] ** 0.5 for name, values in adapter.items() if "lora_A" in name]
    assert len({values.tobytes() for values in firsts}) == 21
    quantiles = np.quantile(np.concatenate([values.ravel() for values in firsts]), [0, 0.25, 0.5, 1])
    assert quantiles == pytest.approx([-1, -0.5, 0, 1], abs=0.02)


def test_frozen_weights_have_no_state_and_are_sharded_in_stage_3(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_attention_heads": 32} | sizes)
    )
    job = make_job(tmp_path, **LORA | {"lora_r": 16}, base_model=".")
    whole, sharded = (
        json.loads(job.launch(1, "plan", "--json", ranks=8, zero_stage=stage).stdout) for stage in (0, 3)
    )
    model, adapter = whole["parameters"], whole["trained_parameters"]
    assert (model, adapter) == (6738415616, 39976960)
    for plan, share in ((whole, 1), (sharded, 8)):
        got = [plan["memory"][0][f"{use}_bytes"] * share for use in ("weights", "gradients", "state")]
        assert got == pytest.approx([2 * model + 4 * adapter, 4 * adapter, 8 * adapter], rel=0.03)
        assert plan["checkpoint_bytes"] == pytest.approx(12 * adapter, rel=0.01)


def count_packs(lengths, capacity, most):
    packs = []
    for length in lengths:
        pack = next((pack for pack in packs if sum(pack) + length <= capacity and len(pack) < most), None)
        packs.append([length]) if pack is None else pack.append(length)
    return len(packs)


@pytest.mark.parametrize(("size", "most"), [(1, 200), (2, 3)])
def test_steps_follow_from_the_real_packing(tmp_path, size, most):
    job = make_job(tmp_path, sample_packing=True, sample_packing_bin_size=most, micro_batch_size=size)
    output = job.train(shuffle_merged_datasets=False, global_batch_size=size)
    assert len(logged(output, "loss")) == count_packs(
        [len(row["input_ids"]) for row in ROWS], 24 * size, most
    )


def test_packed_epochs_train_every_sample_once_and_end_in_a_checkpoint(tmp_path):
    job = make_job(tmp_path, sample_packing=True, sample_packing_group_size=7, global_batch_size=1)
    output = job.train(num_epochs=4, learning_rate=0)
    ends = [step for step, epoch in enumerate(logged(output, "epoch"), 1) if epoch.is_integer()]
    assert len(set(np.diff([0, *ends]))) > 1
    tokens = sum(len(row["input_ids"]) for row in ROWS)
    assert [logged(output, "tokens/total")[step - 1] for step in ends] == [tokens * n for n in (1, 2, 3, 4)]
    assert {path.name for path in output.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in ends}


def test_the_probe_packs_for_each_size(tuned):
    job = tuned[0]
    assert job.launch(1, "probe", sizes="1,2", output_dir="probe").returncode == 0
    sizes = json.loads((job.folder / "probe" / "capacity.json").read_text())["sizes"]
    assert [size["updates"][-1]["tensors_with_nonzero_gradient"] for size in sizes] == [42, 42]


def test_save_only_model_leaves_checkpoints_that_load_but_do_not_resume(tmp_path):
    job = make_job(tmp_path, save_only_model=True, max_steps=2, saves_per_epoch=2)
    output = job.train(2)
    assert not list(output.glob("*/*optim_states*"))
    assert (output / "checkpoint-2/model.safetensors").read_bytes() == (
        output / "model.safetensors"
    ).read_bytes()
    assert run([ZCKPT, "verify", output / "checkpoint-1"], tmp_path).returncode == 0
    assert run([ZCKPT, "diff", output / "checkpoint-1", output / "checkpoint-1"], tmp_path).returncode == 0
    result = job.launch(resume_from_checkpoint=output / "checkpoint-1", output_dir="other")
    assert (result.returncode, "saved with save_only_model" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_target_modules": "[q_proj, query]"}, 'cannot adapt "query"'),
        ({"lora_target_linear": False}, "needs lora_target_linear"),
        ({"adapter": "llama-adapter"}, "'llama-adapter' is not supported"),
        ({"reinit_weights": True}, "cannot be combined with reinit_weights"),
        (
            {
                "lora_model_dir": MODELS / "llama-lora",
                "lora_r": "",
                "lora_alpha": "",
                "lora_target_linear": "",
            },
            "set base_model to the model that it was trained on",
        ),
        ({"lora_model_dir": "reference", "output_dir": "reference"}, "holds lora_model_dir"),
        ({"base_model": "reference"}, "is a LoRA adapter"),
        ({"lora_r": 4, "resume_from_checkpoint": FROZEN / "checkpoint"}, "lora_r and the adapter's modules"),
    ],
)
def test_a_wrong_adapter_is_refused(tuned, options, message):
    result = tuned[0].launch(**options)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_released_checkpoint_of_an_adapter_goes_on_as_its_run_did(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    start = {"base_model": MODELS / "qwen2", "resume_from_checkpoint": "checkpoint"}
    result = Job(tmp_path).launch(**start)
    assert (result.returncode, "warning" in result.stderr) == (0, False)
    assert logged(tmp_path / "out", "loss") == pytest.approx(
        json.loads((FROZEN / "expected.json").read_text()), rel=1e-4
    )

    other = shutil.copytree(MODELS / "qwen2", tmp_path / "other")
    weights = (other / "model.safetensors").read_bytes()
    (other / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    result = Job(tmp_path).launch(**start | {"base_model": other, "output_dir": "again"})
    assert (result.returncode, "differs in base_model's weights" in result.stderr) == (2, True)
    for model, is_other in ((MODELS / "qwen2", False), (other, True)):
        result = Job(tmp_path).launch(
            1, "merge", base_model=model, lora_model_dir="checkpoint", overwrite_output_dir=True
        )
        assert (result.returncode, "trained on other weights" in result.stderr) == (2 * is_other, is_other)
    assert "merged is from an earlier run" in Job(tmp_path).launch(**start, overwrite_output_dir=True).stderr
