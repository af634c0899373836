"""Reading a checkpoint's tensors, one at a time, into a back end."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from decodecli.models.checkpoint import Checkpoint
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


class Weights:
    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        self.ops = ops
        self._checkpoint = checkpoint
        self._where: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in weight_files(checkpoint.folder, "model.safetensors"):
            try:
                start, entries = read_header(path)
            except (SafetensorError, OSError):
                raise checkpoint.damaged(path.name) from None
            for name, entry in entries.items():
                self._where[name.removeprefix("transformer.").removeprefix("model.")] = path, start, entry

    def read(self, name: str, *shape: int) -> Stored:
        if name not in self._where:
            raise self._checkpoint.lacks([name])
        path, start, entry = self._where[name]
        if entry["dtype"] not in _TYPES:
            raise Unsupported(f"its weights are {entry['dtype']}")
        if tuple(entry["shape"]) != shape:
            raise self._checkpoint.lacks([f"{name} (wrong shape)"])
        # Not mapped: the pages would count against our memory beside the packed copy.
        flat = np.fromfile(path, _TYPES[entry["dtype"]], math.prod(shape), offset=start + entry["data_offsets"][0])
        return flat.reshape(shape)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool, transposed: bool = False) -> Linear:
        """Several layers that read the same input become one product."""
        parts = [
            self.read(f"{name}.weight", inputs, size).T if transposed else self.read(f"{name}.weight", size, inputs)
            for name, size in outputs.items()
        ]
        biases = [self.read(f"{name}.bias", size) for name, size in outputs.items() if bias]
        matrix = self.ops.matrix(parts[0] if len(parts) == 1 else _join(parts))
        return Linear(self.ops, matrix, self.ops.tensor(_join(biases)) if bias else None)

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool) -> Norm:
        weight = self.ops.tensor(self.read(f"{name}.weight", width)[None])
        return Norm(
            self.ops, weight, self.ops.tensor(self.read(f"{name}.bias", width)[None]) if bias else None, epsilon
        )

    def embedding_and_head(self, name: str, size: int, width: int, *, tied: bool) -> tuple[Tensor, Linear]:
        head = "lm_head.weight"
        # A tied pair may be saved under either name. If both are there and differ, transformers unties them.
        table = self.read(head if tied and name not in self._where and head in self._where else name, size, width)
        own = self.read(head, size, width) if head in self._where or not tied else table
        embedding = self.ops.matrix(table)
        same = own is table or np.array_equal(own.view(np.uint8), table.view(np.uint8))
        return embedding, Linear(self.ops, embedding if same else self.ops.matrix(own), None)


def _join(parts: list[Stored]) -> Stored:
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(list(map(widen, parts)) if mixed else parts)


def read_header(path: Path) -> tuple[int, dict[str, dict[str, Any]]]:
    """Where a safetensors file's data starts, and each tensor's entry.

    The library checks the file, but gives NumPy no bfloat16 without ml_dtypes, whose import takes 0.6 s.
    """
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header, names = json.loads(file.read(size)), checked.keys()
    return 8 + size, {name: header[name] for name in names}
