"""Tokens, certificates, proxies, redirects and the choice of transport."""

import contextlib
import select
import socket
import socketserver
import subprocess
import threading
import time

import pytest
from hub_harness import BULK, MIB, REPO, Site, always, noise, on_nth
from testhub import Fault, Hub, Reply, Settings

FILES = {"a.bin": noise(9 * MIB), "config.json": b"{}"}


def make_certificate(folder, name):
    paths = folder / "certificate.pem", folder / "key.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", paths[1]]
    subject = ["-subj", "/CN=test hub", "-addext", f"subjectAltName={name}"]
    subprocess.run(
        ["openssl", "req", "-x509", *key, *subject, "-out", paths[0]], check=True, capture_output=True
    )
    return paths


@contextlib.contextmanager
def secure_site(folder, name="IP:127.0.0.1", variable="SSL_CERT_FILE"):
    tls = make_certificate(folder, name)
    with Hub(folder / "hub", Settings(tls=tls)) as hub:
        site = Site(hub, folder)
        site.write(FILES)
        for inherited in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            site.environment.pop(inherited, None)
        if variable:
            site.environment[variable] = str(tls[0])
        yield site


@pytest.mark.parametrize(
    ("kind", "variable"), [("xet", "SSL_CERT_FILE"), ("multipart", "REQUESTS_CA_BUNDLE")]
)
def test_a_private_authority_is_honoured(tmp_path, kind, variable):
    with secure_site(tmp_path, variable=variable) as site:
        site.use(kind)
        site.upload()
        site.assert_uploaded()


@pytest.mark.parametrize("kind", ["xet", "multipart"])
@pytest.mark.parametrize(
    "flaw", [{"variable": None}, {"name": "DNS:other.invalid"}], ids=["unknown", "misnamed"]
)
def test_a_wrong_certificate_is_refused(tmp_path, kind, flaw):
    with secure_site(tmp_path, **flaw) as site:
        site.use(kind)
        errors = site.upload(status=1).errors
        assert "certificate" in errors
        assert "SSL_CERT_FILE" in errors
        assert site.hub.requests == []


def test_a_redirect_from_https_to_http_is_refused(tmp_path):
    with secure_site(tmp_path) as site:
        plain = site.hub.url.replace("https:", "http:")
        site.hub.intercept = always("revision", Reply(307, headers={"Location": plain}))
        assert "not HTTPS" in site.upload(status=1).errors


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        port = int(self.rfile.readline().split()[1].removeprefix(b"127.0.0.1:"))
        while self.rfile.readline().strip():
            pass
        self.server.ports.add(port)
        with socket.create_connection(("127.0.0.1", port)) as upstream, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 18):
                other[ready].sendall(data)


def test_a_proxy_carries_everything(tmp_path):
    with secure_site(tmp_path) as site, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.ports = set()
        threading.Thread(target=proxy.serve_forever).start()
        try:
            site.environment["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.server_address[1]}"
            site.upload()
        finally:
            proxy.shutdown()
        site.assert_uploaded()
        assert len(proxy.ports) == 3  # The hub, the Xet store and its storage.


def test_the_token_follows_a_redirect_only_within_the_origin(site, tmp_path):
    site.write(FILES)
    site.hub.create_repo(REPO)
    with Hub(tmp_path / "elsewhere") as elsewhere:
        path = f"/api/models/{REPO}/revision/main"
        targets = [path, elsewhere.url + path]
        site.hub.intercept = lambda request: (
            Reply(307, headers={"Location": targets.pop(0)}) if targets else None
        )
        site.upload()
        assert "authorization" in site.hub.requests[1].headers
        assert ["authorization" in request.headers for request in elsewhere.requests] == [False]


def test_secrets_and_control_codes_in_an_error_are_not_shown(site):
    site.write(FILES)
    words = f"bad {site.hub.token} at https://host/path?Signature=abc \x1b[2J"
    site.hub.intercept = always("preupload", Reply(400, words.encode()))
    assert 'bad *** at https://host/path \\u001b[2J"' in site.upload(status=1).errors


def test_the_token_is_found_as_the_official_client_finds_it(site):
    site.write(FILES)
    site.environment["HF_TOKEN"] = " "
    assert "there is no token" in site.upload(status=2).errors
    token_file = site.folder / "home" / "token"
    token_file.parent.mkdir()
    token_file.write_bytes(f"\ufeff {site.hub.token}\r\n\r\n".encode())
    site.upload()
    site.environment["HF_TOKEN_PATH"] = str(token_file.rename(site.folder / "elsewhere"))
    site.upload()
    site.environment["HUGGING_FACE_HUB_TOKEN"] = site.hub.read_token
    assert "HUGGING_FACE_HUB_TOKEN" in site.upload(status=2).errors
    site.environment["HF_TOKEN"] = f"{site.hub.token} # mine"
    assert "copy it again" in site.upload(status=2).errors


def test_a_token_that_is_renewed_in_its_file_is_read_again(site, transport):
    site.write(FILES)
    del site.environment["HF_TOKEN"]
    token_file = site.folder / "token"
    token_file.write_text(site.hub.token)
    site.environment["HF_TOKEN_PATH"] = str(token_file)

    def renew():
        site.hub.tokens = {"hf_renewed": "write"}
        token_file.write_text("hf_renewed")

    site.hub.after = on_nth(1, BULK, renew)
    site.upload()
    site.assert_uploaded()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HF_HUB_OFFLINE", "TRUE", "forbids requests"),
        ("HF_ENDPOINT", "file:///nowhere", "must be an address"),
        ("HF_ENDPOINT", "http://user:secret@127.0.0.1:1", "no password"),
    ],
)
def test_settings_that_rule_out_an_upload_are_named(site, variable, value, message):
    site.write(FILES)
    site.environment[variable] = value
    errors = site.upload(status=2).errors
    assert message in errors
    assert "secret" not in errors


def test_an_address_that_never_answers_is_given_up_soon(site):
    site.write(FILES)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        site.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{not_listening.getsockname()[1]}/"
        assert "check the network, HF_ENDPOINT" in site.upload(status=75).errors


@pytest.mark.parametrize("cause", ["not offered", "unreachable", "disabled"])
def test_without_xet_large_files_go_by_lfs(site, cause):
    site.write(FILES)
    site.hub.settings.xet = cause != "not offered"
    site.environment["HF_HUB_DISABLE_XET"] = "1" if cause == "disabled" else "0"
    site.hub.intercept = always("xorb_head", Fault.RESET)
    assert ("LFS for large files" in site.upload().errors) == (cause != "disabled")
    site.assert_uploaded()
    assert not site.requests("xorb")


def test_a_forced_transport_does_not_fall_back(site):
    site.write(FILES)
    site.hub.settings.xet = False
    assert "does not offer Xet" in site.upload("--transport", "xet", status=2).errors


def test_the_rate_limit_holds_for_all_connections_together(site, transport):
    site.write({f"{number}.bin": noise(2 * MIB, number) for number in range(4)})
    started = time.monotonic()
    site.upload("--limit-rate", "4MiB/s")
    assert time.monotonic() - started >= 1.9
    site.assert_uploaded()
