"""A folder with a tokenizer for chats, in which each byte is a token."""

import importlib.util
import json
from pathlib import Path

from harness import write_model_config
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
