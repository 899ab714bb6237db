"""The kit's parts and their items, the most valuable first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    summary: str
    kit_file: str
    # The functions of the module part_NAME.py, with their timeouts in seconds. An item may take up to
    # twice its timeout if earlier items left time over, so a part never takes longer than the sum.
    items: dict[str, int]


PARTS = {
    "correctness": Part(
        "zrun doctor; Qwen2.5-0.5B's shape against transformers; the same bits; packing, LoRA and memory",
        "programs",
        {
            "doctor": 80,
            "transformers": 75,
            "same_bits": 40,
            "resume": 25,
            "lora": 25,
            "qlora": 35,
            "packing": 20,
            "offload": 20,
            "int8": 15,
            "fp32_state": 15,
            "memory": 25,
        },
    ),
    "ranks": Part(
        "2, 3 and 5 NCCL ranks on one GPU against one rank, and a rank that is killed",
        "programs",
        {"two": 60, "three": 35, "five": 45, "killed": 20, "blocking": 20},
    ),
    "speed": Part(
        "Qwen2.5-1.5B, 7B and an 8B LoRA against transformers; time by operation; attention in PyTorch",
        "programs",
        {
            "zrun_1_5b": 50,
            "transformers_1_5b": 55,
            "zrun_7b": 50,
            "transformers_7b": 50,
            "zrun_8b_lora": 100,
            "zrun_8b_qlora": 70,
            "transformers_8b_lora": 40,
            "attention": 35,
        },
    ),
    "fast_paths": Part(
        "each fast path against the same work without it; the cost of tiling and of an offloaded optimizer",
        "programs",
        {
            "lora": 10,
            "attention_backward": 10,
            "head_sizes": 25,
            "split_kv": 10,
            "accumulation": 10,
            "logits": 10,
            "norm_and_bias": 10,
            "elementwise": 10,
            "joined_matmuls": 10,
            "tiled_mlp": 80,
            "offload_optimizer": 80,
        },
    ),
    "sanitizer": Part(
        "compute-sanitizer on the kernels",
        "programs",
        {"memcheck": 50, "racecheck": 40, "synccheck": 20},
    ),
    "zero_adamw": Part(
        "ZeroAdamW on CUDA tensors against torch.optim.AdamW",
        "python",
        {"fp32": 40, "bf16": 15, "resume": 15},
    ),
}
