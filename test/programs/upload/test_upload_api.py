"""zrun::upload in a host program: progress, stopping, resuming, and what it leaves alone."""

import itertools
import json
import resource
import threading

import pytest
from hub_harness import BULK, MIB, REPO, digests, noise
from test_upload_network import secure_site
from testhub import Fault

FILES = {"a.bin": noise(30 * MIB), "config.json": b"{}"}
SIZE = sum(map(len, FILES.values()))


def call(site, popen=None, **task):
    process = site.run("../test/upload_host", json.dumps({"repo": REPO} | task), **(popen or {}))
    seen = json.loads(process.output)
    assert process.errors == ""
    assert (seen["signals_changed"], seen["calls_elsewhere"], seen["late_calls"]) == (False, 0, 0)
    return seen


def test_progress_covers_each_file_and_the_total(site):
    site.write(FILES)
    site.hub.settings.total_rate = 40 * MIB
    seen = call(site)
    site.assert_uploaded()
    assert seen["result"]["commit"] == site.hub.commits(REPO)[0].sha
    assert f"created the private repository {REPO}" in seen["notes"]
    files = [file for report in seen["reports"] for file in report.get("active", [])]
    assert len({file["done"] for file in files if file["path"] == "a.bin" and file["done"] < 30 * MIB}) > 1
    last = seen["reports"][-1]
    assert (last["total"]["done"], last["total"]["size"], last["files_done"]) == (SIZE, SIZE, 2)


@pytest.mark.parametrize("way", ["stop_at_bytes", "throw_at_bytes"])
def test_a_stopped_upload_commits_nothing_and_is_resumed(site, way):
    site.write(FILES)
    site.hub.settings.total_rate = 15 * MIB
    seen = call(site, connections=1, **{way: 10 * MIB})
    assert seen.get("own_failure") if way == "throw_at_bytes" else seen["error"]["status"] == 75
    assert site.hub.commits(REPO) == []

    site.hub.settings.total_rate = None
    assert call(site)["result"]["kept"] >= 7 * MIB
    site.assert_uploaded()


def test_a_silent_hub_holds_up_neither_the_callback_nor_the_stop(site):
    site.write({"config.json": b"{}"})
    released = threading.Event()
    site.hub.intercept = lambda request: released.wait(30) and None
    seen = call(site, throw_at_seconds=1.5)
    released.set()
    times = [report["seconds"] for report in seen["reports"]]
    pauses = sorted(later - earlier for earlier, later in itertools.pairwise(times))
    assert 0.09 < pauses[len(pauses) // 2] < 0.2
    assert seen["own_failure"]
    assert seen["seconds"] < 10


def test_a_note_may_throw_too(site):
    site.write(FILES)
    site.hub.settings.total_rate = MIB
    assert call(site, throw_at_note=True)["own_failure"]
    assert site.hub.commits(REPO) == []


def test_a_stop_beforehand_sends_nothing(site):
    site.write({"config.json": b"{}"})
    assert call(site, stop_first=True)["error"]["status"] == 75
    assert site.hub.requests == []


def test_the_options_take_the_place_of_the_environment(site):
    site.write({"config.json": b"{}"})
    site.environment |= {"HF_ENDPOINT": site.hub.url + "/elsewhere", "HF_TOKEN": "not a token"}
    call(site, endpoint=site.hub.url, token=site.hub.token)
    site.assert_uploaded()


@pytest.mark.parametrize(
    ("option", "words"),
    [({"connections": 0}, "from 1 to 64"), ({"token": "hf_wrong"}, "the token in the upload's options")],
)
def test_a_wrong_option_is_an_exception(site, option, words):
    site.write({"config.json": b"{}"})
    error = call(site, **option)["error"]
    assert error["status"] == 2
    assert words in error["message"]
    assert "hf_wrong" not in error["message"]


def test_two_uploads_share_a_process(site):
    site.write({"a.bin": noise(MIB)})
    call(site, second_repo="org/other")
    assert site.hub.files(REPO) == site.hub.files("org/other") == digests(site.source)


def test_closed_connections_do_not_end_the_host(tmp_path):
    with secure_site(tmp_path) as site:
        faults = [Fault.RESET] * 3
        site.hub.intercept = lambda request: faults.pop() if request.kind in BULK and faults else None
        assert call(site, connections=1)["result"]["retries"] > 0
        site.assert_uploaded()


def test_a_limit_on_the_size_of_files_does_not_end_the_host(site):
    site.write({"a.bin": noise(MIB)})
    seen = call(site, {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))})
    assert any(note.startswith("warning:") for note in seen["notes"])
    site.assert_uploaded()
