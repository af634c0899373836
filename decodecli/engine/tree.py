"""Token paths to cache, kept for as long as the budget allows."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping

from decodecli.engine.node import Node, Origin
from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.contract import KVState

# Logits outweigh a token's cache several times over and cost one row to read again, so they get this much at most.
SPARE_SHARE = 1 / 4

_Queue = OrderedDict[Node, None]  # Least recently used first.


class Tree:
    """A trie with a node for each token and a root for each origin."""

    def __init__(self) -> None:
        self.size = 0  # In bytes.
        self.spare_size = 0
        self._roots: dict[Origin, Node] = {}
        self._ends: _Queue = OrderedDict()  # Where paths have ended. Every leaf is among them.
        self._with_spares: _Queue = OrderedDict()

    def grow(self, start: Node | Origin, tokens: Iterable[int]) -> list[Node]:
        """The node of each token on the path from `start`, which now counts as the most recently used."""
        node = self._find(start)
        nodes = []
        for token in tokens:
            node = self._child(node, token)
            nodes.append(node)
        _touch(self._ends, node)
        if node in self._with_spares:
            _touch(self._with_spares, node)
        return nodes

    def keep(self, node: Node, state: KVState | None, logits: Logits | None, hidden: Mapping[int, Floats]) -> None:
        """Add to what a node holds. A state that it has stays, since its descendants were read after that one."""
        self._count(node, -1)
        if node.state is None:
            node.state = state
        if logits is not None:
            node.logits = logits
        if hidden:
            node.hidden = {**hidden, **(node.hidden or {})}
        self._count(node, 1)
        if node.spare_size:
            _touch(self._with_spares, node)

    def trim(self, limit: float, pinned: Container[Node]) -> None:
        """Evict until the tree fits in `limit` bytes, or only the paths to the `pinned` nodes are left."""
        _drain(self._with_spares, self._drop_spares, pinned, lambda: self.spare_size > limit * SPARE_SHARE)
        _drain(self._ends, self._drop_end, pinned, lambda: self.size > limit)

    def _find(self, start: Node | Origin) -> Node:
        """A node that was evicted is grown again, so a hypothesis may be taken up after any time."""
        tokens = []
        while isinstance(start, Node) and start.evicted:
            if start.parent is not None:
                tokens.append(start.token)
            start = start.parent or start.origin
        node = start if isinstance(start, Node) else self._root(start)
        for token in reversed(tokens):
            node = self._child(node, token)
        return node

    def _root(self, origin: Origin) -> Node:
        if origin not in self._roots:
            self._roots[origin] = Node(origin)
            self._count(self._roots[origin], 1)
        return self._roots[origin]

    def _child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node(parent.origin, parent, token, parent.depth + 1)
            self._count(parent.children[token], 1)
        return parent.children[token]

    def _drop_spares(self, node: Node) -> None:
        self._count(node, -1)
        node.logits = None
        if node.state_is_spare:
            node.state = None
        self._count(node, 1)

    def _drop_end(self, node: Node) -> None:
        """A path goes a token at a time from its end, so what is left of it can still be reused."""
        if node.children:
            return
        self._count(node, -1)
        self._with_spares.pop(node, None)
        node.evicted = True
        node.state = node.logits = node.hidden = None
        parent = node.parent
        if parent is None:
            del self._roots[node.origin]
            return
        del parent.children[node.token]
        if not parent.children and parent not in self._ends:
            self._ends[parent] = None
            self._ends.move_to_end(parent, last=False)

    def _count(self, node: Node, sign: int) -> None:
        self.size += sign * node.size
        self.spare_size += sign * node.spare_size


def _touch(queue: _Queue, node: Node) -> None:
    queue[node] = None
    queue.move_to_end(node)


def _drain(queue: _Queue, drop: Callable[[Node], None], pinned: Container[Node], too_full: Callable[[], bool]) -> None:
    passed_over = 0
    while len(queue) > passed_over and too_full():
        node = next(iter(queue))
        if node in pinned:
            queue.move_to_end(node)
            passed_over += 1
        else:
            del queue[node]
            drop(node)
