"""Runs forward passes until every pending request is answered, and stores the results in the prefix cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from decodecli.engine.prefix_cache import Node, PrefixCache
from decodecli.engine.segments import Segment, next_segments
from decodecli.engine.task import PendingLogits
from decodecli.errors import Option, PoolFull, StepError, first_line, log, out_of_memory
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.contract import ForwardOutput, Runner


@dataclass
class Computed:
    """The nodes that one step had to compute, from which each task's cost is worked out."""

    # How often each node was computed: a runner with no KV cache recomputes a shared prefix for every sequence.
    # A run of the encoder counts as computing the trie's top node, which has no token.
    tokens: Counter[Node] = field(default_factory=Counter)
    logits: set[Node] = field(default_factory=set)

    def charge(self, node: Node | None) -> bool:
        """Charge this node's compute to the caller. False if it was cached, or is already charged."""
        if node is None or not self.tokens[node]:
            return False
        self.tokens[node] -= 1
        return True


class BatchExecutor:
    def __init__(self, cache: PrefixCache, batch_size: int, free_memory: Callable[[], bool]) -> None:
        """`free_memory` evicts everything that is not pinned, and returns whether that freed anything."""
        self.passes = 0
        self.rows = 0  # Rows of logits computed so far.
        self._cache = cache
        self._batch_size = batch_size
        self._free_memory = free_memory

    def run(self, pending: Sequence[PendingLogits]) -> Computed:
        """When this returns, each pending request either is ready or has an `error`."""
        computed = Computed()
        while pending := [one for one in pending if one.error is None and not one.is_ready]:
            for one in pending:
                one.prefetch()
            by_runner: dict[Runner, list[Segment]] = {}
            for segment in next_segments(pending):
                by_runner.setdefault(segment.target.root.runner, []).append(segment)
            for runner, segments in by_runner.items():
                for start in range(0, len(segments), self._batch_size):
                    self._run_batch(runner, segments[start : start + self._batch_size], pending, computed)
        return computed

    def _run_batch(
        self, runner: Runner, batch: Sequence[Segment], pending: Sequence[PendingLogits], computed: Computed
    ) -> None:
        error = self._forward(runner, batch, computed)
        if error and error.kind == "memory" and self._free_memory():
            error = self._forward(runner, batch, computed)
        if error is None:
            return
        if len(batch) == 1:
            _fail(pending, batch[0].target, error.at("the model failed"))
            return
        # Half of the batch may fit in memory. Splitting also isolates a sequence that breaks the model.
        middle = len(batch) // 2
        self._run_batch(runner, batch[:middle], pending, computed)
        self._run_batch(runner, batch[middle:], pending, computed)

    def _forward(self, runner: Runner, batch: Sequence[Segment], computed: Computed) -> StepError | None:
        """Run one forward pass. Returns its error, if it failed."""
        passes_before = runner.pass_count
        try:
            outputs = runner.forward([segment.input for segment in batch])
            for segment, output in zip(batch, outputs, strict=True):
                self._store(segment, output, computed)
        except PoolFull:
            fixes = Option("raise {}", "pool_size"), "lower max_new_tokens"
            return StepError("the KV cache's pool is full", *fixes, kind="memory")
        except Exception as error:
            if is_out_of_memory(error):
                return out_of_memory()
            if isinstance(error, RuntimeError | IndexError | ValueError):  # torch reports its failures with these.
                return StepError(first_line(error), kind="model")
            # Any other error is a bug, whose message is not meant for a record or a server's client.
            if len(batch) == 1:
                log.error("a forward pass raised %s: %s", type(error).__name__, first_line(error))
            return StepError(f"it raised {type(error).__name__}", "its standard error says why", kind="model")
        self.passes += runner.pass_count - passes_before
        self.rows += sum(len(segment.input.logits_at) for segment in batch)
        return None

    def _store(self, segment: Segment, output: ForwardOutput, computed: Computed) -> None:
        top_node = segment.nodes[0].parent
        if segment.input.source and top_node is not None:
            self._cache.store(top_node, output.encoded, None, {})
            computed.tokens[top_node] += 1
        if segment.input.state is not None and len(segment.nodes) == 1 and segment.nodes[0].state is None:
            self._cache.mark_transient(segment.nodes[0])  # This is a decoding step, rather than a prefill.
        with_logits = [segment.nodes[offset] for offset in segment.input.logits_at]
        logits = dict(zip(with_logits, output.logits, strict=True))
        for position, node in enumerate(segment.nodes):
            # Each row is copied, because a view would keep the whole pass's array in memory.
            hidden = {layer: states[position].copy() for layer, states in output.hidden.items()}
            self._cache.store(node, output.states[position], logits.get(node), hidden)
        computed.tokens.update(segment.nodes)
        computed.logits.update(with_logits)


def _fail(pending: Sequence[PendingLogits], target: Node, error: StepError) -> None:
    for one in pending:
        if target in one.nodes:
            one.error = error
        elif target in one.lookahead:
            one.lookahead = []  # Lookahead is only an optimisation, so the request is tried again without it.
