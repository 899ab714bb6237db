"""The tiny models whose losses, gradients and training curves transformers computed."""

import itertools
import json

import pytest
from harness import MODELS, Job, logged, read_state, read_tensors, relative_error, write_rows

CASES = ["llama", "llama-tied", "qwen2", "qwen3", "mistral", "olmo2"]


def packed_samples(tensors):
    for ids, labels, positions in zip(
        *(tensors[key].tolist() for key in ("input_ids", "labels", "packed_position_ids")), strict=True
    ):
        starts = [index for index, position in enumerate(positions) if position == 0]
        for start, end in itertools.pairwise([*starts, len(ids)]):
            yield ids[start:end], labels[start:end]


class Golden:
    def __init__(self, folder, case, curve="training", packed=False):
        self.figures = json.loads((MODELS / case / "expected.json").read_text())
        self.tensors = read_tensors(MODELS / case / "expected.safetensors")
        self.training = self.figures[curve]
        self.settings = self.training["hyperparameters"]
        whole = zip(self.tensors["input_ids"].tolist(), self.tensors["labels"].tolist(), strict=True)
        batch = packed_samples(self.tensors) if packed else whole
        rows = write_rows(
            folder / "rows.jsonl", [{"input_ids": ids, "labels": labels} for ids, labels in batch]
        )
        adapter = {"adapter": "lora", "lora_model_dir": MODELS / case} if case.endswith("-lora") else {}
        self.job = Job(
            folder,
            base_model=MODELS / case.removesuffix("-lora"),
            datasets=[{"path": rows}],
            bf16=False,
            optimizer_state="fp32",
            global_batch_size=10,
            max_steps=11,  # The last step's loss is the one after ten updates.
            **adapter,
            **{
                key: value
                for key, value in self.settings.items()
                if key not in ("steps", "weight_decay_applies_to")
            },
        )

    def check_packed(self, ranks, **overrides):
        """One step takes all the packs."""
        output = self.job.train(
            ranks, sample_packing=True, sequence_len=31, global_batch_size=24, max_steps=1, **overrides
        )
        assert logged(output, "epoch") == [1]
        assert logged(output, "loss") == pytest.approx([self.figures["packed"]["loss"]], rel=1e-5)
        assert logged(output, "grad_norm") == pytest.approx([self.figures["packed"]["grad_norm"]], rel=1e-4)

    def gradient_errors(self, output):
        """After one update, the first moment is the clipped gradient times 1 - beta1."""
        clipping = min(1, self.settings["max_grad_norm"] / (logged(output, "grad_norm")[0] + 1e-6))
        state = read_state(output / "checkpoint-1")
        scale = clipping * (1 - self.settings["adam_beta1"])
        errors = [
            relative_error(state["exp_avg." + name.removeprefix("grad.")] / scale, want)
            for name, want in self.tensors.items()
            if name.startswith("grad.")
        ]
        assert len(errors) == self.figures["trainable_tensors"]
        return errors

    def check(self, ranks, updates=10, **overrides):
        """The rate is constant, so a shorter run follows the start of the same curve."""
        output = self.job.train(ranks, max_steps=updates + 1, **overrides)
        training = self.training
        losses = [*training["losses"], training["final_loss"]]
        assert logged(output, "loss")[0] == pytest.approx(self.figures["loss"], rel=1e-5)
        assert all(error < 1e-4 for error in self.gradient_errors(output))
        assert logged(output, "loss") == pytest.approx(losses[: updates + 1], rel=1e-4)
        assert logged(output, "grad_norm")[:updates] == pytest.approx(
            training["grad_norms"][:updates], rel=1e-4
        )
        return output
