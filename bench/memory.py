"""Measures resident memory against the plan and its targets, and how int8 state affects the loss."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from interleave import Program
from workloads import SMOLLM2

GIB = 1 << 30
ROOT = Path(__file__).resolve().parents[1]
SMOLLM2_135M = {"model_type": "llama"} | asdict(SMOLLM2)
OLMO_2_1B = {
    "model_type": "olmo2",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "tie_word_embeddings": False,
}


def write_job(folder: Path, model: dict[str, Any], sequence_len: int, **keys: object) -> None:
    (folder / "config.json").write_text(json.dumps(model))
    generator = random.Random(0)
    rows = [generator.choices(range(model["vocab_size"]), k=sequence_len) for _ in range(20)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    config = {
        "base_model": ".",
        "reinit_weights": True,
        "datasets": [{"path": "rows.jsonl"}],
        "sequence_len": sequence_len,
        "device": "cpu",
        "learning_rate": 1e-5,
        "lr_scheduler": "constant",
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": "out",
        "overwrite_output_dir": True,
    }
    (folder / "train.cfg").write_text(json.dumps(config | keys))


def resident_bytes(folder: Path, ranks: int, *flags: str) -> int:
    """The peak of the largest rank, with its share of the memory that the ranks share."""
    launcher = ["mpirun", "-np", str(ranks)] if ranks > 1 else []
    program = Program([*launcher, "zrun", "train.cfg", "--logging_steps=1", *flags], folder)
    program.run(last_step=1)
    program.finish()
    return program.peak_bytes


def planned(folder: Path, ranks: int, *flags: str) -> dict[str, Any]:
    command = ["zrun", "plan", "train.cfg", "--json", f"--ranks={ranks}", *flags]
    return dict(json.loads(subprocess.check_output(command, cwd=folder)))


def history(folder: Path) -> list[dict[str, float]]:
    return list(json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"])


def report(line: str, met: bool) -> bool:
    print(f"{line}{'' if met else '  MISSED'}", flush=True)
    return met


def follows_plan(folder: Path, name: str, ranks: int, flags: list[str]) -> bool:
    plan, resident = planned(folder, ranks, *flags)["peak_bytes"], resident_bytes(folder, ranks, *flags)
    gap = abs(plan / resident - 1)
    line = f"{name}, {ranks} ranks {flags}: planned {plan / GIB:.3f} GiB, resident {resident / GIB:.3f}"
    return report(f"{line}, {gap:.1%} apart", gap <= 0.05)


def plan_accuracy(folder: Path) -> bool:
    write_job(folder, SMOLLM2_135M, 512)
    runs = [
        (1, []),
        (2, []),
        (2, ["--zero_stage=3"]),
        (1, ["--bf16=false", "--gradient_checkpointing=true"]),
    ]
    results = [follows_plan(folder, "135M", ranks, flags) for ranks, flags in runs]
    return all(results)


def long_sequences(folder: Path) -> bool:
    """A sliding window shortens the run, and has no effect on memory."""
    model = SMOLLM2_135M | {"model_type": "mistral", "sliding_window": 256, "max_position_embeddings": 16384}
    write_job(folder, model, 16384, gradient_checkpointing=True, max_steps=1)
    results = [
        follows_plan(folder, "135M at 16,384 tokens", 1, flags) for flags in ([], ["--tiled_mlp=true"])
    ]
    return all(results)


def scaling(folder: Path) -> bool:
    """Fits a + b / ranks to the peaks. Sequences are short, so that activations hardly count."""
    write_job(folder, SMOLLM2_135M, 16, global_batch_size=5, threads=1)
    parameters = planned(folder, 1)["parameters"]
    results = []
    sharded_bytes = 10  # In stage 2, the ranks of a host share one copy of the weights.
    for stage in (2, 3):
        peaks = [resident_bytes(folder, ranks, f"--zero_stage={stage}") for ranks in range(1, 6)]
        slope, _ = statistics.linear_regression([1 / ranks for ranks in range(1, 6)], peaks)
        line = f"stage {stage}, 1 to 5 ranks: {[round(peak / GIB, 3) for peak in peaks]} GiB; "
        line += f"{slope / parameters:.2f} bytes a parameter fall as 1/N, of {sharded_bytes}"
        results.append(report(line, abs(slope / parameters / sharded_bytes - 1) <= 0.05))
    return all(results)


def olmo(folder: Path) -> bool:
    write_job(
        folder,
        OLMO_2_1B,
        816,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_dtype="bf16",
    )
    results = []
    for state, target in [("bf16", 12.5), ("int8", 10.0)]:
        flag = f"--optimizer_state={state}"
        plan, resident = planned(folder, 1, flag), resident_bytes(folder, 1, flag) / GIB
        updates = history(folder)[-1]["step"] - history(folder)[-1]["skipped_steps"]
        line = f"{plan['parameters']:,} parameters, {state} state, {updates} updates: "
        line += f"planned {plan['peak_bytes'] / GIB:.2f} GiB, resident {resident:.2f}, target {target}"
        results.append(report(line, resident <= target and updates == 2))
    return all(results)


def int8_loss(folder: Path, text: Path) -> bool:
    keys = {
        "base_model": str(ROOT / "examples" / "tiny-llama"),
        "datasets": [{"path": str(text), "type": "completion"}],
    }
    steps = {"micro_batch_size": 2, "global_batch_size": 8, "max_steps": 600, "val_set_size": 0.02}
    write_job(folder, SMOLLM2_135M, 128, **keys, **steps, learning_rate=2e-3, lr_scheduler="cosine")
    results = []
    for seed in (42, 1):
        losses = []
        for state, gradients in [("fp32", "fp32"), ("int8", "fp32"), ("int8", "bf16")]:
            resident_bytes(
                folder, 1, f"--seed={seed}", f"--optimizer_state={state}", f"--gradient_dtype={gradients}"
            )
            losses.append(history(folder)[-1]["eval_loss"])
        line = "seed {}: loss {:.3f} with fp32 state, {:.3f} with int8, {:.3f} with bf16 gradients too"
        results.append(
            report(line.format(seed, *losses), all(abs(loss / losses[0] - 1) <= 0.02 for loss in losses))
        )
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench memory", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        choices=["plan", "long", "scaling", "olmo", "loss"],
        help="default all; olmo needs 13 GiB",
    )
    parser.add_argument("--text", type=Path, help="a megabyte or so of text, for the loss")
    arguments = parser.parse_args()
    parts: dict[str, Callable[[Path], bool]] = {
        "plan": plan_accuracy,
        "long": long_sequences,
        "scaling": scaling,
        "olmo": olmo,
    }
    if arguments.text:
        parts["loss"] = lambda folder: int8_loss(folder, arguments.text.resolve())
    elif "loss" in arguments.parts:
        parser.error("loss needs --text")
    with tempfile.TemporaryDirectory() as folder:
        results = [parts[name](Path(folder)) for name in arguments.parts or parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
