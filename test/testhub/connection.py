"""HTTP/1.1 on one socket. Written out because faults and throttling need control of every byte."""

import http.client
import re
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import formatdate
from urllib.parse import parse_qsl
from uuid import uuid4

from .messages import Fault, Reply, Request, StreamedReply
from .throttle import Throttle

MAX_LINE_BYTES = 1 << 17
# Linux doubles this. The window has to stay above loopback's 64 KiB segments.
THROTTLED_RECEIVE_BUFFER_BYTES = 96 << 10
REQUEST_LINE = re.compile(rb"([A-Z]+) (/[!-~]*) HTTP/1\.1\r\n")


class ClientLeft(Exception):
    pass


class BadHttp(Exception):
    """What follows on this connection cannot be framed."""


@contextmanager
def socket_errors_as_departure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClientLeft from error


class Connection:
    def __init__(self, client: socket.socket, number: int, throttle: Throttle) -> None:
        self.number = number
        self.throttle = throttle
        self._socket = client
        self._reader = client.makefile("rb")
        self._request: Request
        self._unread = 0  # Of the body, or of its current chunk.
        self._more_chunks = False
        self._awaits_continue = False

    def read_request(self) -> Request:
        with socket_errors_as_departure():
            line = self._read_line()
            match = REQUEST_LINE.fullmatch(line)
            if not match:
                raise BadHttp(f"Bad request line {line[:200]!r}")
            headers = http.client.HTTPMessage()
            while (line := self._read_line()) != b"\r\n":
                name, colon, value = line.decode("latin-1").partition(":")
                if not colon or name != name.strip():
                    raise BadHttp(f"Bad header line {line[:200]!r}")
                headers[name] = value.strip()
        length = headers.get("Content-Length", "0")
        if not length.isdecimal():
            raise BadHttp(f"Bad Content-Length {length!r}")
        path, _, query = match[2].decode().partition("?")
        self._request = Request(
            kind="unknown",
            method=match[1].decode(),
            path=path,
            query=dict(parse_qsl(query, keep_blank_values=True)),
            headers=headers,
            connection=self.number,
            length=int(length),
            time=time.monotonic(),
        )
        self._more_chunks = headers.get("Transfer-Encoding", "").lower() == "chunked"
        self._unread = 0 if self._more_chunks else int(length)
        self._awaits_continue = headers.get("Expect", "").lower() == "100-continue"
        return self._request

    def _read_line(self) -> bytes:
        line = self._reader.readline(MAX_LINE_BYTES)
        if len(line) == MAX_LINE_BYTES:
            raise BadHttp("A line is too long")
        if not line.endswith(b"\n"):
            raise ClientLeft
        return line

    def shrink_receive_buffer(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, THROTTLED_RECEIVE_BUFFER_BYTES)

    def _start_chunk(self) -> None:
        if self._request.received:
            self._read_line()  # Ends the previous chunk.
        size = self._read_line().partition(b";")[0].strip()
        if not re.fullmatch(rb"[0-9a-fA-F]+", size):
            raise BadHttp(f"Bad chunk size {size[:200]!r}")
        self._unread = int(size, 16)
        if not self._unread:
            self._more_chunks = False
            while self._read_line() != b"\r\n":
                pass

    def _read_some(self, limit: int) -> bytes:
        """Empty at the end of the body. A body that is cut off raises, so it never looks complete."""
        with socket_errors_as_departure():
            if self._awaits_continue:
                self._awaits_continue = False
                self._socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            if self._more_chunks and not self._unread:
                self._start_chunk()
            if not self._unread:
                return b""
            piece = self._reader.read1(min(limit, self._unread, self.throttle.slice_bytes))
        if not piece:
            raise ClientLeft
        self._unread -= len(piece)
        self._request.received += len(piece)
        self.throttle.pace(len(piece))
        return piece

    def body_pieces(self, limit: int = 1 << 62) -> Iterator[bytes]:
        while limit and (piece := self._read_some(limit)):
            limit -= len(piece)
            yield piece

    def read_body(self, limit: int = 1 << 62) -> bytes:
        return b"".join(self.body_pieces(limit))

    def skip_body(self, limit: int = 1 << 62) -> None:
        for _ in self.body_pieces(limit):
            pass

    def write_reply(self, reply: Reply, fault: Fault | None = None) -> None:
        request = self._request
        length, pieces = len(reply.body), iter([reply.body])
        if isinstance(reply, StreamedReply):
            length, pieces = reply.length, iter(reply.pieces)
        has_body = length > 0 and request.method != "HEAD"
        if fault is Fault.CUT_REPLY and not has_body:
            return
        request.status = reply.status
        self.write(format_head(reply, length))
        if not has_body:
            return
        for piece in self._slices(pieces):
            middle = length // 2 - request.sent
            if fault is Fault.CUT_REPLY and middle < len(piece):
                self._write_body(piece[:middle])
                return
            if fault is Fault.CORRUPT_REPLY and 0 <= middle < len(piece):
                piece = memoryview(bytearray(piece))
                piece[middle] ^= 0xFF
            self._write_body(piece)

    def _slices(self, pieces: Iterator[bytes]) -> Iterator[memoryview]:
        step = self.throttle.slice_bytes
        for piece in pieces:
            for start in range(0, len(piece), step):
                yield memoryview(piece)[start : start + step]

    def _write_body(self, piece: memoryview) -> None:
        self.throttle.pace(len(piece))
        self._request.sent += len(piece)  # First, so that a client never knows more than the log.
        self.write(piece)

    def write(self, data: bytes | memoryview) -> None:
        with socket_errors_as_departure():
            self._socket.sendall(data)

    def wait_for_departure(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        poller.poll()

    def reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def interrupt(self) -> None:
        """Wakes the connection's thread from another one."""
        with suppress(OSError):
            # A TLS socket's own shutdown would drop its state under the feet of that thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def format_head(reply: Reply, length: int) -> bytes:
    given = {name.lower() for name in reply.headers}
    defaults = {
        "Date": formatdate(usegmt=True),
        "Content-Length": str(length),
        "X-Request-Id": f"Root=1-{uuid4().hex}",
    }
    headers = {name: value for name, value in defaults.items() if name.lower() not in given} | reply.headers
    lines = [f"HTTP/1.1 {reply.status} {http.client.responses.get(reply.status, 'Unknown')}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()
