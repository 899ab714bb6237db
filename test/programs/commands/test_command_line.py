"""The command line as people type it, and the help of all three programs."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import MODELS, ZRUN, Job, logged, random_rows, run, write_rows

HELP_PAGES = [
    "zrun",
    *(f"zrun {command}" for command in ["train", "plan", "probe", "preview", "merge", "doctor"]),
    "zckpt",
    *(f"zckpt {command}" for command in ["inspect", "verify", "diff", "export", "pull"]),
    "zupload",
]


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path,
        base_model=MODELS / "llama",
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(6, 100, 12))}],
        sequence_len=12,
        max_steps=1,
        lr_scheduler="constant",
    )


def launch(folder, line):
    program, *words = line.split()
    return run([Path(ZRUN).with_name(program), *words], folder)


def output_of(folder, line):
    result = launch(folder, line)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "zrun train train.cfg --learning-rate 1e-4",
        "zrun train.cfg --learning_rate 1e-4",
        "zrun --learning-rate 1e-4 train train.cfg",
        "zrun train.cfg --learning-rate 1 --learning_rate=1e-4",
    ],
)
def test_every_spelling_of_an_override_reaches_the_run(job, line):
    output_of(job.folder, line)
    assert logged(job.folder / "out", "learning_rate") == [1e-4]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("plan train.cfg --gradient-checkpointing", "--gradient_checkpointing=true"),
        ("plan --gradient-checkpointing train.cfg", "--gradient_checkpointing=true"),
        ("--gradient-checkpointing plan train.cfg", "--gradient_checkpointing=true"),
        ("plan --ranks 2 --offload-optimizer train.cfg", "--ranks=2 --offload_optimizer=true"),
        ("plan train.cfg --gradient-checkpointing offload", "--gradient_checkpointing=offload"),
        ("plan train.cfg --no-bf16", "--bf16=false"),
        ("plan --bf16 False train.cfg", "--bf16=false"),
        ("plan train.cfg --max-steps -1 --num-epochs 3", "--max_steps=-1 --num_epochs=3"),
        ("plan train.cfg --flash-attention --zero-stage 3 --ranks 4", "--zero_stage=3 --ranks=4"),
    ],
)
def test_the_form_without_an_equals_sign_means_the_same(job, typed, meant):
    def plan(words):
        return json.loads(output_of(job.folder, f"zrun {words} --memory 1GiB --json"))

    assert plan(typed) == plan(f"plan train.cfg {meant}") != plan("plan train.cfg")


def test_profile_may_precede_the_config(job):
    output_of(job.folder, "zrun --profile train.cfg")
    assert (job.folder / "out" / "profile.json").exists()


@pytest.mark.parametrize("line", ["zrun train", "zrun train train"])
def test_a_config_may_be_named_train(job, line):
    (job.folder / "train.cfg").rename(job.folder / "train")
    output_of(job.folder, line)
    assert len(logged(job.folder / "out", "loss")) == 1


def test_merge_lora_is_merge(job):
    job.train(adapter="lora", lora_r=2, lora_alpha=2, lora_target_linear=True)
    merged = job.folder / "out" / "merged"
    output_of(job.folder, "zrun merge train.cfg")
    expected = (merged / "model.safetensors").read_bytes()
    shutil.rmtree(merged)
    output_of(job.folder, "zrun merge-lora train.cfg --lora-model-dir out")
    assert (merged / "model.safetensors").read_bytes() == expected


@pytest.mark.parametrize("limit", [0, 2, 100])
def test_preview_stops_at_its_limit(job, limit):
    lines = output_of(job.folder, f"zrun preview train.cfg --json --limit {limit}").splitlines()
    assert [json.loads(line) for line in lines] == job.samples()[:limit]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zrun train", "no config file given"),
        ("zrun train.cfg --learning-rate", "--learning-rate needs a value"),
        ("zrun train.cfg --output-dir --max-steps 3", "--output-dir needs a value"),
        ("zrun --max-step 3 train.cfg", "did you mean 'max_steps'"),
        ("zrun train.cfg --tf32 banana", "tf32 must be true, false or auto, not 'banana'"),
        ("zrun train.cfg --peft-use-dora", "peft_use_dora is not supported"),
        ("zrun train.cfg --limit 3", "there is no option '--limit'"),
        ("zrun preview train.cfg --limt 3", "did you mean 'limit'"),
        ("zrun preview train.cfg --limit -1", "'-1' is not a whole number from 0"),
        ("zrun preprocess train.cfg", "there is no command 'preprocess'"),
        ("zrun train.cfg other.cfg", "unexpected argument 'other.cfg'"),
        ("zrun doctor --seed 1", "takes no config"),
        ("zckpt", "a command is needed"),
        ("zckpt check out", "there is no command 'check'"),
    ],
)
def test_wrong_usage_is_named(job, line, message):
    result = launch(job.folder, line)
    assert result.returncode == 2
    assert message in result.stderr
    assert not (job.folder / "out").exists()


def test_the_value_of_an_unknown_option_is_not_printed(job):
    result = launch(job.folder, "zrun train.cfg --hf-token hf_secret")
    assert result.returncode == 2
    assert "hf_secret" not in result.stderr


@pytest.mark.parametrize("command", HELP_PAGES)
def test_help_has_examples_and_no_parser_syntax(tmp_path, command):
    text = output_of(tmp_path, f"{command} --help")
    assert f"\nUsage: {command}" in text
    assert f"\nExamples:\n  {command} " in text
    assert re.findall(r"[][{}]|\b(?:TEXT|U?INT|FLOAT|REQUIRED|POSITIONALS|OPTIONS|Needs:)", text) == []
    assert max(map(len, text.splitlines())) <= 100
