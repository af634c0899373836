"""Options whose logits are still on the GPU. They answer from a summary, and copy the whole row only if they must."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from decodecli.decoding.options import ROUNDING, Options, all_ids
from decodecli.models.arrays import Floats, Ints, Moments
from decodecli.models.logits import Logits, SummarisedLogits, Summary

_MARGIN = 1e-4  # A probability that is far larger than the rounding error of a sum over the summary's tokens.


def raw_options(logits: Logits) -> Options:
    if isinstance(logits, SummarisedLogits):
        return LazyOptions(logits.size, logits.summary, lambda: logits.values)
    return Options.of(logits)


class LazyOptions(Options):
    """An operation that is not overridden here uses `values`, which copies the whole row to the host.

    The summary lists some tokens. Its `ceiling` is the largest value of any unlisted token, and `of_others` holds their
    moments. Its `leaders` are the listed tokens above the ceiling, whose ranks are therefore certain.

    The summary is used even if the row is on the host already, so that results never depend on what other jobs did.
    """

    def __new__(cls, *parts: Any, **fields: Any) -> Any:
        # `dataclasses.replace` calls the class with the fields of `Options`, and then gets plain options.
        return Options(**fields) if fields else super().__new__(cls)

    def __init__(self, size: int, summary: Summary, fetch: Callable[[], Floats], /) -> None:
        vars(self).update(ids=all_ids(size), terms={})  # `Options` is frozen.
        self._summary = summary
        self._listed = Options(summary.ids, summary.values)
        self._fetch = fetch

    @cached_property
    def values(self) -> Floats:
        with np.errstate(over="ignore"):  # The fetch applies earlier stages, whose overflow is expected.
            return self._fetch()

    @cached_property
    def moments(self) -> Moments:
        return self._summary.moments or super().moments

    @cached_property
    def kept(self) -> int:
        if self._summary.of_others is None:  # A temperature may have pushed some unlisted tokens to -inf.
            return super().kept
        return self._listed.kept + self._summary.others

    @property
    def is_empty(self) -> bool:
        return not self._listed.kept and not self.kept

    def value(self, token: int) -> float:
        return self._listed.value(token) if self._lists([token]) else super().value(token)

    def rank(self, token: int) -> int:
        is_leader = self._listed.value(token) > self._summary.ceiling
        return self._listed.rank(token) if is_leader else super().rank(token)

    def best(self) -> int:
        return self._listed.best() if len(self._summary.leaders) else super().best()

    def head(self, count: int) -> list[int]:
        return self._listed.head(count) if self._summary.settles(count) else super().head(count)

    def ranked(self, expected: int) -> Iterator[tuple[int, float]]:
        leaders = self._summary.leaders
        yield from zip(self._listed.ids[leaders].tolist(), self._listed.values[leaders].tolist(), strict=True)
        if len(leaders) < self.kept:
            yield from islice(super().ranked(len(leaders) + expected), len(leaders), None)

    def top(self, count: int) -> Options:
        return self._listed.top(count) if self._summary.settles(count) else super().top(count)

    def holding(self, share: float) -> Options:
        leaders = self._listed.keep(self._summary.leaders)
        held = np.exp(leaders.values.astype(np.float64) - self.log_total).sum()
        return leaders if held > share + _MARGIN else super().holding(share)

    def at_least(self, floor: float) -> Options:
        # This comparison is in float32, so that it rounds as the comparison of the values does.
        if len(self._summary.leaders) and np.float32(floor - ROUNDING) > self._summary.ceiling:
            return self._listed.at_least(floor)
        return super().at_least(floor)

    def remove(self, tokens: Sequence[int] | Ints) -> Options:
        if not self._lists(tokens):
            return super().remove(tokens)
        summary = replace(self._summary, values=self._listed.remove(tokens).values)
        return LazyOptions(len(self.ids), summary, lambda: Options.remove(self, tokens).values)

    def normalised(self) -> Options:
        peak, log_sum, _ = self.moments
        of_others = self._summary.of_others
        if of_others is not None:
            of_others = of_others._replace(peak=of_others.peak - peak - log_sum)
        return self._mapped(lambda values: values - peak - log_sum, of_others)

    def divided_by(self, divisor: float) -> Options:
        return self._mapped(lambda values: values / divisor, None) if divisor > 0 else super().divided_by(divisor)

    def _lists(self, tokens: Sequence[int] | Ints) -> bool:
        return len(self._listed.positions(tokens)) == len(tokens)

    def _mapped(self, increasing: Callable[[Floats], Floats], of_others: Moments | None) -> "LazyOptions":
        """Apply an increasing function to every value. It preserves their order, so the summary stays valid."""
        summary = self._summary
        [ceiling] = increasing(np.array([summary.ceiling], np.float32)).tolist()
        mapped = replace(summary, values=increasing(summary.values), ceiling=ceiling, of_others=of_others)
        return LazyOptions(len(self.ids), mapped, lambda: increasing(self.values))
