"""The one thread that uses the workbench. It takes orders from any other, and steps the model for all of them."""

import logging
import math
import queue
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from time import monotonic

from decodecli import DecodeError, Output, Workbench
from decodecli.errors import first_line
from decodecli.server.limits import MOST_REQUESTS, Refusal
from decodecli.server.orders import Event, Order

log = logging.getLogger("decodecli")

News = list[Event] | Refusal | None  # None is the end.


@dataclass(eq=False)
class Claim:
    """An order that the desk has taken."""

    order: Order
    work: Generator[list[Event]]
    tell: Callable[[News], None]  # It is called from the desk's thread.
    cancelled: threading.Event = field(default_factory=threading.Event)
    has_started: bool = False


class Desk:
    def __init__(self, bench: Workbench, keep: Callable[[Output], None]) -> None:
        """`keep` is given each record, before its request is answered."""
        self._bench = bench
        self._keep = keep
        self._places = threading.Semaphore(MOST_REQUESTS)
        self._incoming: queue.SimpleQueue[Claim | None] = queue.SimpleQueue()
        self._claims: list[Claim] = []
        self._closes_at = math.inf
        self._thread = threading.Thread(target=self._serve, name="decode")

    def __enter__(self) -> "Desk":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close_within(0)
        self._incoming.put(None)
        self._thread.join()

    def close_within(self, seconds: float) -> None:
        """Orders that are not finished by then are refused."""
        self._closes_at = min(self._closes_at, monotonic() + seconds)

    def take(self, order: Order, tell: Callable[[News], None]) -> Claim:
        if not self._places.acquire(blocking=False):
            raise Refusal(f"{MOST_REQUESTS} requests are waiting already; try again soon", status=429)
        claim = Claim(order, order.work(self._bench), tell)
        self._incoming.put(claim)
        return claim

    def _serve(self) -> None:
        is_open = True
        while is_open:
            while is_open and not (self._claims and self._incoming.empty()):
                claim = self._incoming.get()
                is_open = claim is not None
                self._claims += [claim] if claim else []
            self._claims = [claim for claim in self._claims if self._advance(claim)]
            try:
                self._bench.step()
            except Exception as error:  # It is not known whose fault it is, and the server must outlive it.
                for claim in self._claims:
                    self._end(claim, _refusal_for(error))
                self._claims = []

    def _advance(self, claim: Claim) -> bool:
        """Whether it goes on."""
        if claim.cancelled.is_set() or monotonic() >= self._closes_at:
            self._end(claim, Refusal("the server is shutting down", status=503))
            return False
        try:
            events = next(claim.work, None)
        except Exception as error:
            self._end(claim, _refusal_for(error))
            return False
        if events is None:
            self._end(claim, None)
            return False
        self._log(claim.order)
        if events or not claim.has_started:
            claim.has_started = True
            claim.tell(events)
        return True

    def _end(self, claim: Claim, refusal: Refusal | None) -> None:
        claim.work.close()
        self._log(claim.order)
        self._places.release()
        claim.tell(refusal)

    def _log(self, order: Order) -> None:
        while order.records:
            self._keep(order.records.pop(0))


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, DecodeError):
        return Refusal(str(error))
    log.error("a request failed: %s: %s", type(error).__name__, first_line(error))
    return Refusal("the server failed on this request; its standard error says why", status=500)
