"""Losses, gradients and training curves against those that transformers computed."""

import shutil

import pytest
from golden import CASES, Golden
from harness import MODELS, logged

# The number of ranks in stages 0, 1, 2 and 3. Every model and every stage meets each of the three counts.
RANKS_BY_STAGE = {
    "llama": [1, 2, 5, 1],
    "llama-tied": [2, 5, 1, 2],
    "qwen2": [5, 1, 2, 5],
    "qwen3": [1, 2, 5, 1],
    "mistral": [2, 5, 1, 2],
    "olmo2": [5, 1, 2, 5],
}
# The stage and the number of ranks for the native reduction.
NATIVE_REDUCTION = {
    "llama": (2, 5),
    "llama-tied": (3, 2),
    "qwen2": (2, 5),
    "qwen3": (3, 2),
    "mistral": (2, 5),
    "olmo2": (3, 2),
}
PACKING_STAGE = {
    "llama": 1,
    "llama-tied": 2,
    "qwen2": 0,
    "qwen3": 1,
    "mistral": 3,
    "olmo2": 1,
    "llama-lora": 2,
}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_fp32_matches_in_every_stage(tmp_path, case, stage):
    Golden(tmp_path, case).check(RANKS_BY_STAGE[case][stage], zero_stage=stage)


@pytest.mark.parametrize("case", CASES)
def test_native_reduction_recomputation_and_larger_micro_batches_match(tmp_path, case):
    stage, ranks = NATIVE_REDUCTION[case]
    golden = Golden(tmp_path, case)
    golden.check(ranks, zero_stage=stage, reduction="native", gradient_checkpointing=True, micro_batch_size=4)


@pytest.mark.parametrize("instructions", ["DEFAULT", "AVX2"])
@pytest.mark.parametrize("case", CASES)
def test_bf16_is_close(tmp_path, monkeypatch, case, instructions):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
    golden = Golden(tmp_path, case)
    output = golden.job.train(bf16=True, max_steps=1, micro_batch_size=3)
    assert logged(output, "loss")[0] == pytest.approx(golden.figures["loss"], rel=2e-3)
    assert all(error < 0.07 for error in golden.gradient_errors(output))


def test_the_older_config_spelling_is_the_same_model(tmp_path):
    (tmp_path / "v4").mkdir()
    shutil.copy(MODELS / "llama" / "config.v4.json", tmp_path / "v4" / "config.json")
    shutil.copy(MODELS / "llama" / "model.safetensors", tmp_path / "v4")
    Golden(tmp_path, "llama").check(1, base_model="v4")


@pytest.mark.parametrize("ranks", [1, 5])
@pytest.mark.parametrize("case", [*CASES, "llama-lora"])
def test_packed_samples_give_the_figures_of_each_alone(tmp_path, case, ranks):
    Golden(tmp_path, case, packed=True).check_packed(ranks, zero_stage=PACKING_STAGE[case])


@pytest.mark.parametrize(
    ("ranks", "stage", "recompute"), [(1, 2, False), (5, 0, False), (5, 1, True), (5, 2, False), (5, 3, True)]
)
def test_lora_matches_in_every_stage(tmp_path, ranks, stage, recompute):
    Golden(tmp_path, "llama-lora").check(ranks, zero_stage=stage, gradient_checkpointing=recompute)


@pytest.mark.parametrize("ranks", [1, 5])
def test_lora_plus_matches_and_takes_no_weight_decay(tmp_path, ranks):
    Golden(tmp_path, "llama-lora", "training_loraplus").check(ranks, weight_decay=0.5)


def test_lora_on_a_bf16_model_is_close(tmp_path):
    golden = Golden(tmp_path, "llama-lora")
    output = golden.job.train(bf16=True, max_steps=1, micro_batch_size=3)
    assert logged(output, "loss")[0] == pytest.approx(golden.figures["loss"], rel=2e-3)
    assert all(error < 0.07 for error in golden.gradient_errors(output))
