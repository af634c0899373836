"""A GGUF file's weights as transformers names and arranges them. The gguf library dequantises each when it is read."""

import math

import numpy as np

from decodecli.errors import ModelError
from decodecli.models.checkpoint import some_of
from decodecli.models.gguf.config import FAMILIES, transformers_config
from decodecli.models.gguf.file import GgufFile
from decodecli.models.runners.fast.ops import RawWeights, widen
from decodecli.models.runners.fast.weights import Unsupported

_PLAIN_TYPES = {0: np.float32, 1: np.float16, 30: np.uint16}  # By ggml's number for F32, F16 and BF16.
_OTHER_TOWERS = ("v.", "a.", "mm.")  # Ollama keeps vision and audio weights in the same file.


def dequantized_bytes(file: GgufFile, *, keeps_16_bits: bool, value_bytes: int = 4) -> int:
    """The memory that loading takes, with one tensor held twice. The kernel keeps 16-bit weights as they are."""
    sizes = [
        one.size if keeps_16_bits and one.ggml_type in _PLAIN_TYPES else value_bytes * math.prod(one.shape)
        for one in file.tensors.values()
    ]
    return sum(sizes) + max(sizes, default=0)


class GgufTensors:
    """Implements the fast runner's `Tensors`, for one of FAMILIES."""

    def __init__(self, file: GgufFile) -> None:
        import gguf

        self._file = file
        self._family = FAMILIES[file.architecture]
        self._unread = {name for name in file.tensors if not name.startswith(_OTHER_TOWERS)}
        self.config = transformers_config(file, lambda name: widen(self._dequantized(name)))
        layers = self.config.get("num_hidden_layers") or self.config["n_layer"]
        if layers > len(file.tensors):
            raise file.corrupt(f"it has {len(file.tensors)} tensors for {layers} layers")
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._names = gguf.get_tensor_name_map(architecture, layers)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._file.tensors

    def read(self, name: str, *shape: int) -> RawWeights:
        stored = self._stored_name(name)
        if stored not in self._file.tensors:
            raise Unsupported(f"it has no tensor {stored}")
        is_transposed = self._file.architecture == "gpt2" and stored.startswith("blk.")  # GPT-2 uses Conv1D layers.
        if self._file.tensors[stored].shape != (shape[::-1] if is_transposed else shape):
            raise self._file.corrupt(f"its tensor {stored} does not have the shape that its metadata gives")
        values = self._dequantized(stored)
        return values.T if is_transposed else self._as_in_transformers(stored, values)

    def check_unread(self) -> None:
        if self._unread:
            raise Unsupported(f"it has the unrecognised tensors {some_of(sorted(self._unread))}")

    def _stored_name(self, name: str) -> str:
        found = (self._names.get_name(one, (".weight", ".bias")) for one in (self._family.prefix + name, name))
        return str(next(filter(None, found), name))

    def _dequantized(self, name: str) -> RawWeights:
        import gguf

        tensor = self._file.tensors[name]
        self._unread.discard(name)
        data = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start)
        if tensor.ggml_type in _PLAIN_TYPES:
            return data.view(_PLAIN_TYPES[tensor.ggml_type]).reshape(tensor.shape)
        try:
            rows = data.reshape(*tensor.shape[:-1], -1)
            values: RawWeights = gguf.dequantize(rows, gguf.GGMLQuantizationType(tensor.ggml_type))
        except (NotImplementedError, ValueError):
            cause = f"the gguf library cannot dequantise {name} of {self._file.name}, of type {tensor.ggml_type}"
            raise ModelError(cause, "upgrade gguf", "run it with llama.cpp") from None
        return values

    def _as_in_transformers(self, name: str, values: RawWeights) -> RawWeights:
        """Undo what llama.cpp's converter did to a tensor."""
        architecture = self._file.architecture
        module = name.split(".")[-2]
        if self._family.pairs_neighbours and module in ("attn_q", "attn_k"):
            # llama.cpp rotates adjacent values of a head, and transformers pairs the head's two halves.
            width = self.config["head_dim"]
            return values.reshape(len(values) // width, width // 2, 2, -1).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gptneox" and module == "attn_qkv":  # transformers orders these rows by head.
            return values.reshape(3, self.config["num_attention_heads"], -1).swapaxes(0, 1).reshape(values.shape)
        if architecture.startswith("gemma") and module.endswith("norm"):
            return widen(values) - 1  # transformers adds the 1 in its forward pass.
        return values
