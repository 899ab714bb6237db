"""A folder with a tokenizer for chats, in which each byte is a token."""

import importlib.util
import itertools
import json
from pathlib import Path

from harness import Job, write_model_config, write_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]


def write_chat_model(folder, eos_token="<|im_end|>", **tokenizer_config):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    write_model_config(folder, vocab_size=264, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos_token}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | tokenizer_config))
    return tokenizer


def turns(*contents):
    return [
        {"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)
    ]


class Chat(Job):
    def __init__(self, folder, rows, dataset=(), tokenizer=(), **config):
        self.tokenizer = write_chat_model(folder / "model", **dict(tokenizer))
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        self.source = {"path": write_rows(folder / "rows.jsonl", rows), "type": "chat_template"} | dict(
            dataset
        )
        base = {"base_model": "model", "reinit_weights": True, "sequence_len": 4096, "max_steps": 1}
        super().__init__(folder, datasets=[self.source], **base | config)

    def with_keys(self, **dataset):
        """The override that gives the dataset more keys."""
        return {"datasets": json.dumps([self.source | dataset], default=str)}

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def text(self, **overrides):
        return self.decode(self.samples(**overrides)[0]["input_ids"])

    def trained(self, **overrides):
        """The first sample's runs of trained tokens."""
        sample = self.samples(**overrides)[0]
        assert all(label in (-100, token) for token, label in zip(*sample.values(), strict=True))
        runs = itertools.groupby(sample["labels"], lambda label: label >= 0)
        return [self.decode(list(ids)) for is_trained, ids in runs if is_trained]

    def report(self, **overrides):
        result = self.launch(1, "preview", **overrides)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def refusal(self, *words, **overrides):
        result = self.launch(1, *words, **overrides)
        assert result.returncode == 2, result.stderr
        return result.stderr
