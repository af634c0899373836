"""Checks who sent a request, and its size. A web page can reach a loopback port, so being local is not enough."""

import ipaddress
import json
import secrets
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request

from decodecli.files.rows import parse_json
from decodecli.server.protocol import MAX_BODY_BYTES, MAX_BODY_DEPTH, MAX_MESSAGE_VALUES, APIError


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True, eq=False)
class AccessControl:
    host: str  # The address that the server listens on.
    api_key: str | None = None
    other_hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    async def __call__(self, request: Request) -> None:
        headers = request.headers
        if not self._is_allowed_host(headers.get("host", "")):
            raise APIError("the Host header names another server; start this one with --allow-host NAME", status=403)
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise APIError("web pages may not use this server; start it with --cors ORIGIN", status=403)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self.api_key.encode())
        ):
            raise APIError("send the server's key as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")

    def _is_allowed_host(self, header: str) -> bool:
        """Stop DNS rebinding, in which a web page's own name is made to point here. That needs a name, not an IP."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in map(str.lower, (self.host, *self.other_hosts)):
            return "@" not in header
        return not is_loopback(self.host) and (_address(name) is not None or name == socket.gethostname().lower())


async def read_body(request: Request) -> bytearray:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise APIError("send the body as `Content-Type: application/json`", status=415)
    too_large = APIError(f"the body is larger than {MAX_BODY_BYTES:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def parse_body(body: bytearray) -> object:
    try:
        value = parse_json(body.decode("utf-8-sig"))
        if sum(1 for _ in json_levels(value)) > MAX_BODY_DEPTH + 1:
            raise ValueError(f"it is nested more than {MAX_BODY_DEPTH} deep")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # This rejects NaN and lone surrogates.
    except (ValueError, RecursionError) as error:
        raise APIError(f"the body is not valid JSON: {error}") from None
    return value


def check_messages(messages: Sequence[dict[str, Any]]) -> None:
    """A chat template renders all the messages at once, so their size bounds how long the engine has to wait."""
    counts = list(map(len, json_levels(messages)))
    if sum(counts) > MAX_MESSAGE_VALUES:
        message = f"the messages hold more than {MAX_MESSAGE_VALUES:,} JSON values; send fewer"
        raise APIError(message, "messages", code="limit_exceeded")
    if len(counts) > MAX_BODY_DEPTH:  # The arguments of a call were text when the body's depth was checked.
        raise APIError(f"the messages are nested more than {MAX_BODY_DEPTH} deep", "messages", code="limit_exceeded")


def json_levels(value: object) -> Iterator[list[Any]]:
    """The values at each depth of nesting, starting with the value itself."""
    level = [value]
    while level:
        yield level
        containers = (one for one in level if type(one) is list or type(one) is dict)
        level = [item for one in containers for item in (one.values() if type(one) is dict else one)]
