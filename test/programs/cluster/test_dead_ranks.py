"""Ranks that are killed, frozen, cut off, slow or at odds, under the real mpirun."""

import contextlib
import itertools
import os
import re
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import MODELS, MPIRUN, ZRUN, Job, free_port, random_rows, run, wait_for, write_rows
from network_hosts import HOSTS, SUBNET

ENDLESS = {"max_steps": 10_000_000, "logging_steps": 20}
# Seconds of it. A rank is lost after 70% of them.
PEER_TIMEOUT = 3
HOST = re.escape(socket.gethostname())


@pytest.fixture
def job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(24, 31, 12))
    settings = {"global_batch_size": 3, "max_steps": 4, "save_strategy": "no", "overwrite_output_dir": True}
    return Job(tmp_path, base_model=MODELS / "llama", datasets=[{"path": rows}], **settings)


class Running:
    """A launcher. Its ranks are known by a mark in their environment."""

    def __init__(self, command, folder):
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"TEST_LOG": str(self.log)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks().values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.launcher.terminate()
        self.launcher.wait(60)

    def ranks(self):
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() != self.log.parent:
                    continue
                variables = (entry / "environ").read_text(errors="replace")
                rank = re.search("OMPI_COMM_WORLD_RANK=([0-9]+)", variables)
                if rank and f"TEST_LOG={self.log}\0" in variables:
                    found[int(rank[1])] = int(entry.name)
        return found

    def steps(self):
        assert self.launcher.poll() is None, self.log.read_text()
        return len(re.findall("^step .*loss", self.log.read_text(), re.MULTILINE))

    def await_training(self):
        """Long enough for a heartbeat to tell of it."""
        for pause in (0.5, 0):
            before = self.steps()
            wait_for(lambda before=before: self.steps() > before)
            time.sleep(pause)

    def errors(self):
        return re.findall("zrun: error: (.*)", self.log.read_text())

    def end(self):
        """The exit status and the one error."""
        status = self.launcher.wait(60)
        wait_for(lambda: not self.ranks(), 20)
        assert len(self.errors()) == 1, self.log.read_text()[-3000:]
        return status, self.errors()[0]


def loss_of(rank, host):
    return rf"lost rank {rank} on {host} in step [1-9]\d* \(last collective: an? \w+"


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_ends_the_job_and_is_named_once(job, fate, rank):
    with Running(job.command(3, peer_timeout=PEER_TIMEOUT, **ENDLESS), job.folder) as running:
        running.await_training()
        os.kill(running.ranks()[rank], fate)
        status, error = running.end()
    assert re.match(loss_of(rank, HOST), error)
    assert ("peer_timeout" in error) == (fate == signal.SIGSTOP)
    # mpirun passes on the status of the first rank to end.
    assert status == (75 if fate == signal.SIGSTOP else 128 + signal.SIGKILL)


@contextlib.contextmanager
def stuck_disk(folder):
    """Rank 0 hangs in a write: that of a preview far larger than its pipe, which nobody reads."""
    write_rows(folder / "rows.jsonl", random_rows(4000, 31, 12))
    os.mkfifo(folder / "pipe")
    reader = os.open(folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    yield reader
    os.close(reader)


def test_a_rank_that_is_stuck_in_a_write_is_alive_and_still_ends_with_the_job(job):
    preview = ["sh", "-c", 'exec "$@" > pipe', "sh", *job.command(1, "preview", "--json")]
    with stuck_disk(job.folder) as reader, Running([MPIRUN, "-np", "2", *preview], job.folder) as running:
        assert select.select([reader], [], [], 60)[0]
        time.sleep(2)
        frozen = time.monotonic()
        os.kill(running.ranks()[1], signal.SIGSTOP)
        status, error = running.end()
    # Rank 0 was stuck for longer than rank 1 was silent, and by the default limit.
    assert time.monotonic() - frozen > 5
    assert status == 75
    assert re.match(f"lost rank 1 on {HOST} before its first step .*an exchange.*silent for 7 s", error)


def test_a_job_that_is_suspended_as_a_whole_goes_on(job):
    command = job.command(3, peer_timeout=PEER_TIMEOUT, ddp_timeout=PEER_TIMEOUT, **ENDLESS)
    with Running(command, job.folder) as running:
        running.await_training()
        processes = running.ranks().values()
        for fate, pause in [(signal.SIGSTOP, PEER_TIMEOUT + 1), (signal.SIGCONT, 0.5)]:
            for process in processes:
                os.kill(process, fate)
            time.sleep(pause)
        running.await_training()
        assert running.errors() == []


def test_a_rank_that_never_starts_mpi_ends_the_job(job, monkeypatch):
    monkeypatch.setenv("ZRUN_JOIN_TIMEOUT", "1")
    with Running(
        [MPIRUN, "-np", "1", *job.command(1), ":", "-np", "1", "sleep", "600"], job.folder
    ) as running:
        status, error = running.end()
    assert status == 75
    assert "for all 2 ranks to start MPI" in error


def test_an_error_in_joining_is_printed_once(job):
    place = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "ZRUN_MASTER_PORT": str(free_port())}
    environment = os.environ | place | {"ZRUN_JOIN_TIMEOUT": "3"}
    options = {"cwd": job.folder, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(job.command(1), env=environment | {"RANK": rank}, **options) for rank in "01"]
    first, second = (rank.communicate(timeout=60)[1] for rank in ranks)
    assert "rank 2 of 3 did not join" in first
    assert second == ""
    assert [rank.returncode for rank in ranks] == [75, 75]


def addresses_at(port):
    """Of this machine's sockets on that port, as the kernel prints them."""
    tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    return set(re.findall(rf"^ *\d+: (\w+):{port:04X} ", tables, re.MULTILINE))


def test_the_control_plane_is_on_loopback_and_strangers_do_not_disturb_it(job, monkeypatch):
    port = free_port()
    monkeypatch.setenv("ZRUN_MASTER_PORT", str(port))
    with Running(job.command(3, **ENDLESS), job.folder) as running, contextlib.ExitStack() as strangers:
        addresses = set()
        junk = itertools.cycle([b"", b"GET / HTTP/1.1\r\n\r\n", b"\2\0\0\0\x2a\0", b"\xff" * 4])
        while not running.steps():
            with contextlib.suppress(ConnectionError):
                stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", port)))
                addresses |= addresses_at(port)
                stranger.sendall(next(junk))
            time.sleep(0.001)
        assert addresses | addresses_at(port) == {"0100007F"}
        # Once all have joined, nobody else is even heard.
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        running.await_training()
        assert "zrun: error" not in running.log.read_text()
        assert "unwatched" not in running.log.read_text()


def test_a_job_goes_on_unwatched_if_its_port_is_taken(job, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        monkeypatch.setenv("ZRUN_MASTER_PORT", str(other_program.getsockname()[1]))
        result = job.launch(2)
    assert result.returncode == 0, result.stderr
    assert len(re.findall("warning: the ranks cannot monitor each other.*cannot listen", result.stderr)) == 1


@pytest.mark.parametrize("case", ["kind", "size", "exchange", "end", "slow"])
def test_ranks_at_odds_get_an_error_that_says_how(tmp_path, case):
    """The cases, which leave MPI unfit for another, are in communicator_test.cpp."""
    program = Path(ZRUN).parents[1] / "test" / "unit_tests"
    launcher = [MPIRUN, "--prtemca", "prte_allowed_exit_without_sync", "1", "-np", "2"]
    result = run([*launcher, program, "[at_odds]", "--section", case], tmp_path)
    assert result.stdout.count("All tests passed") == 2, result.stdout + result.stderr


def test_three_hosts_give_the_bits_of_one_with_a_control_plane_or_without(job, network, monkeypatch):
    weights = job.train() / "model.safetensors"
    want = weights.read_bytes()
    for is_barred in (False, True):
        weights.unlink()
        if is_barred:
            monkeypatch.setenv("ZRUN_MASTER_ADDR", f"{SUBNET}.99")
            monkeypatch.setenv("ZRUN_JOIN_TIMEOUT", "60")
        result = run(network.mpirun(job.folder, job.command(1)), job.folder)
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("cannot monitor each other") == is_barred
        assert weights.read_bytes() == want


@pytest.mark.parametrize("rank", [0, 2])
def test_a_host_that_is_cut_off_ends_the_job_and_is_named(job, network, rank):
    command = network.mpirun(job.folder, job.command(1, peer_timeout=PEER_TIMEOUT, **ENDLESS))
    with Running(command, job.folder) as running:
        running.await_training()
        network.cut_off(HOSTS[rank])
        wait_for(lambda: not running.ranks())
        # mpirun itself waits for its daemon on that host for as long as TCP does.
        network.give_up_connections_soon(HOSTS[0])
        status, error = running.end()
    assert re.match(loss_of(rank, HOSTS[rank]), error)
    # When its own host is cut off, mpirun forgets the status of its ranks.
    assert status == 75 or rank == 0
