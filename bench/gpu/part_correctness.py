"""One rank's results, on a random model of Qwen2.5-0.5B's shape."""

import json
from pathlib import Path
from typing import Any

import random_inputs
from item import Item, require
from zrun_job import ZRUN, Job, Process, require_same_bits

LEARNING_RATE = 1e-5
LORA = {"rank": 16, "alpha": 32}
# Relative, against transformers in fp32.
FP32_TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3}
BF16_TOLERANCES = {"loss": 3e-3, "grad_norm": 3e-2}


def architecture(item: Item) -> random_inputs.Architecture:
    return random_inputs.TINY_QWEN if item.rehearses else random_inputs.QWEN_0_5B


def sequence_len(item: Item) -> int:
    return 12 if item.rehearses else 1024


def rows(item: Item) -> list[list[int]]:
    return random_inputs.random_rows(6, architecture(item).vocab_size, 2, sequence_len(item))


def model_folder(item: Item) -> Path:
    return item.shared("model", lambda folder: random_inputs.write_model(folder, architecture(item)))


def job(item: Item, name: str | Path, **changes: Any) -> Job:
    """Every step trains on all samples, so the loss must fall."""
    config = {
        "base_model": model_folder(item),
        "datasets": random_inputs.write_rows(rows(item)),
        "sequence_len": sequence_len(item),
        "micro_batch_size": 2,
        "global_batch_size": len(rows(item)),
        "max_steps": 3,
        "learning_rate": LEARNING_RATE,
    }
    return Job(name, **config | changes)


def reference(item: Item, adapter: Path | None = None) -> Any:
    def compute() -> Any:
        import torch_baseline  # Only here, because importing PyTorch takes seconds.

        model = torch_baseline.load_model(model_folder(item), item.torch_device)
        if adapter:
            torch_baseline.add_lora(model, architecture(item).linear_layers(), **LORA)
            torch_baseline.load_adapter(model, adapter)
        return torch_baseline.reference_steps(model, rows(item), 2, LEARNING_RATE)

    return item.shared_json("lora-reference" if adapter else "reference", compute)


def compare(item: Item, run: Job, want: Any, tolerances: dict[str, float]) -> None:
    for key, tolerance in tolerances.items():
        got = run.logged(key)
        item.require_close(f"{run.output.name}_{key}", got, want[key][: len(got)], tolerance)


def compare_both_types(item: Item, want: Any, **changes: Any) -> None:
    """fp32 takes a second step, which checks the update. Rounding would hide it in bf16."""
    compare(item, job(item, "bf16", max_steps=1, **changes).train(), want, BF16_TOLERANCES)
    compare(item, job(item, "fp32", max_steps=2, bf16=False, **changes).train(), want, FP32_TOLERANCES)


def baseline(item: Item) -> tuple[Path, dict[str, Any]]:
    """The checkpoint of step 2 of a run with the default settings, and that run's fingerprint."""

    def train(folder: Path) -> None:
        run = job(item, folder / "baseline", save_strategy="steps", save_steps=2).train()
        (folder / "fingerprint.json").write_text(json.dumps(run.fingerprint()))

    folder = item.shared("baseline", train)
    return folder / "baseline" / "checkpoint-2", json.loads((folder / "fingerprint.json").read_text())


def doctor(item: Item) -> None:
    process = Process([ZRUN, "doctor", *(["--quick"] if item.rehearses else [])])
    try:
        process.succeed()
    finally:
        item.record(output=process.lines)


def transformers(item: Item) -> None:
    compare_both_types(item, reference(item))


def same_bits(item: Item) -> None:
    want = baseline(item)[1]
    item.record(**want)
    require(want["loss"][-1] < want["loss"][0], f"the loss does not fall: {want['loss']}")
    require_same_bits(job(item, "again").train().fingerprint(), want)


def resume(item: Item) -> None:
    checkpoint, want = baseline(item)
    resumed = job(item, "resumed", resume_from_checkpoint=checkpoint, zero_stage=3).train()
    require_same_bits(resumed.fingerprint(), want)


def lora(item: Item) -> None:
    adapter = random_inputs.write_adapter(Path("adapter"), architecture(item), **LORA)
    compare_both_types(item, reference(item, adapter), adapter="lora", lora_model_dir=adapter)


def qlora(item: Item) -> None:
    """The merge of a new adapter is the dequantized base, on which a plain LoRA must give the same bits."""
    keys: dict[str, Any] = {"lora_r": LORA["rank"], "lora_alpha": LORA["alpha"], "lora_target_linear": True}
    keys |= {"neftune_noise_alpha": 5, "lora_modules_to_save": ["norm"], "max_steps": 2}
    untrained = job(item, "untrained", adapter="qlora", **keys | {"learning_rate": 0, "max_steps": 1}).train()
    Process(untrained.command("merge")).succeed()
    want = job(item, "dequantized", adapter="lora", base_model=untrained.output / "merged", **keys).train()
    for name, offloads in (("resident", False), ("streamed", True)):
        got = job(item, name, adapter="qlora", layer_offloading=offloads, **keys).train()
        for key in ("loss", "grad_norm"):
            item.require_close(f"{name}_{key}", got.logged(key), want.logged(key), 0)


def packing(item: Item) -> None:
    """One pack holds all samples, so the step matches the reference unless samples attend to each other."""
    compare_both_types(item, reference(item), sample_packing=True, micro_batch_size=len(rows(item)))


def offload(item: Item) -> None:
    """It saves a checkpoint too, which reads the state from the host's memory."""
    keys = {"offload_optimizer": True, "gradient_checkpointing": True, "activation_offloading": True}
    offloaded = job(item, "offloaded", save_strategy="steps", save_steps=3, **keys).train()
    require_same_bits(offloaded.fingerprint(), baseline(item)[1])


def int8(item: Item) -> None:
    """Compares how far the loss has fallen, which a broken update would get wrong."""
    got = job(item, "int8", optimizer_state="int8", gradient_dtype="bf16").train().logged("loss")
    want = baseline(item)[1]["loss"]
    item.require_close("fall_of_loss", [got[0] - got[-1]], [want[0] - want[-1]], 0.2)


def fp32_state(item: Item) -> None:
    want = job(item, "masters", optimizer_state="fp32").train().fingerprint()
    item.record(**want)
    require(want["loss"][-1] < want["loss"][0], f"the loss does not fall: {want['loss']}")
    offloaded = job(item, "offloaded", optimizer_state="fp32", offload_optimizer=True).train()
    require_same_bits(offloaded.fingerprint(), want)


def memory(item: Item) -> None:
    """A micro-batch that nearly fills the GPU must train, and take no more than the plan and its margin."""
    size = 2
    if not item.rehearses:
        one, two = (job(item, "sized", micro_batch_size=count).plan() for count in (4, 5))
        room = one["available_bytes"] - 4 * 2**30  # The margin, and as much for CUDA itself.
        size = max(4 + (room - one["peak_bytes"]) // (two["peak_bytes"] - one["peak_bytes"]), 1)
    length, vocab_size = sequence_len(item), architecture(item).vocab_size
    full_rows = random_inputs.random_rows(size, vocab_size, length, length)
    datasets = random_inputs.write_rows(full_rows, Path("full-rows.jsonl"))
    probed = job(item, "probed", global_batch_size=size, datasets=datasets)
    Process(probed.command("probe", f"--sizes={size}")).succeed()
    [result] = json.loads((probed.output / "batch_probe.json").read_text())["sizes"]
    require(result["fits"], f"micro_batch_size {size} does not fit: {result.get('reason')}")
    planned, measured = result["planned_bytes"] / 2**30, result["peak_bytes"] / 2**30
    item.record(micro_batch_size=size, planned_gib=planned, measured_gib=measured)
    require(0 <= measured - planned <= 2, f"{measured:.2f} GiB were in use, and {planned:.2f} planned")
