"""Trains the same model with zrun and with transformers, on one batch, and compares the two."""

import pytest
import torch
from harness import Job, logged, random_rows, write_rows
from transformers import AutoModelForCausalLM

ROWS = random_rows(6, 97, 20)
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def mean_loss(model):
    targets = sum(label >= 0 for row in ROWS for label in row["labels"][1:])
    tensors = [{key: torch.tensor([values]) for key, values in row.items()} for row in ROWS]
    return sum(model(**row, num_items_in_batch=targets).loss for row in tensors)


def make_job(folder, base_model, **config):
    defaults = {
        "base_model": base_model,
        "datasets": [{"path": write_rows(folder / "rows.jsonl", ROWS)}],
        "bf16": False,
        "global_batch_size": len(ROWS),
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "lr_scheduler": "constant",
        "save_strategy": "no",
        "overwrite_output_dir": True,
    }
    return Job(folder, **defaults | config)


def curve_of(model, steps):
    """As the Trainer does, it decays all but the norms and the biases."""
    trained = {name: weight for name, weight in model.train().named_parameters() if weight.requires_grad}
    groups = [{"params": [each], "weight_decay": WEIGHT_DECAY * (each.ndim > 1)} for each in trained.values()]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE)
    curve = {"loss": [], "grad_norm": []}
    for _ in range(steps):
        loss = mean_loss(model)
        loss.backward()
        curve["loss"].append(loss.item())
        curve["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained.values(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    return curve


def require_curve(output, curve, tolerance=1e-4):
    for key, want in curve.items():
        assert logged(output, key) == pytest.approx(want, rel=tolerance), key
