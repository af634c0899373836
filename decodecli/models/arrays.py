"""Array types, and the reductions of logits that every decoding step needs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodecli.models import kernel

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

_KERNEL_MAX_K = 64  # The kernel's top-k uses insertion sort, which is slow for a larger k.
_COLUMNS = 512
NEGLIGIBLE = -80.0  # Below this, exp() adds nothing to a sum and would be a slow subnormal.


class Moments(NamedTuple):
    """softmax(values) = exp(values - peak - log_sum). The two are kept apart, as a huge peak would absorb the sum."""

    peak: float
    log_sum: float
    entropy: float


def moments(values: Floats) -> Moments:
    """The result's peak is not finite if a value is NaN or +inf, or if all are -inf."""
    if _on_kernel(values):
        return Moments(*kernel.native.moments(values))
    peak = float(values.max(initial=-np.inf))
    if not math.isfinite(peak):
        return Moments(peak, math.nan, math.nan)
    shifted = np.maximum(values - peak, NEGLIGIBLE)
    weights = np.exp(shifted)
    total = float(weights.sum())
    # np.dot is avoided, because BLAS would start threads and its rounding depends on their number.
    return Moments(peak, math.log(total), math.log(total) - float((weights * shifted).sum()) / total)


def merge_moments(first: Moments, second: Moments) -> Moments:
    """The moments of the union of two sets of values."""
    parts = [part for part in (first, second) if part.peak != -math.inf]
    if len(parts) < 2:
        return parts[0] if parts else first
    if not math.isfinite(first.peak + second.peak):
        return Moments(math.nan, math.nan, math.nan)
    peak = max(first.peak, second.peak)
    log_sums = [part.peak - peak + part.log_sum for part in parts]
    log_sum = math.log(sum(map(math.exp, log_sums)))
    log_shares = [own - log_sum for own in log_sums]
    entropy = sum(math.exp(share) * (part.entropy - share) for part, share in zip(parts, log_shares, strict=True))
    return Moments(peak, log_sum, entropy)


def largest(values: Floats, count: int) -> Ints:
    """The indices of the `count` largest values above -inf, in descending order. Ties go to the lowest index."""
    if count <= _KERNEL_MAX_K and _on_kernel(values):
        found = np.empty(count, np.int32)
        return found[: kernel.native.top_k(values, found)].astype(np.intp)
    floor = -np.inf
    if count <= _COLUMNS // 2 and len(values) >= 4 * _COLUMNS:
        # The k-th largest column maximum is at most the k-th largest value, and far cheaper to find.
        peaks = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        floor = np.partition(peaks, -count)[-count]
    elif count < len(values):
        floor = np.partition(values, -count)[-count]
    head = np.flatnonzero(values >= floor if floor > -np.inf else values > floor)
    return head[np.argsort(-values[head], kind="stable")[:count]]


def resized(logits: Floats, size: int) -> Floats:
    """Truncate logits or pad them with -inf, since models with one vocabulary may pad it to different sizes."""
    if len(logits) >= size:
        return logits[:size]
    return np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)


def _on_kernel(values: Floats) -> bool:
    return kernel.supports("cpu", values.dtype) and values.flags.c_contiguous
