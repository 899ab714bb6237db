"""One rank of torch_optimizer.py, under ZeroAdamW or DeepSpeed."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Both optimizers get the same imports, so that the imports do not count in the comparison of memory.
import deepspeed_peer  # noqa: F401 (sets DeepSpeed up for CPUs)

# isort: split
import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import LEARNING_RATE

from zrun.torch import ZeroAdamW

# The module to call, the backward pass, and the step with its clipping.
Trainer = tuple[Any, Callable[[Any], object], Callable[[], object]]


def under_deepspeed(model: Any, micro_batch_size: int) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    buckets = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    config = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, **buckets},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine, engine.backward, engine.step


def under_zero_adamw(model: Any) -> Trainer:
    optimizer = ZeroAdamW(model, lr=LEARNING_RATE, weight_decay=0)

    def step() -> None:
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    return model, torch.Tensor.backward, step


def main(job: dict[str, Any]) -> None:
    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**job["shape"]))
    module, backward, step = (
        under_deepspeed(model, job["micro_batch_size"]) if job["deepspeed"] else under_zero_adamw(model)
    )
    torch.manual_seed(1 + rank)
    losses, seconds, step_seconds = [], [], []
    steps = job["warmup_steps"] + job["timed_steps"]
    for batch in torch.randint(
        model.config.vocab_size, (steps, job["micro_batch_size"], job["sequence_len"])
    ):
        start = time.perf_counter()
        loss = module(input_ids=batch, labels=batch, use_cache=False).loss
        backward(loss)
        before_step = time.perf_counter()
        step()
        end = time.perf_counter()
        losses.append(loss.item())
        seconds.append(end - start)
        step_seconds.append(end - before_step)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = {"losses": losses, "seconds": seconds, "step_seconds": step_seconds, "peak_bytes": peak_bytes}
    (Path(job["folder"]) / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
