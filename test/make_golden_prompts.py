"""Records the text that axolotl trains on, for its named chat templates and its types of instructions.

    python test/make_golden_prompts.py AXOLOTL_CHECKOUT

axolotl need not be installed: only its templates and prompt strategies are loaded.
"""

import importlib
import itertools
import json
import logging
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).with_name("programs")))
from chat_model import turns, write_chat_model

FIXTURE = Path(__file__).with_name("fixtures") / "axolotl_prompts.json"

SYSTEM = {"role": "system", "content": " Be brief.\n"}
TOOL = {"type": "function", "function": {"name": "tide", "description": "é", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
RESULT = {"role": "tool", "content": "High"}
CHATS = {
    "plain": {"messages": turns(" Hello\n", "Hi. ", "Tide?", "\nHigh.")},
    "system": {"messages": [SYSTEM, *turns("Tide?", "High.")]},
    "inline reasoning": {"messages": turns("A", "<think>\nB\n</think>\n\nC", "D", "<think>E</think>\nF")},
    "reasoning": {"messages": [*turns("A"), {"role": "assistant", "content": "C", "reasoning_content": "B"}]},
    "tools": {
        "tools": [TOOL, TOOL],
        "messages": [
            *turns("Tide?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
            RESULT,
            RESULT,
            {"role": "assistant", "content": "Again.", "tool_calls": [CALL]},
            RESULT,
            {"role": "assistant", "content": "High."},
        ],
    },
    "system and tools": {"tools": [TOOL], "messages": [SYSTEM, *turns("Tide?", "High.")]},
}
PLAIN = ["plain", "system"]
TEMPLATES = dict.fromkeys(
    "alpaca aya chatml cohere deepseek_v2 exaone gemma3 gemma3n llama3 mistral_v1 nemotron_h phi_3 phi_35 "  # noqa: SIM905
    "qwen2_vl".split(),
    PLAIN,
) | {"gemma": ["plain"], "qwen_25": [*PLAIN, "tools", "system and tools"], "qwen3": list(CHATS)}

ALPACA = [{"instruction": "Add {x}", "input": "1 2", "output": "3"}, {"instruction": "Greet", "output": "Hi"}]
WITH_SYSTEM = [ALPACA[0] | {"system": "Count."}, ALPACA[1] | {"system": ""}]
ORCA = [{"system_prompt": text, "question": "1+1?", "response": "2"} for text in ("Count.", "")]
OWN_FORMAT = {
    "system_prompt": "Default",
    "system_format": "[{system}]\n",
    "field_system": "rules",
    "field_instruction": "q",
    "field_input": "hint",
    "field_output": "a",
    "format": "{{Q}} {instruction} ({input})\nA:",
    "no_input_format": "{{Q}} {instruction}\nA:",
}
OWN_ROWS = [{"q": "Q", "a": "A"} | more for more in ({}, {"hint": "H", "rules": "R"}, {"rules": ""})]
SEGMENTS = [("<s>Hello\n", False), ("Hi. ", True), ("Bye", False), ("Bye.<|im_end|>", True)]
TYPES = [
    *((f"alpaca{style}", ALPACA) for style in ("", ":instruct", ":chat", ":chatml", ":phi")),
    *((f"alpaca_chat{name}", ALPACA) for name in ("", ".load_concise", ".load_no_prompt")),
    *((f"alpaca_instruct{name}", ALPACA) for name in ("", ".load_no_prompt")),
    *((f"alpaca_w_system{name}", WITH_SYSTEM) for name in ("", ".load_chat", ".load_instruct")),
    *((f"alpaca_w_system.load_open_orca{name}", ORCA) for name in ("", "_chatml")),
    ("alpaca_chat.load_qa", [{"question": "Q", "answer": "A"}]),
    ("alpaca_chat.load_camel_ai", [{"message_1": "Q", "message_2": "A"}]),
    ("gpteacher", [{"instruction": "Q", "input": "I", "response": "A"}]),
    ("jeopardy", [{"question": "Q", "category": "C", "answer": "A"}]),
    ("oasst:chat", [{"INSTRUCTION": "Q", "RESPONSE": "A"}]),
    ("summarizetldr", [{"article": "Q", "summary": "A"}]),
    (OWN_FORMAT, OWN_ROWS),
    ({"field_output": "output"}, WITH_SYSTEM),
    ("input_output", [{"segments": [{"text": text, "label": label} for text, label in SEGMENTS]}]),
]
# axolotl chooses these in a module that needs all of its dependencies.
STRATEGIES = {
    "alpaca": ("Alpaca", "Alpaca"),
    "gpteacher": ("GPTeacher", "GPTeacher"),
    "jeopardy": ("Jeopardy", "Jeopardy"),
    "oasst": ("OpenAssistant", "Alpaca"),
    "summarizetldr": ("SummarizeTLDR", "SummarizeTLDR"),
}


def stub_module(name: str, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def load_strategy(kind: str | dict[str, str], tokenizer: PreTrainedTokenizerFast) -> Any:
    config = stub_module("config", train_on_inputs=False, sequence_len=4096)
    load = importlib.import_module("axolotl.prompt_strategies").load
    if isinstance(kind, dict):
        return load("user_defined", tokenizer, config, kind)
    name, _, style = kind.partition(":")
    if name not in STRATEGIES:
        return load(kind, tokenizer, config, {})
    strategy, prompter = STRATEGIES[name]
    prompter = getattr(importlib.import_module("axolotl.prompters"), prompter + "Prompter")
    tokenizers = importlib.import_module("axolotl.prompt_tokenizers")
    return getattr(tokenizers, strategy + "PromptTokenizingStrategy")(prompter(style or None), tokenizer)


def marked_text(sample: dict[str, list[int]], tokenizer: PreTrainedTokenizerFast) -> str:
    pairs = zip(sample["input_ids"], sample["labels"], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1] >= 0)
    return "".join(
        ("⟦{}⟧" if trained else "{}").format(tokenizer.decode([token for token, _ in run]))
        for trained, run in runs
    )


def main() -> None:
    source = Path(sys.argv[1]) / "src" / "axolotl"
    stub_module("axolotl", __path__=[str(source)])
    stub_module("axolotl.utils", __path__=[])
    stub_module("axolotl.utils.logging", get_logger=logging.getLogger)
    stub_module("colorama", Fore=stub_module("colors", CYAN="", RESET=""))
    with tempfile.TemporaryDirectory() as scratch:
        write_chat_model(Path(scratch) / "model")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(Path(scratch) / "model")

    def render(name: str, chat: dict[str, Any]) -> str:
        template = (source / "utils" / "chat_templates" / "templates" / f"{name}.jinja").read_text()
        return tokenizer.apply_chat_template(
            chat["messages"], tools=chat.get("tools"), chat_template=template, tokenize=False
        )

    templates = {name: {key: render(name, CHATS[key]) for key in keys} for name, keys in TEMPLATES.items()}
    types = []
    for kind, rows in TYPES:
        strategy = load_strategy(kind, tokenizer)
        texts = [marked_text(strategy.tokenize_prompt(row), tokenizer) for row in rows]
        types.append({"type": kind, "rows": rows, "texts": texts})
    recorded = {"chats": CHATS, "templates": templates, "types": types}
    FIXTURE.write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
