"""Transfers between the host and a torch device. A forward pass uploads once and synchronises once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from decodecli.models.arrays import NEGLIGIBLE, Floats, Ints, Moments
from decodecli.models.logits import Logits, SummarisedLogits, Summary

SUMMARY_TOP_K = 64  # A summary lists this many top tokens, which covers the usual top-k, beams and alternatives.


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    host = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64))
    # A copy from pinned memory does not block the host.
    whole = host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
    parts = whole.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(tensors: Sequence[Tensor]) -> list[Floats]:
    """Copy the tensors to the host as float32, in one transfer that waits for the device."""
    flat = [tensor.float().flatten() for tensor in tensors]
    host = (torch.cat(flat) if len(flat) > 1 else flat[0]).cpu().numpy()
    parts = np.split(host, np.cumsum([len(one) for one in flat])[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


class Summariser:
    """Reduces logits on the device to the few numbers that most decoding steps need."""

    def __init__(self, tracked: Sequence[int], device: torch.device) -> None:
        self._tracked = np.array(tracked or [0], np.int64)  # mps refuses some empty tensors.
        [self._tracked_on_device] = upload([self._tracked], device)

    def summarise(self, logits: Tensor) -> Tensor:
        """Map [rows, vocabulary] to [rows, summary width]. Ids and counts fit too, since float32 holds them exactly."""
        logits = logits.float()
        best, ids = logits.topk(min(SUMMARY_TOP_K, logits.shape[1]), sorted=False)
        tracked = logits.index_select(1, self._tracked_on_device)
        others = logits.scatter(1, ids, -torch.inf).index_fill_(1, self._tracked_on_device, -torch.inf)

        count = (others > -torch.inf).sum(1, keepdim=True)
        peak = others.amax(1, keepdim=True)
        shifted = others.sub_(peak).clamp_(min=NEGLIGIBLE)
        weights = shifted.exp()
        total = weights.sum(1, keepdim=True)
        entropy = total.log() - weights.mul_(shifted).sum(1, keepdim=True) / total
        return torch.cat([count.float(), peak, total.log(), entropy, ids.float(), best, tracked], dim=1)

    def split_logits(self, logits: Tensor, summaries: Floats) -> list[Logits]:
        """Copy each row on the device, so that a row that is cached does not keep the whole batch's tensor alive."""
        rows = torch.ops.aten.unbind_copy(logits)
        return [
            SummarisedLogits(len(row), self._unpack(packed, min(SUMMARY_TOP_K, len(row))), partial(_fetch, row))
            for row, packed in zip(rows, summaries, strict=True)
        ]

    def _unpack(self, packed: Floats, top_k: int) -> Summary:
        """Take apart one row of the result of `summarise`."""
        of_others, top_ids, values = np.split(packed, [4, 4 + top_k])
        count, peak, log_sum, entropy = of_others.tolist()
        ids, firsts = np.unique(np.concatenate([top_ids.astype(np.int64), self._tracked]), return_index=True)
        return Summary(ids, values[firsts], int(count), peak, Moments(peak, log_sum, entropy))


def _fetch(row: Tensor) -> Floats:
    return download([row])[0]
