"""One token in the stored tree, and what the model made of the path to it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from decodecli.models.arrays import Floats, Moments, largest, moments
from decodecli.models.runners.contract import Runner, State

_BOOKKEEPING_BYTES = 700  # The Python objects of one node, which outweigh a tiny model's cache.
_ARRAY_BYTES = 350  # Likewise, of each array that it holds.


@dataclass(frozen=True)
class Origin:
    """Where paths start. Only those with an equal origin share anything."""

    runner: Runner
    source: tuple[int, ...] = ()  # What the encoder reads, if there is one.
    scope: Hashable = None  # Work that must reuse nothing has a scope of its own.


class Logits:
    """The model's prediction of the next token, summarised once for all who ask."""

    def __init__(self, values: Floats) -> None:
        self.values = values  # [vocabulary], float32
        self._likeliest: dict[int, list[tuple[int, float]]] = {}

    @cached_property
    def moments(self) -> Moments:
        return moments(self.values)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Tokens and their log-probabilities, best first."""
        if count not in self._likeliest:
            peak, log_sum, _ = self.moments
            tokens = largest(self.values, count).tolist() if count else []
            self._likeliest[count] = [(token, float(self.values[token]) - peak - log_sum) for token in tokens]
        return self._likeliest[count]


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """Whatever it lacks can be read again, starting from the nearest ancestor that has a state."""

    origin: Origin
    parent: "Node | None" = None  # A root has none, and no token.
    token: int = -1
    depth: int = 0
    children: "dict[int, Node]" = field(default_factory=dict)
    state: State | None = None
    logits: Logits | None = None
    hidden: dict[int, Floats] | None = None  # By layer: [width]
    evicted: bool = False

    def lacks(self, layers: frozenset[int]) -> bool:
        return bool(layers) and not (self.hidden and layers <= self.hidden.keys())

    @property
    def state_is_spare(self) -> bool:
        """A recurrent state is whole in itself, so its descendants do not need it."""
        return self.origin.runner.resumes == "at_ends"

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
        size = 0 if self.logits is None else _ARRAY_BYTES + self.logits.values.nbytes
        if self.state is not None and self.state_is_spare:
            size += self.state.size
        return size
