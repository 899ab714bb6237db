"""One rank of the PyTorch side of throughput.py: transformers, or PEFT, under DDP, set up for speed."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM


def main(folder: Path, rank: int) -> None:
    job = json.loads((folder / "job.json").read_text())
    ranks, rows = job["ranks"], job["rows_per_rank"]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="sdpa"
    )
    if (folder / "adapter").exists():
        model = PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    ddp = torch.nn.parallel.DistributedDataParallel(
        model.train(), gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(trained, lr=job["learning_rate"], weight_decay=0, fused=True)
    lines = (folder / "rows.jsonl").read_text().splitlines()
    batches = torch.tensor([json.loads(line)["input_ids"] for line in lines]).unflatten(0, (-1, ranks, rows))

    losses, seconds = [], []
    for batch in batches[:, rank]:
        start = time.perf_counter()
        loss = ddp(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)

    loss_sums = torch.tensor(losses)
    dist.all_reduce(loss_sums)
    if rank == 0:
        (folder / "ddp.json").write_text(
            json.dumps({"losses": (loss_sums / ranks).tolist(), "seconds": seconds})
        )
    dist.barrier()
    os._exit(0)  # Tearing down a Gloo process group sometimes deadlocks on the interpreter lock.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
