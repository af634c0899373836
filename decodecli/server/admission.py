"""Shares the server among requests: how many it holds, the memory of their replies, and the engine thread's time."""

import asyncio
import enum
import math
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import TypeVar

from fastapi import Request

from decodecli import EngineThread, Workbench
from decodecli.server.protocol import MAX_REPLY_SIZE, MAX_REQUESTS, MAX_STALL_SECONDS, MAX_TOTAL_REPLY_SIZE, APIError
from decodecli.server.security import read_body

T = TypeVar("T")

POLL_SECONDS = 0.05
CLIENT_LEFT = 499  # The status that nginx logs for a request whose client closed the connection.

_TURN_SECONDS = 0.02  # After this long on one request's own work, the engine thread takes a step for everyone.
_SMALL_REPLY = 1 << 13  # A reply of up to this size never waits for large ones.


class Turn(enum.Enum):
    STEP = enum.auto()


# A request's work on the engine thread. It yields its results, `Turn.STEP` when it needs a step of the engine, and
# None wherever it could be paused.
Steps = Generator[T | Turn | None, None, None]


def utc_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Arrival:
    """When a request reached the server."""

    def __init__(self) -> None:
        self.time = utc_time()
        self._clock = time.monotonic()

    def seconds_since(self) -> float:
        return time.monotonic() - self._clock


class RequestQueue:
    def __init__(self, engine: EngineThread) -> None:
        self.engine = engine
        self.deadline = math.inf  # At this monotonic time, every unfinished request fails.
        self.slots: set[Slot] = set()

    @contextmanager
    def admit(self, request: Request) -> Iterator["Slot"]:
        if len(self.slots) >= MAX_REQUESTS:
            raise APIError(f"{MAX_REQUESTS} requests are waiting already; try again soon", status=429)
        with closing(Slot(self, request)) as slot:
            self.slots.add(slot)
            try:
                yield slot
            finally:
                self.slots.remove(slot)


class Slot:
    """One request's place in the server, from before its body is read until all of its reply has been sent."""

    def __init__(self, queue: RequestQueue, request: Request) -> None:
        self.arrival = Arrival()
        self.reserved = 0  # The size of the reply, if it is large.
        self._queue = queue
        self._request = request
        self._disconnect: asyncio.Future[object] = asyncio.Future()

    def close(self) -> None:
        self._disconnect.cancel()  # This also ends any work that is still on the engine thread.

    async def body(self) -> bytearray:
        reading = asyncio.ensure_future(read_body(self._request))
        give_up = time.monotonic() + MAX_STALL_SECONDS
        try:
            while not (await asyncio.wait([reading], timeout=POLL_SECONDS))[0]:
                if self._queue.deadline < math.inf:  # Only requests that have arrived get the grace period.
                    raise _shutting_down()
                if time.monotonic() > give_up:
                    raise APIError(f"the body did not arrive within {MAX_STALL_SECONDS} seconds", status=408)
        finally:
            reading.cancel()
        body = reading.result()
        self._disconnect = asyncio.ensure_future(self._request.receive())  # No other message can follow the body.
        return body

    async def reserve(self, size: int) -> None:
        """Wait until the server has room for a reply of this size."""
        if size <= _SMALL_REPLY:
            return
        size = min(size, MAX_REPLY_SIZE)  # A served profile may allow more, and must still get its turn.
        while sum(slot.reserved for slot in self._queue.slots) + size > MAX_TOTAL_REPLY_SIZE:
            self._check_wanted()
            await asyncio.sleep(POLL_SECONDS)
        self.reserved = size

    async def run(self, work: Callable[[Workbench], Steps[T]]) -> AsyncIterator[list[T]]:
        """Run the work on the engine thread, and yield the results of each of its turns that has any."""
        engine = self._queue.engine
        async for results in engine.stream(self._turns(work(engine.bench))):
            yield results

    def _turns(self, steps: Steps[T]) -> Generator[list[T] | None]:
        with closing(steps):
            while True:
                self._check_wanted()
                results = []
                until = time.monotonic() + _TURN_SECONDS
                for step in steps:
                    if step is not None and not isinstance(step, Turn):
                        results.append(step)
                    if step is Turn.STEP or time.monotonic() > until:
                        break
                else:
                    yield results or None
                    return
                yield results or None

    def _check_wanted(self) -> None:
        """Raise if the server must stop, or if the client has left, in which case nobody gets the error."""
        if self._disconnect.done():
            raise APIError("the client has left", status=CLIENT_LEFT)
        if time.monotonic() >= self._queue.deadline:
            raise _shutting_down()


def _shutting_down() -> APIError:
    return APIError("the server is shutting down", status=503)
