"""What an encoder-decoder's rows cross-attend to. It is computed once for each prompt."""

import weakref
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer


class Source:
    """It is filled in by the call that first reads it."""

    encoded: torch.Tensor  # [length, width]
    cross: list[torch.Tensor]  # Keys, then values, of each layer in turn: [heads, length, head width]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (self.encoded, *self.cross))


def keep_sources(sources: Sequence[Source], lengths: Sequence[int], encoded: Any, cross: Any) -> None:
    """Copy each source's own rows out of a padded call, so that it keeps no other alive."""
    tensors = [tensor for layer in cross.layers for tensor in (layer.keys, layer.values)]
    for row, (source, length) in enumerate(zip(sources, lengths, strict=True)):
        source.encoded = encoded[row, :length].clone()
        source.cross = [tensor[row, :, :length].clone() for tensor in tensors]


class SourceBatch:
    """Sources padded into rows. From one pass to the next, only rows whose source changed are written."""

    def __init__(self) -> None:
        self._holds: list[weakref.ref[Source] | None] = []
        self._tensors: list[torch.Tensor] = []  # The encoder's output, then `Source.cross`. Length is axis -2.

    def gather(self, sources: Sequence[Source]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The encoder's output [rows, longest, width], its mask [rows, longest], and the cross-attention cache."""
        lengths = [len(source.encoded) for source in sources]
        rows = len(sources)
        longest = max(lengths)
        if rows > len(self._holds) or longest > self._tensors[0].shape[-2]:
            like = [sources[0].encoded, *sources[0].cross]
            self._tensors = [one.new_zeros(rows, *one.shape[:-2], longest, one.shape[-1]) for one in like]
            self._holds = [None] * rows

        start = 0
        for source, same in groupby(sources):
            end = start + len(list(same))
            if any(held is None or held() is not source for held in self._holds[start:end]):
                self._write(source, start, end)
            start = end

        encoded, *cross = (batch[:rows, ..., :longest, :] for batch in self._tensors)
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long().to(encoded.device)
        cache = DynamicCache()
        cache.layers = [_filled(keys, values) for keys, values in zip(cross[::2], cross[1::2], strict=True)]
        return encoded, mask, cache

    def _write(self, source: Source, start: int, end: int) -> None:
        # The rows hold no source until they hold all of this one, in case the copy is interrupted.
        self._holds[start:end] = [None] * (end - start)
        length = len(source.encoded)
        for batch, own in zip(self._tensors, [source.encoded, *source.cross], strict=True):
            batch[start:end, ..., :length, :] = own
            batch[start:end, ..., length:, :] = 0
        self._holds[start:end] = [weakref.ref(source)] * (end - start)


def _filled(keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer = DynamicLayer()
    layer.keys = keys
    layer.values = values
    layer.is_initialized = True
    return layer
