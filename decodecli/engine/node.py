"""One token in the stored tree, and what the model made of the path to it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.contract import KVState, Runner

_BOOKKEEPING_BYTES = 700  # The Python objects of one node, which outweigh a tiny model's cache.
_ARRAY_BYTES = 350  # Likewise, of each array that it holds.


@dataclass(frozen=True)
class Origin:
    """Where paths start. Only those with an equal origin share anything."""

    runner: Runner
    source: tuple[int, ...] = ()  # What the encoder reads, if there is one.
    scope: Hashable = None  # Work that must reuse nothing has a scope of its own.


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """Whatever it lacks can be read again, starting from the nearest ancestor that has a state."""

    origin: Origin
    parent: "Node | None" = None  # A root has none, and no token.
    token: int = -1
    depth: int = 0
    children: "dict[int, Node]" = field(default_factory=dict)
    state: KVState | None = None
    logits: Logits | None = None
    hidden: dict[int, Floats] | None = None  # By layer: [width]
    evicted: bool = False

    def lacks(self, layers: frozenset[int]) -> bool:
        return bool(layers) and not (self.hidden and layers <= self.hidden.keys())

    @property
    def state_is_spare(self) -> bool:
        """A recurrent state is whole in itself, so its descendants do not need it."""
        return self.origin.runner.capabilities.resumes == "at_ends"

    @property
    def size(self) -> int:
        """In bytes."""
        size = _BOOKKEEPING_BYTES + self.spare_size
        if self.state is not None and not self.state_is_spare:
            size += self.state.size
        if self.hidden:
            size += sum(_ARRAY_BYTES + states.nbytes for states in self.hidden.values())
        return size

    @property
    def spare_size(self) -> int:
        """The bytes that it can give up while paths through it live on."""
        size = 0 if self.logits is None else _ARRAY_BYTES + 4 * self.logits.size
        if self.state is not None and self.state_is_spare:
            size += self.state.size
        return size
