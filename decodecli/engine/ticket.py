"""A piece of work, as the engine sees it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from decodecli.engine.budget import Need
from decodecli.engine.edges import Demand, Edge, Prediction

# Work yields edges and is sent a prediction for each. If the model fails on one, a `StepError` is thrown in.
Steps = Generator[Sequence[Edge], list[Prediction], None]


@dataclass
class Clock:
    """Times are in seconds. Work shares passes, so the times of different tickets overlap."""

    started: float = 0.0
    prefill: float | None = None  # The time of the passes that met its first edges.
    first_token: float | None = None
    total: float = 0.0
    rows: float = 0.0  # Of logits. A row that several tickets wanted is split evenly among them.
    tokens_read: int = 0  # Of its first edge. The first ticket to want a token is charged for it.
    source_read: bool = False

    @property
    def elapsed(self) -> float:
        return perf_counter() - self.started


@dataclass(eq=False)
class Ticket:
    start: Callable[[], Steps]  # It may be called again, and must then do the same from the beginning.
    prompts: Sequence[Edge]  # The edges that it will start with.
    rows: int  # The most edges that it asks for at once.
    sizes: Mapping[Need, float]  # The bytes that it may come to hold.
    clock: Clock = field(default_factory=Clock)
    spare_rows: int = 0  # Its share of the rows that a pass has left, which it may use to read ahead.
    steps: Steps | None = None
    demands: list[Demand] = field(default_factory=list)
    ended: bool = False
    crash: Exception | None = None  # For its owner to raise, since another caller may be driving the engine.
