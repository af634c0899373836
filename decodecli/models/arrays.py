"""Array types, and the reductions that every step needs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodecli.models import kernel

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

_FEW = 64  # The kernel sorts by insertion, which suits only so many.
_COLUMNS = 512
NEGLIGIBLE = -80.0  # Below this, exp() adds nothing to a sum and would be a slow subnormal.


class Moments(NamedTuple):
    """softmax(values) = exp(values - peak - log_sum). Kept apart, since a huge peak would swallow the sum."""

    peak: float
    log_sum: float
    entropy: float


def moments(values: Floats) -> Moments:
    """The peak is not finite if a value is NaN or +inf, or if all are -inf."""
    if _suits_kernel(values):
        return Moments(*kernel.native.moments(values))
    peak = float(values.max(initial=-np.inf))
    if not math.isfinite(peak):
        return Moments(peak, math.nan, math.nan)
    shifted = np.maximum(values - peak, NEGLIGIBLE)
    weights = np.exp(shifted)
    total = float(weights.sum())
    # Not np.dot: BLAS would start threads, and its rounding depends on their number.
    return Moments(peak, math.log(total), math.log(total) - float((weights * shifted).sum()) / total)


def joined(first: Moments, second: Moments) -> Moments:
    """Of two sets of values taken as one."""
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
    """Positions of the `count` largest values above -inf: best first, ties to the lowest position."""
    if count <= _FEW and _suits_kernel(values):
        found = np.empty(count, np.int32)
        return found[: kernel.native.leaders(values, found)].astype(np.intp)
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
    """Models with one vocabulary may pad their logits to different sizes. What is added has no probability."""
    if len(logits) >= size:
        return logits[:size]
    return np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)


def _suits_kernel(values: Floats) -> bool:
    return bool(kernel.native) and values.dtype == np.float32 and values.flags.c_contiguous
