"""Feeding the engine with one call's requests, and giving out their records in the order asked."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from decodecli.engine.engine import Engine
from decodecli.records.output import Output
from decodecli.workbench.partial import Partial, Watcher
from decodecli.workbench.request import Request

MAX_BACKLOG = 1024  # The requests that may wait behind a slow one before we stop reading ahead.


class Stream:
    """Any number of streams may share an engine. Whichever is being read drives it for all."""

    def __init__(
        self,
        engine: Engine,
        groups: Iterable[Iterable[Request]],
        ready: Callable[[], bool] = lambda: True,
        watch: Watcher | None = None,
    ) -> None:
        """Each group is one prompt's requests. The next is taken early only if `ready` says that it would not block."""
        self._engine = engine
        self._groups: Iterator[Iterable[Request]] | None = iter(groups)
        self._group: Iterator[Request] = iter(())
        self._ready = ready
        self._watch = watch
        self._submitted: deque[Request] = deque()
        self._failure: Exception | None = None
        engine.budget.measure()

    def outputs(self) -> Generator[Output]:
        """Closing the generator cancels the work that is left, and nothing else."""
        finished: deque[Output] = deque()
        try:
            for request in self.requests():
                finished.extend(request.outputs())
                while finished:
                    yield finished.popleft()
        except KeyboardInterrupt:
            # Outputs that were only waiting their turn are not lost.
            yield from finished
            for request in self._submitted:
                if request.ended and not _crash_of(request):
                    yield from request.outputs()
            raise
        finally:
            self.cancel()

    def finish(self) -> None:
        """Run every request to its end, for a caller that holds on to them."""
        try:
            deque(self.requests(), maxlen=0)
        finally:
            self.cancel()

    def requests(self) -> Iterator[Request]:
        """Each, in order, once it has ended."""
        if self._submit_more():
            self._show()
        while self._submit_more():
            self._engine.step()
            self._show()
            yield from self._ended()
        if self._failure:
            raise self._failure

    def poll(self) -> list[Output]:
        """The outputs that are ready. It submits what it can, and leaves the stepping to its caller."""
        outputs = []
        while self._submit_more() and self._submitted[0].ended:
            outputs += [output for request in self._ended() for output in request.outputs()]
        if self._failure and not outputs and not self._submitted:
            raise self._failure
        return outputs

    @property
    def ended(self) -> bool:
        return self._groups is None and not self._submitted and not self._failure

    def partials(self) -> Iterator[Partial]:
        return (Partial(request, job) for request in self._submitted for job in request.tickets)

    def cancel(self) -> None:
        self._engine.cancel([ticket for request in self._submitted for ticket in request.tickets.values()])
        self._submitted.clear()
        self._groups = None
        self._group = iter(())

    def _ended(self) -> Iterator[Request]:
        while self._submitted and self._submitted[0].ended:
            request = self._submitted.popleft()
            if crash := _crash_of(request):
                raise crash
            yield request

    def _show(self) -> None:
        if self._watch:
            self._watch(self.partials())

    def _submit_more(self) -> bool:
        """False once there is nothing left to wait for."""
        while not self._submitted or self._may_read_ahead():
            request = next(self._group, None)
            if request is not None:
                self._submitted.append(request)
                for ticket in request.tickets.values():
                    self._engine.submit(ticket)
            elif not self._take_group():
                break
        return bool(self._submitted)

    def _may_read_ahead(self) -> bool:
        # A request that the tree can answer ends at once and takes no room, so room alone would be no bound.
        has_output = self._submitted[0].ended
        return not has_output and not self._engine.has_queue and len(self._submitted) < MAX_BACKLOG

    def _take_group(self) -> bool:
        if self._groups is None or (self._submitted and not (self._engine.has_room and self._ready())):
            return False
        try:
            self._group = iter(next(self._groups))
        except StopIteration:
            self._groups = None
        except Exception as error:
            # The caller's iterator broke. What it gave before that is finished first.
            self._groups = None
            self._failure = error
        return self._groups is not None


def _crash_of(request: Request) -> Exception | None:
    return next((ticket.crash for ticket in request.tickets.values() if ticket.crash), None)
