"""All that crosses between the host and a torch device. A pass uploads once, and waits once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from decodecli.models.arrays import NEGLIGIBLE, Floats, Ints, Moments
from decodecli.models.logits import Logits, SummarisedLogits, Summary

LISTED = 64  # The likeliest tokens that a summary lists. It is enough for the usual top-k, beams and alternatives.


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    host = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64))
    # From pinned memory, the host need not wait for the copy.
    whole = host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
    parts = whole.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(tensors: Sequence[Tensor]) -> list[Floats]:
    """In float32. It waits for the device."""
    flat = [tensor.float().flatten() for tensor in tensors]
    host = (torch.cat(flat) if len(flat) > 1 else flat[0]).cpu().numpy()
    parts = np.split(host, np.cumsum([len(one) for one in flat])[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


class Summariser:
    """Works out what every token needs of its logits, for all rows at once and where they are."""

    def __init__(self, watched: Sequence[int], device: torch.device) -> None:
        self._watched = np.array(watched or [0], np.int64)  # mps refuses some empty tensors.
        [self._watched_on_device] = upload([self._watched], device)

    def summarise(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] to a few numbers a row. Ids and counts are among them: float32 holds those exactly."""
        logits = logits.float()
        best, ids = logits.topk(min(LISTED, logits.shape[1]), sorted=False)
        watched = logits.index_select(1, self._watched_on_device)
        others = logits.scatter(1, ids, -torch.inf).index_fill_(1, self._watched_on_device, -torch.inf)

        count = (others > -torch.inf).sum(1, keepdim=True)
        peak = others.amax(1, keepdim=True)
        shifted = others.sub_(peak).clamp_(min=NEGLIGIBLE)
        weights = shifted.exp()
        total = weights.sum(1, keepdim=True)
        entropy = total.log() - weights.mul_(shifted).sum(1, keepdim=True) / total
        return torch.cat([count.float(), peak, total.log(), entropy, ids.float(), best, watched], dim=1)

    def rows_of(self, logits: Tensor, summaries: Floats) -> list[Logits]:
        """Each row is copied on its device, or one that is kept would hold on to its whole pass's tensor."""
        rows = torch.ops.aten.unbind_copy(logits)
        return [
            SummarisedLogits(len(row), self._summary(numbers, min(LISTED, len(row))), partial(_fetch, row))
            for row, numbers in zip(rows, summaries, strict=True)
        ]

    def _summary(self, numbers: Floats, listed: int) -> Summary:
        """`numbers` are in the order in which `summarise` joins them."""
        of_others, likeliest, values = np.split(numbers, [4, 4 + listed])
        count, peak, log_sum, entropy = of_others.tolist()
        ids, firsts = np.unique(np.concatenate([likeliest.astype(np.int64), self._watched]), return_index=True)
        return Summary(ids, values[firsts], int(count), peak, Moments(peak, log_sum, entropy))


def _fetch(row: Tensor) -> Floats:
    return download([row])[0]
