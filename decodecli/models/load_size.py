"""Estimating the memory that a model will take, before it is loaded."""

from decodecli.models import hub
from decodecli.models.checkpoint import ModelFiles
from decodecli.models.gguf.build import uses_libllama
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.finding import names_gguf
from decodecli.models.gguf.tensors import dequantized_bytes

_MARGIN = 1.25  # Loading holds some weights twice, and a model needs room for its KV cache.


def bytes_to_load(name: str, revision: str | None, trust_remote_code: bool, runner: str = "auto") -> float:
    """An upper estimate of a model's memory, which assumes that float arithmetic converts all weights to float32."""
    if names_gguf(name):
        file = GgufFile.open(name, revision)
        return _MARGIN * (file.size if uses_libllama(runner) else dequantized_bytes(file, keeps_16_bits=False))
    base = ModelFiles.find(name, None, revision, trust_remote_code).base
    stored = sum(path.stat().st_size for path in hub.complete_weights(base.folder, hub.MODEL_WEIGHTS))
    return _MARGIN * stored * (2 if base.dtype in ("bfloat16", "float16") else 1)
