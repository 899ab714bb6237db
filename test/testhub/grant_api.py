"""Xorbs that go straight to storage: a grant, a PUT and a commit."""

import base64
import secrets

from .lfs_api import check_length
from .messages import Malformed, Refusal, Reply, hub_error, json_reply, required, s3_error
from .state import Call, XorbGrant
from .xet_api import authorise, insert_xorb, receive_xorb

# Python computes a CRC too slowly for larger bodies. Their chunks' hashes are still checked.
MAX_CRC_BYTES = 300_000
ALL_ONES = 2**64 - 1


def crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x9A6C9329AC4BC9B5 if value & 1 else 0)
    return value


CRC_TABLE = [crc_of_byte(value) for value in range(256)]


def crc64_nvme(data: bytes) -> int:
    crc = ALL_ONES
    for byte in data:
        crc = CRC_TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    return crc ^ ALL_ONES


def signed_headers(grant: XorbGrant) -> dict[str, str]:
    checksum = base64.b64encode(grant.checksum.to_bytes(8)).decode()
    return {"Content-Length": str(grant.length), "If-None-Match": "*", "x-amz-checksum-crc64nvme": checksum}


def grant_xorb(call: Call) -> Reply:
    authorise(call, write=True)
    if not call.settings.xorb_grants:
        raise Refusal(hub_error(404, "Not found"))
    body = call.json()
    checksum = required(body, "checksum", dict)
    value = required(checksum, "value", str)
    if required(checksum, "algo", str) != "crc64nvme" or not value.isdecimal() or int(value) > ALL_ONES:
        raise Malformed("The checksum must be a CRC-64/NVME in decimal digits")
    grant = XorbGrant(call.arguments["hash"], required(body, "length", int), int(value))
    stored = call.state.xorbs.get(grant.hash)
    if stored and (stored.is_referenced or call.settings.grants_find_unreferenced):
        return Reply(200)
    name = secrets.token_hex(16)
    call.state.xorb_grants[name] = grant
    url = call.state.storage_url("PUT", f"/grants/{name}")
    return json_reply({"id": name, "method": "PUT", "url": url, "headers": signed_headers(grant)}, 201)


def put_xorb(call: Call) -> Reply:
    grant = call.state.xorb_grants[call.arguments["grant"]]
    check_length(call, grant.length)
    if any(call.request.headers.get_all(name) != [value] for name, value in signed_headers(grant).items()):
        raise Malformed("The headers are not those of the grant")
    if grant.xorb:
        raise Refusal(s3_error(412, "PreconditionFailed", "The object exists already"))
    if grant.length > MAX_CRC_BYTES:
        grant.xorb = receive_xorb(call, grant.hash)
        return Reply(200)
    body = bytearray()
    xorb = receive_xorb(call, grant.hash, body.extend)
    if crc64_nvme(bytes(body)) != grant.checksum:
        raise Malformed("The CRC of the body is not that of the grant")
    grant.xorb = xorb
    return Reply(200)


def commit_xorb(call: Call) -> Reply:
    authorise(call, write=True)
    grant = call.state.xorb_grants.get(call.arguments["grant"])
    if grant and grant.hash != call.arguments["hash"]:
        raise Malformed("The grant is for another xorb")
    if not grant or not grant.xorb:
        raise Refusal(hub_error(404, "Nothing was uploaded for this grant"))
    return insert_xorb(call.state, grant.xorb)
