"""Passes shards above 4 GiB from DeepSpeed through zckpt and back, and measures zckpt."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from deepspeed_peer import on_ranks, start_engine, train_step
from upload_runs import measure

MEMORY_TARGET_BYTES = 512e6
SHARD = "global_step1/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
MODEL_FILE = "global_step1/mp_rank_00_model_states.pt"
TOKENS = [[[1, 2, 3, 4]]]


def zckpt(*words: object) -> bool:
    cost = measure(["zckpt", *map(str, words)], dict(os.environ))
    if cost.status != 0:
        raise SystemExit(f"zckpt exited with status {cost.status}:\n{cost.output}")
    peak_mb = cost.peak_bytes / 1e6
    print(f"  zckpt {words[0]}: {cost.wall_s:.1f} s, {cost.cpu_s:.1f} CPU seconds, peak {peak_mb:.0f} MB")
    return cost.peak_bytes <= MEMORY_TARGET_BYTES


def flat_tensors(folder: Path) -> list[Any]:
    zero = torch.load(folder / SHARD, mmap=True, weights_only=False)["optimizer_state_dict"]
    states = zero["base_optimizer_state"]["state"].values()
    moments = [state[kind] for state in states for kind in ("exp_avg", "exp_avg_sq")]
    return [*zero["single_partition_of_fp32_groups"], *moments]


def passes_through(saved: Path, exported: Path) -> bool:
    print(f"  shard: {(saved / SHARD).stat().st_size / 2**30:.2f} GiB")
    results = [zckpt("verify", saved), zckpt("export", saved, exported, "--format", "deepspeed")]
    results.append(zckpt("verify", exported))
    same = all(torch.equal(a, b) for a, b in zip(flat_tensors(saved), flat_tensors(exported), strict=True))
    print(f"  torch.load finds {'the same' if same else 'DIFFERENT'} weights and moments in the export")
    return same and all(results)


def start_llama(folder: Path) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=5,
        num_attention_heads=16,
        vocab_size=32000,
    )
    config.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return start_engine(model, {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}})


def large_shard(scratch: Path) -> bool:
    print("A Llama of 400M parameters that DeepSpeed trains on one rank")
    saved, exported = scratch / "saved", scratch / "exported"

    def save(_rank: int) -> list[float]:
        engine = start_llama(saved)
        train_step(engine, TOKENS)
        engine.save_checkpoint(saved)
        return [train_step(engine, TOKENS) for _ in range(2)]

    def resume(_rank: int) -> list[float]:
        engine = start_llama(scratch)
        engine.load_checkpoint(exported)
        return [train_step(engine, TOKENS) for _ in range(2)]

    expected = on_ranks(1, save)[0]
    passed = passes_through(saved, exported)
    resumed = on_ranks(1, resume)[0]
    print(f"  the next losses: {expected} without a restart, {resumed} from the export")
    return passed and resumed == expected


def large_storage(scratch: Path) -> bool:
    """An engine would need over 30 GB for this, so torch.save writes the files without one."""
    print("One flat group of 1.1B parameters, so that a single storage exceeds 4 GiB")
    saved = scratch / "saved"
    (saved / SHARD).parent.mkdir(parents=True)
    transformers.LlamaConfig().save_pretrained(saved)
    shape = torch.Size([1100, 1_000_000])
    values = torch.empty(shape.numel() + 2).uniform_()
    weights, exp_avg, exp_avg_sq = (values[start : start + shape.numel()] for start in range(3))
    adam = {
        "state": {0: {"step": 1, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}},
        "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}],
    }
    zero = {"zero_stage": 2, "partition_count": [1], "base_optimizer_state": adam}
    torch.save({"optimizer_state_dict": zero | {"single_partition_of_fp32_groups": [weights]}}, saved / SHARD)
    torch.save({"param_shapes": [{"w": shape}], "global_steps": 1, "skipped_steps": 0}, saved / MODEL_FILE)
    del values, weights, exp_avg, exp_avg_sq, adam, zero
    return passes_through(saved, scratch / "exported")


def main() -> int:
    argparse.ArgumentParser(
        prog="./dev bench deepspeed",
        description=__doc__,
        epilog="It needs 16 GB of memory, and 20 GB in TMPDIR.",
    ).parse_args()
    results = []
    for trial in (large_shard, large_storage):
        with tempfile.TemporaryDirectory() as scratch:
            results.append(trial(Path(scratch)))
    print("met" if all(results) else "MISSED")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
