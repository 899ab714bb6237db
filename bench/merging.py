"""Merges an adapter into two layers and the head of a 70B Llama, and measures the time and the memory."""

import json
import math
import sys
import tempfile
import time
from pathlib import Path

from process_cost import cost_of

TARGET_BYTES = 10**9
VOCABULARY, HIDDEN_SIZE, INTERMEDIATE_SIZE, RANK = 128256, 8192, 28672, 256
LAYER = {
    "self_attn.q_proj": (HIDDEN_SIZE, HIDDEN_SIZE),
    "self_attn.o_proj": (HIDDEN_SIZE, HIDDEN_SIZE),
    "mlp.gate_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
    "mlp.up_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
    "mlp.down_proj": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
}
MODULES = {"lm_head": (VOCABULARY, HIDDEN_SIZE)} | {
    f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in LAYER.items()
}


def write_constant_tensors(path: Path, shapes: dict[str, tuple[int, int]]) -> int:
    """Writes the tensors in bf16, and returns their size in bytes."""
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    piece = b"\x3c" * 2**20
    path.parent.mkdir()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, size, len(piece)):
            file.write(piece[: size - start])
    return size


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = {f"{module}.weight": shape for module, shape in MODULES.items()}
        size = write_constant_tensors(folder / "model" / "model.safetensors", weights)
        (folder / "model" / "config.json").write_text("{}")
        matrices = {}
        for module, (rows, columns) in MODULES.items():
            matrices[f"base_model.model.{module}.lora_A.weight"] = (RANK, columns)
            matrices[f"base_model.model.{module}.lora_B.weight"] = (rows, RANK)
        write_constant_tensors(folder / "out" / "adapter_model.safetensors", matrices)
        adapter = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(MODULES)}
        (folder / "out" / "adapter_config.json").write_text(json.dumps(adapter))
        (folder / "train.cfg").write_text("base_model: model\noutput_dir: out\n")

        start = time.perf_counter()
        peak = cost_of(["zrun", "merge", "train.cfg"], folder).peak_bytes
        seconds = time.perf_counter() - start
    passed = peak <= TARGET_BYTES
    print(f"{size / 1e9:.1f} GB in {seconds:.0f} s, with {peak / 1e6:.0f} MB of memory")
    print(f"{'met' if passed else 'MISSED'}: at most {TARGET_BYTES / 1e9:.0f} GB")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
