"""Loading weights into a back end one tensor at a time, from safetensors files or from a torch model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from decodecli.models.checkpoint import Checkpoint, bare_name
from decodecli.models.fingerprint import read_header
from decodecli.models.hub import weight_files
from decodecli.models.runners.fast.ops import Ops, RawWeights, Tensor, widen
from decodecli.models.weight_checks import check_unused, warn_of_borrowed_head

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


class Unsupported(Exception):
    """The fast runner cannot run this model. The message gives the reason."""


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
    """A model's tensors, by the names that `bare_name` gives."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> RawWeights: ...


class FileTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._locations: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        self._used: set[str] = set()
        for path in weight_files(checkpoint.folder, "model.safetensors"):
            with checkpoint.reading(path):
                start, entries = read_header(path)
            for name, entry in entries.items():
                self._locations[bare_name(name)] = path, start, entry

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(entry["shape"]) for name, (_, _, entry) in self._locations.items()}

    def read(self, name: str, *shape: int) -> RawWeights:
        if name not in self._locations:
            raise self._missing(name)
        path, start, entry = self._locations[name]
        if entry["dtype"] not in _TYPES:
            raise Unsupported(f"its weights are {entry['dtype']}")
        if tuple(entry["shape"]) != shape:
            raise self._missing(name, " (wrong shape)")
        self._used.add(name)
        # The file is not memory-mapped, because its pages would count against our memory beside the packed copy.
        flat = np.fromfile(path, _TYPES[entry["dtype"]], math.prod(shape), offset=start + entry["data_offsets"][0])
        return flat.reshape(shape)

    def check_unread(self) -> None:
        """Once the model is built, check that it needs none of the tensors that were not read."""
        check_unused(self._checkpoint, self._used, self._locations.keys() - self._used, self._is_zero)
        warn_of_borrowed_head(self._checkpoint, self._locations)

    def _is_zero(self, name: str) -> bool:
        *_, entry = self._locations[name]
        return not widen(self.read(name, *entry["shape"])).any()

    def _missing(self, name: str, detail: str = "") -> Exception:
        """A weight that is packed or wrapped is not missing, and the generic runner can say what it is."""
        module = name.rpartition(".")[0]
        for other in self._locations:
            if other.startswith(f"{module}.") and other not in (f"{module}.weight", f"{module}.bias"):
                return Unsupported(f"its weights include {other}")
        return self._checkpoint.missing_weights([name + detail])


class ModuleTensors:
    def __init__(self, module: Any) -> None:
        self._tensors = {bare_name(name): tensor for name, tensor in module.state_dict().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> RawWeights:
        """Always return a copy, so that further training of the model does not affect the runner."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            raise Unsupported(f"its {name} is not as its config says")
        return narrowest_copy(tensor)


def narrowest_copy(tensor: Any) -> RawWeights:
    """Copy a torch tensor in a 16-bit type if that loses nothing, since 16-bit weights load twice as fast."""
    import torch

    for dtype, view in ((torch.bfloat16, np.uint16), (torch.float16, np.float16)):
        # The first row is tried first, because it is enough to rule out most tensors.
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (tensor[:1], tensor)):
            return np.array(tensor.to(dtype).cpu().view(torch.int16).numpy(), order="C").view(view)
    return np.array(tensor.float().cpu().numpy(), order="C")


class Weights:
    def __init__(self, tensors: Tensors, ops: Ops) -> None:
        self.ops = ops
        self.read = tensors.read
        self._tensors = tensors

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool, transposed: bool = False) -> Linear:
        """Fuse linear layers that share an input. `outputs` maps each layer's name to its output width."""
        if transposed:
            parts = [self.read(f"{name}.weight", inputs, size).T for name, size in outputs.items()]
        else:
            parts = [self.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        matrix = self.ops.matrix(_concat(parts))
        if not bias:
            return Linear(self.ops, matrix, None)
        biases = [self.read(f"{name}.bias", size) for name, size in outputs.items()]
        return Linear(self.ops, matrix, self.ops.tensor(_concat(biases)))

    def interleaved_qkv(self, name: str, heads: int, width: int, *, bias: bool) -> Linear:
        """Load a projection that is ordered by head, and reorder it to give all queries, then keys, then values."""
        order = np.arange(3 * width).reshape(heads, 3, -1).transpose(1, 0, 2).flatten()
        matrix = self.ops.matrix(self.read(f"{name}.weight", 3 * width, width)[order])
        return Linear(self.ops, matrix, self.ops.tensor(self.read(f"{name}.bias", 3 * width)[order]) if bias else None)

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool, offset: float = 0) -> Norm:
        weight = self.ops.tensor(widen(self.read(f"{name}.weight", width))[None] + offset)
        shift = self.ops.tensor(self.read(f"{name}.bias", width)[None]) if bias else None
        return Norm(self.ops, weight, shift, float(epsilon))

    def are_copies(self, name: str, others: Sequence[str], *shape: int) -> bool:
        """Whether the tensor `name` exists and equals each of the `others` that exists."""
        if name not in self._tensors:
            return False
        present = [other for other in others if other in self._tensors]
        if not present:
            return True
        original = self.read(name, *shape)
        return all(np.array_equal(original, self.read(other, *shape)) for other in present)

    def embedding_and_head(self, name: str, size: int, width: int, *, tied: bool) -> tuple[Tensor, Linear]:
        head = "embed_out.weight" if "embed_out.weight" in self._tensors else "lm_head.weight"
        # Tied weights may be saved under either name. If both are saved and differ, transformers unties them.
        if tied and name not in self._tensors and head in self._tensors:
            name = head
        table = self.read(name, size, width)
        head_weights = self.read(head, size, width) if head in self._tensors or not tied else table
        embedding = self.ops.matrix(table)
        same = head_weights is table or np.array_equal(head_weights.view(np.uint8), table.view(np.uint8))
        return embedding, Linear(self.ops, embedding if same else self.ops.matrix(head_weights), None)


def _concat(parts: list[RawWeights]) -> RawWeights:
    if len(parts) == 1:
        return parts[0]
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(list(map(widen, parts)) if mixed else parts)
