"""A run whose validation loss falls and then rises, for the tests of the best model."""

import json

from harness import MODELS, Job, random_rows, write_rows

STEPS = 30
LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}


def overfitting_job(folder, **config):
    """The model first learns which few tokens occur, and then learns the training rows by heart."""
    defaults = {
        "base_model": MODELS / "llama",
        "datasets": [{"path": write_rows(folder / "rows.jsonl", random_rows(8, 12, 12))}],
        "test_datasets": [{"path": write_rows(folder / "test.jsonl", random_rows(11, 12, 12, seed=1))}],
        "sequence_len": 12,
        "micro_batch_size": 2,
        "global_batch_size": 4,
        "learning_rate": 5e-3,
        "lr_scheduler": "constant",
        "max_steps": STEPS,
        "eval_steps": 1,
        "save_steps": 5,
    }
    return Job(folder, **defaults | config)


def state_of(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def evaluations(folder):
    return {
        entry["step"]: entry["eval_loss"] for entry in state_of(folder)["log_history"] if "eval_loss" in entry
    }


def weights_of(folder):
    [path] = folder.glob("*model.safetensors")
    return path.read_bytes()
