"""The only step loop. It lasts as long as its workbench, and work joins and leaves at any step."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from time import perf_counter

from decodecli.engine.budget import Budget
from decodecli.engine.edges import Demand, Edge
from decodecli.engine.node import Node
from decodecli.engine.reader import Fresh, Reader
from decodecli.engine.ticket import Ticket
from decodecli.engine.tree import Tree
from decodecli.errors import StepError

_MOST_AHEAD = 256  # Tokens read ahead in one step. Each has a row of logits.
_MOST_FROM_THE_TREE = 16  # Turns that a ticket takes in one step along a stored path, so that it holds up no other.


class Engine:
    def __init__(self, batch_size: int, budget: Budget) -> None:
        self.tree = Tree()
        self.reader = Reader(self.tree, batch_size, self._free_memory)
        self.budget = budget
        self._batch_size = batch_size
        self._waiting: deque[Ticket] = deque()
        self._running: list[Ticket] = []
        self._busy = False

    @property
    def has_queue(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        return not self._waiting and sum(ticket.rows for ticket in self._running) < self._batch_size

    def submit(self, ticket: Ticket) -> None:
        self._waiting.append(ticket)
        self._work(self._admit)

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        """End these, whatever they are doing. All others go on."""
        for ticket in tickets:
            ticket.ended = True
        # The garbage collector may close an abandoned call in the middle of a step, which then tidies up itself.
        if not self._busy:
            self._waiting = deque(ticket for ticket in self._waiting if not ticket.ended)
            self._work(self._trim)

    def step(self) -> None:
        self._work(self._admit, self._evaluate, self._advance_all, self._trim)

    def _work(self, *phases: Callable[[], None]) -> None:
        if self._busy:
            raise RuntimeError("a workbench was used from two threads at once, or from inside one of its own stages")
        self._busy = True
        try:
            for phase in phases:
                self._running = [ticket for ticket in self._running if not ticket.ended]
                phase()
        finally:
            self._running = [ticket for ticket in self._running if not ticket.ended]
            self._busy = False

    def _admit(self) -> None:
        """Start waiting work, in order, while its rows fit in a pass and its cache fits in memory."""
        while self._waiting and (self._waiting[0].ended or self._fits(self._waiting[0])):
            ticket = self._waiting[0]
            if not ticket.ended:
                self._running.append(ticket)
            self._waiting.popleft()
            ticket.clock.started = perf_counter()
            ticket.spare_rows = self._spare_rows()
            self._advance(ticket)

    def _spare_rows(self) -> int:
        """For each running ticket."""
        taken = sum(ticket.rows for ticket in self._running)
        return max(self._batch_size - taken, 0) // max(len(self._running), 1)

    def _fits(self, ticket: Ticket) -> bool:
        together = [ticket, *(other for other in self._running if not other.ended)]
        if len(together) == 1:
            return True
        if sum(one.rows for one in together) > self._batch_size:
            return False
        return self.budget.holds({need: size for one in together for need, size in one.sizes.items()})

    def _evaluate(self) -> None:
        """Run the model on what the running work waits for."""
        tickets = _within_reach(self._running)
        started = perf_counter()
        fresh = self.reader.meet([demand for ticket in tickets for demand in ticket.demands])
        _charge(tickets, fresh, perf_counter() - started)

    def _advance_all(self) -> None:
        spare_rows = self._spare_rows()
        for ticket in self._running:
            ticket.spare_rows = spare_rows
            self._advance(ticket)

    def _advance(self, ticket: Ticket) -> None:
        """Let a ticket go on until it needs the model, or has had its turns."""
        # What was read ahead is used up at once, since nothing would keep it in the tree.
        turns = _MOST_FROM_THE_TREE + sum(len(demand.ahead) for demand in ticket.demands)
        try:
            for _ in range(turns):
                if ticket.ended or not all(demand.failure or demand.is_met for demand in ticket.demands):
                    break
                edges = _resume(ticket)
                ticket.demands = [Demand(self.tree, edge) for edge in edges]
        except StopIteration:
            ticket.ended = True
        except Exception as error:
            ticket.crash = error
            ticket.ended = True
        except BaseException:
            # Ctrl-C has killed its generator. If its owner is still reading, it starts again.
            ticket.steps = None
            ticket.demands = []
            raise
        ticket.clock.total = ticket.clock.elapsed

    def _trim(self) -> None:
        self.budget.note_size(self.tree.size)
        pinned = self._in_use()
        for ticket in islice(self._waiting, 1):  # Its siblings may have read the prompt of the next in line.
            pinned.update(self.tree.grow(edge.start, edge.tokens)[-1] for edge in ticket.prompts)
        self.tree.trim(self.budget.cache_size, pinned)

    def _free_memory(self) -> bool:
        before = self.tree.size
        self.tree.trim(0, self._in_use())
        return self.tree.size < before

    def _in_use(self) -> set[Node]:
        """What running work stands on."""
        return {node for ticket in self._running for demand in ticket.demands for node in demand.pins()}


def _resume(ticket: Ticket) -> Sequence[Edge]:
    if ticket.steps is None:
        ticket.steps = ticket.start()
        return next(ticket.steps)
    if ticket.clock.prefill is None:
        ticket.clock.prefill = 0.0
    for demand in ticket.demands:
        if demand.failure:
            return ticket.steps.throw(StepError(demand.failure))
    return ticket.steps.send([demand.prediction() for demand in ticket.demands])


def _within_reach(tickets: Sequence[Ticket]) -> list[Ticket]:
    """Those that this step serves. Logits are large, so work that reads far ahead takes turns."""
    served = []
    ahead: set[Node] = set()
    for ticket in tickets:
        more = {node for demand in ticket.demands for node in demand.ahead} - ahead
        if not ahead or not more or len(ahead) + len(more) <= _MOST_AHEAD:
            served.append(ticket)
            ahead |= more
    return served


def _charge(tickets: Sequence[Ticket], fresh: Fresh, seconds: float) -> None:
    """Share out the cost of a step's passes."""
    rows = [
        [node for demand in ticket.demands for node in (demand.nodes[-1], *demand.ahead) if node in fresh.scored]
        for ticket in tickets
    ]
    askers = Counter(node for own in rows for node in own)
    for ticket, own in zip(tickets, rows, strict=True):
        clock = ticket.clock
        clock.rows += sum(1 / askers[node] for node in own)
        if clock.prefill is None and ticket.demands:
            prompt = ticket.demands[0].nodes
            clock.prefill = seconds
            clock.source_read = fresh.claim(prompt[0].parent)
            clock.tokens_read = sum(map(fresh.claim, prompt))
