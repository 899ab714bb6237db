"""Random models of real shapes, adapters and token sequences, made with NumPy alone."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool

    def config(self) -> dict[str, Any]:
        return vars(self) | {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e6}

    def linear_layers(self) -> Shapes:
        hidden, mlp = self.hidden_size, self.intermediate_size
        query, key = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        layer = {
            "self_attn.q_proj": (query, hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (key, hidden),
            "self_attn.o_proj": (hidden, query),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        layers = range(self.num_hidden_layers)
        return {f"model.layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}

    def tensors(self) -> Shapes:
        tables = ["model.embed_tokens"] + ([] if self.tie_word_embeddings else ["lm_head"])
        shapes: Shapes = {f"{name}.weight": (self.vocab_size, self.hidden_size) for name in tables}
        for name, shape in self.linear_layers().items():
            shapes[f"{name}.weight"] = shape
            if self.model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                shapes[f"{name}.bias"] = shape[:1]
        for index in range(self.num_hidden_layers):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"model.layers.{index}.{norm}.weight"] = (self.hidden_size,)
        return shapes | {"model.norm.weight": (self.hidden_size,)}


QWEN_0_5B = Architecture("qwen2", 151_936, 896, 4864, 24, 14, 2, 64, True)
QWEN_1_5B = Architecture("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, True)
QWEN_7B = Architecture("qwen2", 152_064, 3584, 18_944, 28, 28, 4, 128, False)
LLAMA_8B = Architecture("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False)
TINY_QWEN = Architecture("qwen2", 96, 32, 48, 2, 2, 1, 64, True)
TINY_LLAMA = Architecture("llama", 96, 32, 48, 1, 1, 1, 128, False)


def to_bf16(values: Any) -> Any:
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def write_random_tensors(path: Path, shapes: Shapes, gain: float = 1) -> None:
    """In bf16, scaled so that activations keep their size and attention is far from uniform.

    Drawing 8 billion numbers would take a minute, so a tensor repeats a stretch of one pool.
    """
    generator = np.random.default_rng(0)
    pool = generator.standard_normal(2_000_003, dtype=np.float32)
    header, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            elements = math.prod(shape)
            values = np.roll(pool, generator.integers(len(pool)))[:elements]
            values = values * (gain / math.sqrt(shape[1]) if len(shape) == 2 else 0.1)
            period = to_bf16(values + 1 if name.endswith("norm.weight") else values)
            for first in range(0, elements, len(period)):
                file.write(period[: elements - first].data)


def write_config(folder: Path, architecture: Architecture) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(architecture.config()))
    return folder


def write_model(folder: Path, architecture: Architecture) -> Path:
    write_random_tensors(write_config(folder, architecture) / "model.safetensors", architecture.tensors())
    return folder


def write_adapter(folder: Path, architecture: Architecture, rank: int, alpha: int) -> Path:
    """In PEFT's format. B is not zero, so that A has a gradient too."""
    folder.mkdir(exist_ok=True)
    shapes: Shapes = {}
    for name, (out_features, in_features) in architecture.linear_layers().items():
        shapes[f"base_model.model.{name}.lora_A.weight"] = (rank, in_features)
        shapes[f"base_model.model.{name}.lora_B.weight"] = (out_features, rank)
    write_random_tensors(folder / "adapter_model.safetensors", shapes, gain=0.3)
    targets = list(architecture.linear_layers())
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def random_rows(count: int, vocab_size: int, shortest: int, longest: int) -> list[list[int]]:
    generator = np.random.default_rng(1)
    lengths = generator.integers(shortest, longest, count, endpoint=True)
    return [generator.integers(vocab_size, size=length).tolist() for length in lengths]


def write_rows(rows: list[list[int]], path: Path = Path("rows.jsonl")) -> list[dict[str, str]]:
    """Returns the value of the key `datasets`."""
    path.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows))
    return [{"path": str(path)}]
