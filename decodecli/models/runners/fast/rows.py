"""Feeds as flat lists of rows, a step's worth at a time. Nothing is padded: a prompt is one row for each token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.slots import Path, Source

# Reading only this many tokens at once bounds the memory of activations, and lets Ctrl-C in.
_MOST_TOKENS = 384
_NO_ROWS = np.zeros(0, np.int64)


class Sight(NamedTuple):
    """The slots that each row attends to."""

    paths: Path  # One after another.
    spans: NDArray[np.int32]  # [rows, 2]: where each row's part of `paths` starts and ends.

    @property
    def lengths(self) -> Ints:
        return self.spans[:, 1] - self.spans[:, 0]

    def part(self, rows: slice) -> "Sight":
        spans = self.spans[rows]
        return Sight(self.paths[spans[0, 0] : spans[-1, 1]], spans - spans[0, 0])


class Rows(NamedTuple):
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    sight: Sight
    scored: Ints = _NO_ROWS  # The rows whose logits are wanted.
    inspected: Ints = _NO_ROWS  # The rows whose hidden states are wanted.
    source: Sight | None = None  # What they cross-attend to.

    @property
    def own(self) -> Path:
        """The slot that each row fills."""
        return self.sight.paths.take(self.sight.spans[:, 0] + self.positions)


def decoder_steps(
    feeds: Sequence[ForwardInput], paths: Sequence[Path], sources: Sequence[Source | None]
) -> Iterator[Rows]:
    spans: list[tuple[int, int]] = []
    scored: list[int] = []
    inspected: list[int] = []
    start = 0
    for feed, path in zip(feeds, paths, strict=True):
        end = start + len(path)
        spans += [(start, own + 1) for own in range(end - len(feed.tokens), end)]
        scored += [len(spans) + offset for offset in feed.logits_at]
        if feed.layers:
            inspected += range(len(spans) - len(feed.tokens), len(spans))
        start = end
    tokens = np.array([token for feed in feeds for token in feed.tokens])
    sight = Sight(np.concatenate(paths), np.array(spans, np.int32))
    by_row = [source for feed, source in zip(feeds, sources, strict=True) if source for _ in feed.tokens]

    for first in range(0, len(tokens), _MOST_TOKENS):
        rows = slice(first, first + _MOST_TOKENS)
        part = sight.part(rows)
        source = _sight_of(by_row[rows]) if by_row else None
        yield Rows(tokens[rows], part.lengths - 1, part, _within(scored, rows), _within(inspected, rows), source)


def encoder_steps(sources: Sequence[Source]) -> Iterator[Rows]:
    """A source's tokens all see each other, so it is never split."""
    together: list[Source] = []
    for source in sources:
        if together and sum(len(one.tokens) for one in (*together, source)) > _MOST_TOKENS:
            yield _whole(together)
            together = []
        together.append(source)
    if together:
        yield _whole(together)


def _whole(sources: Sequence[Source]) -> Rows:
    tokens = np.concatenate([source.tokens for source in sources])
    positions = np.concatenate([np.arange(len(source.tokens)) for source in sources])
    return Rows(tokens, positions, _sight_of([source for source in sources for _ in source.tokens]))


def _sight_of(by_row: Sequence[Source]) -> Sight:
    """Each row sees the whole of its source. Neighbours with the same source share its span."""
    paths: list[Path] = []
    spans = []
    end = 0
    for source in by_row:
        if not paths or paths[-1] is not source.path:
            paths.append(source.path)
            end += len(source.path)
        spans.append((end - len(source.path), end))
    return Sight(np.concatenate(paths), np.array(spans, np.int32))


def _within(rows: Sequence[int], part: slice) -> Ints:
    """Those of the ascending `rows` that lie in `part`, counted from its start."""
    inside = rows[bisect_left(rows, part.start) : bisect_left(rows, part.stop)]
    return np.array([row - part.start for row in inside], np.int64)
