"""Runs the real zupload and zckpt against a test hub of their own."""

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

PROGRAMS = Path(os.environ.get("ZRUN", Path(__file__).resolve().parents[2] / "build" / "bin" / "zrun")).parent
# The official client has an environment of its own, because transformers holds back the one beside it.
CLIENT_BIN = Path(os.environ.get("HF_CLIENT_BIN") or Path(sys.prefix).with_name("client") / "bin")
HF = CLIENT_BIN / "hf"
REPO = "org/model"
MIB = 1 << 20
XORB_BYTES = 8 * MIB
BULK = ("xorb", "part", "basic")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".gitattributes")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def on_nth(count, kinds, action):
    """A hook for the hub that calls `action` on the nth request of these kinds, and returns what it does."""
    lock = threading.Lock()
    seen = 0

    def hook(request):
        nonlocal seen
        if request.kind not in ([kinds] if isinstance(kinds, str) else kinds):
            return None
        with lock:
            seen += 1
            is_due = seen == count
        return action() if is_due else None

    return hook


def always(kind, answer):
    return lambda request: answer if request.kind == kind else None


class Site:
    """A user's machine, with the folder `ckpt`, and a hub."""

    def __init__(self, hub, folder):
        self.hub = hub
        self.folder = folder
        self.source = folder / "ckpt"
        self.source.mkdir()
        self.environment = hub.client_environment(folder / "home")
        self.journals = folder / "home" / "state" / "zrun" / "uploads"
        self.flags = []

    def use(self, transport):
        self.flags = ["--transport", "xet" if transport == "xet" else "lfs"]
        self.hub.settings.multipart = transport != "basic"
        self.hub.settings.part_bytes = XORB_BYTES

    def without_grants(self, xorb_head):
        self.hub.settings.xorb_grants = False
        self.hub.settings.xorb_head = xorb_head

    def write(self, files):
        for name, data in files.items():
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            (self.source / name).write_bytes(data)

    def start(self, program, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [PROGRAMS / program, *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **(pipes | options))

    def finish(self, process, status=0):
        try:
            process.output, process.errors = process.communicate(timeout=120)
        finally:
            process.kill()
        assert process.returncode == status, process.errors
        assert self.hub.token not in process.output + process.errors
        assert "Signature=" not in process.errors
        return process

    def run(self, program, *words, status=0, **options):
        return self.finish(self.start(program, *words, **options), status)

    def start_upload(self, *words, **options):
        return self.start("zupload", "ckpt", REPO, *self.flags, *words, **options)

    def upload(self, *words, status=0, **options):
        return self.finish(self.start_upload(*words, **options), status)

    def report(self, *words):
        return json.loads(self.upload("--json", *words).output)

    def run_until_killed(self, count, kinds, *command, hook="after"):
        """Kills the program at the nth such request: by default between its effect and its reply."""
        started = threading.Event()

        def kill():
            started.wait()
            process.kill()
            process.wait()

        setattr(self.hub, hook, on_nth(count, kinds, kill))
        process = self.start(*command)
        started.set()
        self.finish(process, status=-9)
        setattr(self.hub, hook, None)
        self.hub.client_restarted()

    def upload_until_killed(self, count, kinds, *words, hook="after"):
        self.run_until_killed(count, kinds, "zupload", "ckpt", REPO, *self.flags, *words, hook=hook)

    def requests(self, *kinds):
        return [request for request in self.hub.requests if request.kind in kinds]

    def received_bytes(self):
        return sum(request.received for request in self.requests(*BULK))

    def assert_uploaded(self, commits=1):
        assert self.hub.files(REPO) == digests(self.source)
        assert len(self.hub.commits(REPO)) == commits
