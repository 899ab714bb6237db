"""Runs on chats that the first release saved, under its masks and roles."""

import json
import re
import shutil
from pathlib import Path

import pytest
from chat_model import Chat, turns
from harness import write_rows

FIXTURES = Path(__file__).parents[3] / "fixtures"


def released_run(folder, name):
    """A run of the first release, which trained no <think> tag and left function_call turns out."""
    fixture = FIXTURES / f"checkpoint-{name}"
    rows = [json.loads(line) for line in (fixture / "rows.jsonl").read_text().splitlines()]
    keys = {"chat_template_jinja": fixture / "checkpoint-2/chat_template.jinja", "max_steps": 4}
    chat = Chat(folder, rows, save_steps=2, auto_resume_from_checkpoints=True, **keys)
    shutil.copy(fixture / "checkpoint-2/config.json", folder / "model")
    shutil.copytree(fixture / "checkpoint-2", folder / "out/checkpoint-2")
    return chat, rows


def steps_of(result):
    assert result.returncode == 0, result.stderr
    return re.findall(r"^step (\d)/", result.stderr, re.MULTILINE)


def test_a_run_whose_masks_have_changed_resumes_by_itself(tmp_path):
    chat, rows = released_run(tmp_path, "chat")
    result = chat.launch()
    assert steps_of(result) == ["3", "4"]
    assert "each trained turn is masked as" in result.stderr

    write_rows(tmp_path / "rows.jsonl", rows[::-1])
    assert "differs in datasets" in chat.refusal(max_steps=6)


def test_a_run_whose_ids_have_changed_resumes_once_its_checkpoint_is_named(tmp_path):
    chat, _ = released_run(tmp_path, "calls")
    refusal = chat.refusal()
    assert "may have read the same files differently" in refusal
    assert "add --resume_from_checkpoint=out/checkpoint-2" in refusal
    assert steps_of(chat.launch(resume_from_checkpoint="out/checkpoint-2")) == ["3", "4"]
    assert steps_of(chat.launch(max_steps=5)) == ["5"]


def test_a_run_that_now_has_fewer_rows_is_told_how_to_finish(tmp_path):
    chat, rows = released_run(tmp_path, "calls")
    write_rows(tmp_path / "rows.jsonl", rows[:2])
    named = {"resume_from_checkpoint": "out/checkpoint-2"}
    assert "raise max_steps" in chat.refusal(max_steps="", **named)
    assert steps_of(chat.launch(**named)) == ["3", "4"]


@pytest.mark.parametrize("name", ["chat", "calls"])
@pytest.mark.parametrize("keys", [{}, {"weight": 1}])
def test_the_earlier_rules_do_not_excuse_other_chats(tmp_path, name, keys):
    chat, rows = released_run(tmp_path, name)
    other = {"messages": [turn | keys for turn in turns("Tide?", "High.")]}
    write_rows(tmp_path / "rows.jsonl", [other] * len(rows))
    assert "differs in datasets" in chat.refusal()
