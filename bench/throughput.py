"""Trains one model on the same tokens with zrun and with PyTorch DDP, and compares their speed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

LOSS_TOLERANCE = 1e-4
RANKS = 2
ROWS_PER_RANK = 2
ROW_TOKENS = 256
STEP_TOKENS = RANKS * ROWS_PER_RANK * ROW_TOKENS
WARMUP_STEPS = 3
LEARNING_RATE = 1e-4
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# MKL gives AMD processors no AVX-512, so this is the like-for-like comparison there.
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


@dataclass
class Workload:
    sizes: tuple[int, ...]
    tied: bool
    lora_rank: int
    steps: int
    target_ratio: float


FULL = Workload((8192, 384, 1024, 6, 6, 2), tied=False, lora_rank=0, steps=20, target_ratio=1.15)
# The shape of SmolLM2-135M.
LORA = Workload((49152, 576, 1536, 30, 9, 3), tied=True, lora_rank=32, steps=4, target_ratio=1.3)


@dataclass
class Run:
    losses: list[float]
    seconds: list[float]

    def tokens_per_second(self) -> float:
        return STEP_TOKENS / statistics.mean(self.seconds[WARMUP_STEPS:])


def prepare(folder: Path, work: Workload, steps: int) -> None:
    torch.manual_seed(0)
    logging.disable_progress_bar()
    shape = dict(zip(SIZES, work.sizes, strict=True))
    model = LlamaForCausalLM(LlamaConfig(**shape, tie_word_embeddings=work.tied))
    model.save_pretrained(folder / "model")
    if work.lora_rank:
        lora = LoraConfig(r=work.lora_rank, lora_alpha=2 * work.lora_rank, target_modules="all-linear")
        get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
    rows = torch.randint(shape["vocab_size"], (steps * RANKS * ROWS_PER_RANK, ROW_TOKENS)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    job = {"ranks": RANKS, "rows_per_rank": ROWS_PER_RANK, "learning_rate": LEARNING_RATE}
    (folder / "job.json").write_text(json.dumps(job))
    config = {
        "base_model": "model",
        "datasets": [{"path": "rows.jsonl"}],
        "shuffle_merged_datasets": False,
        "bf16": False,
        "threads": 1,
        "sequence_len": ROW_TOKENS,
        "micro_batch_size": ROWS_PER_RANK,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": "out",
        "overwrite_output_dir": True,
    }
    adapter = {"adapter": "lora", "lora_model_dir": "adapter"} if work.lora_rank else {}
    (folder / "train.cfg").write_text(json.dumps(config | adapter))


def run_zrun(folder: Path, stage: int) -> Run:
    command = ["mpirun", "-np", str(RANKS), "zrun", "train.cfg", f"--zero_stage={stage}"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    log = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    seconds = [STEP_TOKENS / RANKS / entry["tokens/train_per_sec_per_gpu"] for entry in log]
    return Run([entry["loss"] for entry in log], seconds)


def run_ddp(folder: Path) -> Run:
    (folder / "rendezvous").unlink(missing_ok=True)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    peer = [sys.executable, str(Path(__file__).with_name("ddp_peer.py")), str(folder)]
    ranks = [subprocess.Popen([*peer, str(rank)], env=environment) for rank in range(RANKS)]
    if any([rank.wait() for rank in ranks]):  # noqa: C419 (waits for all)
        sys.exit("the DDP run failed")
    return Run(**json.loads((folder / "ddp.json").read_text()))


def largest_loss_gap(run: Run, reference: Run) -> float:
    return max(abs(got / want - 1) for got, want in zip(run.losses, reference.losses, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench train", description=__doc__)
    parser.add_argument("--steps", type=int, help="timed steps in each run")
    parser.add_argument("--lora", action="store_true", help="train an adapter, beside PEFT")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side, taken in turn")
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3], choices=range(4))
    parser.add_argument("--avx2", action="store_true", help="limit both sides to AVX2")
    arguments = parser.parse_args()
    work = LORA if arguments.lora else FULL
    os.environ.update(ONE_THREAD | (AVX2_ONLY if arguments.avx2 else {}))

    runs: dict[str, list[Run]] = {}
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), work, WARMUP_STEPS + (arguments.steps or work.steps))
        for repeat in range(arguments.repeats):
            print(f"run {repeat + 1} of {arguments.repeats}", file=sys.stderr)
            runs.setdefault("PyTorch DDP", []).append(run_ddp(Path(name)))
            for stage in arguments.stages:
                runs.setdefault(f"zrun stage {stage}", []).append(run_zrun(Path(name), stage))

    reference = runs["PyTorch DDP"]
    baseline = statistics.median(run.tokens_per_second() for run in reference)
    passed = True
    print(f"{'':14}{'tokens/s':>9}{'range':>16}{'vs DDP':>8}{'loss gap':>10}")
    for label, side in runs.items():
        rates = [run.tokens_per_second() for run in side]
        ratio = statistics.median(rates) / baseline
        gap = max(largest_loss_gap(run, reference[0]) for run in side)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{label:14}{statistics.median(rates):9,.0f}{spread:>16}{ratio:8.2f}{gap:10.0e}")
        passed &= gap <= LOSS_TOLERANCE and (side is reference or ratio >= work.target_ratio)
    target = f"{work.target_ratio} times DDP{' with PEFT' if work.lora_rank else ''}"
    print(f"{'met' if passed else 'MISSED'}: {target}, with losses within {LOSS_TOLERANCE}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
