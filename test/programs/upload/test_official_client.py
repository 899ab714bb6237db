"""The test hub works with Hugging Face's own client, and refuses what the real Hub would."""

import hashlib
import http.client
import json
import random
import struct
import subprocess
from urllib.parse import urlsplit

import pytest
from hub_harness import CLIENT_BIN, HF, REPO, noise
from testhub import Hub, Reply, Settings, xet_format

API = f"/api/models/{REPO}"
LFS_JSON = "application/vnd.git-lfs+json"
PART_BYTES = 500_000


def bf16_like(count):
    generator = random.Random(1)
    return b"".join(struct.pack("<f", generator.gauss(0, 0.02))[2:] for _ in range(count))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def digests(files):
    return {path: sha256(data) for path, data in files.items()}


LARGE_FILES = {
    "noise.bin": noise(1_300_001),
    "weights/bf16.safetensors": bf16_like(300_000) + b"odd",
    "text.pt": b"".join(b"line %d of some text\n" % number for number in range(40_000)),
    "repeats.bin": noise(300_000, seed=2) * 4,
    "odd names/größe #1 [a]+b%20&c?.dat": noise(2000, seed=3),
}
FILES = LARGE_FILES | {
    "README.md": b"---\nlicense: mit\ntags: [a, b]\n---\nA model.\n",
    "odd names/日本語 + ü.txt": "größe\n".encode(),
    "empty.bin": b"",
}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub", Settings(part_bytes=PART_BYTES)) as hub:
        yield hub


class Client:
    """The official client, in processes of its own because it reads its environment once."""

    def __init__(self, hub, folder, bytecode_folder):
        self.hub = hub
        self.bytecode_folder = bytecode_folder
        self.folder = folder
        self.runs = 0

    def run(self, *command, xet=True):
        self.runs += 1  # A fresh home, so that no cache answers for the hub.
        environment = self.hub.client_environment(self.folder / f"home-{self.runs}", xet)
        # Compiling the client anew for each run would take most of the time.
        environment |= {"PYTHONPYCACHEPREFIX": str(self.bytecode_folder), "PYTHONDONTWRITEBYTECODE": ""}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        assert self.hub.violations == []
        return result.stdout

    def evaluate(self, expression):
        setup = "import json, hf_xet, huggingface_hub; api = huggingface_hub.HfApi()"
        return json.loads(self.run(CLIENT_BIN / "python", "-c", f"{setup}; print(json.dumps({expression}))"))

    def write(self, files):
        folder = self.folder / f"source-{self.runs}"
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        return folder

    def upload(self, files, *options, xet=True):
        source = self.write(files)
        self.run(HF, "upload", REPO, source, ".", *options, xet=xet)
        return source

    def download(self, *options, xet=True):
        target = self.folder / f"target-{self.runs}"
        self.run(HF, "download", REPO, "--local-dir", target, *options, xet=xet)
        paths = [str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()]
        wanted = [path for path in paths if not path.startswith((".cache/", ".gitattributes"))]
        return {path: sha256((target / path).read_bytes()) for path in wanted}


@pytest.fixture
def client(hub, tmp_path, tmp_path_factory):
    return Client(hub, tmp_path, tmp_path_factory.getbasetemp() / "bytecode")


def kinds(hub):
    return {request.kind for request in hub.requests}


def test_xet_round_trip(hub, client, monkeypatch):
    schemes = set()
    decode = xet_format.decode_payload
    monkeypatch.setattr(xet_format, "decode_payload", lambda s, data: schemes.add(s) or decode(s, data))
    source = client.upload(FILES, "--private")
    assert schemes == {xet_format.PLAIN, xet_format.LZ4, xet_format.GROUPED_LZ4}
    assert hub.files(REPO) == digests(FILES)
    assert hub.repo(REPO).private
    assert "batch" not in kinds(hub)
    assert {request.method for request in hub.requests if request.kind == "xorb"} == {"PUT"}

    paths = [str(source / path) for path in LARGE_FILES]
    official_hashes = client.evaluate(f"[file.hash for file in hf_xet.hash_files({paths!r})]")
    assert [hub.xet_hash(REPO, path) for path in LARGE_FILES] == official_hashes

    assert client.download(xet=False) == digests(FILES)
    assert "reconstruction" not in kinds(hub)
    assert client.download(xet=True) == digests(FILES)
    assert "reconstruction" in kinds(hub)


def test_xet_with_v1_shards_and_a_full_xorb(hub, client):
    hub.settings.shards_v2 = hub.settings.xorb_grants = False
    files = {"large.bin": noise(70 << 20)}
    client.upload(files)
    assert [request.status for request in hub.requests if request.path == "/v1/shards"] == [200]
    assert client.download() == digests(files)


@pytest.mark.parametrize("multipart", [True, False])
def test_lfs_round_trip(hub, client, multipart):
    hub.settings.multipart = multipart
    client.upload(FILES, xet=False)
    assert hub.files(REPO) == digests(FILES)
    assert hub.xet_hash(REPO, "noise.bin") is None
    assert {"basic", "verify"} <= kinds(hub)
    assert ("complete" in kinds(hub)) == multipart
    assert client.download() == digests(FILES)


def test_sha256_repository_and_the_checksum_of_a_grant(hub, client):
    hub.settings.git_hash = "sha256"
    files = {"small.bin": noise(100_000), "config.json": b"{}"}
    client.upload(files)
    assert "xorb_commit" in kinds(hub)
    assert len(hub.commits(REPO)[0].sha) == 64
    assert client.download() == digests(files)


def test_unchanged_files_make_no_commit(hub, client):
    hub.create_repo(REPO)
    hub.put_files(REPO, FILES)
    client.upload(FILES, xet=False)
    assert len(hub.commits(REPO)) == 1


def test_delete_and_gitignore(hub, client):
    hub.create_repo(REPO)
    kept = {".gitignore": b"logs/\n*.tmp\n!keep.tmp\n"}
    hub.put_files(REPO, kept | {"old/a.bin": b"a", "old/b.txt": b"b"})
    client.upload({"logs/x.txt": b"x", "deep/y.tmp": b"y", "keep.tmp": b"z"}, "--delete", "old/*")
    assert hub.files(REPO) == digests(kept | {"keep.tmp": b"z"})


def test_branch(hub, client):
    client.upload({"a.bin": b"a"}, "--revision", "runs/one", "--commit-message", "Add a")
    assert hub.files(REPO) == {}
    assert [commit.summary for commit in hub.commits(REPO, "runs/one")] == ["Add a"]
    assert client.download("--revision", "runs/one") == digests({"a.bin": b"a"})


def test_pull_requests(hub, client):
    source = client.upload({"a.bin": b"a"}, "--create-pr")
    client.run(HF, "upload", REPO, source / "a.bin", "b.bin", "--create-pr", xet=False)
    assert hub.files(REPO) == {}
    assert hub.files(REPO, "refs/pr/1") == digests({"a.bin": b"a"})
    assert hub.files(REPO, "refs/pr/2") == digests({"b.bin": b"a"})
    hub.settings.page_size = 1
    listing = client.evaluate(f"[d.git_reference for d in api.get_repo_discussions({REPO!r})]")
    assert listing == ["refs/pr/2", "refs/pr/1"]


@pytest.mark.parametrize(("repo_type", "xet"), [("dataset", True), ("space", False)])
def test_other_repository_types(hub, client, repo_type, xet):
    client.upload(LARGE_FILES, "--repo-type", repo_type, xet=xet)
    assert hub.repo(REPO) is None
    assert client.download("--repo-type", repo_type) == digests(LARGE_FILES)


def test_paging_and_paths_info(hub, client):
    hub.settings.page_size = 3
    hub.create_repo(REPO)
    hub.put_files(REPO, FILES)
    paths, large = client.evaluate(
        f"[[entry.path for entry in api.list_repo_tree({REPO!r}, recursive=True)],"
        f" {{f.path: f.lfs.sha256 for f in api.get_paths_info({REPO!r}, {[*FILES, 'no']!r}) if f.lfs}}]"
    )
    assert sorted(paths) == sorted([*FILES, ".gitattributes", "odd names", "weights"])
    assert sum(request.kind == "tree" for request in hub.requests) == 4
    assert large == digests(LARGE_FILES)


def send(method, url, body=b"", token=None, content_type=LFS_JSON):
    """One request by hand, for what the official client would never send."""
    parts = urlsplit(url)
    headers = {"Content-Type": content_type, "Accept": LFS_JSON}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    connection = http.client.HTTPConnection(parts.netloc, timeout=10)
    try:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, f"{parts.path}?{parts.query}", data, headers)
        response = connection.getresponse()
        return Reply(response.status, response.read(), dict(response.headers))
    finally:
        connection.close()


def upload_action(hub, data):
    objects = [{"oid": sha256(data), "size": len(data)}]
    batch = {"operation": "upload", "transfers": ["basic", "multipart"], "objects": objects}
    reply = send("POST", f"{hub.url}/{REPO}.git/info/lfs/objects/batch", batch, hub.token)
    return json.loads(reply.body)["objects"][0]["actions"]["upload"]


def commit(hub, *operations, **header):
    lines = [("header", {"summary": "Test", **header}), *operations]
    body = "\n".join(json.dumps({"key": key, "value": value}) for key, value in lines).encode()
    return send("POST", f"{hub.url}{API}/commit/main", body, hub.token, "application/x-ndjson")


class OneChunkFile:
    """The least that Xet can upload."""

    def __init__(self, hub, data=b"hello"):
        hub.create_repo(REPO)
        grant = json.loads(send("GET", f"{hub.url}{API}/xet-write-token/main", token=hub.token).body)
        self.cas, self.token = grant["casUrl"], grant["accessToken"]
        self.data = data
        self.hash = xet_format.chunk_hash(data)

    def post_xorb(self, data=None, token=None):
        body = struct.pack("<II", len(self.data) << 8, len(self.data) << 8) + (data or self.data)
        url = f"{self.cas}/v1/xorbs/default/{xet_format.text_form(self.hash)}"
        return send("POST", url, body, token or self.token)

    def post_shard(self, version, spoil=None):
        size, chunks = len(self.data), [(self.hash, len(self.data))]
        digest = hashlib.sha256(self.data).digest()
        records = {
            "header": (xet_format.SHARD_TAG, 2, 0, 0, 0),
            "file": (xet_format.file_hash(chunks), 0xC000_0000, 1, 0, 0),
            "term": (self.hash, 0, size, 0, 1),
            "verification": (xet_format.verification_hash(chunks), 0, 0, 0, 0),
            "sha256": (struct.pack("<4Q", *struct.unpack(">4Q", digest)), 0, 0, 0, 0),
            "end of files": (b"\xff" * 32, 0, 0, 0, 0),
            "xorb": (self.hash, 0, 1, size, 0),
            "chunk": (self.hash, 0, size, 0, 0),
            "end of xorbs": (b"\xff" * 32, 0, 0, 0, 0),
        }
        if spoil:
            records[spoil] = (bytes(32), *records[spoil][1:])
        body = b"".join(struct.pack("<32s4I", *record) for record in records.values())
        return send("POST", f"{self.cas}/v{version}/shards", body, self.token)


def test_wrong_xorb_hash_is_refused(hub):
    file = OneChunkFile(hub)
    assert file.post_xorb(b"jello").status == 400
    assert len(hub.violations) == 1
    assert json.loads(file.post_xorb().body) == {"was_inserted": True}


def test_missing_xorb_is_refused(hub):
    file = OneChunkFile(hub)
    file.post_xorb()
    assert hub.drop_xorbs() == 1
    assert file.post_shard(version=1).status == 400
    events = file.post_shard(version=2)
    assert (events.status, json.loads(events.body.splitlines()[-1])["type"]) == (200, "error")
    file.post_xorb()
    assert file.post_shard(version=1).status == 200
    assert hub.drop_xorbs() == 0
    assert hub.violations == []


@pytest.mark.parametrize("record", ["header", "file", "verification", "sha256", "chunk"])
def test_wrong_shard_is_refused(hub, record):
    file = OneChunkFile(hub)
    file.post_xorb()
    assert file.post_shard(version=1, spoil=record).status == 400
    assert len(hub.violations) == 1


def test_tokens_stay_with_their_origin(hub):
    file = OneChunkFile(hub)
    assert file.post_xorb(token=hub.token).status == 401
    assert send("PUT", upload_action(hub, b"data")["href"], b"data", hub.token).status == 400
    assert len(hub.violations) == 2
    assert send("GET", f"{hub.url}{API}/auth-check/write", token=hub.read_token).status == 403
    hub.expire_xet_tokens()
    assert file.post_xorb().status == 401


@pytest.mark.parametrize("discard", [False, True])
def test_wrong_etag_or_content_is_refused(hub, discard):
    hub.settings.discard = discard
    hub.create_repo(REPO)
    data = noise(PART_BYTES + 1)

    def upload(last_part, change_etag=str):
        action = upload_action(hub, data)
        second = send("PUT", action["header"]["00002"], last_part).headers["ETag"]
        first = send("PUT", action["header"]["00001"], data[:-1]).headers["ETag"]
        parts = [{"partNumber": 1, "etag": change_etag(first)}, {"partNumber": 2, "etag": second}]
        return send("POST", action["href"], {"oid": sha256(data), "parts": parts})

    assert b"<Code>InvalidPart</Code>" in upload(data[-1:], lambda etag: etag.strip('"')).body
    assert b"SHA-256" in upload(bytes([data[-1] ^ 1])).body
    assert upload(data[-1:]).status == 200


def test_expired_or_altered_url_is_refused(hub):
    hub.create_repo(REPO)
    url = upload_action(hub, b"data")["href"]
    assert b"SignatureDoesNotMatch" in send("PUT", url.replace("=86400", "=86401"), b"data").body
    hub.expire_urls()
    reply = send("PUT", url, b"data")
    assert reply.status == 403
    assert b"Request has expired" in reply.body
    assert send("PUT", upload_action(hub, b"data")["href"], b"data").status == 200


def test_bad_commits_are_refused(hub):
    hub.create_repo(REPO)
    stale = hub.put_files(REPO, {"a.bin": b"a"}).sha
    head = hub.put_files(REPO, {"b.txt": b"b"}).sha

    def large_file(data, size):
        return "lfsFile", {"path": "c.bin", "algo": "sha256", "oid": sha256(data), "size": size}

    assert commit(hub, large_file(b"a", 1), parentCommit=stale).status == 412
    assert commit(hub, large_file(b"never sent", 10)).status == 400
    assert commit(hub, large_file(b"a", 2)).status == 400
    assert commit(hub, ("deletedFile", {"path": "missing"})).headers["X-Error-Code"] == "EntryNotFound"
    assert hub.commits(REPO)[-1].sha == head
    assert commit(hub, large_file(b"a", 1), parentCommit=head).status == 200
