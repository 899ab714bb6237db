"""The seeded mix of passing failures behind Settings.failure_share."""

import random
import threading

from .messages import Fault, Origin, Reply, origin_error, rate_limit_headers, s3_error
from .settings import Settings


def html_error(status: int, title: str) -> Reply:
    page = f"<html><head><title>{status} {title}</title></head><body><h1>{title}</h1></body></html>"
    return Reply(status, page.encode(), {"Content-Type": "text/html"})


def passing_failures(origin: Origin, wait_s: int) -> list[Reply | Fault]:
    failures: list[Reply | Fault] = [
        origin_error(origin, 500, "Internal Error"),
        html_error(502, "Bad Gateway"),
        html_error(503, "Service Unavailable"),
        Fault.RESET,
        Fault.LOSE_REPLY,
        Fault.ERROR_AFTER_EFFECT,
        Fault.CUT_REPLY,
    ]
    if origin is Origin.STORAGE:
        timeout = s3_error(400, "RequestTimeout", "Your socket connection to the server timed out.")
        return [*failures, timeout, s3_error(503, "SlowDown", "Please reduce your request rate.")]
    for headers in (rate_limit_headers(wait_s, 1000, 300), {"Retry-After": str(wait_s)}):
        limited = origin_error(origin, 429, "Too many requests")
        limited.headers |= headers
        failures.append(limited)
    return failures


class RandomFailures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._generators: dict[int, random.Random] = {}

    def draw(self, settings: Settings, origin: Origin) -> Reply | Fault | None:
        if not settings.failure_share:
            return None
        with self._lock:
            generator = self._generators.setdefault(settings.seed, random.Random(settings.seed))
            if generator.random() >= settings.failure_share:
                return None
            return generator.choice(passing_failures(origin, wait_s=generator.randint(0, 1)))
