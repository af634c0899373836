"""Transfers between the host and a torch device. A forward pass uploads once and synchronises once."""

from collections.abc import Iterator, Sequence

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
    """Reduces logits on the device to the few numbers that many steps need, and downloads a pass's results."""

    def __init__(self, tracked: Sequence[int], device: torch.device) -> None:
        self._tracked = np.array(tracked or [0], np.int64)  # mps refuses some empty tensors.
        [self._tracked_on_device] = upload([self._tracked], device)
        self._prefetched: list[_DeviceLogits] = []  # Rows of earlier passes that the next transfer will include.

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

    def to_host(
        self, logits: Tensor, summaries: Tensor, whole: Sequence[bool], others: Sequence[Tensor]
    ) -> tuple[list[Logits], list[Floats]]:
        """Download the summaries, the rows of `logits` that are marked as `whole`, and `others`, in one transfer."""
        rows = logits.unbind()
        wanted = [row for row, is_whole in zip(rows, whole, strict=True) if is_whole]
        arrived, (packed, *rest) = _download_rows(wanted, self._prefetched, [summaries, *others])
        top_k = min(SUMMARY_TOP_K, logits.shape[1])
        split: list[Logits] = []
        for row, is_whole, numbers in zip(rows, whole, packed, strict=True):
            summary = self._unpack(numbers, top_k)
            if is_whole:
                split.append(SummarisedLogits(next(arrived), summary))
            else:
                split.append(_DeviceLogits(row, summary, self._prefetched))
        return split, rest

    def _unpack(self, packed: Floats, top_k: int) -> Summary:
        """Take apart one row of the result of `summarise`."""
        of_others, top_ids, values = np.split(packed, [4, 4 + top_k])
        count, peak, log_sum, entropy = of_others.tolist()
        ids, firsts = np.unique(np.concatenate([top_ids.astype(np.int64), self._tracked]), return_index=True)
        return Summary(ids, values[firsts], int(count), peak, Moments(peak, log_sum, entropy))


class _DeviceLogits(SummarisedLogits):
    """Logits whose whole row stays on the device until it is prefetched, or until `values` is accessed."""

    def __init__(self, row: Tensor, summary: Summary, prefetched: "list[_DeviceLogits]") -> None:
        super().__init__(np.empty(0, np.float32), summary)
        self.size = len(row)
        self.stays_on_device = True
        self.row: Tensor | None = row.clone()  # A view would keep the whole batch's tensor alive.
        self._prefetched = prefetched

    def prefetch(self) -> None:
        if self.row is not None and self not in self._prefetched:
            self._prefetched.append(self)
            self.stays_on_device = False

    @property
    def values(self) -> Floats:
        if self.row is not None:
            self.prefetch()
            _download_rows([], self._prefetched, [])
        return self._values

    def receive(self, values: Floats) -> None:
        self._values = values
        self.row = None


def _download_rows(
    rows: Sequence[Tensor], prefetched: list[_DeviceLogits], others: Sequence[Tensor]
) -> tuple[Iterator[Floats], list[Floats]]:
    """Download `rows` and `others`. The same transfer delivers the `prefetched` rows, whose list it empties."""
    earlier = [(logits, logits.row) for logits in prefetched if logits.row is not None]
    prefetched.clear()  # This comes first, so that a transfer that is too large fails only once.
    if not earlier and not rows:
        return iter(()), download(others)
    stacked, *rest = download([torch.stack([*(row for _, row in earlier), *rows]), *others])
    arrived = (row.copy() for row in stacked)  # A view would keep the whole transfer's array alive.
    for logits, _ in earlier:
        logits.receive(next(arrived))
    return arrived, rest
