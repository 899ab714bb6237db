"""The official clients get the log: W&B's in offline mode, and MLflow's with its own server on loopback."""

import contextlib
import json
import os
import re
import select
import shlex
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
from harness import ZRUN, free_port, logged, run, running, small_job, wait_for

PYTHON = Path(sys.prefix).with_name("trackers") / "bin" / "python"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}
# An offline run is a LevelDB log of W&B's protobuf records, after a header of 7 bytes.
READ_OFFLINE_RUN = """
import json, struct, sys
from wandb.proto.wandb_internal_pb2 import Record
def records(log, at=7, block=32768, pieces=b""):
    while at < len(log):
        size, kind = struct.unpack_from("<HB", log, at + 4)
        pieces, at = pieces + log[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        if -at % block < 7:
            at += -at % block
def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
run = {"rows": []}
for record in records(open(sys.argv[1], "rb").read()):
    if record.HasField("run"):
        run |= {"id": record.run.run_id, "project": record.run.project, "name": record.run.display_name}
        run["config"] = values(record.run.config.update)
    if record.HasField("history"):
        run["rows"].append(values(record.history.item))
    if record.HasField("exit"):
        run["exit_code"] = record.exit.exit_code
print(json.dumps(run))
"""


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    own = {"HOME": tmp_path, "ZRUN_PYTHON": PYTHON, "no_proxy": "127.0.0.1", "WANDB_MODE": "offline"}
    for name, value in (NO_TELEMETRY | own).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")


class Mlflow:
    def __init__(self, port):
        self.port = port
        self.uri = f"http://127.0.0.1:{port}"

    def call(self, path, body=None, **query):
        url = f"{self.uri}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def runs(self, experiment):
        with contextlib.suppress(OSError):
            found = self.call("experiments/get-by-name", experiment_name=experiment)["experiment"]
            return self.call("runs/search", {"experiment_ids": [found["experiment_id"]]}).get("runs", [])
        return []

    def points(self, run, key):
        history = self.call("metrics/get-history", run_id=run["info"]["run_id"], metric_key=key)
        return sorted((point["step"], point["value"]) for point in history.get("metrics", []))


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [PYTHON, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    variables = {"PATH": f"{PYTHON.parent}:{os.defpath}", "HOME": str(folder), **NO_TELEMETRY}
    # Its background jobs and its catalogue of models would start more processes, and use the network.
    variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///runs.db"],
            cwd=folder,
            env=variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_for(lambda: "startup complete" in (folder / "log").read_text(), 300, (folder / "log").read_text)
        yield Mlflow(port)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def points_in_log(output, key):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], entry[key]) for entry in history if key in entry]


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stderr


def offline_run(messages):
    [folder] = shlex.split(re.search(r"wandb sync (.*)", messages)[1])
    [file] = Path(folder).glob("*.wandb")
    result = run([PYTHON, "-c", READ_OFFLINE_RUN, file], folder)
    succeeded(result)
    return json.loads(result.stdout)


def advised_command(messages):
    command = shlex.split(re.findall(r"later, run: (.*)", messages)[-1])
    assert command[0] == "zrun"
    return [ZRUN, *command[1:]]


def test_wandb_gets_the_log_and_a_resume_continues_its_run(tmp_path):
    name = 'it\'s "mine" $(x)\u2603'
    job = small_job(tmp_path, wandb_project="p", wandb_name=name, val_set_size=4, hf_token="hunter22")
    first = offline_run(succeeded(job.launch(2, comet_api_key="hunter22")))
    assert (first["project"], first["name"], first["exit_code"]) == ("p", name, 0)
    assert first["config"]["max_steps"] == 6
    assert first["config"]["datasets"] == [{"path": str(tmp_path / "rows.jsonl")}]
    assert not [file for file in tmp_path.glob("wandb/*/*.wandb") if b"hunter22" in file.read_bytes()]
    for key, own in [("train/loss", "loss"), ("eval/loss", "eval_loss"), ("train/grad_norm", "grad_norm")]:
        points = [(row["train/global_step"], row[key]) for row in first["rows"] if key in row]
        assert points == points_in_log(tmp_path / "out", own)

    checkpoint = tmp_path / "out" / "checkpoint-2"
    resumed = offline_run(succeeded(job.launch(resume_from_checkpoint=checkpoint, output_dir="resumed")))
    assert resumed["id"] == first["id"]
    assert [row["_step"] for row in resumed["rows"]] == list(range(7))
    other = job.launch(resume_from_checkpoint=checkpoint, output_dir="other", learning_rate=0.01)
    assert offline_run(succeeded(other))["id"] != first["id"]


def test_mlflow_gets_each_point_once_across_a_resume(tmp_path, mlflow):
    uri = mlflow.uri.replace("://", "://me:hunter22@")
    job = small_job(tmp_path, mlflow_experiment_name="resume", mlflow_tracking_uri=uri, val_set_size=4)
    messages = succeeded(job.launch(mlflow_run_name="first"))
    assert "tracker  MLflow: run first in resume" in messages
    messages += succeeded(job.launch(resume_from_checkpoint="out/checkpoint-4", max_steps=8))
    [tracked] = mlflow.runs("resume")
    assert tracked["info"]["status"] == "FINISHED"
    assert {"key": "learning_rate", "value": "0.001"} in tracked["data"]["params"]
    assert "hunter22" not in messages + json.dumps(tracked)
    assert [step for step, _ in mlflow.points(tracked, "loss")] == list(range(1, 9))
    assert mlflow.points(tracked, "loss")[6:] == points_in_log(tmp_path / "out", "loss")[6:]
    assert mlflow.points(tracked, "eval_loss")[-1] == points_in_log(tmp_path / "out", "eval_loss")[-1]

    job.train(overwrite_output_dir=True)
    assert len(mlflow.runs("resume")) == 2


def test_a_server_that_is_down_gets_the_log_later(tmp_path, mlflow):
    job = small_job(tmp_path, mlflow_experiment_name="later")
    down = f"http://me:hunter22@127.0.0.1:{free_port()}"
    messages = succeeded(job.launch(mlflow_tracking_uri=down, output_dir="my out"))
    assert "MLflow does not have the whole log" in messages
    assert "hunter22" not in messages
    command = advised_command(messages)
    assert run([word.replace("URI", down) for word in command], tmp_path).returncode == 75
    for _ in range(2):
        succeeded(run([word.replace("URI", mlflow.uri) for word in command], tmp_path))
    [tracked] = mlflow.runs("later")
    assert mlflow.points(tracked, "loss") == points_in_log(tmp_path / "my out", "loss")


@pytest.mark.parametrize(
    ("python", "message"),
    [
        (sys.executable, "run 'pip install wandb'"),
        ("nowhere", "cannot start 'nowhere'"),
        ("false", "ended early"),
    ],
)
def test_a_missing_client_costs_no_step(tmp_path, monkeypatch, python, message):
    (tmp_path / "wandb").mkdir()  # An earlier run's folder must not pass for the client.
    monkeypatch.setenv("ZRUN_PYTHON", python)
    messages = succeeded(small_job(tmp_path, wandb_project="p").launch())
    assert message in messages
    assert len(logged(tmp_path / "out", "loss")) == 6
    if python == "nowhere":
        # The program has the helper inside it, and finds the user's Python on PATH.
        monkeypatch.delenv("ZRUN_PYTHON")
        monkeypatch.setenv("PATH", f"{PYTHON.parent}:{os.defpath}")
        command = [shutil.copy(ZRUN, tmp_path), *advised_command(messages)[1:]]
        sent = offline_run(succeeded(run(command, tmp_path)))
        assert [row["train/loss"] for row in sent["rows"]] == logged(tmp_path / "out", "loss")


def test_wandb_without_a_login_says_so(tmp_path):
    messages = succeeded(small_job(tmp_path, use_wandb=True, wandb_mode="online").launch())
    assert "wandb login" in messages
    assert run(advised_command(messages), tmp_path).returncode == 2


def test_a_helper_that_reads_nothing_stalls_nothing(tmp_path, monkeypatch):
    stuck = tmp_path / "stuck"
    stuck.write_text("#!/bin/sh\necho $$ > pid\nexec sleep 600\n")
    stuck.chmod(0o755)
    monkeypatch.setenv("ZRUN_PYTHON", str(stuck))
    # The log is several times what a socket holds.
    job = small_job(tmp_path, use_wandb=True, tracker_timeout=1, max_steps=1500, save_steps=1500)
    assert "took longer than tracker_timeout" in succeeded(job.launch(global_batch_size=1))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_servers_that_never_answer_stall_nothing(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", uri)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        job = small_job(
            tmp_path, use_wandb=True, wandb_mode="online", use_mlflow=True, mlflow_tracking_uri=uri
        )
        assert succeeded(job.launch(tracker_timeout=5)).count("does not have the whole log") == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, "KILLED"), (signal.SIGKILL, "FAILED")])
def test_a_run_that_ends_early_is_closed(tmp_path, mlflow, number, status):
    job = small_job(tmp_path, mlflow_experiment_name=status, mlflow_tracking_uri=mlflow.uri, max_steps=10**7)
    with running(job, save_steps=10**6, logging_steps=200) as process:
        [tracked] = wait_for(lambda: mlflow.runs(status), 120)
        wait_for(lambda: mlflow.points(tracked, "loss"))
        process.send_signal(number)
        process.wait()
    wait_for(lambda: mlflow.runs(status)[0]["info"]["status"] == status)


@contextlib.contextmanager
def forwarding(port, to_port):
    class Forwarder(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", to_port)) as server, contextlib.suppress(OSError):
                other = {server: self.request, self.request: server}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", port), Forwarder) as forwarder:
        threading.Thread(target=forwarder.serve_forever).start()
        try:
            yield
        finally:
            forwarder.shutdown()


def test_a_server_that_comes_back_is_caught_up(tmp_path, mlflow):
    port, log = free_port(), tmp_path / "log"
    job = small_job(tmp_path, mlflow_experiment_name="back", mlflow_tracking_uri=f"http://127.0.0.1:{port}")
    with running(job, max_steps=10**7, save_steps=10**6, logging_steps=200) as process:
        wait_for(lambda: "zrun keeps trying" in log.read_text(), 120, log.read_text)
        with forwarding(port, mlflow.port):
            try:
                wait_for(lambda: "MLflow works again" in log.read_text(), 120, log.read_text)
            finally:
                process.send_signal(signal.SIGUSR1)
                process.wait()
    [tracked], [checkpoint] = mlflow.runs("back"), tmp_path.glob("out/checkpoint-*")
    assert mlflow.points(tracked, "loss") == points_in_log(checkpoint, "loss")
    assert log.read_text().count("warning:") == 1


def test_a_run_without_a_tracker_can_be_sent_from_its_checkpoint(tmp_path, mlflow):
    job = small_job(tmp_path)
    assert "set wandb_project or mlflow_experiment_name" in job.launch(1, "track").stderr
    keys = {"mlflow_experiment_name": "untracked", "mlflow_tracking_uri": mlflow.uri}
    assert "has no trainer_state.json" in job.launch(1, "track", **keys).stderr
    output = job.train()
    (output / "trainer_state.json").rename(tmp_path / "final")
    assert "checkpoint-6" in job.launch(1, "track", **keys).stdout
    (tmp_path / "final").rename(output / "trainer_state.json")
    succeeded(job.launch(1, "track", **keys))
    [tracked] = mlflow.runs("untracked")
    assert mlflow.points(tracked, "loss") == points_in_log(output, "loss")


@pytest.mark.parametrize("keys", [{"wandb_mode": "disabled"}, {"use_wandb": False}])
def test_a_tracker_that_is_off_starts_nothing(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("ZRUN_PYTHON", "nowhere")
    assert "W&B" not in succeeded(small_job(tmp_path, wandb_project="p", **keys).launch())
