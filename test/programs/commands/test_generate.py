"""zrun generate, on a tiny model that has learnt a few answers by heart."""

import json
import os
import pty
import subprocess

import pytest
from chat_model import Chat, turns
from harness import run, write_rows

ESCAPES = "\x1b[2Ja\tb\rc\x9b\u202eé你"
ROWS = [
    turns("hi", "hello", "again", "once more"),
    turns("again", "what?"),
    turns("evil", ESCAPES),
    [{"role": "system", "content": "loud"}, *turns("hi", "HELLO")],
]
BY_HEART = {
    "sequence_len": 128,
    "bf16": False,
    "global_batch_size": 4,
    "micro_batch_size": 4,
    "max_steps": 300,
    "learning_rate": 1e-2,
    "save_strategy": "no",
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The base model has no chat template, so the right answers need the one that the run saved."""
    job = Chat(tmp_path_factory.mktemp("chat"), ROWS, chat_template="chatml", **BY_HEART)
    job.train()
    return job


def generate(job, *words, ranks=1, stdin=b"", status=0, command="generate"):
    result = subprocess.run(
        job.command(ranks, command, *words), cwd=job.folder, input=stdin, capture_output=True, check=False
    )
    assert result.returncode == status, result.stderr
    return result.stdout.decode(), result.stderr.decode()


def responses(job, *words, **options):
    return [json.loads(line) for line in generate(job, "--json", *words, **options)[0].splitlines()]


def test_prompts_are_independent_unless_they_are_a_chat(chat):
    prompts = ["--prompt", "hi", "--prompt", "again"]
    assert generate(chat, *prompts)[0] == "hello\nwhat?\n"
    assert generate(chat, "--chat", *prompts, command="inference")[0] == "hello\nonce more\n"
    assert generate(chat, "--system", "loud", "--prompt", "hi")[0] == "HELLO\n"


@pytest.mark.parametrize("stdin", [b"hi", b"hi\n", b"\xef\xbb\xbfhi\r\n"])
def test_standard_input_is_one_prompt(chat, stdin):
    [response] = responses(chat, stdin=stdin)
    assert (
        chat.decode(response["prompt_token_ids"]) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert chat.decode(response["token_ids"]) == "hello<|im_end|>"
    assert (response["text"], response["finish_reason"]) == ("hello", "stop")


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 2), (3, 3)])
def test_a_chat_takes_a_turn_from_each_line(chat, ranks, stage):
    output, _ = generate(chat, "--chat", f"--zero_stage={stage}", ranks=ranks, stdin=b"hi\r\n\nagain")
    assert output == "hello\nonce more\n"


def test_on_a_terminal_each_turn_is_answered_before_the_next_is_typed(chat):
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(chat.command(1, "generate"), cwd=chat.folder, stdin=terminal, **pipes) as process:
        try:
            for typed, answer in [(b"hi\n", b"hello\n"), (b"again\n", b"once more\n")]:
                os.write(keyboard, typed)
                assert process.stdout.readline() == answer
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def test_the_model_cannot_drive_the_terminal(chat):
    assert generate(chat, "--prompt", "evil")[0] == "\\u001b[2Ja\tb\\u000dc\\u009b\\u202eé你\n"
    line, _ = generate(chat, "--json", "--prompt", "evil")
    assert line.isascii()
    assert line[:-1].isprintable()
    assert json.loads(line)["text"] == ESCAPES


def test_samples_during_training_are_text_that_cannot_drive_the_terminal(chat):
    evil = {
        "path": str(write_rows(chat.folder / "evil.jsonl", [{"messages": ROWS[2]}])),
        "type": "chat_template",
    }
    keys = {"generate_samples": True, "generation_do_sample": False, "generation_prompt_ratio": 0.7}
    start = {"base_model": "out", "reinit_weights": False, "output_dir": "more", "max_steps": 1}
    result = chat.launch(test_datasets=json.dumps([evil]), **keys, **start)
    assert result.returncode == 0, result.stderr
    prompt, generated = result.stderr.partition("sample 1 at step 0\n")[2].split("\n")[:2]
    whole = prompt.removeprefix("  prompt:    ") + generated.removeprefix("  generated: ")
    assert whole == r"user\nevil\nassistant\n\u001b[2Ja\tb\u000dc\u009b\u202eé你"


def test_a_prompt_is_passed_on_as_it_is_typed(chat):
    for text in ["[a,b]", "-x", "train", "a=b # c", '"quoted"', "{}", "two\nlines"]:
        [response] = responses(chat, "--raw", "--max_new_tokens", "1", "--prompt", text)
        assert chat.decode(response["prompt_token_ids"]) == "<s>" + text


def test_a_response_that_is_cut_off_says_so(chat):
    output, errors = generate(chat, "--prompt", "hi", "--max-new-tokens=3")
    assert output == "hel\n"
    assert "cut off after 3 tokens; raise --max-new-tokens" in errors
    assert responses(chat, "--prompt", "hi", "--max-new-tokens=3")[0]["finish_reason"] == "length"


def test_a_long_chat_loses_its_oldest_turns(chat):
    positions = json.loads((chat.folder / "out" / "config.json").read_text())["max_position_embeddings"]
    lines = "".join(f"{number} {'x' * (positions // 5)}\n" for number in range(6)).encode()
    output, errors = generate(chat, "--chat", "--json", "--system", "loud", "--max-new-tokens=4", stdin=lines)
    last = chat.decode(json.loads(output.splitlines()[5])["prompt_token_ids"])
    assert "oldest turns are left out" in errors
    assert last.startswith("<|im_start|>system\nloud<|im_end|>\n<|im_start|>user\n")
    assert ["user\n0 x" in last, "user\n4 x" in last, "user\n5 x" in last] == [False, True, True]


def test_sampling_follows_the_seed_and_not_the_ranks(chat):
    words = ["--prompt", "hi", "--prompt", "hi", "--temperature", "50", "--max-new-tokens", "8"]
    first, second = responses(chat, *words)
    assert first != second
    assert responses(chat, *words, "--zero_stage=3", ranks=2) == [first, second]
    assert responses(chat, *words, "--seed=1")[0] != first
    for only_the_likeliest in (["--top-k", "1"], ["--top-p", "0.001"]):
        assert responses(chat, *words, *only_the_likeliest)[0]["text"] == "hello"


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("alpaca", {"instruction": "hi", "output": "x"}),
        ("completion", {"text": "hix"}),
        ("prompt_completion", {"prompt": "hi", "completion": "x"}),
        (
            "input_output",
            {"segments": [{"label": False, "text": "hi"}, {"label": True, "text": "x<|im_end|>"}]},
        ),
        ({"field_instruction": "q", "field_output": "a", "system_prompt": "Hush. "}, {"q": "hi", "a": "x"}),
    ],
)
def test_a_prompt_has_the_format_of_the_training_samples(chat, kind, row):
    source = json.dumps([{"path": str(write_rows(chat.folder / "other.jsonl", [row])), "type": kind}])
    [sample] = chat.samples(datasets=source, sequence_len=256)
    [response] = responses(
        chat, f"--datasets={source}", "--sequence_len=256", "--prompt", "hi", "--max-new-tokens=1"
    )
    assert response["prompt_token_ids"] == sample["input_ids"][:-2]


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        ([], b" \n", "there is no prompt"),
        ([], b"caf\xe9", "not UTF-8 text at byte 3"),
        (["--chat"], "hi".encode("utf-16-le"), "not UTF-8 text"),
        ([], b"x" * 100_000, "leaves no room"),
        ([], b"x" * 3_000_000, "longer than 2.0 MiB"),
        (["--raw", "--chat"], b"hi", "excludes"),
        (["--temperature", "nan"], b"hi", "not a number from"),
        (["--output_dir=absent"], b"hi", "holds no model"),
        (["--base", "--chat_template="], b"hi", "needs a chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(chat, words, stdin, message):
    output, errors = generate(chat, *words, stdin=stdin, status=2)
    assert output == ""
    assert message in errors


def test_an_error_in_a_turn_ends_all_ranks_with_one_message(chat):
    result = run(chat.command(2, "generate", "--chat"), chat.folder, input="hi\n" + "x" * 10_000)
    assert (result.returncode, result.stdout) == (2, "hello\n")
    assert result.stderr.count("leaves no room") == 1
