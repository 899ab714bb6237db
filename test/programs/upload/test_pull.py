"""zckpt pull."""

import json
import os
import re

import pytest
from harness import ROOT, running, small_job
from hub_harness import MIB, REPO, always, digests, noise, on_nth
from testhub import Fault, Reply

SIZE = 50 * MIB + 1
FILES = {
    "big.bin": noise(SIZE),
    "step 1/größe #1?%20.bin": noise(1000),
    "step 1/config.json": b"{}",
    "same.json": b"{}",
    "empty": b"",
}
PULL = ["zckpt", "pull", REPO, "copy"]
RECORD = ".cache/huggingface/zrun/pulled.json"


@pytest.fixture(autouse=True)
def repository(site):
    site.hub.create_repo(REPO)
    site.hub.put_files(REPO, FILES)


def pull(site, *words, status=0):
    result = site.run(*PULL, *words, status=status)
    if status == 0:
        assert pulled(site) == site.hub.files(REPO)
    return result


def pulled(site):
    return {name: digest for name, digest in digests(site.folder / "copy").items() if name != RECORD}


def downloaded_bytes(site):
    return sum(request.sent for request in site.requests("download"))


@pytest.mark.parametrize("ranges", [True, False])
def test_every_file_arrives_and_a_second_pull_fetches_only_what_differs(site, ranges):
    site.hub.settings.ranges = ranges
    site.hub.settings.page_size = 2
    pull(site)
    assert len({request.connection for request in site.requests("download")}) > 1
    asked = [request for request in site.requests("resolve") if request.path.endswith("big.bin")]
    assert ["range" in request.headers for request in asked] == [False]
    (site.folder / "copy" / "same.json").write_text("[]")
    result = pull(site, "--json", "--overwrite")
    assert "same.json differs" in result.errors
    assert json.loads(result.output)["fetched_files"] == 1


def test_a_pull_replaces_only_what_a_pull_left(site):
    pull(site)
    site.hub.put_files(REPO, {"same.json": b"[1]", "mine.txt": b"theirs"})
    (site.folder / "copy" / "mine.txt").write_text("mine")
    before = pulled(site)
    assert "mine.txt differs from the Hub's copy, and has local changes" in pull(site, status=2).errors
    assert pulled(site) == before
    (site.folder / "copy" / "mine.txt").unlink()
    pull(site)

    (site.folder / "copy" / "same.json").write_text("[2]")
    assert "replace it with --overwrite" in pull(site, status=2).errors
    assert (site.folder / "copy" / "same.json").read_text() == "[2]"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_record_of_pulled_files_is_read_as_it_was_written(site, is_damaged):
    site.hub.put_files(REPO, {"same.json": b"[1]"})
    (site.folder / "copy" / RECORD).parent.mkdir(parents=True)
    frozen = (ROOT / "test" / "fixtures" / "pulled-v1.json").read_bytes()
    (site.folder / "copy" / RECORD).write_bytes(frozen[:-9] if is_damaged else frozen)
    (site.folder / "copy" / "same.json").write_text("{}")
    os.utime(site.folder / "copy" / "same.json", (1_700_000_000, 1_700_000_000))
    pull(site, status=2 if is_damaged else 0)


@pytest.mark.parametrize(
    ("output_dir", "target"), [("out", "out"), ("out", "out/in"), ("copy/step 1", "copy")]
)
def test_a_pull_respects_the_claim_of_a_job(site, output_dir, target):
    job = small_job(site.folder, output_dir=output_dir)
    with running(job, max_steps=10**6, save_steps=10**6):
        assert (
            "a job is writing to" in site.run("zckpt", "pull", REPO, target, "--overwrite", status=2).errors
        )
    assert not site.requests("resolve")


def test_a_url_is_no_folder(site):
    assert "is a URL (s3://)" in site.run("zckpt", "pull", REPO, "s3://bucket/run", status=2).errors
    assert not (site.folder / "s3:").exists()


def test_a_killed_pull_goes_on_and_leaves_no_file_that_looks_whole(site):
    site.run_until_killed(6, "download", *PULL, "--connections", "1", hook="intercept")
    assert not (site.folder / "copy" / "big.bin").exists()
    assert re.search(r"big.bin: kept [34]\d.0 MiB of 50.0 MiB", pull(site).errors)
    assert downloaded_bytes(site) <= SIZE + 9 * MIB


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_file_of_one_part_gets_no_map_but_one_that_is_there_counts(site, has_arrived):
    name = "step 1/größe #1?%20.bin"
    site.run_until_killed(1, "download", *PULL, "--include", "step 1/*.bin", hook="intercept")
    [data] = (site.folder / "copy").rglob("*.zrun-v1-*")
    assert data.suffix == ".zrun-v1-data"
    if has_arrived:
        data.write_bytes(FILES[name])
        data.with_suffix(".zrun-v1-parts").write_text("#")
    assert ("from an earlier run" in pull(site).errors) == has_arrived


def test_the_unfinished_file_of_an_older_commit_is_removed(site):
    site.run_until_killed(4, "download", *PULL, "--connections", "1", "--include", "big*", hook="intercept")
    site.hub.put_files(REPO, {"big.bin": noise(100, 1)})
    pull(site)
    assert not list((site.folder / "copy").rglob("*.zrun-v1-*"))


def test_damage_to_the_unfinished_file_is_noticed(site):
    site.run_until_killed(4, "download", *PULL, "--connections", "1", "--include", "big*", hook="intercept")
    with next((site.folder / "copy").rglob("*-data")).open("r+b") as file:
        file.write(b"damage")
    assert "its digest is wrong" in pull(site).errors


@pytest.mark.parametrize("seed", range(3))
def test_a_tenth_of_all_requests_fail(site, seed):
    site.hub.settings.failure_share = 0.1
    site.hub.settings.seed = seed
    pull(site)


@pytest.mark.parametrize("fault", [Fault.CUT_REPLY, Fault.CORRUPT_REPLY, Fault.STALL])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_bad_reply_is_made_good(site, fault, ranges):
    site.hub.settings.ranges = ranges
    site.hub.intercept = on_nth(2, "download", lambda: fault)
    site.run(*PULL, "--connections", "1", "--timeout", "0.5", "--include", "big.bin")
    assert (site.folder / "copy" / "big.bin").read_bytes() == FILES["big.bin"]


def test_an_expired_address_is_asked_for_again(site):
    site.hub.intercept = on_nth(4, "download", site.hub.expire_urls)
    pull(site, "--connections", "1")
    assert 403 in [request.status for request in site.requests("download")]


def test_a_file_that_is_always_wrong_never_gets_its_name(site):
    site.hub.intercept = always("download", Fault.CORRUPT_REPLY)
    assert "a digest that differs" in pull(site, "--include", "big.bin", status=1).errors
    assert not (site.folder / "copy" / "big.bin").exists()


def test_one_commit_is_pulled_even_if_the_branch_moves(site):
    before = site.hub.files(REPO)
    site.hub.intercept = on_nth(1, "tree", lambda: site.hub.put_files(REPO, {"same.json": b"[]"}) and None)
    site.run(*PULL)
    assert pulled(site) == before


def listing_of(path, size=1):
    return always(
        "tree",
        Reply(200, json.dumps([{"type": "file", "path": path, "size": size, "oid": "a" * 40}]).encode()),
    )


@pytest.mark.parametrize("path", ["../outside", "a/../../outside", ".git/config", "a//b"])
def test_a_listing_cannot_lead_outside_the_folder(site, path):
    site.hub.intercept = listing_of(path)
    assert "unsafe path" in pull(site, status=1).errors
    assert not site.requests("resolve")


def test_a_disk_that_is_too_small_is_named_first(site):
    site.hub.intercept = listing_of("huge", 4000 << 30)
    assert "the download needs 3.9 TiB" in pull(site, status=1).errors
    assert not site.requests("resolve")


def test_what_is_missing_or_hidden_is_named(site):
    assert "check the revision" in pull(site, "--revision", "none", status=2).errors
    assert "has no file" in pull(site, "--include", "none", status=2).errors
    del site.environment["HF_TOKEN"]
    assert "set HF_TOKEN" in pull(site, status=2).errors
    assert not (site.folder / "copy").exists()
