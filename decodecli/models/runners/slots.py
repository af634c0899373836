"""KV cache allocation. Each token has one slot, which is written once and shared by all sequences that extend it."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from decodecli.models.runners.contract import ForwardInput

SlotPath = NDArray[np.int32]  # The slot index of each token of a sequence, like a block table with blocks of size 1.

_MAX_CACHED_PATHS = 256


@dataclass(slots=True, eq=False)
class Slot:
    """The KVState after one token. A slot keeps its ancestors alive, and frees its index when it is dropped."""

    index: int
    token: int
    length: int  # The length of the sequence, including this token.
    parent: "Slot | None" = field(repr=False)
    encoder: "EncoderState | None"
    size: int
    free: list[int] = field(repr=False)  # The pool's heap of free indices.

    def __del__(self) -> None:
        heapq.heappush(self.free, self.index)

    def lineage(self) -> "list[Slot]":
        """The slots of the whole sequence, from its first token to this one."""
        slots = [self]
        while slots[-1].parent is not None:
            slots.append(slots[-1].parent)
        return slots[::-1]


@dataclass(frozen=True, eq=False)
class EncoderState:
    """The cross-attention KV cache of an encoder's input, which is the KVState before the decoder's first token."""

    tokens: Sequence[int]
    path: SlotPath
    last: Slot = field(repr=False)  # This reference keeps the slots allocated.

    @property
    def size(self) -> int:
        return self.last.size * len(self.path)


class KVSlotPool:
    """Allocates slot indices. The runner holds the tensors, and grows them to fit the slots of each forward pass.

    The lowest free index is used first. That keeps the tensors compact, and means that a pass that failed to grow
    them does not force the next pass to try again.
    """

    def __init__(self, slot_bytes: int, reserved: int = 0) -> None:
        self._slot_bytes = slot_bytes
        self._reserved = reserved
        self._end = reserved
        self._free: list[int] = []
        # Recent paths are cached by their last slot. Keeping a path for every slot would take quadratic memory.
        self._paths: dict[int, SlotPath] = {}

    @property
    def in_use(self) -> int:
        return self._end - self._reserved - len(self._free)

    @property
    def bytes_in_use(self) -> int:
        return self.in_use * self._slot_bytes

    def encoder_state(self, seq: ForwardInput) -> EncoderState | None:
        """Allocate slots for a new encoder input, or return the encoder state that `seq` already has."""
        if seq.source:
            slots, path = self._allocate(None, seq.source, None)
            return EncoderState(seq.source, path, slots[-1])
        encoder: EncoderState | None = seq.state.encoder if isinstance(seq.state, Slot) else seq.state
        return encoder

    def extend(self, seq: ForwardInput, encoder: EncoderState | None) -> tuple[list[Slot], SlotPath]:
        """Allocate a slot for each new token. Return those slots, and the path of the whole sequence."""
        return self._allocate(seq.state if isinstance(seq.state, Slot) else None, seq.tokens, encoder)

    def _allocate(
        self, parent: Slot | None, tokens: Sequence[int], encoder: EncoderState | None
    ) -> tuple[list[Slot], SlotPath]:
        before = self._path_to(parent)
        slots = []
        for length, token in enumerate(tokens, len(before) + 1):
            parent = Slot(self._next_index(), token, length, parent, encoder, self._slot_bytes, self._free)
            slots.append(parent)
        path = np.concatenate([before, np.array([slot.index for slot in slots], np.int32)])
        self._cache_path(path)
        return slots, path

    def _next_index(self) -> int:
        if not self._free:
            self._end += 1
            return self._end - 1
        index = heapq.heappop(self._free)
        self._paths.pop(index, None)
        return index

    def _path_to(self, slot: Slot | None) -> SlotPath:
        if slot is None:
            return np.zeros(0, np.int32)
        if slot.index not in self._paths:
            self._cache_path(np.array([ancestor.index for ancestor in slot.lineage()], np.int32))
        return self._paths[slot.index]

    def _cache_path(self, path: SlotPath) -> None:
        self._paths[int(path[-1])] = path
        if len(self._paths) > _MAX_CACHED_PATHS:
            del self._paths[next(iter(self._paths))]


def capacity_for(size: int) -> int:
    """The number of slots to allocate when `size` are needed. The spare room makes copying the cache rare."""
    return max(512, size + size // 2)
