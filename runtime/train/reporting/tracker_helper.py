"""Sends a run's log to Weights & Biases or MLflow through its official client. trackers.cpp starts it.

Standard input is a socket. zrun writes JSON lines to it: the setup, the log's entries, and the run's ending.
This process answers with lines of an event and a text:

    opened      the tracker has the run, and the text says where
    failing     sending failed, and will be tried again
    recovered   sending works again
    done        the tracker has everything
    abandoned   the last attempt failed
    unusable    no attempt can succeed until the user acts
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import shlex
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

Entry = dict[str, Any]
LONGEST_PAUSE_SECONDS = 60
LONGEST_TEXT = 400


class Unusable(Exception):
    """A problem that waiting does not solve."""


def import_client(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        advice = f"run 'pip install {name}', or set ZRUN_PYTHON to another Python"
        raise Unusable(f"{sys.executable}: {error}; {advice}") from error


def figures_of(entry: Entry) -> dict[str, float]:
    """zrun writes null for a figure that is not finite."""
    return {key: value for key, value in entry.items() if key != "step" and isinstance(value, (int, float))}


class WandbRun:
    """Uses the names of transformers, so that existing charts keep working."""

    def __init__(self, setup: Entry) -> None:
        self.wandb = wandb = import_client("wandb")
        try:
            self.run = wandb.init(
                project=setup["project"] or os.environ.get("WANDB_PROJECT") or "zrun",
                entity=setup["entity"] or None,
                name=setup["name"] or setup["run_id"] or None,
                id=setup["run_id"] or os.environ.get("WANDB_RUN_ID") or setup["id"],
                mode=setup["mode"] or None,
                resume="allow",
                config=setup["settings"],
                # This process has no output or code of the user's, and a git remote may hold a token.
                settings=wandb.Settings(console="off", disable_git=True, save_code=False),
            )
        except wandb.errors.UsageError as error:
            raise Unusable(str(error)) from error
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step", step_sync=True)
        self.first_new_step = self.run.step

    def describe(self) -> str:
        if self.run.disabled:
            return "disabled by WANDB_MODE"
        if self.run.offline:
            return f"offline; upload it with: wandb sync {shlex.quote(str(Path(self.run.dir).parent))}"
        known = f", which already has the steps before {self.first_new_step}" if self.first_new_step else ""
        return f"{self.run.url}{known}"

    def log(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry["step"] < self.first_new_step:
                continue
            row = {
                f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value
                for key, value in figures_of(entry).items()
            }
            self.run.log({**row, "train/global_step": entry["step"]}, step=entry["step"])

    def close(self, ending: str) -> None:
        self.run.finish(exit_code=0 if ending == "finished" else 1)
        self.wandb.teardown()


class MlflowRun:
    """MLflow chooses its own run ids, so a tag holds zrun's."""

    ID_TAG = "zrun.run_id"

    def __init__(self, setup: Entry) -> None:
        # The client's own retries would hide an outage for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        self.mlflow = import_client("mlflow")
        self.client = self.mlflow.MlflowClient(setup["uri"] or None)
        self.experiment = setup["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        run = self.find_or_create_run(setup)
        self.info = run.info
        self.client.update_run(self.info.run_id, status="RUNNING")
        # MLflow would store a repeated point twice, and refuses a new value for a parameter.
        self.known_points = {
            (name, point.step)
            for name in run.data.metrics
            for point in self.client.get_metric_history(self.info.run_id, name)
        }
        parameters = [
            self.mlflow.entities.Param(key, (value if isinstance(value, str) else json.dumps(value))[:6000])
            for key, value in setup["settings"].items()
            if key not in run.data.params
        ]
        self.client.log_batch(self.info.run_id, params=parameters)

    def find_or_create_run(self, setup: Entry) -> Any:
        found = self.client.get_experiment_by_name(self.experiment)
        if found and found.lifecycle_stage != "active":
            raise Unusable(f"the experiment {self.experiment!r} is deleted; restore it, or name another")
        experiment_id = found.experiment_id if found else self.client.create_experiment(self.experiment)
        runs = self.client.search_runs([experiment_id], f"tags.`{self.ID_TAG}` = '{setup['id']}'")
        if runs:
            return runs[0]
        tags = {self.ID_TAG: setup["id"]}
        return self.client.create_run(experiment_id, tags=tags, run_name=setup["name"] or None)

    def describe(self) -> str:
        return f"run {self.info.run_name} in {self.experiment}, at {self.client.tracking_uri}"

    def log(self, entries: list[Entry]) -> None:
        now_ms = round(time.time() * 1000)
        points = []
        for entry in entries:
            for key, value in figures_of(entry).items():
                name = re.sub(r"[^\w\-. :/]", "_", key)
                if (name, entry["step"]) not in self.known_points:
                    points.append(self.mlflow.entities.Metric(name, float(value), now_ms, entry["step"]))
        self.client.log_batch(self.info.run_id, metrics=points)

    def close(self, ending: str) -> None:
        status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending]
        self.client.set_terminated(self.info.run_id, status)


def without_secrets(text: str, setup: Entry) -> str:
    """Clients quote their addresses in errors, and servers may quote a request."""
    secrets = [value for name, value in os.environ.items() if re.search("KEY|PASSWORD|SECRET|TOKEN", name)]
    for uri in (setup.get("uri", ""), os.environ.get("MLFLOW_TRACKING_URI", "")):
        credentials = uri.partition("://")[2].rpartition("@")[0]
        password = credentials.partition(":")[2]
        secrets += [credentials, password, unquote(password), uri.partition("?")[2]]
    for secret in sorted(secrets, key=len, reverse=True):
        # A variable such as TOKENIZERS_PARALLELISM=false is no secret.
        if len(secret) > len("false"):
            text = text.replace(secret, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


class Connection:
    """Reads zrun's lines on a thread, so that a slow tracker never fills the socket."""

    def __init__(self) -> None:
        # A client's own child processes must inherit neither the socket nor the files of zrun's libraries.
        os.closerange(3, 4096)
        self.socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.lines = self.socket.makefile("rb")
        self.setup: Entry = json.loads(self.lines.readline())
        self.unsent: list[Entry] = []
        self.ending = "failed"  # Unless zrun says otherwise before it exits.
        self.has_ended = threading.Event()
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        # If zrun is killed, the last line may be cut.
        with contextlib.suppress(OSError, ValueError):
            for line in self.lines:
                message = json.loads(line)
                if "ending" in message:
                    self.ending = message["ending"]
                    self.has_ended.set()
                elif isinstance(message["entry"], dict) and isinstance(message["entry"].get("step"), int):
                    self.unsent.append(message["entry"])
        # zrun has exited, so nobody else limits the wait for the tracker.
        self.has_ended.set()
        time.sleep(self.setup["timeout"])
        os.killpg(0, signal.SIGKILL)

    def report(self, event: str, text: object = "") -> None:
        line = " ".join(without_secrets(str(text), self.setup).split())
        if event != "opened" and len(line) > LONGEST_TEXT:
            line = line[:LONGEST_TEXT] + "..."
        with contextlib.suppress(OSError):
            self.socket.sendall(f"{event} {line}\n".encode(errors="replace"))


def send_log(zrun: Connection) -> None:
    open_run = WandbRun if zrun.setup["client"] == "wandb" else MlflowRun
    run: WandbRun | MlflowRun | None = None
    has_opened = False
    failures = 0
    while True:
        is_last_attempt = zrun.has_ended.is_set()
        try:
            run = run or open_run(zrun.setup)
            if not has_opened:
                zrun.report("opened", run.describe())
                has_opened = True
            entries = zrun.unsent[:]
            run.log(entries)
            del zrun.unsent[: len(entries)]
            if failures:
                zrun.report("recovered")
                failures = 0
            if is_last_attempt:
                run.close(zrun.ending)
                return zrun.report("done")
        except Unusable as error:
            return zrun.report("unusable", error)
        except Exception as error:
            zrun.report("abandoned" if is_last_attempt else "failing", str(error) or repr(error))
            if is_last_attempt:
                return None
            # A failed request may have arrived, and opening the run again finds that out.
            run = None
            failures += 1
        zrun.has_ended.wait(min(2**failures, LONGEST_PAUSE_SECONDS))


if __name__ == "__main__":
    send_log(Connection())
