"""Starts the real zrun, on one rank or several, and reads what it wrote."""

import contextlib
import hashlib
import json
import os
import queue
import socket
import subprocess
import threading
import unittest
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from item import WARNINGS_FILE, require

ZRUN = os.environ["ZRUN"]
DEFAULTS = {
    "device": "cuda",
    "learning_rate": 1e-4,
    "lr_scheduler": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "shuffle_merged_datasets": False,
}


class Process:
    """A running program, whose output is copied to the item's log line by line."""

    def __init__(self, command: Sequence[str], variables: dict[str, str] | None = None) -> None:
        print("$", *command)
        self.lines: list[str] = []
        self.popen = subprocess.Popen(
            command,
            env=os.environ | (variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

        self._unread: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        """On a thread, so that the log has every rank's lines even if the item is killed for a hang."""
        for line in self.popen.stdout or []:
            print(line, end="")
            self.lines.append(line.rstrip())
            if line.startswith("warning:"):
                with WARNINGS_FILE.open("a") as file:
                    file.write(line)
            self._unread.put(line)
        self._unread.put("")

    def wait(self) -> int:
        self._reader.join()
        return self.popen.wait()

    def fail(self) -> None:
        status = self.wait()
        causes = [line.strip() for line in self.lines if "FAILED" in line or "error" in line.lower()]
        require(False, f"exit status {status}" + "".join(f": {cause}" for cause in causes[:1]))

    def succeed(self) -> "Process":
        if self.wait() != 0:
            self.fail()
        return self

    def read_until(self, start: str) -> str:
        found = next((line for line in iter(self._unread.get, "") if line.startswith(start)), "")
        if not found:
            self.fail()
        return found

    def kill(self) -> None:
        self.popen.kill()
        self.wait()


class Job:
    """A config, whose output_dir is `name`."""

    def __init__(self, name: str | Path, **config: Any) -> None:
        self.output = Path(name)
        self.config_file = Path(f"{self.output.name}.cfg")
        self.config_file.write_text(json.dumps(DEFAULTS | config | {"output_dir": name}, default=str))

    def command(self, *words: str) -> list[str]:
        return [ZRUN, *words, str(self.config_file)]

    def plan(self, *words: str) -> dict[str, Any]:
        plan: dict[str, Any] = json.loads(subprocess.check_output(self.command("plan", "--json", *words)))
        return plan

    def skip_unless_it_fits(self) -> None:
        plan = self.plan()
        if plan["fits"] is False or plan["remedies"]:
            raise unittest.SkipTest(f"it needs {plan['peak_bytes'] / 2**30:.1f} GiB and a margin on the GPU")

    @contextlib.contextmanager
    def ranks_on_one_gpu(self, ranks: int, **variables: str) -> Iterator[list[Process]]:
        """Started with torchrun's variables, because the machine may have no launcher."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        variables |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "ZRUN_MASTER_PORT": port}
        variables |= {"ZRUN_TEST_SHARE_GPU": "1", "NCCL_DEBUG": "WARN"}
        processes = [Process(self.command(), variables | {"RANK": str(rank)}) for rank in range(ranks)]
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()

    def train(self) -> "Job":
        Process(self.command()).succeed()
        return self

    def logged(self, key: str) -> list[float]:
        history = json.loads((self.output / "trainer_state.json").read_text())["log_history"]
        return [float("nan") if entry[key] is None else entry[key] for entry in history if key in entry]

    def fingerprint(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        [weights] = self.output.glob("*.safetensors")
        with weights.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
        return {"weights": digest.hexdigest(), **{key: self.logged(key) for key in ("loss", "grad_norm")}}


def require_same_bits(got: dict[str, Any], want: dict[str, Any]) -> None:
    differences = [f"{key} is {got[key]}, not {want[key]}" for key in want if got[key] != want[key]]
    require(not differences, "; ".join(differences))
