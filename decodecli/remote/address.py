"""How a server is named: its URL, its engine and its API key. Every command imports this, so it imports little."""

import ipaddress
import os
import re
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from decodecli.errors import DecodeError, ModelError

Engine = Literal["llama.cpp", "vllm", "ollama", "openai"]

DEFAULT_CONCURRENCY = 4
DEFAULT_TIMEOUT = 600.0
API_KEY = "DECODE_REMOTE_API_KEY"
API_KEY_HOST = "DECODE_REMOTE_API_KEY_HOST"

_FORM = "write http://HOST:PORT/v1 or http://HOST:PORT/v1#MODEL"


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    base: str  # The URL under which OpenAI's routes are, such as `http://localhost:8080/v1`.
    model: str | None

    @staticmethod
    def parse(url: str) -> "Address":
        """No error quotes the URL, because it may hold a secret."""
        location, _, model = url.partition("#")
        # A password may hold a # of its own, which leaves its start in the port's place. That is refused below.
        if "@" in location or "?" in location:
            cause = "a server's URL cannot hold a user name, a password or a query, because records keep the URL"
            raise ModelError(cause, f"put the key in {API_KEY}")
        try:
            parts = urlsplit(location)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise ModelError("the server's URL has an invalid host or port", _FORM) from None
        if not parts.hostname or re.search(r"[\s\\]", location) or not location.isprintable():
            raise ModelError("the server's URL has no host, or has a space or a backslash", _FORM)
        base = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
        return Address(parts.scheme, parts.hostname, port, base, unquote(model) or None)

    @property
    def root(self) -> str:
        """The URL under which an engine's own routes are, such as Ollama's `/api/chat`."""
        return self.base.removesuffix("/v1")

    @property
    def origin(self) -> tuple[str, str, int]:
        return self.scheme, self.host, self.port

    @property
    def is_loopback(self) -> bool:
        """The name is not looked up, so only `localhost` and literal addresses count."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified  # Servers print 0.0.0.0, which also means this machine.


def api_key_for(address: Address, given: str | None = None) -> str | None:
    """The key that was given, or else the environment's, unless the environment reserves it for another host."""
    if given is None:
        owner = os.environ.get(API_KEY_HOST, "").strip().lower().replace("[", "").replace("]", "")
        is_owner = owner in ("", address.host, f"{address.host}:{address.port}")
        given = os.environ.get(API_KEY, "") if is_owner else ""
    key = given.strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise DecodeError("the API key has a space, or a character that HTTP does not allow", f"check {API_KEY}")
    return key or None


def check_key_has_one_owner(addresses: list[Address]) -> None:
    """A key belongs to one server. If a command names several, none of them gets it by guesswork."""
    if len({address.origin for address in addresses if api_key_for(address)}) > 1:
        cause = f"{API_KEY} is set, and it would go to more than one server"
        raise DecodeError(cause, f"set {API_KEY_HOST} to the HOST:PORT that it is for", "unset it")
