"""Trains a small transformers Llama on this file's own bytes, in a plain PyTorch loop.

    mpirun -np 2 python torch_loop.py out/loop
    torchrun --nproc-per-node 3 torch_loop.py out/loop --steps 60

The second command resumes from the first one's checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from zrun.torch import ZeroAdamW

MICRO_BATCH_SIZE = 4
SEQUENCE_LEN = 64


def batch_for(step: int, rank: int, text: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1_000_000 * step + rank)
    starts = torch.randint(len(text) - SEQUENCE_LEN, (MICRO_BATCH_SIZE, 1), generator=generator)
    return text[starts + torch.arange(SEQUENCE_LEN)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", default="out/loop", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    variables = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")  # torchrun, mpirun, srun
    local_rank = next((os.environ[name] for name in variables if name in os.environ), "0")
    device = f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list(Path(__file__).read_bytes()))
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).to(device)

    optimizer = ZeroAdamW(model, lr=3e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
    if saved := optimizer.resume(arguments.folder):
        scheduler.load_state_dict(saved.extra["scheduler"])

    for step in range(optimizer.steps + 1, arguments.steps + 1):
        tokens = batch_for(step, optimizer.rank, text).to(device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        norm = optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        scheduler.step()

        mean_loss = sum(optimizer.all_gather(loss.item())) / optimizer.world_size
        if optimizer.rank == 0:
            print(f"step {step} loss {mean_loss:.4f} gradient norm {norm:.3f}", flush=True)
        if step % 10 == 0 or step == arguments.steps:
            optimizer.save(arguments.folder, {"scheduler": scheduler.state_dict()}, keep=2)


if __name__ == "__main__":
    main()
