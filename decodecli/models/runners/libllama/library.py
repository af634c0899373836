"""libllama itself: importing it, keeping its log, choosing a device, and loading a model's weights."""

import ctypes
import importlib.util
import os
import re
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError, ModelError, needs_extra

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_GPU_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and GGML_BACKEND_DEVICE_TYPE_IGPU

# The first message of each level since the log was cleared. Later errors only repeat that the call failed.
_log: dict[int, bytes] = {}
# The callback is a built-in method, because ctypes would swallow a Ctrl-C that arrived while Python code ran in it.
_log_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(_log.setdefault)


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@cache
def llama() -> Any:
    """The bindings of libllama's C API. From now on, libllama writes nothing to the terminal."""
    try:
        api = needs_extra("llama_cpp", "llama").llama_cpp
    except (OSError, RuntimeError) as error:  # The package is there, but its shared library does not load.
        raise ModelError(f"libllama cannot be loaded: {error}", "reinstall llama-cpp-python") from None
    api.llama_log_set(ctypes.cast(_log_callback, api.llama_log_callback), None)
    api.llama_backend_init()
    return api


def clear_log() -> None:
    _log.clear()


def logged_error() -> str:
    """libllama's first error since `clear_log`, without the names of the functions that passed it on."""
    message = _log.get(_ERROR, b"it gave no reason").decode(errors="replace").strip()
    return re.sub(r"^(\w+: |error loading model[\w ]*: )+", "", message)[:300]


def gpus() -> dict[str, int]:
    """The handle of each GPU that this build of libllama can use, by llama.cpp's name for it, such as CUDA0."""

    def call(name: str, returns: Any, *arguments: Any) -> Any:  # llama-cpp-python does not bind ggml's functions.
        return ctypes.CFUNCTYPE(returns, *map(type, arguments))((name, llama()._lib))(*arguments)

    found = {}
    for index in range(call("ggml_backend_dev_count", ctypes.c_size_t)):
        handle = call("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index))
        if call("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p(handle)) in _GPU_TYPES:
            found[call("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p(handle)).decode()] = handle
    return found


def choose_gpus(asked: str) -> list[str]:
    """The GPUs that share the model's layers. `asked` is a device as torch names it, or llama.cpp's own names."""
    if asked == "cpu":
        return []
    present = list(gpus())
    if asked == "auto":
        return present
    if like_torch := re.fullmatch(r"cuda(?::(\d+))?", asked):
        index = like_torch[1] or r"\d+"
        chosen = [name for name in present if re.fullmatch(f"(CUDA|ROCm){index}", name)]
    elif asked == "mps":
        chosen = [name for name in present if name.startswith("MTL")]
    else:
        chosen = asked.split(",")
    if not chosen or not set(chosen) <= set(present):
        choose = f"choose from {', '.join(['cpu', *present])}"
        raise DecodeError(f"device {asked} is not available to this build of libllama", choose, "build it for that GPU")
    return chosen


class LlamaModel:
    """A model's weights and vocabulary in libllama, which are freed with this object."""

    def __init__(
        self, paths: Sequence[Path], offload_to: Sequence[str] = (), *, repack: bool = True, vocab_only: bool = False
    ) -> None:
        """`repack` lets libllama copy the weights into the layout that is fastest on this processor."""
        api = llama()
        handles = [gpus()[name] for name in offload_to]
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles, None)
        parameters = api.llama_model_default_params()
        parameters.devices = ctypes.cast(self._devices, ctypes.c_void_p)
        parameters.n_gpu_layers = -1 if handles else 0
        parameters.use_extra_bufts = repack
        parameters.vocab_only = vocab_only
        clear_log()
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        self.handle = api.llama_model_load_from_splits(names, len(paths), parameters)
        if not self.handle:
            raise RuntimeError(logged_error())
        # At exit, another thread may still be using the model, and the system frees it anyway.
        weakref.finalize(self, api.llama_model_free, self.handle).atexit = False
        self.device = ",".join(offload_to) or "cpu"
        self.vocab = api.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = api.llama_vocab_n_tokens(self.vocab)
        self.hidden_width: int = api.llama_model_n_embd_out(self.handle)
        self.layers: int = api.llama_model_n_layer(self.handle)
        self.window: int = api.llama_model_n_ctx_train(self.handle)
        self.sliding_window: int = api.llama_model_n_swa(self.handle)  # 0 if no layer has one.
        self.is_recurrent: bool = api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle)
