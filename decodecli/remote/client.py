"""JSON over HTTP to one server, with limits on each reply's time and size, and retries.

Requests are coroutines, because only those can be given a deadline for the whole reply, and be cancelled at once.
They run on one background thread, so that callers need no event loop and may have one of their own.
"""

import asyncio
import json
import random
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar

from decodecli.errors import DecodeError, Option, first_line
from decodecli.remote.address import API_KEY, Address
from decodecli.version import VERSION

T = TypeVar("T")

CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 64 << 20
BACK_OFF_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)  # The wait before each retry.
MAX_RETRY_AFTER = 300.0  # A server that asks for a longer wait is not waited for.

_LONGEST_MESSAGE = 300


class RequestError(DecodeError):
    """One request failed."""

    kind = "run"
    status: int | None = None  # This is None if no whole reply came.
    can_retry = False
    retry_after = 0.0
    is_the_requests_fault = False  # Otherwise the server may be failing every request.


def _failure(cause: str, *fixes: str | Option, **facts: Any) -> RequestError:
    error = RequestError(cause, *fixes)
    vars(error).update(facts)
    return error


def invalid_reply(problem: str) -> RequestError:
    return _failure(f"the server's reply {problem}", status=200, is_the_requests_fault=True)


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine in the background. Cancelling the future closes the coroutine's connection."""
    return asyncio.run_coroutine_threadsafe(work, _event_loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="decode-remote", daemon=True).start()
    return loop


class Client:
    def __init__(self, address: Address, api_key: str | None, timeout: float) -> None:
        import httpx2

        self.address = address
        self._api_key = api_key
        self._timeout = timeout
        # A compressed reply could expand past the limit on its size.
        headers = {"User-Agent": f"decodecli/{VERSION}", "Accept-Encoding": "identity"}
        self._http = httpx2.AsyncClient(
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            follow_redirects=False,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            # No connection outlives its request, so a client needs no closing.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            # A proxy from the environment could read a plain HTTP request, and its key.
            trust_env=address.scheme == "https" and not address.is_loopback,
        )
        self._has_answered = False
        self._paused_until = 0.0  # `Retry-After` holds back every request, not only the one that got it.

    async def send(self, url: str, body: Any = None, *, retries: bool = True) -> Any:
        """POST the body, or GET without one, and return the reply's JSON. Raises `RequestError`."""
        waits = iter(BACK_OFF_SECONDS if retries else ())
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                return await self._send_once(url, body)
            except RequestError as error:
                wait = next(waits, None)
                # A server that has never answered is more likely mistyped than restarting.
                if wait is None or not error.can_retry or not self._has_answered:
                    raise
                self._paused_until = max(self._paused_until, time.monotonic() + error.retry_after)
            await asyncio.sleep(wait * random.uniform(1, 1.25))

    async def optional(self, url: str, body: Any = None) -> dict[str, Any]:
        """The object from a route that not every server has. It is empty if this server refuses the request."""
        try:
            reply = await self.send(url, body)
        except RequestError as error:
            if error.can_retry or error.status in (None, 401):
                raise
            return {}
        return reply if isinstance(reply, dict) else {}

    async def _send_once(self, url: str, body: Any) -> Any:
        import httpx2

        content = None if body is None else json.dumps(body).encode()
        method, headers = ("GET", {}) if body is None else ("POST", {"Content-Type": "application/json"})
        data = bytearray()
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http.stream(method, url, content=content, headers=headers) as response,
            ):
                self._has_answered = True
                async for chunk in response.aiter_raw():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise invalid_reply(f"is larger than {MAX_REPLY_BYTES >> 20} MiB")
        except TimeoutError:
            cause = f"the server did not finish its reply in {self._timeout:g} seconds"
            raise _failure(cause, Option("raise {}", "request_timeout")) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise _failure(f"the connection failed ({self._quoted(_root_cause(error))})", can_retry=True) from None

        try:
            reply = json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            reply = None
        if response.status_code != 200:
            message = _message_in(reply) or data[: 100 * _LONGEST_MESSAGE].decode(errors="replace")
            raise self._refusal(response.status_code, message, response.headers.get("Retry-After", ""))
        if reply is None:
            raise invalid_reply("is not JSON")
        if isinstance(reply, dict) and reply.get("error"):  # Some gateways report a failure with the status 200.
            raise invalid_reply(f"is an error: {self._quoted(_message_in(reply))}")
        return reply

    def _refusal(self, status: int, message: str, retry_after: str) -> RequestError:
        if 300 <= status < 400:
            cause = f"the server answered with a redirect ({status}), which is never followed"
            return _failure(cause, "give the URL that it leads to", status=status)
        cause = f"the server answered {status}" + (f": {self._quoted(message)}" if message.strip() else "")
        if status == 401:
            return _failure(cause, f"{'check' if self._api_key else 'set'} {API_KEY}", status=status)
        if status not in (408, 429) and (status < 500 or status == 501):
            return _failure(cause, status=status, is_the_requests_fault=status in (400, 413, 422))
        wait = _seconds_in(retry_after)
        if wait > MAX_RETRY_AFTER:
            return _failure(f"{cause}, and asks for a wait of {wait:,.0f} seconds", status=status)
        return _failure(cause, status=status, can_retry=True, retry_after=wait)

    def _quoted(self, message: str) -> str:
        """A server's words on one short line. Some servers repeat the key that they refuse."""
        if self._api_key:
            message = message.replace(self._api_key, "[the API key]")
        return " ".join(message.split())[:_LONGEST_MESSAGE]


def _message_in(reply: Any) -> str:
    match reply:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)} | {"detail": str(text)}:
            return text
    return ""


def _root_cause(error: BaseException) -> str:
    """The innermost error, since the outer ones say only that connecting failed."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return "refused" if isinstance(error, ConnectionRefusedError) else first_line(error)


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds or a date. Anything else asks for no wait."""
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        pass
    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
