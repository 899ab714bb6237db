"""The listening sockets, and a thread for each connection."""

import itertools
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .connection import ClientLeft, Connection
from .messages import Origin
from .throttle import Network, Throttle

HOST = "127.0.0.1"
BACKLOG = 4096
# Bounds the wait for a thread that a test still holds in a hook.
CLOSE_TIMEOUT_S = 2.0


class Server:
    def __init__(
        self, serve: Callable[[Origin, Connection], None], tls: tuple[str | Path, str | Path] | None
    ) -> None:
        self._serve = serve
        self._tls = None
        if tls:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(*tls)
        self._network = Network()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[Connection, threading.Thread] = {}
        self._listeners = {origin: socket.create_server((HOST, 0), backlog=BACKLOG) for origin in Origin}
        self._acceptors = [threading.Thread(target=self._accept, args=[o], daemon=True) for o in Origin]
        self.urls = {
            origin: f"{'https' if tls else 'http'}://{HOST}:{listener.getsockname()[1]}"
            for origin, listener in self._listeners.items()
        }

    def start(self) -> None:
        for acceptor in self._acceptors:
            acceptor.start()

    def close(self) -> None:
        self._network.closing.set()
        for listener, acceptor in zip(self._listeners.values(), self._acceptors, strict=True):
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()
            listener.close()
        with self._lock:
            threads = list(self._open.values())
            for connection in self._open:
                connection.interrupt()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, origin: Origin) -> None:
        while not self._network.closing.is_set():
            with suppress(OSError):  # The client has left already, or the hub is closing.
                client, _ = self._listeners[origin].accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:  # The first read shakes hands, in the connection's own thread.
                    client = self._tls.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
                connection = Connection(client, next(self._numbers), Throttle(self._network))
                thread = threading.Thread(target=self._run, args=[origin, connection], daemon=True)
                with self._lock:
                    self._open[connection] = thread
                thread.start()

    def _run(self, origin: Origin, connection: Connection) -> None:
        try:
            with suppress(ClientLeft):
                self._serve(origin, connection)
        finally:
            with self._lock:
                del self._open[connection]
            connection.close()
