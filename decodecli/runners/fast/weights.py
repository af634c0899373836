"""Reading a checkpoint's tensors, one at a time, into a back end."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from decodecli.models.checkpoint import Checkpoint
from decodecli.models.hub import weight_files
from decodecli.runners.fast.ops import Ops, Stored, Tensor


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
        self._where: dict[str, tuple[Any, str]] = {}
        for path in weight_files(checkpoint.folder, "model.safetensors"):
            try:
                # Not mapped: the pages would count against our memory beside the packed copy.
                file = safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError):
                raise checkpoint.damaged(path.name) from None
            names = file.keys()
            self._where |= {name.removeprefix("transformer.").removeprefix("model."): (file, name) for name in names}

    def read(self, name: str, *shape: int) -> Stored:
        if name not in self._where:
            raise self._checkpoint.lacks([name])
        file, stored_name = self._where[name]
        if (kind := file.get_slice(stored_name).get_dtype()) not in ("F32", "F16", "BF16"):
            raise Unsupported(f"its weights are {kind}")
        tensor: Stored = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise self._checkpoint.lacks([f"{name} (wrong shape)"])
        return tensor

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
    return np.concatenate([part.astype(np.float32) for part in parts] if mixed else parts)
