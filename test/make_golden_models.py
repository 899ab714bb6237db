"""Makes the golden models in test/fixtures/models, with the figures that transformers computes for them.

To add a model, give it an entry in MODELS and run:

    ./dev exec .pixi/envs/checks/bin/python test/make_golden_models.py NAME

A model that already exists keeps its weights and its batch, because frozen checkpoints and hashes among
the fixtures refer to them. Only its config and its expected figures are written again.
"""

import argparse
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

FIXTURES = Path(__file__).resolve().parent / "fixtures" / "models"

COMMON = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Each model's config.json, apart from COMMON and the defaults of transformers. The vocabulary sizes are
# primes, so that no number of ranks divides them.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "model_type": "llama",
        "vocab_size": 101,
        "hidden_size": 64,
        "intermediate_size": 72,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        # These values put frequencies into all three bands of the scaling.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama-tied": {
        "model_type": "llama",
        "vocab_size": 103,
        "intermediate_size": 88,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    },
    "qwen2": {
        "model_type": "qwen2",
        "vocab_size": 107,
        "intermediate_size": 104,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    "qwen3": {
        "model_type": "qwen3",
        "vocab_size": 109,
        "intermediate_size": 56,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_theta": 1e6,
    },
    "mistral": {
        "model_type": "mistral",
        "vocab_size": 97,
        "intermediate_size": 80,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5,
        "sliding_window": 7,
    },
    "olmo2": {
        "model_type": "olmo2",
        "vocab_size": 113,
        "intermediate_size": 96,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e5,
        "pad_token_id": 3,
    },
}
# Each LoRA adapter's base model.
ADAPTERS = {"llama-lora": "llama"}
LORA_TARGETS = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]

ADAMW = {
    "optimizer": "adamw_torch",
    "learning_rate": 2e-3,
    "lr_scheduler": "constant",
    "warmup_steps": 0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.1,
    "max_grad_norm": 1.5,
    "steps": 10,
}
MODEL_CURVES = {
    "training": ADAMW
    | {"weight_decay_applies_to": "2-D tensors, embeddings included; not norm weights or biases"}
}
ADAPTER_CURVES = {
    "training": ADAMW | {"weight_decay_applies_to": "every lora_A and lora_B"},
    "training_loraplus": ADAMW | {"learning_rate": 2e-4, "weight_decay": 0.0, "loraplus_lr_ratio": 16.0},
}

IGNORED = -100
SEQUENCE_LEN = 24
# For each sequence of the batch: the ranges of positions that have a label, and where its samples start when
# it is cut up for the test of packing. One sequence has no label, and some samples have a single token.
SEQUENCES = [
    ([(0, 24)], [0]),
    ([(5, 24)], [0, 6]),
    ([(1, 10), (15, 24)], [0, 11, 12]),
    ([(17, 24)], [0, 6, 8, 23]),
    ([(3, 18)], [0]),
    ([(8, 24)], [0, 4]),
    ([(2, 24)], [0, 8, 20]),
    ([], [0, 2, 11, 17]),
    ([(11, 24)], [0]),
    ([(4, 7), (9, 24)], [0, 6]),
]


@dataclass
class Batch:
    input_ids: torch.Tensor
    labels: torch.Tensor
    packed_position_ids: torch.Tensor

    @staticmethod
    def draw(config: Any) -> "Batch":
        input_ids = torch.randint(config.vocab_size, (len(SEQUENCES), SEQUENCE_LEN))
        if config.pad_token_id is not None:
            input_ids[0, 9] = config.pad_token_id  # Its embedding must get no gradient from the look-up.
        labels, positions = torch.full_like(input_ids, IGNORED), torch.empty_like(input_ids)
        for row, (labelled, starts) in enumerate(SEQUENCES):
            for begin, end in labelled:
                labels[row, begin:end] = input_ids[row, begin:end]
            for start in starts:
                positions[row, start:] = torch.arange(SEQUENCE_LEN - start)
        return Batch(input_ids, labels, positions)

    @staticmethod
    def read(folder: Path) -> "Batch":
        tensors = load_file(folder / "expected.safetensors")
        return Batch(tensors["input_ids"], tensors["labels"], tensors["packed_position_ids"])

    def packed_samples(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for ids, labels, positions in zip(self.input_ids, self.labels, self.packed_position_ids, strict=True):
            starts = (positions == 0).nonzero().flatten().tolist()
            for start, end in itertools.pairwise([*starts, len(ids)]):
                yield ids[None, start:end], labels[None, start:end]


@torch.no_grad()
def draw_weights(model: Any) -> None:
    """Norm weights are not one and biases are not zero, so that a skipped or misplaced one shows."""
    for name, weight in trained_weights(model).items():
        if "lora_" in name:
            weight.normal_(std=0.1 if "lora_A" in name else 0.05)
        elif name.endswith("bias"):
            weight.normal_(std=0.25)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=0.1 if "embed" in name else weight.shape[1] ** -0.5)


def trained_weights(model: Any) -> dict[str, torch.Tensor]:
    """By their names in the file, which lack PEFT's name for the adapter."""
    weights = model.named_parameters()
    return {name.replace(".default.", "."): weight for name, weight in weights if weight.requires_grad}


def load_model(folder: Path, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


def loss_of(model: Any, batch: Batch) -> torch.Tensor:
    return model(input_ids=batch.input_ids, labels=batch.labels).loss


def count_targets(labels: torch.Tensor) -> int:
    return int((labels[:, 1:] != IGNORED).sum())


def backward(model: Any, loss: torch.Tensor, targets: int) -> dict[str, Any]:
    model.zero_grad()
    loss.backward()
    squares = sum(weight.grad.double().square().sum().item() for weight in trained_weights(model).values())
    return {"target_tokens": targets, "loss": loss.item(), "grad_norm": math.sqrt(squares)}


def packed_figures(model: Any, batch: Batch) -> dict[str, Any]:
    """Each sample runs alone, so these figures do not depend on any implementation of packing."""
    samples = list(batch.packed_samples())
    targets = sum(count_targets(labels) for _, labels in samples)
    losses = (
        torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], labels[0, 1:], reduction="sum")
        for ids, labels in samples
    )
    return backward(model, sum(losses) / targets, targets)


def training_curve(model: Any, batch: Batch, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains on the whole batch at every step, and then restores the model's weights."""
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weights = trained_weights(model)
    groups = [
        {
            "params": [weight],
            "lr": settings["learning_rate"]
            * (settings.get("loraplus_lr_ratio", 1) if "lora_B" in name else 1),
            "weight_decay": settings["weight_decay"] if weight.ndim > 1 else 0,
        }
        for name, weight in weights.items()
    ]
    betas = settings["adam_beta1"], settings["adam_beta2"]
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings["adam_epsilon"])
    losses, norms = [], []
    for _ in range(settings["steps"]):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), settings["max_grad_norm"]).item())
        optimizer.step()
    final_loss = loss_of(model, batch).item()
    model.load_state_dict(initial)
    return {"hyperparameters": settings, "losses": losses, "grad_norms": norms, "final_loss": final_loss}


def write_expected(model: Any, batch: Batch, curves: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes expected.safetensors, and returns the figures for expected.json."""
    weights = trained_weights(model)
    loss = loss_of(model, batch)
    figures = {
        "made_with": {name: version(name) for name in ("torch", "transformers", "peft", "tokenizers")},
        "trainable_parameters": sum(weight.numel() for weight in weights.values()),
        "trainable_tensors": len(weights),
        **backward(model, loss, count_targets(batch.labels)),
    }
    tensors = vars(batch) | {f"grad.{name}": weight.grad for name, weight in weights.items()}
    logits = model(input_ids=batch.input_ids).logits
    tensors |= {"loss": loss.detach().reshape(1), "logits_row0": logits[0].detach()}
    save_file(tensors, folder / "expected.safetensors", metadata={"format": "pt"})
    figures["packed"] = packed_figures(model, batch)
    return figures | {name: training_curve(model, batch, settings) for name, settings in curves.items()}


def make_model(name: str, folder: Path) -> dict[str, Any]:
    config = AutoConfig.for_model(**COMMON | MODELS[name])
    if (folder / "model.safetensors").exists():
        model, batch = load_model(folder, config=config), Batch.read(folder)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        draw_weights(model)
        batch = Batch.draw(config)
    model.eval().save_pretrained(folder)
    return write_expected(model, batch, MODEL_CURVES, folder)


def make_adapter(name: str, folder: Path) -> dict[str, Any]:
    base = folder.with_name(ADAPTERS[name])
    if not (folder / "adapter_model.safetensors").exists():
        config = LoraConfig(r=4, lora_alpha=12, target_modules=LORA_TARGETS, task_type="CAUSAL_LM")
        model = get_peft_model(load_model(base), config)
        draw_weights(model)
        # A relative path and a sorted list keep the file the same on every machine.
        config.base_model_name_or_path, config.target_modules = f"../{base.name}", LORA_TARGETS
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
    model, batch = PeftModel.from_pretrained(load_model(base), folder, is_trainable=True), Batch.read(base)
    figures = write_expected(model.eval(), batch, ADAPTER_CURVES, folder)
    merged = model.merge_and_unload()
    merged.save_pretrained(folder / "merged")
    return figures | {"merged_loss": loss_of(merged, batch).item()}


def make(name: str, output: Path) -> Path:
    """An adapter's base model must already be in `output`."""
    torch.manual_seed(0)
    folder = output / name
    figures = (make_adapter if name in ADAPTERS else make_model)(name, folder)
    (folder / "expected.json").write_text(json.dumps(figures, indent=2) + "\n")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*MODELS, *ADAPTERS], metavar="NAME", help="%(choices)s")
    parser.add_argument("--output", type=Path, default=FIXTURES, help="default: test/fixtures/models")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    for name in arguments.names:
        print(f"wrote {make(name, arguments.output)}")


if __name__ == "__main__":
    main()
