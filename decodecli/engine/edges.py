"""What work asks of the engine, and what it gets back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from decodecli.engine.node import Node, Origin
from decodecli.engine.tree import Tree
from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits


@dataclass(frozen=True, slots=True)
class Edge:
    """A request for the logits that follow `tokens`. A prompt and a single new token are both edges."""

    start: Node | Origin
    tokens: tuple[int, ...]
    layers: frozenset[int] = frozenset()  # Those whose hidden states are wanted too, for each of the tokens.
    ahead: tuple[int, ...] = ()  # Tokens that should come next. If a pass is needed, it gives their logits as well.

    @property
    def origin(self) -> Origin:
        return self.start.origin if isinstance(self.start, Node) else self.start


@dataclass(frozen=True, slots=True)
class Prediction:
    node: Node  # Where the edge ended, and so where the next may start.
    logits: Logits
    hidden: Mapping[int, Floats]  # By layer: [the edge's tokens, width]


class Demand:
    """An edge as nodes of the tree, while it waits for the model."""

    def __init__(self, tree: Tree, edge: Edge) -> None:
        self.nodes = tree.grow(edge.start, edge.tokens)
        self.layers = edge.layers
        self.ahead: list[Node] = []
        self.failure: str | None = None
        if edge.ahead and not self.is_met:
            self.ahead = tree.grow(self.nodes[-1], edge.ahead)

    @property
    def is_met(self) -> bool:
        return not any(self.without_logits()) and not any(self.without_hidden())

    def without_logits(self) -> Iterator[Node]:
        return (node for node in (self.nodes[-1], *self.ahead) if node.logits is None)

    def without_hidden(self) -> Iterator[Node]:
        nodes = (*self.nodes, *self.ahead) if self.layers else ()
        return (node for node in nodes if node.lacks(self.layers))

    def pins(self) -> Iterator[Node]:
        """The nodes that must keep what they hold: the one that it starts from, and those whose logits it wants."""
        if self.nodes[0].parent is not None:
            yield self.nodes[0].parent
        yield self.nodes[-1]
        yield from self.ahead

    def prediction(self) -> Prediction:
        end = self.nodes[-1]
        assert end.logits is not None
        hidden = {layer: np.stack([(node.hidden or {})[layer] for node in self.nodes]) for layer in self.layers}
        return Prediction(end, end.logits, hidden)
