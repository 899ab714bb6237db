"""Requests, replies, and the error formats of the three origins."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from email.message import Message
from enum import Enum, auto
from xml.sax.saxutils import escape


class Origin(Enum):
    HUB = auto()
    CAS = auto()
    STORAGE = auto()


class Fault(Enum):
    RESET = auto()  # Half-way through the request body, or before replying if there is none.
    STALL = auto()  # Read and say nothing until the client leaves or the hub closes.
    LOSE_REPLY = auto()  # Take effect, then close.
    ERROR_AFTER_EFFECT = auto()  # Take effect, then answer 500.
    CUT_REPLY = auto()  # Close half-way through the reply body, or before replying if there is none.
    CORRUPT_REPLY = auto()  # Flip the middle byte of the reply body.


@dataclass(eq=False)
class Request:
    kind: str
    method: str
    path: str  # As sent: percent-encoded, without the query.
    query: dict[str, str] = field(repr=False)
    headers: Message = field(repr=False)  # Names are case-insensitive.
    connection: int
    length: int  # Content-Length, or 0.
    time: float  # Monotonic, when the headers had arrived.
    received: int = 0
    sent: int = 0
    status: int | None = None


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class StreamedReply(Reply):
    """A reply whose body need not fit in memory."""

    length: int = 0
    pieces: Iterable[bytes] = ()


class Refusal(Exception):
    """Ends a request without effect. `violation` is set if no correct client could have caused it."""

    def __init__(self, reply: Reply, violation: str | None = None) -> None:
        super().__init__(reply.status, reply.body)
        self.reply = reply
        self.violation = violation


class Malformed(Exception):
    """The client broke the protocol. Answered with 400 in the format of the origin."""


def json_reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    body = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return Reply(status, body, {"Content-Type": "application/json; charset=utf-8", **(headers or {})})


def hub_error(status: int, message: str, code: str | None = None, **fields: object) -> Reply:
    headers = {"X-Error-Message": message.encode("unicode_escape").decode()}
    if code:
        headers["X-Error-Code"] = code
    return json_reply({"error": message, **fields}, status, headers)


def s3_error(status: int, code: str, message: str) -> Reply:
    body = (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    )
    return Reply(status, body.encode(), {"Content-Type": "application/xml"})


def origin_error(origin: Origin, status: int, message: str) -> Reply:
    if origin is not Origin.STORAGE:
        return hub_error(status, message)
    codes = {400: "InvalidRequest", 404: "NoSuchKey", 416: "InvalidRange", 503: "SlowDown"}
    return s3_error(status, codes.get(status, "InternalError"), message)


def rate_limit_headers(wait_s: int, quota: int, window_s: int) -> dict[str, str]:
    return {
        "RateLimit": f'"api";r=0;t={wait_s}',
        "RateLimit-Policy": f'"fixed window";"api";q={quota};w={window_s}',
    }


def parse_json(text: bytes) -> object:
    try:
        return json.loads(text.decode())
    except ValueError as error:
        raise Malformed(f"Invalid JSON: {error}") from None


def optional[T](record: object, name: str, kind: type[T]) -> T | None:
    """A member of a JSON object, which must have exactly this type unless it is absent or null."""
    if not isinstance(record, dict):
        raise Malformed(f'Expected an object with "{name}"')
    value = record.get(name)
    if value is not None and type(value) is not kind:
        raise Malformed(f'"{name}" must be of type {kind.__name__}')
    return value


def required[T](record: object, name: str, kind: type[T]) -> T:
    value = optional(record, name, kind)
    if value is None:
        raise Malformed(f'"{name}" is required')
    return value
