"""What an encoder-decoder's rows cross-attend to. It is computed once for each prompt."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer


class Source:
    encoded: torch.Tensor  # [length, width]
    cross: list[torch.Tensor]  # keys, then values, of each layer in turn: [heads, length, head width]


class SourceBatch:
    """Sources padded into rows. From one pass to the next, only rows whose source changed are written."""

    def __init__(self) -> None:
        self._holds: list[weakref.ref[Source] | None] = []
        self._tensors: list[torch.Tensor] = []  # the encoder's output, then as in `Source.cross`; length is axis -2

    def gather(self, sources: Sequence[Source]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The encoder's output [rows, longest, width], its mask [rows, longest], and the cross-attention cache."""
        lengths = [len(source.encoded) for source in sources]
        rows, longest = len(sources), max(lengths)
        if rows > len(self._holds) or longest > self._tensors[0].shape[-2]:
            like = [sources[0].encoded, *sources[0].cross]
            self._tensors = [one.new_zeros(rows, *one.shape[:-2], longest, one.shape[-1]) for one in like]
            self._holds = [None] * rows

        start = 0
        while start < rows:
            source, end = sources[start], start + 1
            if not (held := self._holds[start]) or held() is not source:
                while end < rows and sources[end] is source:
                    end += 1
                for batch, own in zip(self._tensors, [source.encoded, *source.cross], strict=True):
                    batch[start:end, ..., : lengths[start], :] = own
                    batch[start:end, ..., lengths[start] :, :] = 0
                self._holds[start:end] = [weakref.ref(source)] * (end - start)
            start = end

        encoded, *cross = (batch[:rows, ..., :longest, :] for batch in self._tensors)
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long().to(encoded.device)
        cache = DynamicCache()
        cache.layers = [_filled(keys, values) for keys, values in zip(cross[::2], cross[1::2], strict=True)]
        return encoded, mask, cache


def _filled(keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
