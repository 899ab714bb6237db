"""Runs the real zrun program, under the real mpirun, and reads what it wrote."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "test" / "fixtures" / "models"
TINY_LLAMA = ROOT / "examples" / "tiny-llama"
ZRUN = os.environ.get("ZRUN", str(ROOT / "build" / "bin" / "zrun"))
MPIRUN = os.environ.get("MPIRUN", "mpirun")
# Real English that does not change from one commit to the next.
PROSE = ROOT / "LICENSE"


class Job:
    """A train.cfg in a folder of its own. Keyword arguments of the methods become --key=value."""

    def __init__(self, folder, **config):
        """Without keys, it uses the train.cfg that is there."""
        self.folder = folder
        if not config:
            return
        defaults = {"learning_rate": 1e-3, "logging_steps": 1, "threads": 1, "output_dir": "out"}
        (folder / "train.cfg").write_text(json.dumps(defaults | config, default=str, indent=1))

    def command(self, ranks, /, *words, **overrides):
        launcher = [MPIRUN, "-np", str(ranks)] if ranks > 1 else []
        return [
            *launcher,
            ZRUN,
            *words,
            "train.cfg",
            *(f"--{key}={value}" for key, value in overrides.items()),
        ]

    def launch(self, ranks=1, /, *words, **overrides):
        return run(self.command(ranks, *words, **overrides), self.folder)

    def train(self, ranks=1, **overrides):
        result = self.launch(ranks, **overrides)
        assert result.returncode == 0, result.stderr
        return self.folder / str(overrides.get("output_dir", "out"))

    def samples(self, **overrides):
        result = self.launch(1, "preview", "--json", **overrides)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


def run(command, folder, **options):
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=600, check=False, **options
    )


def wait_for(find, seconds=60, log=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, log()[-3000:]
        time.sleep(0.02)
    return found


def default_signals():
    """The tests themselves may have been started in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def running(job, ranks=1, /, *, prefix=(), **overrides):
    """A job that has taken a step. Its messages go to the file `log` in its folder."""
    log = job.folder / "log"
    with log.open("w") as file:
        command = [*prefix, *job.command(ranks, **overrides)]
        process = subprocess.Popen(
            command,
            cwd=job.folder,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            preexec_fn=default_signals,
        )
    try:
        wait_for(lambda: "tokens/s" in log.read_text(), log=log.read_text)
        yield process
    finally:
        process.kill()
        process.wait()


def small_job(folder, **config):
    """One that trains a random model for six quick steps, and saves every second."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 300}
    defaults = {
        "base_model": write_model_config(folder / "model", **sizes),
        "reinit_weights": True,
        "datasets": [{"path": write_rows(folder / "rows.jsonl", random_rows(50, 300, 12))}],
        "sequence_len": 12,
        "global_batch_size": 4,
        "max_steps": 6,
        "save_steps": 2,
    }
    return Job(folder, **defaults | config)


def checkpoints_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def random_rows(count, vocabulary, longest, seed=0):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [generator.randrange(vocabulary) for _ in range(generator.randint(3, longest))]
        prompt = generator.randrange(len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_model_config(folder, **changes):
    folder.mkdir()
    config = json.loads((TINY_LLAMA / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logged(output, key):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def decode_int8(blocks):
    """As docs/formats.md describes it. The last block's padding stays."""
    scale = blocks[:, :4].copy().view("<u4").astype(np.int64)
    codes = blocks[:, 4:].astype(np.int64)
    signed = scale >> 31 == 1
    top = np.where(signed, 127, 255)
    level = codes & top
    size = ((scale & 0x7FFFFFFF) - ((top - level) << 20)).astype("<u4").view("<f4")
    return np.where(level == 0, np.float32(0), np.where(signed & (codes > 127), -size, size)).ravel()


def read_tensors(path):
    """Through the safetensors library, which checks the file; bf16 is widened, as NumPy lacks it."""
    tensors = {}
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] == "U8":
            tensors[name] = decode_int8(np.frombuffer(stored["data"], "u1").reshape(stored["shape"]))
            continue
        values = np.frombuffer(stored["data"], {"F32": "<f4", "BF16": "<u2", "I64": "<i8"}[stored["dtype"]])
        if stored["dtype"] == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        tensors[name] = values.reshape(stored["shape"])
    return tensors


def read_state(checkpoint):
    """Each flat tensor of optimizer state, joined from the shards in rank order."""
    pieces = defaultdict(list)
    for shard in sorted(
        checkpoint.glob("*_optim_states.safetensors"), key=lambda path: int(path.name.split("_")[4])
    ):
        for name, values in read_tensors(shard).items():
            pieces[name].append(values)
    return {name: np.concatenate(parts) for name, parts in pieces.items()}


def relative_error(got, want):
    return np.linalg.norm(np.ravel(got) - np.ravel(want)) / np.linalg.norm(want)
