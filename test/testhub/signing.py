"""Signed, expiring URLs with the look of S3's. The signature is a plain HMAC, not SigV4."""

import hmac
import secrets
import time
from datetime import datetime
from email.utils import formatdate, parsedate_to_datetime
from urllib.parse import quote, urlencode

from .messages import Refusal, Request, s3_error


class Signer:
    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self.generation = 0  # URLs of an earlier one count as expired.

    def storage_target(self, method: str, path: str, lifetime_s: int, **query: object) -> str:
        query |= {
            "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
            "X-Amz-Credential": "TESTHUB/us-east-1/s3/aws4_request",
            "X-Amz-Date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
            "X-Amz-Expires": int(lifetime_s),
            "X-Amz-SignedHeaders": "host",
        }
        return self._signed_target(method, path, query, "X-Amz-Signature")

    def completion_target(self, path: str, lifetime_s: int, **query: object) -> str:
        query["expiration"] = formatdate(time.time() + int(lifetime_s), usegmt=True)
        return self._signed_target("POST", path, query, "signature")

    def check_storage_url(self, request: Request) -> None:
        self._check_signature(request, "X-Amz-Signature")
        signed_at = datetime.fromisoformat(request.query["X-Amz-Date"]).timestamp()
        self._check_expiry(request, signed_at + int(request.query["X-Amz-Expires"]))

    def check_completion_url(self, request: Request) -> None:
        self._check_signature(request, "signature")
        self._check_expiry(request, parsedate_to_datetime(request.query["expiration"]).timestamp())

    def _signature(self, method: str, path: str, query: dict[str, str]) -> str:
        text = f"{method} {path} {sorted(query.items())}"
        return hmac.digest(self._key, text.encode(), "sha256").hex()

    def _signed_target(self, method: str, path: str, values: dict[str, object], signature_name: str) -> str:
        query = {name: str(value) for name, value in values.items()} | {"generation": str(self.generation)}
        query[signature_name] = self._signature(method, path, query)
        return f"{path}?{urlencode(query, quote_via=quote)}"

    def _check_signature(self, request: Request, signature_name: str) -> None:
        query = dict(request.query)
        signature = query.pop(signature_name, None)
        method = "GET" if request.method == "HEAD" else request.method
        if signature != self._signature(method, request.path, query):
            message = "The request signature does not match"
            raise Refusal(s3_error(403, "SignatureDoesNotMatch", message), violation=message)

    def _check_expiry(self, request: Request, expires_at: float) -> None:
        if time.time() > expires_at or int(request.query["generation"]) < self.generation:
            raise Refusal(s3_error(403, "AccessDenied", "Request has expired"))
