"""A small nemotron-nas in plain PyTorch: Llama, with a shape for each layer."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY, THETA = 32, 4, 264, 500.0


def block(attention, ffn):
    """Each is a size, "linear" or None."""

    def sublayer(kind, size_key):
        size = None if kind in (None, "linear") else kind
        return {
            size_key: size,
            "no_op": kind is None,
            "replace_with_linear": kind == "linear",
            "sparsify": None,
        }

    return {
        "attention": sublayer(attention, "n_heads_in_group")
        | {"window_length": None, "unshifted_sink": False},
        "ffn": sublayer(ffn, "ffn_mult"),
    }


SHAPES = [(2, 1.3125), (None, 12.5), ("linear", None), (None, None), (4, "linear"), (1, None)]
CONFIG = {
    "model_type": "nemotron-nas",
    "architectures": ["DeciLMForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_decilm.DeciLMForCausalLM"},
    "block_configs": [block(*shape) for shape in SHAPES],
    "hidden_size": WIDTH,
    "intermediate_size": None,
    "num_attention_heads": HEADS,
    "num_hidden_layers": len(SHAPES),
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
}


def linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


def rotate(x):
    size = x.shape[-1]
    angles = torch.outer(torch.arange(x.shape[-2]), THETA ** (-torch.arange(0, size, 2) / size))
    low, high = x.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)


class Layer(nn.Module):
    def __init__(self, attention, ffn):
        super().__init__()
        self.attention, self.ffn = attention, ffn
        square = (WIDTH, WIDTH)
        if attention:
            self.input_layernorm = nn.RMSNorm(WIDTH, 1e-5)
        if attention == "linear":
            self.self_attn = linears(linear_attn=square)
        elif attention:
            narrow = (WIDTH, WIDTH // attention)
            self.self_attn = linears(q_proj=square, k_proj=narrow, v_proj=narrow, o_proj=square)
        if ffn:
            self.post_attention_layernorm = nn.RMSNorm(WIDTH, 1e-5)
        if ffn == "linear":
            self.mlp = linears(linear_mlp=square)
        elif ffn:
            wide = -(-int(2 * ffn * WIDTH / 3) // 256) * 256
            self.mlp = linears(gate_proj=(WIDTH, wide), up_proj=(WIDTH, wide), down_proj=(wide, WIDTH))

    def attend(self, x):
        maps = self.self_attn
        if self.attention == "linear":
            return maps.linear_attn(x)
        q, k, v = (
            maps[f"{name}_proj"](x).unflatten(1, (-1, WIDTH // HEADS)).transpose(0, 1) for name in "qkv"
        )
        out = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        return maps.o_proj(out.transpose(0, 1).flatten(1))

    def feed_forward(self, x):
        maps = self.mlp
        if self.ffn == "linear":
            return maps.linear_mlp(x)
        return maps.down_proj(functional.silu(maps.gate_proj(x)) * maps.up_proj(x))

    def forward(self, x):
        if self.attention:
            x = x + self.attend(self.input_layernorm(x))
        return x + self.feed_forward(self.post_attention_layernorm(x)) if self.ffn else x


class Nemotron(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.ModuleList(Layer(*shape) for shape in SHAPES)
        parts = {
            "embed_tokens": nn.Embedding(VOCABULARY, WIDTH),
            "layers": layers,
            "norm": nn.RMSNorm(WIDTH, 1e-5),
        }
        self.model = nn.ModuleDict(parts)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for name, weight in self.named_parameters():
            if "norm" in name:
                nn.init.uniform_(weight, 0.5, 1.5)

    def logits(self, ids):
        x = self.model.embed_tokens(torch.tensor(ids))
        for layer in self.model.layers:
            x = layer(x)
        return self.lm_head(self.model.norm(x))

    def forward(self, samples):
        """The mean loss over all targets."""
        losses = []
        for sample in samples:
            labels = torch.tensor(sample["labels"][1:])
            logits = self.logits(sample["input_ids"])[:-1]
            losses.append(functional.cross_entropy(logits, labels, reduction="none")[labels >= 0])
        return torch.cat(losses).mean()

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "modeling_decilm.py").write_text("open('executed', 'w')\nfrom .blocks import Block")
        for name in ("blocks.py", "unrelated.py"):
            (folder / name).write_text("")
        return folder
