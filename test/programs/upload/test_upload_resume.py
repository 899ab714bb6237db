"""An upload that is killed goes on from where it was."""

import random
import resource
import shutil
import signal
import stat
import threading
import time

import pytest
from hub_harness import BULK, MIB, REPO, XORB_BYTES, always, noise, on_nth
from testhub import Fault, Reply

SIZE = 6 * XORB_BYTES + 12_345
TWO = ["--connections", "2"]
# Parts that two connections may have in flight, with the xorbs' headers.
IN_FLIGHT = 2 * (XORB_BYTES + 10_000)


@pytest.fixture
def files(site):
    site.write({"big.bin": noise(SIZE), "small.bin": noise(1000, 1), "config.json": b"{}"})


pytestmark = pytest.mark.usefixtures("files")


POINTS = ["create", "preupload", "grant", "first", "middle", "last", "finish", "commit"]


# Before the last part, a kill just before a request is much like one just after the request before it.
@pytest.mark.parametrize(
    ("point", "hook"),
    [*((point, "after") for point in POINTS), *((point, "intercept") for point in POINTS[5:])],
)
def test_a_kill_at_any_request_loses_only_what_was_in_flight(site, transport, point, hook):
    count, kinds = {
        "create": (1, "create_repo"),
        "preupload": (1, "preupload"),
        "grant": (1, ["xet_token", "batch"]),
        "first": (1, BULK),
        "middle": (4, BULK),
        "last": (8, BULK),
        "finish": (2 if transport == "xet" else 1, ["shard", "complete"]),
        "commit": (1, "commit"),
    }[point]
    site.upload_until_killed(count, kinds, *TWO, hook=hook)
    site.upload(*TWO)
    site.assert_uploaded()
    assert site.received_bytes() <= SIZE + IN_FLIGHT + 20_000


def test_kills_at_random_times_still_end_in_one_commit(site, transport):
    generator = random.Random(5)
    site.hub.settings.total_rate = 60e6
    kills = 0
    while True:
        process = site.start_upload(*TWO)
        time.sleep(generator.uniform(0.02, 0.4 + 0.02 * kills))
        process.kill()
        errors = process.communicate()[1]
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, errors
        kills += 1
    site.assert_uploaded()
    assert kills >= 2
    assert site.received_bytes() <= SIZE + kills * IN_FLIGHT + 20_000


def test_a_restart_says_what_it_kept_and_its_journal_is_private(site, transport):
    site.upload_until_killed(6, BULK, *TWO)
    assert {stat.S_IMODE(path.stat().st_mode) for path in site.journals.iterdir()} == {0o600}
    assert not any(site.hub.token.encode() in path.read_bytes() for path in site.journals.iterdir())
    site.source = site.source.rename(site.folder / "moved")
    result = site.run("zupload", "moved", REPO, *site.flags)
    assert "big.bin: kept " in result.errors
    assert "of 48.0 MiB from an earlier run" in result.errors
    site.assert_uploaded()
    assert max(path.stat().st_size for path in site.journals.glob("*.journal")) < 300


def test_no_more_than_256_mb_are_ever_in_flight(site, transport):
    with (site.source / "big.bin").open("wb") as file:
        for number in range(60):
            file.seek(number * XORB_BYTES)
            file.write(noise(100_000, number))
    site.hub.intercept = lambda request: Fault.STALL if request.kind in ("xorb", "part") else None
    process = site.start_upload("--connections", "64")
    deadline = time.monotonic() + 60
    while len(site.requests("xorb", "part")) < 24 and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(1)
    process.kill()
    process.communicate()
    assert 24 <= len(site.requests("xorb", "part")) <= 256e6 // XORB_BYTES


def test_a_copy_of_the_files_keeps_what_had_arrived(site, transport):
    site.without_grants(xorb_head="unsupported")
    site.upload_until_killed(6, BULK, *TWO)
    site.write({"big.bin": noise(SIZE)})
    site.upload(*TWO)
    site.assert_uploaded()
    assert site.received_bytes() <= SIZE + IN_FLIGHT + 20_000


def test_a_file_that_changed_between_runs_goes_up_as_it_is_now(site, transport):
    site.upload_until_killed(6, BULK, *TWO)
    site.write({"big.bin": b"new" + noise(SIZE)[3:]})
    site.upload()
    site.assert_uploaded()


def test_a_damaged_journal_costs_time_but_never_the_result(site, transport):
    site.upload_until_killed(6, BULK, *TWO)
    journal = max(site.journals.glob("*.journal"), key=lambda path: path.stat().st_size)
    damaged = bytearray(journal.read_bytes()[:-5])
    damaged[len(damaged) // 2] ^= 1
    journal.write_bytes(damaged)
    site.upload()
    site.assert_uploaded()


@pytest.mark.parametrize("xorb_head", ["all", "referenced", "unsupported"])
def test_xet_resumes_without_its_journal_where_the_server_tells(site, xorb_head):
    site.without_grants(xorb_head)
    (site.source / "small.bin").unlink()
    site.upload_until_killed(6, "xorb", *TWO)
    shutil.rmtree(site.journals)
    before = site.received_bytes()
    errors = site.upload("--connections", "5").errors
    site.assert_uploaded()
    assert ("that the Hub already had" in errors) == (xorb_head == "all")
    assert (site.received_bytes() - before < SIZE / 2) == (xorb_head == "all")


@pytest.mark.parametrize("shards_v2", [True, False])
@pytest.mark.parametrize("xorb_head", ["all", "referenced", "unsupported"])
def test_xorbs_that_the_server_dropped_are_sent_again(site, xorb_head, shards_v2):
    site.without_grants(xorb_head)
    site.hub.settings.shards_v2 = shards_v2
    (site.source / "small.bin").unlink()
    site.hub.intercept = always("shard", Reply(403))
    site.upload(status=1)
    site.hub.intercept = None
    dropped = site.hub.drop_xorbs(0.25)
    site.hub.requests.clear()
    assert "sending again what the Hub has dropped" in site.upload().errors
    site.assert_uploaded()
    assert len(site.requests("xorb")) == (dropped if xorb_head == "all" else 7)


@pytest.mark.parametrize("loss", ["expire_urls", "drop_multipart_uploads", "client_restarted"])
def test_a_multipart_upload_that_is_gone_restarts_that_file_and_says_why(site, loss):
    site.use("multipart")
    site.hub.settings.urls_survive_restart = loss != "client_restarted"
    site.upload_until_killed(4, "part", *TWO)
    getattr(site.hub, loss)()
    errors = site.upload().errors
    assert "big.bin: starting again, because its upload has expired or was dropped" in errors
    site.assert_uploaded()


@pytest.mark.parametrize("switch", ["batch_cancels_earlier_upload", "completion_repeatable", "etag_is_md5"])
@pytest.mark.parametrize("new_id", [True, False])
def test_multipart_resumes_whatever_the_hub_does_with_upload_ids(site, switch, new_id):
    site.use("multipart")
    setattr(site.hub.settings, switch, True)
    site.hub.settings.batch_gives_new_upload_id = new_id
    site.upload_until_killed(4, "part", *TWO)
    site.upload_until_killed(1, "complete", *TWO)
    assert "starting again" not in site.upload().errors
    site.assert_uploaded()
    assert site.received_bytes() <= SIZE + IN_FLIGHT + 20_000


def test_an_interrupted_basic_upload_restarts_that_file_and_says_why(site):
    site.use("basic")
    site.upload("--include", "small.bin")
    site.upload_until_killed(1, "basic", hook="intercept")
    site.hub.intercept = on_nth(1, "basic", lambda: Fault.RESET)
    site.hub.requests.clear()
    errors = site.upload().errors
    assert "big.bin: starting again, because it was interrupted" in errors
    assert "big.bin: starting again, because the server takes it only in one piece" in errors
    assert {request.length for request in site.requests("basic")} == {SIZE}
    site.assert_uploaded(commits=2)


def test_a_file_stays_with_the_transport_that_it_began_on(site):
    site.hub.settings.part_bytes = XORB_BYTES
    site.upload_until_killed(4, "part", "--transport", "lfs", *TWO)
    site.upload()
    site.assert_uploaded()
    assert site.hub.xet_hash(REPO, "big.bin") is None

    site.write({"big.bin": noise(SIZE, 2)})
    site.upload_until_killed(1, "paths_info", "--transport", "lfs")
    assert site.report()["sent_bytes"] == 0


def test_an_upload_to_another_branch_does_not_disturb_one_that_is_unfinished(site, transport):
    site.without_grants(xorb_head="unsupported")
    site.upload_until_killed(6, BULK, *TWO)
    (site.folder / "big.bin").write_bytes(noise(9 * MIB, 2))
    site.run("zupload", "big.bin", REPO, "--revision", "other", *site.flags)
    assert site.report()["kept_bytes"] > 2 * XORB_BYTES


def test_a_repository_that_was_made_anew_gets_the_files_again(site, transport):
    site.upload_until_killed(1, "paths_info")
    site.hub.repo(REPO).large_files.clear()
    site.upload()
    site.assert_uploaded()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stalled_upload_and_keeps_its_progress(site, transport, number):
    stalled = threading.Event()

    def stall_from_the_fifth(request):
        if request.kind in BULK and len(site.requests(*BULK)) >= 5:
            stalled.set()
            return Fault.STALL
        return None

    site.hub.intercept = stall_from_the_fifth
    process = site.start_upload(*TWO, "--timeout", "1000")
    assert stalled.wait(60)
    process.send_signal(number)
    assert "the same command resumes" in site.finish(process, status=128 + number).errors
    site.hub.intercept = None
    assert site.report()["kept_bytes"] > XORB_BYTES
    site.assert_uploaded()


def test_a_second_uploader_is_refused_or_waits(site, transport):
    arrived, release = threading.Event(), threading.Event()

    def hold(request):
        if request.kind in BULK and request.length > MIB:
            arrived.set()
            release.wait()

    site.hub.intercept = hold
    first = site.start_upload()
    try:
        assert arrived.wait(60)
        assert "another zupload is already sending" in site.upload(status=75).errors
        overlapping = site.start_upload("--include", "big*")
        assert "big.bin: waiting for another zupload" in overlapping.stderr.readline()
    finally:
        release.set()
    site.finish(first)
    site.finish(overlapping)
    assert site.hub.files(REPO).keys() == {"big.bin", "small.bin", "config.json"}
    assert site.received_bytes() <= SIZE + 20_000


@pytest.mark.parametrize("room_bytes", [0, 700])
def test_a_full_disk_does_not_stop_an_upload(site, transport, room_bytes):
    result = site.upload(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, room_bytes))
    )
    assert result.errors.count("continuing without a journal") == 1
    site.assert_uploaded()
    assert not site.report()["committed"]
