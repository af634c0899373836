"""Compares two models' files, to say which hyperparameter or which tensor makes their predictions differ."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from decodecli.errors import ModelError
from decodecli.models import hub
from decodecli.models.checkpoint import ModelFiles
from decodecli.models.gguf.config import FAMILIES
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.tensors import GgufTensors
from decodecli.models.runners.fast.ops import RawWeights, widen
from decodecli.models.runners.fast.weights import FileTensors, Unsupported

Files = GgufFile | ModelFiles | None

_HYPERPARAMETERS = (
    *("num_hidden_layers", "n_layer", "num_attention_heads", "n_head", "num_key_value_heads"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "attn_logit_softcapping", "final_logit_softcapping"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
)
# Rounding to b bits for each weight, scales included, leaves a relative error of about 2 / 2^b. A tensor counts as
# changed at three times that. For 16 bits and more, the limit allows for bfloat16.
_ROUNDING_FACTOR = 6
_FLOAT_ROUNDING = 0.005
_VALUES_AT_ONCE = 1 << 16  # A slice of this size stays in the processor's cache.


class Setting(NamedTuple):
    name: str
    reference: float
    candidate: float


class Tensor(NamedTuple):
    name: str  # As the candidate's file names it.
    error: float  # The norm of the difference, as a share of the reference's norm.
    is_changed: bool  # Whether the error is more than rounding to the tensor's type explains.


class StoredWeights:
    """The readable parts of two models' files. Whatever cannot be read in both is left out of the comparison."""

    def __init__(self, reference: Files, candidate: Files) -> None:
        self._files = reference, candidate
        self._tensors = list(map(_open, self._files))

    def changed_settings(self) -> list[Setting]:
        ours, theirs = (_settings(*pair) for pair in zip(self._files, self._tensors, strict=True))
        shared = (Setting(name, value, theirs[name]) for name, value in ours.items() if name in theirs)
        return [one for one in shared if not math.isclose(one.reference, one.candidate, rel_tol=1e-4)]

    def tensors(self) -> Iterator[Tensor]:
        """Reads one pair of tensors at a time."""
        ours, theirs = self._tensors
        if ours is None or theirs is None:
            return
        if isinstance(ours, GgufTensors) and isinstance(theirs, GgufTensors):
            for name, info in ours.file.tensors.items():
                if name in theirs.file.tensors and info.shape == theirs.file.tensors[name].shape:
                    yield self._compared(name, [name, name], ours.dequantized(name), theirs.dequantized(name))
            return
        shapes = next(one.shapes for one in (ours, theirs) if isinstance(one, FileTensors))
        for name, shape in shapes.items():
            if name in ours and name in theirs:
                stored = [one.stored_name(name) if isinstance(one, GgufTensors) else name for one in (ours, theirs)]
                with suppress(ModelError, Unsupported):  # The tensor has another shape, or a packed type.
                    yield self._compared(stored[1], stored, ours.read(name, *shape), theirs.read(name, *shape))

    def _compared(self, name: str, stored: list[str], ours: RawWeights, theirs: RawWeights) -> Tensor:
        limit = _FLOAT_ROUNDING
        for files, own in zip(self._files, stored, strict=True):
            if isinstance(files, GgufFile):
                limit += _ROUNDING_FACTOR / 2 ** (8 * files.tensors[own].size / ours.size)
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        norm = distance = 0.0
        for start in range(0, len(ours), _VALUES_AT_ONCE):
            first, other = (widen(one[start : start + _VALUES_AT_ONCE]) for one in (ours, theirs))
            norm += float(np.square(first).sum())
            distance += float(np.square(first - other).sum())
        error = math.sqrt(distance / norm) if norm else float(distance != 0)
        return Tensor(name, math.inf if math.isnan(error) else error, not error <= limit)


def _open(files: Files) -> FileTensors | GgufTensors | None:
    with suppress(Unsupported):
        if isinstance(files, GgufFile):
            return GgufTensors(files) if files.architecture in FAMILIES else None
        if files and not files.adapter and hub.weight_files(files.base.folder, "model.safetensors"):
            return FileTensors(files.base)
    return None


def _settings(files: Files, tensors: FileTensors | GgufTensors | None) -> dict[str, float]:
    config: Mapping[str, Any] = tensors.config if isinstance(tensors, GgufTensors) else {}
    if isinstance(files, ModelFiles):
        config = files.base.config.get("text_config") or files.base.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention") or rope
    found = {name: config.get(name) for name in _HYPERPARAMETERS}
    found["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta") or config.get("rotary_emb_base")
    if found["rope_theta"] and "long_factor" not in rope:
        found["rope_scaling.factor"] = rope.get("factor", 1.0)
    return {name: value for name, value in found.items() if isinstance(value, int | float)}
