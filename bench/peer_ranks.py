"""Trains a workload's folder with transformers, or PEFT, under DDP, FSDP2 or DeepSpeed."""

import contextlib
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed_peer import on_ranks

# isort: split
import deepspeed
import torch
from peft import PeftModel
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from workloads import LEARNING_RATE, RANKS

# Trains on a rank's micro-batches, updates, and returns their mean loss.
Step = Callable[[Any], float]


def fused_adamw(model: Any) -> Any:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, lr=LEARNING_RATE, weight_decay=0, fused=True)


def loss_of(model: Any, batch: Any) -> Any:
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def plain_loop(model: Any, before_last: Callable[[], Any]) -> Step:
    optimizer = fused_adamw(model)

    def step(micro_batches: Any) -> float:
        total = 0.0
        for index, batch in enumerate(micro_batches):
            with before_last() if index + 1 < len(micro_batches) else contextlib.nullcontext():
                loss = loss_of(model, batch) / len(micro_batches)
                loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def wrap_in_ddp(model: Any, micro_batches: int) -> Any:
    # A static graph cannot begin with a pass that does not reduce.
    return torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=micro_batches == 1
    )


def under_ddp(model: Any, micro_batches: int) -> Step:
    ddp = wrap_in_ddp(model, micro_batches)
    return plain_loop(ddp, ddp.no_sync)


def under_compiled_ddp(model: Any, micro_batches: int) -> Step:
    ddp = wrap_in_ddp(model, micro_batches)
    # Compile inside the rank: a pool of compiler processes would stay behind and be counted as its memory.
    compiled = torch.compile(ddp, dynamic=False, options={"compile_threads": 1})
    compiled_step = plain_loop(compiled, ddp.no_sync)

    def step(batches: Any) -> float:
        loss = compiled_step(batches)
        torch.compiler.set_stance("fail_on_recompile")  # Compiling after the first step would be timed.
        return loss

    return step


def under_fsdp2(model: Any) -> Step:
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return plain_loop(model, contextlib.nullcontext)


def under_deepspeed(model: Any, stage: int, micro_batches: int, micro_batch_size: int) -> Step:
    # The default buckets take gigabytes, and would make DeepSpeed's memory look worse than it need be.
    buckets = ["reduce_bucket_size", "allgather_bucket_size" if stage == 2 else "stage3_prefetch_bucket_size"]
    config = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage} | dict.fromkeys(buckets, 5_000_000),
    }
    engine = deepspeed.initialize(model=model, optimizer=fused_adamw(model), config=config)[0]

    def step(batches: Any) -> float:
        total = 0.0
        for batch in batches:
            loss = loss_of(engine, batch) / micro_batches
            engine.backward(loss, scale_wrt_gas=False)
            engine.step()
            total += loss.item()
        return total

    return step


def train(folder: Path, peer: str, rank: int) -> list[float]:
    """Returns the loss of each step."""
    config = json.loads((folder / "train.cfg").read_text())
    micro_batch_size = config["micro_batch_size"]
    micro_batches = config["global_batch_size"] // micro_batch_size // RANKS
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantization = {"quantization_config": nf4, "device_map": "cpu"} if "QLoRA" in peer else {}
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="sdpa", **quantization
    )
    if "adapter" in config:
        model = PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    step = {
        "DDP": lambda: under_ddp(model.train(), micro_batches),
        "DDP, QLoRA": lambda: under_ddp(model.train(), micro_batches),
        "DDP, compiled": lambda: under_compiled_ddp(model.train(), micro_batches),
        "DeepSpeed 2": lambda: under_deepspeed(model.train(), 2, micro_batches, micro_batch_size),
        "DeepSpeed 3": lambda: under_deepspeed(model.train(), 3, micro_batches, micro_batch_size),
        "FSDP2": lambda: under_fsdp2(model.train()),
    }[peer]()
    lines = (folder / "rows.jsonl").read_text().splitlines()
    tokens = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    losses = []
    for batch in tokens.unflatten(0, (-1, micro_batches, RANKS, micro_batch_size))[:, :, rank]:
        losses.append(step(batch))
        if rank == 0:
            print(f"\nstep {len(losses)}", file=sys.stderr, flush=True)
    return losses


def main(folder: Path, peer: str) -> None:
    ranks = on_ranks(RANKS, lambda rank: train(folder, peer, rank))
    losses = [statistics.mean(step) for step in zip(*ranks, strict=True)]
    (folder / f"{peer}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
