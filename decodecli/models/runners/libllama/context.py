"""A libllama context: a KV cache with numbered sequences, and the forward pass on one flat batch of tokens."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.models.kernel import default_threads
from decodecli.models.runners.libllama.library import LlamaModel, clear_log, llama, logged_error

MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
BATCH_TOKENS = 512  # llama.cpp's default micro-batch, so a prompt is split as llama.cpp splits it.

_NO_ROOM, _OUT_OF_MEMORY = 1, -2  # These are results of llama_decode.


class Context:
    def __init__(self, model: LlamaModel, cells: int, sequences: int) -> None:
        """The KV cache has one cell for each token, which any number of the `sequences` can share."""
        self._api = llama()
        self.model = model
        self.sequences = sequences
        self._tokens, self._positions, self._ids = np.zeros((3, BATCH_TOKENS), np.int32)
        self._is_output = np.zeros(BATCH_TOKENS, np.int8)
        # libllama takes a list of sequence ids for each token. Each of our lists has one entry, in `_ids`.
        self._id_counts = np.ones(BATCH_TOKENS, np.int32)
        self._id_lists = self._ids.ctypes.data + self._ids.itemsize * np.arange(BATCH_TOKENS, dtype=np.uintp)
        arrays: dict[str, Any] = {"token": self._tokens, "pos": self._positions, "logits": self._is_output}
        arrays |= {"n_seq_id": self._id_counts, "seq_id": self._id_lists}
        types = dict(self._api.llama_batch._fields_)
        self._batch = self._api.llama_batch(**{name: one.ctypes.data_as(types[name]) for name, one in arrays.items()})
        self._gives_hidden = False
        self._open(cells)

    def decode(
        self, tokens: Sequence[int], positions: Sequence[int], ids: Sequence[int], outputs: list[int], *, hidden: bool
    ) -> bool:
        """Run up to `batch_tokens` tokens. If the KV cache has no room for them, change nothing and return False.

        `outputs` are the indices of the tokens that get logits. With `hidden`, they must be all of the tokens.
        """
        count = self._batch.n_tokens = len(tokens)
        self._tokens[:count] = tokens
        self._positions[:count] = positions
        self._ids[:count] = ids
        self._is_output[:count] = 0
        self._is_output[outputs] = 1
        if hidden != self._gives_hidden:
            self._api.llama_set_embeddings(self.handle, hidden)
            self._gives_hidden = hidden
        clear_log()
        status = self._api.llama_decode(self.handle, self._batch)
        if status not in (0, _NO_ROOM):
            raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"llama.cpp: {logged_error()}")
        return bool(status == 0)

    def logits(self, outputs: int) -> Floats:
        """A view of the last pass's logits, which the next pass overwrites: [outputs, vocabulary]."""
        return _view(self._api.llama_get_logits(self.handle), outputs, self.model.vocabulary_size)

    def hidden_states(self, outputs: int) -> Floats:
        """A view of the last pass's states after the final norm: [outputs, width]."""
        return _view(self._api.llama_get_embeddings(self.handle), outputs, self.model.hidden_width)

    def copy(self, source: int, target: int) -> None:
        """Let the empty sequence `target` share all of `source`. Some caches abort on a range, and some ignore it."""
        self._api.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def truncate(self, sequence: int, length: int) -> bool:
        """Keep the first `length` tokens. False means that the sequence cannot go on from there."""
        if not self._api.llama_memory_seq_rm(self._memory, sequence, length, -1):
            return False
        # Even with `swa_full`, libllama reuses the cells that have left a sequence's sliding window.
        window = self.model.sliding_window
        first_needed = max(length - window + 1, 0) if window else 0
        return bool(0 <= self._api.llama_memory_seq_pos_min(self._memory, sequence) <= first_needed)

    def remove(self, sequence: int) -> None:
        self._api.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def clear(self) -> None:
        if not self._close.alive:  # Growing failed, or was interrupted.
            self._open(self.cells)
        self._api.llama_memory_clear(self._memory, True)

    def sequence_bytes(self, sequence: int) -> int:
        return int(self._api.llama_state_seq_get_size(self.handle, sequence))

    def grow(self, cells: int, sequences: int) -> None:
        """A KV cache cannot be resized, so its content moves to a new context through the host's memory."""
        size = self._api.llama_state_get_size(self.handle)
        saved = (ctypes.c_uint8 * size)()
        size = self._api.llama_state_get_data(self.handle, saved, size)
        self._close()
        self.sequences = sequences
        self._open(cells)
        if not size or self._api.llama_state_set_data(self.handle, saved, size) != size:
            raise MemoryError(f"llama.cpp: {logged_error()}")

    def _open(self, cells: int) -> None:
        api = self._api
        parameters = api.llama_context_default_params()
        parameters.n_ctx = max(cells, MAX_SEQUENCES)  # libllama aborts if a batch cannot hold a token per sequence.
        parameters.n_batch = parameters.n_ubatch = BATCH_TOKENS
        parameters.n_seq_max = self.sequences
        parameters.n_threads = parameters.n_threads_batch = default_threads()
        parameters.kv_unified = True  # Sequences share cells, so a fork copies nothing.
        parameters.swa_full = True  # Sliding-window layers get as many cells as the others.
        parameters.pooling_type = api.LLAMA_POOLING_TYPE_NONE
        clear_log()
        self.handle = api.llama_init_from_model(self.model.handle, parameters)
        if not self.handle:
            raise (MemoryError if "allocate" in logged_error() else RuntimeError)(logged_error())
        self._close = weakref.finalize(self, _free, self.handle, self.model)
        self._close.atexit = False
        self._memory = api.llama_get_memory(self.handle)
        self._gives_hidden = False
        self.cells: int = api.llama_n_ctx(self.handle)
        self.batch_tokens: int = api.llama_n_batch(self.handle)

    @property
    def is_causal(self) -> bool:
        return bool(self._memory and self._api.llama_get_causal_attn(self.handle))


def _free(handle: int, model: LlamaModel) -> None:
    """`model` is an argument so that the weights outlive the context."""
    llama().llama_free(handle)


def _view(pointer: Any, rows: int, width: int) -> Floats:
    if not pointer:
        raise RuntimeError("llama.cpp does not give these outputs for this model")
    return _floats_at(ctypes.addressof(pointer.contents), rows, width)


@lru_cache(16)
def _floats_at(address: int, rows: int, width: int) -> Floats:
    """libllama reuses its buffer, so each step of decoding can reuse the view."""
    values = (ctypes.c_float * (rows * width)).from_address(address)
    return np.frombuffer(memoryview(values), np.float32).reshape(rows, width)
