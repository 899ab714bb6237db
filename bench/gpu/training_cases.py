"""The training runs that the GPU kit times, and whose work bench/counts.py counts."""

from dataclasses import dataclass, field, replace
from typing import Any

import random_inputs

LORA_RANK, LORA_ALPHA = 16, 32


@dataclass(frozen=True)
class TrainingCase:
    name: str
    architecture: random_inputs.Architecture
    micro_batch_size: int
    sequence_len: int
    micro_batches: int  # In a step.
    recomputes: bool = False
    lora: bool = False
    zrun_keys: dict[str, Any] = field(default_factory=dict)

    def sized(self, rehearses: bool) -> "TrainingCase":
        if not rehearses:
            return self
        tiny = random_inputs.TINY_LLAMA if self.lora else random_inputs.TINY_QWEN
        return replace(self, architecture=tiny, micro_batch_size=2, sequence_len=8, micro_batches=1)

    def rows(self) -> list[list[int]]:
        count, length = self.micro_batch_size * self.micro_batches, self.sequence_len
        return random_inputs.random_rows(count, self.architecture.vocab_size, length, length)

    def config_keys(self) -> dict[str, Any]:
        """All but the model and the data."""
        lora = {"adapter": "lora", "lora_r": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_target_linear": True}
        return {
            "sequence_len": self.sequence_len,
            "micro_batch_size": self.micro_batch_size,
            "gradient_accumulation_steps": self.micro_batches,
            "gradient_checkpointing": self.recomputes,
            **(lora if self.lora else {"reinit_weights": True}),
            **self.zrun_keys,
        }


QWEN_1_5B = TrainingCase("1.5B", random_inputs.QWEN_1_5B, 16, 1024, 4)
# With fp32 gradients this model would not fit in 80 GiB.
QWEN_7B = TrainingCase("7B", random_inputs.QWEN_7B, 4, 1024, 6, True, zrun_keys={"gradient_dtype": "bf16"})
LLAMA_8B_LORA = TrainingCase("8B LoRA", random_inputs.LLAMA_8B, 1, 4096, 2, True, lora=True)
LLAMA_8B_QLORA = replace(LLAMA_8B_LORA, name="8B QLoRA", zrun_keys={"adapter": "qlora"})
