"""The inputs of the growth benchmark. Each `write_` fills a folder with a job of a given size."""

import itertools
import json
import random
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

ROOT = Path(__file__).resolve().parents[1]
TINY_LLAMA = ROOT / "examples" / "tiny-llama"
WORDS = (ROOT / "LICENSE").read_text().split()
VOCABULARY = 1024
TINY_HIDDEN_SIZE = 16
# The size of the model that trains on long samples.
HIDDEN_SIZE = 128
LAYERS = 2


def write_job(
    folder: Path,
    dataset: Mapping[str, object],
    hidden_size: int = TINY_HIDDEN_SIZE,
    layers: int = 1,
    **keys: object,
) -> None:
    """Writes a job of one step. The default model is too small to cost anything. All results go to `out`."""
    shutil.copytree(TINY_LLAMA, folder / "model")
    model = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
    }
    (folder / "model" / "config.json").write_text(json.dumps(model))
    config = {
        "base_model": "model",
        "reinit_weights": True,
        "datasets": [{"path": "rows.jsonl", **dataset}],
        "sequence_len": 256,
        "device": "cpu",
        "threads": 1,
        "learning_rate": 1e-4,
        "lr_scheduler": "constant",
        "max_steps": 1,
        "dataset_prepared_path": "out/cache",
        "output_dir": "out/run",
    }
    (folder / "train.cfg").write_text(json.dumps(config | keys))


def write_rows(path: Path, count: int, kinds: Iterable[object]) -> None:
    lines = itertools.cycle(json.dumps(row) + "\n" for row in kinds)
    path.write_text("".join(itertools.islice(lines, count)))


def ids(count: int) -> dict[str, list[int]]:
    return {"input_ids": random.choices(range(VOCABULARY), k=count)}


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def chat(turns: int) -> dict[str, object]:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), turns)
    return {"messages": [{"role": role, "content": text(random.randint(2, 12))} for role in roles]}


def write_chat_job(folder: Path, **keys: object) -> None:
    template = "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content + eos_token }}{% endfor %}"
    write_job(folder, {"type": "chat_template"}, TINY_HIDDEN_SIZE, 1, chat_template_jinja=template, **keys)


def flops_of_sample(tokens: int) -> float:
    matrix_elements = LAYERS * 10 * HIDDEN_SIZE**2 + VOCABULARY * HIDDEN_SIZE
    return 6 * tokens * matrix_elements + 6 * LAYERS * HIDDEN_SIZE * tokens**2


def write_long_samples(folder: Path, tokens: int) -> None:
    write_job(folder, {}, HIDDEN_SIZE, LAYERS, sequence_len=tokens, bf16=False, max_steps=3)
    write_rows(folder / "rows.jsonl", 3, [ids(tokens)])


def write_long_text(folder: Path, words: int) -> None:
    write_job(folder, {"type": "completion"})
    write_rows(folder / "rows.jsonl", 1, [{"text": text(words)}])


def write_long_word(folder: Path, letters: int) -> None:
    """The tokenizer cannot cut a run of one pair of letters, and must merge it as a whole."""
    write_job(folder, {"type": "completion"})
    write_rows(folder / "rows.jsonl", 1, [{"text": "er" * (letters // 2) + "."}])


def write_long_chats(folder: Path, turns: int) -> None:
    """The step takes the short first chat, so that attention does not hide the search for trained tokens."""
    write_chat_job(folder, sequence_len=40 * turns + 100, shuffle_merged_datasets=False)
    write_rows(folder / "rows.jsonl", 21, [chat(2), *(chat(turns) for _ in range(20))])


def write_id_rows(folder: Path, rows: int) -> None:
    write_job(folder, {}, sample_packing=True)
    write_rows(folder / "rows.jsonl", rows, (ids(random.randint(2, 20)) for _ in range(1000)))


def write_text_rows(folder: Path, rows: int) -> None:
    write_job(folder, {"type": "completion"}, sample_packing=True)
    write_rows(folder / "rows.jsonl", rows, ({"text": text(random.randint(2, 30))} for _ in range(1000)))


def write_chat_rows(folder: Path, rows: int) -> None:
    write_chat_job(folder, sample_packing=True)
    write_rows(folder / "rows.jsonl", rows, (chat(4) for _ in range(1000)))


def write_text_file(folder: Path, words: int) -> None:
    write_job(folder, {"path": "book.txt", "type": "completion"})
    (folder / "book.txt").write_text(text(words))


def write_files(folder: Path, count: int, suffix: str) -> list[str]:
    (folder / "files").mkdir()
    names = [f"{number:05}{suffix}" for number in range(count)]
    for name in names:
        write_rows(folder / "files" / name, 2, [ids(20)])
    return names


def write_dataset_folder(folder: Path, files: int) -> None:
    write_files(folder, files, ".jsonl")
    write_job(folder, {"path": "files"})


def write_listed_files(folder: Path, files: int) -> None:
    write_job(folder, {"path": "files", "data_files": write_files(folder, files, ".jsonl")})


def write_small_files(folder: Path, files: int) -> None:
    write_files(folder, files, ".json")


def write_binary_files(folder: Path, files: int) -> None:
    """The Hub treats *.bin as large files, however small they are."""
    write_files(folder, files, ".bin")


def write_deep_model(folder: Path, layers: int) -> None:
    """Nine tensors a layer, and a file of weights for every four layers."""
    write_job(folder, {}, TINY_HIDDEN_SIZE, layers, reinit_weights=False, sequence_len=8)
    write_rows(folder / "rows.jsonl", 2, [ids(8)])
    hidden_size = TINY_HIDDEN_SIZE
    shapes: dict[str, tuple[int, ...]] = {
        f"self_attn.{kind}_proj": (hidden_size, hidden_size) for kind in "qkvo"
    }
    shapes |= {"mlp.gate_proj": (2 * hidden_size, hidden_size), "mlp.up_proj": (2 * hidden_size, hidden_size)}
    shapes |= {"mlp.down_proj": (hidden_size, 2 * hidden_size)}
    shapes |= {"input_layernorm": (hidden_size,), "post_attention_layernorm": (hidden_size,)}
    files: list[dict[str, tuple[int, ...]]] = [
        {f"model.layers.{layer}.{name}.weight": shape for layer in group for name, shape in shapes.items()}
        for group in itertools.batched(range(layers), 4)
    ]
    files.append(
        {"model.embed_tokens.weight": (VOCABULARY, hidden_size), "model.norm.weight": (hidden_size,)}
    )

    generator = np.random.default_rng(0)
    weight_map: dict[str, str] = {}
    for number, file in enumerate(files, start=1):
        file_name = f"model-{number:05}-of-{len(files):05}.safetensors"
        tensors = {name: 0.02 * generator.standard_normal(shape, np.float32) for name, shape in file.items()}
        safetensors.numpy.save_file(tensors, folder / "model" / file_name)
        weight_map |= dict.fromkeys(file, file_name)
    (folder / "model" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
