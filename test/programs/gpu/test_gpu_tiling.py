"""Tiles, joined matmuls and stacked adapters on emulated GPUs, with flash attention and bf16 logits."""

import pytest
from harness import Job, logged, random_rows, read_state, relative_error, write_model_config, write_rows

QLORA = {"adapter": "qlora", "lora_r": 8, "lora_alpha": 8, "lora_target_linear": True}


@pytest.mark.parametrize("keys", [{}, QLORA, QLORA | {"lora_dropout": 0.3}], ids=["full", "qlora", "dropout"])
def test_tiles_agree_and_have_the_same_bits_on_three_gpus(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("EMULATED_GPUS", "3")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # At these sizes, even biases and quantized weights lie back to back.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 104}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "attention_bias": True}
    job = Job(
        tmp_path,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(16, 104, 12))}],
        sequence_len=12,
        micro_batch_size=2,
        global_batch_size=8,
        max_steps=2,
        optimizer_state="fp32",
        adam_epsilon=0.1,  # Otherwise B takes the signs of its first gradient, which rounding can flip.
    )
    config = write_model_config(tmp_path / "config", **sizes, **heads)
    base = job.train(base_model=config, reinit_weights=True, device="cpu", output_dir="base")

    def train(name, ranks=1, **overrides):
        output = job.train(ranks, base_model=base, output_dir=name, **{"device": "cuda"} | keys | overrides)
        state = read_state(output / "checkpoint-2")
        return logged(output, "loss"), {name: values for name, values in state.items() if "exp_avg." in name}

    tiles = {"tiled_mlp": True, "tiled_mlp_num_shards": 2}
    losses, moments = train("tiled", **tiles)
    for want_losses, want in (train("untiled"), train("cpu", device="cpu")):
        assert losses == pytest.approx(want_losses, rel=1e-3)
        assert max(relative_error(got, want[name]) for name, got in moments.items()) < 0.05

    monkeypatch.setenv("EMULATED_ORDER", "last-stream")
    spread_losses, spread = train("spread", 3, zero_stage=3, gradient_checkpointing="offload", **tiles)
    assert spread_losses == losses
    assert all(spread[name].tobytes() == values.tobytes() for name, values in moments.items())
