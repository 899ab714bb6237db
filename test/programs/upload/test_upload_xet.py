"""Grants and their fallbacks, shared xorbs, and the chunks of a file's previous version."""

import hashlib
import json
import random
import shutil
import struct
import subprocess

import pytest
from hub_harness import BULK, HF, MIB, REPO, XORB_BYTES, always, digests, noise, on_nth
from testhub import Fault, Reply

SIZE = XORB_BYTES + MIB


def methods(site):
    return [request.method for request in site.requests("xorb")]


def test_xorbs_go_through_grants_whose_checksums_storage_accepts(site):
    generator = random.Random(1)
    for size in [1, 119, 120, 121, 248, *(generator.randrange(200_000) for _ in range(3))]:
        site.write({"a.bin": noise(size, size)})
        site.upload("--commit-message", str(size))
        assert site.hub.files(REPO) == digests(site.source)
    assert methods(site) == ["PUT"] * 8
    assert len(site.requests("xorb_commit")) == 8


def test_without_grants_only_the_first_xorb_asks_for_one(site):
    site.write({"a.bin": noise(SIZE)})
    site.without_grants("all")
    site.upload("--connections", "1")
    site.assert_uploaded()
    assert methods(site) == ["POST", "POST"]
    assert len(site.requests("xorb_grant")) == 1


@pytest.mark.parametrize("trouble", [Fault.RESET, Reply(403), Reply(405)], ids=["reset", "403", "405"])
def test_storage_that_takes_no_xorb_leaves_the_direct_post(site, trouble):
    site.write({"a.bin": noise(1000)})
    site.hub.intercept = lambda request: trouble if request.method == "PUT" else None
    site.upload()
    site.assert_uploaded()
    assert methods(site)[-1] == "POST"


@pytest.mark.parametrize(("kind", "status"), [("xorb", 403), ("xorb", 409), ("xorb_commit", 404)])
def test_a_grant_that_fails_is_replaced(site, kind, status):
    site.write({"a.bin": noise(1000)})
    site.hub.settings.direct_xorbs = False
    site.hub.intercept = on_nth(1, kind, lambda: Reply(status))
    site.upload()
    site.assert_uploaded()
    assert methods(site) == ["PUT", "PUT"]


@pytest.mark.parametrize("names", [["a.bin"], ["a.bin", "b.bin"]])
def test_a_store_that_takes_xorbs_in_neither_way_leaves_lfs(site, names):
    site.write({name: noise(1000, seed) for seed, name in enumerate(names)})
    site.hub.settings.xorb_grants = site.hub.settings.direct_xorbs = False
    assert "leave out --transport" in site.upload("--transport", "xet", status=2).errors
    assert site.upload().errors.count("LFS for large files") == 1
    site.assert_uploaded()


def test_a_new_machine_resumes_by_grants_without_asking_by_head(site):
    site.use("xet")
    site.write({"a.bin": noise(SIZE)})
    site.upload_until_killed(1, "shard", hook="intercept")
    shutil.rmtree(site.journals)
    assert site.report()["sent_bytes"] == 0
    assert not site.requests("xorb_head")
    site.assert_uploaded()


def age_notes(journal, days):
    """Rewrites the time that ends each record of a stored xorb: field 6 of 32 bytes, then field 12."""
    data, aged = journal.read_bytes(), b""
    while data:
        (length,) = struct.unpack_from("<I", data)
        record, data = data[12 : 12 + length], data[12 + length :]
        if record.startswith(b"\x32\x20"):
            noted = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(record[35:])) - days * 86400
            record = record[:35] + bytes(noted >> 7 * i & 0x7F | (0x80 if i < 4 else 0) for i in range(5))
        aged += struct.pack("<I", len(record)) + hashlib.sha256(record).digest()[:8] + record
    journal.write_bytes(aged)


@pytest.mark.parametrize(("days", "writes"), [(20, 0), (22, 1)])
def test_an_old_unreferenced_xorb_is_written_again_although_head_finds_it(site, days, writes):
    site.write({"a.bin": noise(1000)})
    site.without_grants("all")
    site.upload_until_killed(1, "shard", hook="intercept")
    (journal,) = site.journals.glob("*.journal")
    age_notes(journal, days)
    site.hub.requests.clear()
    site.upload()
    assert len(site.requests("xorb")) == writes


@pytest.mark.parametrize("store", ["grants", "all", "unsupported"])
@pytest.mark.parametrize("names", [["a.bin"], ["a.bin", "b.bin"]])
def test_dropped_xorbs_are_sent_again_whatever_the_refusal_says(site, store, names):
    site.write({name: noise(1000, seed) for seed, name in enumerate(names)})
    if store != "grants":
        site.without_grants(store)
    site.hub.settings.shard_refusal = "Bad request"
    site.hub.intercept = always("shard", Reply(403))
    site.upload(status=1)
    site.hub.intercept = None
    assert site.hub.drop_xorbs() == 1
    site.upload()
    site.assert_uploaded()


def test_small_files_share_their_requests(site, transport):
    generator = random.Random(2)
    files = {f"d/{n}.bin": noise(int(2 ** generator.uniform(0, 15)), n) for n in range(300)}
    site.write(files | {"copy.bin": files["d/7.bin"]})
    site.upload()
    site.assert_uploaded()
    counts = [len(site.requests(kind)) for kind in ("xorb", "shard", "batch")]
    assert counts == ([1, 1, 0] if transport == "xet" else [0, 0, 2])
    site.hub.requests.clear()
    assert not site.report()["committed"]
    assert not site.requests(*BULK, "shard", "batch")


def test_the_official_client_reads_files_that_share_xorbs_or_have_been_edited(site):
    content = noise(3 * MIB)
    site.write({f"{n}.bin": noise(MIB + n, n + 1) for n in range(9)} | {"edited.bin": content})
    site.upload()
    assert len(site.requests("xorb")) == 3
    site.write({"edited.bin": content[:MIB] + b"new" + content[MIB:]})
    assert site.report()["sent_bytes"] < MIB
    command = [HF, "download", REPO, "--local-dir", site.folder / "copy"]
    subprocess.run(command, env=site.environment, check=True, capture_output=True, timeout=120)
    assert site.requests("reconstruction")
    assert digests(site.source).items() <= digests(site.folder / "copy").items()


def test_a_small_file_that_changes_after_it_was_packed_goes_up_as_it_is_now(site, transport):
    site.write({f"{n}.bin": noise(1000, n) for n in range(3)})
    site.hub.after = on_nth(1, BULK, lambda: site.write({"1.bin": noise(999, 9)}))
    site.upload()
    site.assert_uploaded()


def test_each_edit_costs_about_its_own_size(site):
    generator = random.Random(4)
    content = bytearray(noise(2 * XORB_BYTES) + bytes(MIB))
    site.write({"a.bin": content})
    site.upload()
    for version in range(2, 6):
        start = generator.randrange(2 * XORB_BYTES)
        content[start : start + generator.choice([0, 100_000, MIB])] = generator.randbytes(100_000)
        site.write({"a.bin": content})
        report = site.report()
        assert report["sent_bytes"] < MIB
        assert report["kept_bytes"] > len(content) - MIB
        site.assert_uploaded(commits=version)


def test_an_interrupted_edit_still_uses_the_previous_version(site):
    content = noise(3 * MIB)
    site.write({"a.bin": content})
    site.upload()
    site.write({"a.bin": b"new" + content})
    site.hub.requests.clear()
    site.upload_until_killed(1, "xorb_grant")
    site.upload_until_killed(1, "shard")
    site.upload()
    site.assert_uploaded(commits=2)
    assert site.received_bytes() < MIB // 2


def test_a_previous_version_that_the_store_refuses_is_not_relied_on(site):
    content = noise(3 * MIB)
    site.write({"a.bin": content})
    site.upload()
    site.write({"a.bin": b"new" + content})
    site.hub.requests.clear()
    refusal = Reply(200, json.dumps({"type": "error", "message": "Bad request"}).encode())
    site.hub.intercept = lambda r: refusal if r.kind == "shard" and site.received_bytes() < MIB else None
    site.upload()
    site.assert_uploaded(commits=2)
