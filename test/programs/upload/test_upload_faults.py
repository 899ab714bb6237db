"""An upload outlasts a server that fails, and a file that changes."""

import itertools
import mmap
import os
import subprocess
import threading
import time

import pytest
from hub_harness import BULK, MIB, REPO, XORB_BYTES, always, noise, on_nth
from testhub import Fault, Reply

SIZE = 4 * XORB_BYTES + 12_345


@pytest.fixture
def files(site):
    site.write({"big.bin": noise(SIZE), "other.bin": noise(MIB, 1), "config.json": b"{}"})


pytestmark = pytest.mark.usefixtures("files")


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("kind", ["xet", "multipart", "basic"])
def test_a_tenth_of_all_requests_fail(site, kind, seed):
    site.use(kind)
    site.write({f"{number}.bin": noise(5000, number) for number in range(20)})
    site.hub.settings.failure_share = 0.1
    site.hub.settings.seed = seed
    assert site.report()["retries"] > 0
    site.assert_uploaded()


@pytest.mark.parametrize("fault", [Fault.RESET, Fault.LOSE_REPLY, Fault.ERROR_AFTER_EFFECT, Fault.CUT_REPLY])
def test_the_first_request_of_every_kind_fails(site, transport, fault):
    seen = set()

    def fail_once(request):
        is_first = request.kind not in seen
        seen.add(request.kind)
        return fault if is_first else None

    site.hub.intercept = fail_once
    assert site.report()["committed"]
    site.assert_uploaded()


@pytest.mark.parametrize("kinds", [BULK, ["preupload"], ["shard", "complete"], ["commit"]], ids=str)
def test_a_silent_connection_is_replaced(site, transport, kinds):
    site.hub.intercept = on_nth(1, kinds, lambda: Fault.STALL)
    assert site.report("--timeout", "0.3")["retries"] > 0
    site.assert_uploaded()


def test_a_slow_connection_is_replaced(site, transport):
    site.write({"big.bin": noise(4 * XORB_BYTES - MIB)})
    site.hub.settings.connection_rate = 12e6
    site.hub.settings.slow_connection_factor = 200  # Its part would take minutes, but it is never silent.
    site.upload("--exclude", "other.bin", "--timeout", "1000")
    slow = min(site.requests(*BULK), key=lambda request: request.received / request.length)
    assert slow.received < slow.length / 2


def test_a_server_that_is_slow_to_answer_is_given_more_time(site, transport):
    site.hub.after = lambda request: time.sleep(0.7) if request.kind in BULK else None
    site.upload("--timeout", "0.3")
    site.assert_uploaded()


def test_expiry_during_an_upload(site, transport):
    site.hub.after = on_nth(3, BULK, lambda: (site.hub.expire_urls(), site.hub.expire_xet_tokens()))
    errors = site.upload("--connections", "1").errors
    site.assert_uploaded()
    if transport == "xet":
        assert len(site.requests("xet_token")) == 2
    else:
        assert "starting again, because its upload has expired" in errors
        assert "Request has expired" in errors


def test_a_xet_token_is_renewed_before_it_expires(site):
    site.hub.settings.xet_token_lifetime_s = 4
    site.upload("--connections", "1", "--limit-rate", "8M")
    assert len(site.requests("xet_token")) >= 2
    site.assert_uploaded()


def test_addresses_that_always_expire_end_in_an_error(site):
    site.use("multipart")
    site.hub.intercept = lambda request: site.hub.expire_urls() if request.kind == "part" else None
    assert "it was started 4 times" in site.upload(status=1).errors
    assert site.hub.commits(REPO) == []


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("complete", Reply(403, b'{"error": "Storage limit reached"}')),
        ("part", Reply(403, b"<html><title>Blocked by policy</title></html>")),
        ("verify", Reply(400, b'{"error": "No"}')),
        ("shard", Reply(200, b'{"type": "error", "message": "database timeout"}')),
    ],
)
def test_a_refusal_near_the_end_costs_nothing_that_has_arrived(site, kind, reply):
    site.use("xet" if kind == "shard" else "multipart")
    site.without_grants(xorb_head="referenced")
    (site.source / "other.bin").unlink()
    site.hub.intercept = lambda request: reply if request.kind == kind and request.length < MIB else None
    assert " again" not in site.upload("--connections", "1", status=1).errors
    site.hub.intercept = None
    assert site.report()["sent_bytes"] < MIB
    site.assert_uploaded()


def test_short_trouble_with_a_part_or_the_completion_does_not_restart_the_file(site):
    site.use("multipart")
    site.hub.settings.batch_cancels_earlier_upload = True
    damaged = on_nth(2, "part", lambda: Reply(400, b"<Error><Code>IncompleteBody</Code></Error>"))
    site.hub.intercept = lambda request: (
        Reply(503) if request.kind == "complete" and len(site.requests("complete")) <= 4 else damaged(request)
    )
    site.upload()
    assert len(site.requests("batch")) == 2


def test_a_completion_that_worked_and_then_only_fails_is_found_out(site):
    def lose_the_reply_then_fail(request):
        if request.kind != "complete":
            return None
        return Fault.LOSE_REPLY if len(site.requests("complete")) == 1 else Reply(500)

    site.use("multipart")
    site.hub.intercept = lose_the_reply_then_fail
    site.upload("--retry-for", "0")
    site.assert_uploaded()


def test_a_failure_inside_a_successful_completion_is_noticed(site):
    site.use("multipart")
    site.hub.settings.completion_error_in_200 = True
    site.upload()
    site.assert_uploaded()
    assert site.received_bytes() == SIZE + MIB


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, b'{"type":"validating","verified":1,"total":2}\n'),
        Reply(200, b'{"type":"new"}\n{"type":"error","message":"busy","retryable":true}\n'),
    ],
)
def test_only_a_result_event_registers_a_shard(site, reply):
    site.hub.intercept = on_nth(1, "shard", lambda: reply)
    site.upload()
    site.assert_uploaded()
    assert len(site.requests("shard")) == 3


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": "2"}])
def test_rate_limit_headers_are_honoured(site, headers):
    site.hub.intercept = on_nth(1, "preupload", lambda: Reply(429, headers=headers))
    assert "again in 0:02" in site.upload().errors
    first, second = site.requests("preupload")
    assert second.time - first.time >= 2


def test_progress_renews_the_retry_budget(site, transport):
    """One file fails for far longer than the budget, but only while the other one moves."""
    site.write({"a.bin": noise(MIB), "big.bin": noise(12 * XORB_BYTES)})
    (site.source / "other.bin").unlink()
    site.hub.settings.total_rate = 25e6

    def fail_the_small_one(request):
        is_small = request.kind in BULK and MIB <= request.length < MIB + 1000
        return Reply(500) if is_small and site.received_bytes() < 11 * XORB_BYTES else None

    site.hub.intercept = fail_the_small_one
    assert site.report("--retry-for", "2", "--connections", "2")["retries"] >= 4
    site.assert_uploaded()


@pytest.mark.parametrize(("status", "exit_status"), [(500, 75), (413, 1)])
def test_the_failure_of_one_file_does_not_undo_the_others(site, transport, status, exit_status):
    site.write({"a.bin": noise(777)})
    refusal = Reply(status, b'{"error": "not this one"}')

    def refuse_it_alone_or_in_a_shared_xorb(request):
        holds_it = request.length < 1000 or MIB + 777 < request.length < 2 * MIB
        return refusal if request.kind in BULK and holds_it else None

    site.hub.intercept = refuse_it_alone_or_in_a_shared_xorb
    errors = site.upload("--retry-for", "0", status=exit_status).errors
    assert "error: cannot send a.bin" in errors
    assert "not this one" in errors
    assert site.hub.commits(REPO) == []
    site.hub.intercept = None
    assert site.report()["sent_bytes"] < 1000
    site.assert_uploaded()


def test_a_server_that_stays_down_is_worth_another_run(site):
    site.hub.intercept = always("preupload", Reply(503, b"<html><title>Busy</title><p>long</p></html>"))
    errors = site.upload("--retry-for", "0.5", status=75).errors
    assert 'answered 503: "Busy"' in errors
    assert "without progress" in errors


def overwrite(path, size, seed):
    """In place, and with its modification time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(noise(size, seed))
        file.truncate()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("size", [SIZE, SIZE // 2, SIZE + 5])
@pytest.mark.parametrize("kind", ["xet", "multipart", "basic"])
def test_a_file_that_changes_on_the_way_is_sent_again(site, kind, size):
    site.use(kind)
    (site.source / "other.bin").unlink()
    site.hub.intercept = on_nth(1, BULK, lambda: overwrite(site.source / "big.bin", size, 9))
    assert "big.bin changed while it was being sent" in site.upload("--connections", "1").errors
    site.assert_uploaded()


def test_a_write_through_a_memory_map_is_noticed(site, transport):
    if subprocess.check_output(["stat", "-f", "-c", "%T", site.source], text=True).strip() == "tmpfs":
        pytest.skip("tmpfs does not stamp such writes")
    (site.source / "other.bin").unlink()
    with (site.source / "big.bin").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:

        def fill(byte):
            mapped[0] = mapped[-1] = byte

        fill(1)
        site.hub.intercept = on_nth(1, BULK, lambda: fill(2))
        site.upload("--connections", "1")
    site.assert_uploaded()


@pytest.mark.parametrize("name", ["big.bin", "config.json"])
def test_a_file_that_changes_just_before_the_commit_is_sent_again(site, transport, name):
    site.hub.intercept = on_nth(1, "paths_info", lambda: site.write({name: b"[]"}))
    site.upload()
    site.assert_uploaded()


def test_a_file_that_never_rests_is_not_committed(site, transport):
    done = threading.Event()

    def scribble():
        with (site.source / "other.bin").open("r+b", buffering=0) as file:
            for number in itertools.count():
                os.pwrite(file.fileno(), b"%d" % number, number % 1000)
                if done.wait(0.05):
                    return

    writer = threading.Thread(target=scribble)
    writer.start()
    try:
        errors = site.upload(status=75).errors
    finally:
        done.set()
        writer.join()
    assert "other.bin changed" in errors.splitlines()[-2]
    assert "--exclude" in errors
    assert site.hub.commits(REPO) == []
    assert site.report()["sent_bytes"] < 2 * MIB
    site.assert_uploaded()
