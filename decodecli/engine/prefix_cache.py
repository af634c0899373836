"""The prefix cache: a trie of tokens, whose nodes hold the KV cache, logits and hidden states computed for them."""

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.contract import KVState, Runner

# The largest share of the cache that droppable data may fill. A token's logits are several times the size of its keys
# and values, and are cheap to compute again.
DROPPABLE_SHARE = 1 / 4

_NODE_OVERHEAD = 700  # Bytes of Python objects for each node. For a tiny model, these outweigh the KV cache.
_ARRAY_OVERHEAD = 350  # Bytes of Python objects for each array that a node holds.


@dataclass(frozen=True)
class CacheRoot:
    """The key of one trie in the cache. Two sequences can share a prefix only if their roots are equal."""

    runner: Runner
    source: tuple[int, ...] = ()  # The encoder's input, for an encoder-decoder model.
    scope: Hashable = None  # A unique scope keeps a sequence from reusing anything, as `--isolate` requires.


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One token. Whatever a node lacks can be recomputed from the nearest ancestor that has a KV state."""

    root: CacheRoot
    parent: "Node | None" = None  # The top node of a trie has no parent and no token.
    token: int = -1
    depth: int = 0
    children: "dict[int, Node]" = field(default_factory=dict)
    state: KVState | None = None  # The runner's state after this token.
    logits: Logits | None = None  # The prediction of the next token.
    hidden: dict[int, Floats] | None = None  # Hidden states by layer: [width]
    evicted: bool = False

    def lacks_hidden(self, layers: frozenset[int]) -> bool:
        return bool(layers) and not (self.hidden and layers <= self.hidden.keys())

    @property
    def state_is_droppable(self) -> bool:
        """A recurrent state is complete in itself, so the node's descendants do not depend on it."""
        return self.root.runner.capabilities.resumes == "at_ends"

    @property
    def size(self) -> int:
        """The bytes that this node holds."""
        size = _NODE_OVERHEAD + self.droppable_size
        if self.state is not None and not self.state_is_droppable:
            size += self.state.size
        if self.hidden:
            size += sum(_ARRAY_OVERHEAD + states.nbytes for states in self.hidden.values())
        return size

    @property
    def droppable_size(self) -> int:
        """The bytes that can be freed while the node's descendants stay cached: logits, and a recurrent state."""
        size = 0 if self.logits is None else _ARRAY_OVERHEAD + self.logits.nbytes
        if self.state is not None and self.state_is_droppable:
            size += self.state.size
        return size


_LRU = OrderedDict[Node, None]  # The least recently used node comes first.


class PrefixCache:
    def __init__(self) -> None:
        self.size = 0  # In bytes.
        self.droppable_size = 0
        self._top_nodes: dict[CacheRoot, Node] = {}
        self._ends: _LRU = OrderedDict()  # The last node of each inserted sequence. Every leaf is among these.
        self._with_droppable: _LRU = OrderedDict()
        self._transient: set[Node] = set()  # The nodes whose recurrent state is kept only while it is pinned.

    def insert(self, start: Node | CacheRoot, tokens: Iterable[int]) -> list[Node]:
        """Find or create a node for each of the tokens after `start`, and mark the sequence as most recently used."""
        node = self._live_node(start)
        nodes = []
        for token in tokens:
            node = self._child(node, token)
            nodes.append(node)
        _touch(self._ends, node)
        if node in self._with_droppable:
            _touch(self._with_droppable, node)
        return nodes

    def store(self, node: Node, state: KVState | None, logits: Logits | None, hidden: Mapping[int, Floats]) -> None:
        """Add results to a node. An existing KV state is never replaced, because its descendants' states extend it."""
        self._count(node, -1)
        if node.state is None:
            node.state = state
        if logits is not None:
            node.logits = logits
        if hidden:
            node.hidden = {**hidden, **(node.hidden or {})}
        self._count(node, 1)
        if node.droppable_size:
            _touch(self._with_droppable, node)

    def mark_transient(self, node: Node) -> None:
        """Drop the node's recurrent state as soon as no task pins it.

        A recurrent state is as large as the KV cache of thousands of tokens, and is seldom extended a second time in
        the middle of an output. Keeping one for every token would evict those at the ends of prompts.
        """
        if node.state_is_droppable:
            self._transient.add(node)

    def keep_state(self, node: Node) -> None:
        self._transient.discard(node)

    def evict(self, limit: float, pinned: Container[Node]) -> None:
        """Evict until the cache fits in `limit` bytes, or only the `pinned` nodes and their ancestors are left."""
        for node in [node for node in self._transient if node not in pinned]:
            self._transient.remove(node)
            self._count(node, -1)
            node.state = None
            self._count(node, 1)
        _evict_while(lambda: self.droppable_size > limit * DROPPABLE_SHARE, self._with_droppable, self._strip, pinned)
        _evict_while(lambda: self.size > limit, self._ends, self._remove_leaf, pinned)

    def _live_node(self, start: Node | CacheRoot) -> Node:
        """The node that `start` stands for. An evicted node is created again, so callers may hold nodes for ever."""
        tokens = []
        while isinstance(start, Node) and start.evicted:
            if start.parent is not None:
                tokens.append(start.token)
            start = start.parent or start.root
        node = start if isinstance(start, Node) else self._top_node(start)
        for token in reversed(tokens):
            node = self._child(node, token)
        return node

    def _top_node(self, root: CacheRoot) -> Node:
        if root not in self._top_nodes:
            self._top_nodes[root] = Node(root)
            self._count(self._top_nodes[root], 1)
        return self._top_nodes[root]

    def _child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node(parent.root, parent, token, parent.depth + 1)
            self._count(parent.children[token], 1)
        return parent.children[token]

    def _strip(self, node: Node) -> None:
        """Free the node's droppable data, and keep the node."""
        self._count(node, -1)
        node.logits = None
        if node.state_is_droppable:
            node.state = None
        self._count(node, 1)

    def _remove_leaf(self, node: Node) -> None:
        """Sequences are evicted one token at a time from the end, so that the remaining prefix can still be reused."""
        if node.children:
            return
        self._count(node, -1)
        self._with_droppable.pop(node, None)
        self._transient.discard(node)
        node.evicted = True
        node.state = node.logits = node.hidden = None
        parent = node.parent
        if parent is None:
            del self._top_nodes[node.root]
            return
        del parent.children[node.token]
        if not parent.children and parent not in self._ends:  # The parent is now a leaf, and is evicted next.
            self._ends[parent] = None
            self._ends.move_to_end(parent, last=False)

    def _count(self, node: Node, sign: int) -> None:
        """Add the node's bytes to the totals, or with a sign of -1 subtract them."""
        self.size += sign * node.size
        self.droppable_size += sign * node.droppable_size


def _touch(queue: _LRU, node: Node) -> None:
    queue[node] = None
    queue.move_to_end(node)


def _evict_while(
    too_full: Callable[[], bool], queue: _LRU, evict: Callable[[Node], None], pinned: Container[Node]
) -> None:
    skipped = 0
    while len(queue) > skipped and too_full():
        node = next(iter(queue))
        if node in pinned:
            queue.move_to_end(node)
            skipped += 1
        else:
            del queue[node]
            evict(node)
