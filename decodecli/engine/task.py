"""The interface between the engine and its work: a task asks for logits, and receives predictions."""

from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from decodecli.engine.budget import Allocation
from decodecli.engine.prefix_cache import CacheRoot, Node, PrefixCache
from decodecli.errors import StepError
from decodecli.models.arrays import Floats
from decodecli.models.logits import SUMMARY_ONLY, Logits, LogitsSpec


@dataclass(frozen=True, slots=True)
class LogitsRequest:
    """Asks for the logits that follow `tokens`, which may be a whole prompt (prefill) or one new token (decode)."""

    start: Node | CacheRoot  # The place in the prefix cache that the tokens follow.
    tokens: tuple[int, ...]
    layers: frozenset[int] = frozenset()  # The layers whose hidden states are also wanted, for each of the tokens.
    # Tokens that are expected next, such as a draft. If a forward pass is needed anyway, it caches their logits too.
    lookahead: tuple[int, ...] = ()
    spec: LogitsSpec = SUMMARY_ONLY  # What is wanted on the host, for these logits and for those of the lookahead.

    @property
    def root(self) -> CacheRoot:
        return self.start.root if isinstance(self.start, Node) else self.start


@dataclass(frozen=True, slots=True)
class Prediction:
    """The answer to a `LogitsRequest`."""

    node: Node  # The node of the request's last token. The next request can start from it.
    logits: Logits
    hidden: Mapping[int, Floats]  # Hidden states by layer: [the request's tokens, width]


class PendingLogits:
    """A `LogitsRequest` whose tokens have nodes in the prefix cache, and which waits for those nodes to be computed."""

    def __init__(self, cache: PrefixCache, request: LogitsRequest) -> None:
        self.request = request
        self.nodes = cache.insert(request.start, request.tokens)
        self.layers = request.layers
        self.lookahead: list[Node] = []
        self.error: StepError | None = None
        self.prefilled: Node | None = None  # The end of the latest chunk, if the request is computed in chunks.
        if request.lookahead and not self.is_ready:
            self.lookahead = cache.insert(self.nodes[-1], request.lookahead)

    @property
    def is_ready(self) -> bool:
        return not any(self.missing_logits()) and not any(self.missing_hidden()) and not self._left_on_device()

    def missing_logits(self) -> Iterator[Node]:
        exits = self.request.spec.exits
        nodes = (self.nodes[-1], *self.lookahead)
        return (node for node in nodes if node.logits is None or not node.logits.exits.keys() >= exits)

    def prefetch(self) -> None:
        """Add the cached rows that the request needs on the host to their device's next transfer."""
        for logits in self._left_on_device():
            logits.prefetch()

    def _left_on_device(self) -> list[Logits]:
        nodes = (self.nodes[-1], *self.lookahead) if self.request.spec.whole_row else ()
        return [node.logits for node in nodes if node.logits is not None and node.logits.stays_on_device]

    def missing_hidden(self) -> Iterator[Node]:
        nodes = (*self.nodes, *self.lookahead) if self.layers else ()
        return (node for node in nodes if node.lacks_hidden(self.layers))

    def uncomputed(self) -> list[Node]:
        """The nodes that a forward pass has to run in order to answer the request, without its lookahead."""
        if not any(self.missing_logits()) and not any(self.missing_hidden()):  # Only a transfer is missing.
            return self.nodes[-1:]
        without_hidden = next(self.missing_hidden(), self.nodes[-1])
        nodes = self.nodes[min(without_hidden.depth - self.nodes[0].depth, len(self.nodes) - 1) :][::-1]
        while (parent := nodes[-1].parent) and parent.parent and parent.state is None:
            nodes.append(parent)
        return nodes[::-1]

    def pinned(self) -> Iterator[Node]:
        """The nodes to protect from eviction: the one that the request extends, and those whose logits it needs."""
        if self.nodes[0].parent is not None:
            yield self.nodes[0].parent
        if self.prefilled:
            yield self.prefilled
        yield self.nodes[-1]
        yield from self.lookahead

    def prediction(self) -> Prediction:
        last = self.nodes[-1]
        assert last.logits is not None
        hidden = {layer: np.stack([(node.hidden or {})[layer] for node in self.nodes]) for layer in self.layers}
        return Prediction(last, last.logits, hidden)


@dataclass
class TaskStats:
    """What a task has cost. Times are in seconds, and those of tasks in the same batch overlap."""

    started: float = 0.0
    prefill: float = 0.0  # The time of the forward passes that answered the task's first requests.
    is_prefilled: bool = False  # Whether those requests have been answered.
    first_token: float | None = None
    total: float = 0.0
    rows: float = 0.0  # Rows of logits computed. A row that several tasks needed is split evenly among them.
    prefilled_tokens: int = 0  # Tokens computed for its first request. The first task to need a token pays.
    ran_encoder: bool = False

    @property
    def elapsed(self) -> float:
        return perf_counter() - self.started


# A task's generator yields requests, and is sent one prediction for each. If the model fails on one of the requests,
# a `StepError` is thrown into the generator instead.
TaskGenerator = Generator[Sequence[LogitsRequest], list[Prediction], None]


class Task:
    """A unit of work, as the scheduler sees it. `decoding.job.Job` is the subclass that decodes."""

    def __init__(self, prefills: Sequence[LogitsRequest], rows: int, memory: Mapping[Allocation, float]) -> None:
        self.prefills = prefills  # The first requests that the task will make.
        self.rows = rows  # Its place in a batch: one row for each sequence that it extends, such as each beam.
        self.memory = memory  # An estimate of the most bytes that it will hold.
        self.owner: Hashable = None  # Tasks with the same owner have one share of the engine between them.
        self.stats = TaskStats()
        self.ended = False
        self.error: Exception | None = None  # The engine never raises this, since another task's owner may be stepping.

        self.spare_rows = 0  # Its share of the batch's unused rows. Each lookahead token takes one.
        self.last_step = 0  # The number of the last step in which it had its turn.
        self.generator: TaskGenerator | None = None
        self.pending: list[PendingLogits] = []

    def run(self) -> TaskGenerator:
        """Do the task from its beginning. The engine calls this again if Ctrl-C killed the previous generator."""
        raise NotImplementedError
