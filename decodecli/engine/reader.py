"""Running the model until demands are met, and storing what it gives in the tree."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from decodecli.engine.edges import Demand
from decodecli.engine.node import Node
from decodecli.engine.stretches import Stretch, next_pass
from decodecli.engine.tree import Tree
from decodecli.errors import OUT_OF_MEMORY, POOL_IS_FULL, PoolFull, first_line
from decodecli.models.runners.contract import ForwardOutput, Runner


@dataclass
class Fresh:
    """The nodes that had to be read, for sharing out the cost."""

    # A model with no cache reads a node once for each path through it. A root counts if its source was encoded.
    read: Counter[Node] = field(default_factory=Counter)
    scored: set[Node] = field(default_factory=set)

    def claim(self, node: Node | None) -> bool:
        """Whether a reading of the node was still to be paid for. Now it has been."""
        if node is None or not self.read[node]:
            return False
        self.read[node] -= 1
        return True


class Reader:
    def __init__(self, tree: Tree, batch_size: int, free_memory: Callable[[], bool]) -> None:
        """`free_memory` evicts all that is not in use, and says whether there was any."""
        self.passes = 0
        self.rows = 0
        self._tree = tree
        self._batch_size = batch_size
        self._free_memory = free_memory

    def meet(self, demands: Sequence[Demand]) -> Fresh:
        """Afterwards each demand is met, or has a `failure`."""
        fresh = Fresh()
        while demands := [demand for demand in demands if demand.failure is None and not demand.is_met]:
            by_runner: dict[Runner, list[Stretch]] = {}
            for stretch in next_pass(demands):
                by_runner.setdefault(stretch.goal.origin.runner, []).append(stretch)
            for runner, stretches in by_runner.items():
                for start in range(0, len(stretches), self._batch_size):
                    self._read(runner, stretches[start : start + self._batch_size], demands, fresh)
        return fresh

    def _read(self, runner: Runner, stretches: Sequence[Stretch], demands: Sequence[Demand], fresh: Fresh) -> None:
        failure = self._try(runner, stretches, fresh)
        if failure in (OUT_OF_MEMORY, POOL_IS_FULL) and self._free_memory():
            failure = self._try(runner, stretches, fresh)
        if failure is None:
            return
        if len(stretches) == 1:
            _fail(demands, stretches[0].goal, f"the model failed: {failure}")
            return
        # Fewer rows may fit in memory, and a row that breaks the model must not take the others with it.
        middle = len(stretches) // 2
        self._read(runner, stretches[:middle], demands, fresh)
        self._read(runner, stretches[middle:], demands, fresh)

    def _try(self, runner: Runner, stretches: Sequence[Stretch], fresh: Fresh) -> str | None:
        """One forward pass. Returns why it failed, if it did."""
        try:
            readings = runner.forward([stretch.feed for stretch in stretches])
            for stretch, reading in zip(stretches, readings, strict=True):
                self._store(stretch, reading, fresh)
        except PoolFull:
            return POOL_IS_FULL
        except MemoryError:
            return OUT_OF_MEMORY
        except (RuntimeError, IndexError) as error:
            return OUT_OF_MEMORY if re.search("out of memory|allocate memory", str(error)) else first_line(error)
        self.passes += 1
        self.rows += sum(len(stretch.feed.logits_at) for stretch in stretches)
        return None

    def _store(self, stretch: Stretch, reading: ForwardOutput, fresh: Fresh) -> None:
        root = stretch.nodes[0].parent
        if stretch.feed.source and root is not None:
            self._tree.keep(root, reading.encoded, None, {})
            fresh.read[root] += 1
        scored = [stretch.nodes[offset] for offset in stretch.feed.logits_at]
        logits = dict(zip(scored, reading.logits, strict=True))
        for position, node in enumerate(stretch.nodes):
            # These are copied, or one that is kept would hold on to its whole pass's array.
            hidden = {layer: states[position].copy() for layer, states in reading.hidden.items()}
            self._tree.keep(node, reading.states[position], logits.get(node), hidden)
        fresh.read.update(stretch.nodes)
        fresh.scored.update(scored)


def _fail(demands: Sequence[Demand], goal: Node, cause: str) -> None:
    for demand in demands:
        if goal in demand.nodes:
            demand.failure = cause
        elif goal in demand.ahead:
            demand.ahead = []  # Reading ahead only saves time, so the edge itself gets another try.
