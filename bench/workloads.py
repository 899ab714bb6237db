"""The models and batches of the training benchmarks."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

RANKS = 2
LEARNING_RATE = 1e-4
LOSS_TOLERANCE = 1e-4
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool

    def layer_matrix_elements(self) -> int:
        kv_size = self.hidden_size // self.num_attention_heads * self.num_key_value_heads
        return self.hidden_size * (2 * self.hidden_size + 2 * kv_size + 3 * self.intermediate_size)

    def parameters(self) -> int:
        layer = self.layer_matrix_elements() + 2 * self.hidden_size
        ends = self.vocab_size * (1 if self.tie_word_embeddings else 2) + 1
        return self.num_hidden_layers * layer + ends * self.hidden_size


SMALL = Shape(8192, 384, 1024, 6, 6, 2, tie_word_embeddings=False)
SMOLLM2 = Shape(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)


@dataclass(frozen=True)
class Workload:
    shape: Shape
    timed_steps: int
    warmup_steps: int = 3
    sequence_len: int = 256
    micro_batch_size: int = 2
    micro_batches: int = 1  # For each rank in a step.
    lora_rank: int = 0

    @property
    def step_tokens(self) -> int:
        return RANKS * self.micro_batches * self.micro_batch_size * self.sequence_len

    def step_flops(self) -> int:
        """Counts only matmuls, without the masked half of attention and without recomputation."""
        shape = self.shape
        layer = shape.layer_matrix_elements() + shape.hidden_size * self.sequence_len
        head = shape.hidden_size * shape.vocab_size * (self.sequence_len - 1) // self.sequence_len
        return 6 * self.step_tokens * (shape.num_hidden_layers * layer + head)

    def write(self, folder: Path) -> None:
        """Writes the weights, samples and settings that zrun and all baselines read."""
        torch.manual_seed(0)
        logging.disable_progress_bar()
        model = LlamaForCausalLM(LlamaConfig(**asdict(self.shape)))
        model.save_pretrained(folder / "model")
        if self.lora_rank:
            lora = LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear")
            get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
        sample_count = (self.warmup_steps + self.timed_steps) * self.step_tokens // self.sequence_len
        rows = torch.randint(self.shape.vocab_size, (sample_count, self.sequence_len)).tolist()
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        config = {
            "base_model": "model",
            "datasets": [{"path": "rows.jsonl"}],
            "shuffle_merged_datasets": False,
            "device": "cpu",
            "bf16": False,
            "threads": 1,
            "sequence_len": self.sequence_len,
            "micro_batch_size": self.micro_batch_size,
            "global_batch_size": self.step_tokens // self.sequence_len,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler": "constant",
            "logging_steps": 1,
            "save_strategy": "no",
            "output_dir": "out",
            "overwrite_output_dir": True,
        }
        adapter = {"adapter": "lora", "lora_model_dir": "adapter"} if self.lora_rank else {}
        (folder / "train.cfg").write_text(json.dumps(config | adapter))
