"""Reading a checkpoint's tensors, one at a time, into a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError

from decodecli.models.checkpoint import Checkpoint, bare_name
from decodecli.models.fingerprint import read_header
from decodecli.models.hub import weight_files
from decodecli.models.runners.fast.ops import Ops, Stored, Tensor, widen

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


class Unsupported(Exception):
    """Why a model needs the generic runner."""


@dataclass(frozen=True, slots=True)
class Linear:
    ops: Ops
    matrix: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.matrix, self.bias, residual)


@dataclass(frozen=True, slots=True)
class Norm:
    ops: Ops
    weight: Tensor  # [groups, width]
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.weight, self.bias, self.epsilon)


class Tensors(Protocol):
    """A model's tensors, by their bare names."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Stored: ...


class FileTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._where: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        self._used: set[str] = set()
        for path in weight_files(checkpoint.folder, "model.safetensors"):
            try:
                start, entries = read_header(path)
            except (SafetensorError, OSError):
                raise checkpoint.damaged(path.name) from None
            for name, entry in entries.items():
                self._where[bare_name(name)] = path, start, entry

    def __contains__(self, name: str) -> bool:
        return name in self._where

    def read(self, name: str, *shape: int) -> Stored:
        if name not in self._where:
            raise self._checkpoint.lacks([name])
        path, start, entry = self._where[name]
        if entry["dtype"] not in _TYPES:
            raise Unsupported(f"its weights are {entry['dtype']}")
        if tuple(entry["shape"]) != shape:
            raise self._checkpoint.lacks([f"{name} (wrong shape)"])
        self._used.add(name)
        # Not mapped: the pages would count against our memory beside the packed copy.
        flat = np.fromfile(path, _TYPES[entry["dtype"]], math.prod(shape), offset=start + entry["data_offsets"][0])
        return flat.reshape(shape)

    def note_unused_layers(self) -> None:
        self._checkpoint.note_unused_layers(self._used, self._where.keys() - self._used)


class Weights:
    def __init__(self, tensors: Tensors, ops: Ops) -> None:
        self.ops = ops
        self.read = tensors.read
        self._tensors = tensors

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool, transposed: bool = False) -> Linear:
        """Several layers that read the same input become one product."""
        if transposed:
            parts = [self.read(f"{name}.weight", inputs, size).T for name, size in outputs.items()]
        else:
            parts = [self.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        matrix = self.ops.matrix(_join(parts))
        if not bias:
            return Linear(self.ops, matrix, None)
        biases = [self.read(f"{name}.bias", size) for name, size in outputs.items()]
        return Linear(self.ops, matrix, self.ops.tensor(_join(biases)))

    def qkv_by_head(self, name: str, heads: int, width: int, *, bias: bool) -> Linear:
        """A layer that gives each head's query, key and value in turn, reordered to give all queries first."""
        order = np.arange(3 * width).reshape(heads, 3, -1).transpose(1, 0, 2).flatten()
        matrix = self.ops.matrix(self.read(f"{name}.weight", 3 * width, width)[order])
        return Linear(self.ops, matrix, self.ops.tensor(self.read(f"{name}.bias", 3 * width)[order]) if bias else None)

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool, offset: float = 0) -> Norm:
        weight = self.ops.tensor(widen(self.read(f"{name}.weight", width))[None] + offset)
        shift = self.ops.tensor(self.read(f"{name}.bias", width)[None]) if bias else None
        return Norm(self.ops, weight, shift, float(epsilon))

    def are_copies(self, name: str, others: Sequence[str], *shape: int) -> bool:
        """Whether it is there, and equals each of the others that is there too."""
        if name not in self._tensors:
            return False
        present = [other for other in others if other in self._tensors]
        if not present:
            return True
        original = self.read(name, *shape)
        return all(np.array_equal(original, self.read(other, *shape)) for other in present)

    def embedding_and_head(self, name: str, size: int, width: int, *, tied: bool) -> tuple[Tensor, Linear]:
        head = "embed_out.weight" if "embed_out.weight" in self._tensors else "lm_head.weight"
        # A tied pair may be saved under either name. If both are there and differ, transformers unties them.
        if tied and name not in self._tensors and head in self._tensors:
            name = head
        table = self.read(name, size, width)
        own = self.read(head, size, width) if head in self._tensors or not tied else table
        embedding = self.ops.matrix(table)
        same = own is table or np.array_equal(own.view(np.uint8), table.view(np.uint8))
        return embedding, Linear(self.ops, embedding if same else self.ops.matrix(own), None)


def _join(parts: list[Stored]) -> Stored:
    if len(parts) == 1:
        return parts[0]
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(list(map(widen, parts)) if mixed else parts)
