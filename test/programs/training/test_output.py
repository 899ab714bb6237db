"""What a run shows and leaves behind."""

import fcntl
import json
import os
import pty
import re
import resource
import shutil
import struct
import subprocess
import termios
from contextlib import suppress

import numpy as np
import pytest
from harness import (
    MODELS,
    ROOT,
    TINY_LLAMA,
    Job,
    logged,
    random_rows,
    read_state,
    read_tensors,
    run,
    write_rows,
)
from safetensors.numpy import save_file


@pytest.fixture
def job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(20, 100, 12))
    return Job(tmp_path, base_model=MODELS / "llama", datasets=[{"path": rows}], global_batch_size=4)


def test_the_demo_learns_and_writes_five_bf16_shards(tmp_path):
    command = Job(tmp_path).command(
        5, output_dir=tmp_path / "out", dataset_prepared_path=tmp_path, max_steps=60
    )
    command[command.index("train.cfg")] = "examples/train.cfg"
    result = run(command, ROOT)
    assert result.returncode == 0, result.stderr
    first, last = logged(tmp_path / "out", "eval_loss")
    assert last < first - 1
    shards = sorted(path.name for path in (tmp_path / "out" / "checkpoint-60").glob("*optim*"))
    assert shards == [f"bf16_zero_pp_rank_{rank}_optim_states.safetensors" for rank in range(5)]


def test_a_log_gets_plain_lines_from_one_rank(job):
    result = job.launch(2)
    assert result.stdout == "saved the model in out\n"
    figures = r"loss \d\.\d{4}  lr \S+  grad_norm [\d.]+  epoch [\d.]+  [\d,]+ tokens/s  \d:\d\d left"
    steps = re.findall(rf"^step (\d)/5  {figures}$", result.stderr, re.MULTILINE)
    assert steps == list("12345")
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_bar_that_fits(job, ranks):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 70, 0, 0))
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    shown = b""
    with subprocess.Popen(job.command(ranks), cwd=job.folder, env=os.environ | {"TERM": "xterm"}, **streams):
        os.close(terminal)
        with suppress(OSError):  # How the end of a terminal's output reads.
            while block := os.read(screen, 4096):
                shown += block
    os.close(screen)
    bars = re.findall(r"step \d/5 \[[#-]+\]  loss .* tokens/s  .* left", shown.decode())
    assert bars
    assert {len(bar) for bar in bars} == {69}

    screen_lines = []
    for line in shown.decode().split("\n"):
        *erasures, text = line.split("\x1b[A\r\x1b[K")
        screen_lines[len(screen_lines) - len(erasures) :] = [text.strip()]
    left_on_screen = "\n".join(screen_lines)
    log = json.loads((job.folder / "out/trainer_state.json").read_text())["log_history"]
    assert re.findall(r"step (\d)/5  loss (\S+)  lr (\S+)  grad_norm \S+  epoch \S+\n", left_on_screen) == [
        (str(entry["step"]), f"{entry['loss']:.4f}", f"{entry['learning_rate']:.2e}") for entry in log
    ]
    assert f"training loss: {log[0]['loss']:.4f} at step 1, {log[-1]['loss']:.4f} at step 5" in left_on_screen
    assert "[#" not in left_on_screen


def test_the_log_counts_every_token_once_an_epoch(job):
    rows = random_rows(20, 100, 12)
    output = job.train(3, global_batch_size=7, num_epochs=2, logging_steps=3)
    assert logged(output, "epoch") == [1, 2]
    assert logged(output, "tokens/total")[-1] == 2 * sum(len(row["labels"]) for row in rows)
    assert logged(output, "tokens/trainable")[-1] == 2 * sum(
        label >= 0 for row in rows for label in row["labels"]
    )
    each = logged(job.train(global_batch_size=7, num_epochs=2, output_dir="each"), "loss")
    assert logged(output, "loss") == pytest.approx([np.mean(each[:3]), np.mean(each[3:])], rel=1e-12)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_all_ranks_skip_a_step_that_is_not_finite_on_one(job, stage):
    shutil.copytree(MODELS / "llama", job.folder / "model")
    weights = {
        name: values.copy()
        for name, values in read_tensors(job.folder / "model" / "model.safetensors").items()
    }
    # Each norm multiplies the gradient of a sample that starts with this token by 1e15.
    weights["model.embed_tokens.weight"][100] = 0
    config = job.folder / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-30}))
    save_file(weights, job.folder / "model" / "model.safetensors")
    settings = {
        "base_model": "model",
        "zero_stage": stage,
        "shuffle_merged_datasets": False,
        "lr_scheduler": "constant",
    }

    rows = random_rows(8, 100, 12)
    write_rows(
        job.folder / "rows.jsonl",
        [*rows[:4], *rows[:2], {"input_ids": [100, 1, 2], "labels": [100, 1, 2]}, rows[0], *rows[4:]],
    )
    result = job.launch(3, **settings)
    assert result.returncode == 0
    assert "step 2 was skipped" in result.stderr
    assert logged(job.folder / "out", "skipped_steps") == [0, 1, 1]

    write_rows(job.folder / "rows.jsonl", rows)
    clean = job.train(3, **settings, output_dir="clean")
    assert (job.folder / "out" / "model.safetensors").read_bytes() == (
        clean / "model.safetensors"
    ).read_bytes()
    assert all(
        np.isfinite(values).all() for values in read_state(job.folder / "out" / "checkpoint-3").values()
    )


def test_a_model_that_does_not_fit_on_the_disk_is_an_error_and_leaves_nothing_half_written(job):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    result = run(job.command(1), job.folder, preexec_fn=limit_files)
    assert result.returncode == 1
    assert "model.safetensors: File too large" in result.stderr
    assert list((job.folder / "out").iterdir()) == []


def test_a_failure_inside_a_step_ends_all_ranks(job):
    job.samples()
    (cache,) = (job.folder / "last_run_prepared").iterdir()
    contents = bytearray(cache.read_bytes())
    contents[len(contents) // 2] ^= 1
    cache.write_bytes(contents)
    result = job.launch(3)
    assert result.returncode == 1
    assert "is damaged; delete it" in result.stderr


def test_preview_shows_text_or_else_ids(job):
    assert job.launch(1, "preview").stdout == job.launch(1, "preview", "--json").stdout != ""
    (job.folder / "text.txt").write_text("Red \x1b[31m é")
    shown = job.launch(
        1, "preview", base_model=TINY_LLAMA, datasets="[{path: text.txt, type: completion}]"
    ).stdout
    assert shown.endswith("trained\nRed \\u001b[31m é<|endoftext|>\n")
