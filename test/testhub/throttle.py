"""Limits on the rate of each connection and of all together."""

import threading
import time

from .settings import Settings

# A transfer may make up this much of the time that it lost to the scheduler.
CATCH_UP_S = 0.02
SLICE_S = 0.01
FASTEST_SLICE_BYTES = 1 << 20
SHARED_SLICE_BYTES = 1 << 16


class Link:
    """A line that carries one slice after another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def reserve(self, size: int, rate: float, not_before: float) -> float:
        """Returns when the slice will have passed."""
        with self._lock:
            self._free_at = max(self._free_at, not_before) + size / rate
            return self._free_at


class Network:
    """What the connections share."""

    def __init__(self) -> None:
        self.link = Link()
        self.closing = threading.Event()
        self.slow_role = threading.Lock()  # Taken for good by the slow connection.


class Throttle:
    """Paces one connection."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._link = Link()
        self._is_slow = False
        self._rate: float | None = None
        self._total_rate: float | None = None
        self._request_start = 0.0
        self.slice_bytes = FASTEST_SLICE_BYTES

    @property
    def is_active(self) -> bool:
        return bool(self._rate or self._total_rate)

    def start_request(self, settings: Settings, is_bulk: bool) -> None:
        self._request_start = time.monotonic()
        self._rate, self._total_rate = settings.connection_rate, settings.total_rate
        full_rate = self._rate or self._total_rate
        self.slice_bytes = FASTEST_SLICE_BYTES
        if not full_rate:
            return
        if factor := settings.slow_connection_factor:
            if is_bulk and self._network.slow_role.acquire(blocking=False):
                self._is_slow = True
            if self._is_slow:
                self._rate = full_rate / factor
        lowest_rate = min(rate for rate in (self._rate, self._total_rate) if rate)
        self.slice_bytes = max(1, min(int(lowest_rate * SLICE_S), SHARED_SLICE_BYTES))

    def pace(self, size: int) -> None:
        if not self.is_active:
            return
        now = time.monotonic()
        not_before = max(self._request_start, now - CATCH_UP_S)  # Idle time earns no credit.
        limits = ((self._link, self._rate), (self._network.link, self._total_rate))
        passed_at = max(link.reserve(size, rate, not_before) for link, rate in limits if rate)
        if passed_at > now:
            self._network.closing.wait(passed_at - now)
