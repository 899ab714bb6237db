"""The method of bench/counts.py, on a model so small that the right counts are plain."""

import math

import counts
import pytest
import random_inputs
from training_cases import TrainingCase

MODEL = random_inputs.Architecture("llama", 4096, 256, 512, 2, 2, 1, 128, False)
TOKENS = 256


def test_each_byte_of_a_pass_over_memory_is_counted_once() -> None:
    step = counts.count_step(TrainingCase("small", MODEL, 2, TOKENS // 2, 3))
    passes, layer_passes = step["passes"], 3 * MODEL.num_hidden_layers
    assert passes["SwiGlu"] == {"launches": layer_passes, "bytes": layer_passes * TOKENS * 512 * 6}
    assert passes["SwiGluBackward"]["bytes"] == 2 * passes["SwiGlu"]["bytes"]
    assert passes["CrossEntropy"]["bytes"] == pytest.approx(3 * (TOKENS - 2) * 4096 * 4, rel=0.01)
    # These two write where they have just read. Rope also reads a row of its table for each token.
    assert passes["Rope"]["bytes"] == pytest.approx(2 * layer_passes * TOKENS * (384 * 4 + 512), rel=0.05)
    parameters = sum(map(math.prod, MODEL.tensors().values()))
    assert step["update"]["AdamW"]["bytes"] == 16 * parameters
    assert passes["Attention"] == {"launches": layer_passes, "bytes": 0}


def test_a_causal_grid_has_the_work_of_a_triangle() -> None:
    launches = counts.tensor_core_launches(512, 1, 1, 128)
    [queries] = [launch for launch in launches if launch.name() == "differentiate_queries"]
    # A warp's 16 queries meet 64 keys in three matmuls, in fragments of 16 x 8 x 16.
    tile = 3 * (64 // 8) * (128 // 16)
    assert sorted(queries.multiplies_by_block) == [tile * tiles for tiles in range(1, 9)]
    assert queries.blocks_on_an_h100() % counts.H100_SMS == 0


def test_a_long_block_that_starts_late_leaves_the_other_slots_idle() -> None:
    assert counts.fill([2, 1, 1], 2) == 1
    assert counts.fill([1, 1, 2], 2) == 2 / 3
