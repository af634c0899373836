"""Texts that an output never holds. One path goes back to where a match began; a search cannot take its last token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.keys import Column
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.spelling import pieces
from decodecli.decoding.text import Cursor, token_texts
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Vocabulary

# Going back could in theory try every sequence, so an output may do it only so often, and more for each token.
_MOST_RETURNS = 2000
_MORE_FOR_EACH_TOKEN = 50


class _Watch(NamedTuple):
    """The end of a branch's text, for as far back as a match could begin."""

    cursor: Cursor
    tail: str = ""  # In folded case.
    starts: tuple[int, ...] = ()  # For each of its characters, the position of the token in which it began.
    pending_since: int | None = None  # The position of the first token of a character that is not yet whole.
    match: int | None = None  # Where the earliest match that the last token completed begins, as such a position.
    floor: int = 0  # No match, now or after going back, can take the output below this length.


@dataclass
class _Tries:
    count: int = 0
    longest: int = 0
    by_branch: dict[Branch, dict[int, str]] = field(default_factory=dict)  # Removed tokens, and what each led to.


class BannedStrings(Method):
    key = "banned_strings"
    order = 26
    record_columns: ClassVar = {
        "taken_back": Column("taken back", "banned text that was tried at this step"),
        "taken_back_ids": Column(None),
    }

    banned_strings: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Texts that the output never holds, in any letter case or tokenisation."
    )

    @cached_property
    def _folded(self) -> tuple[str, ...]:
        return tuple(text.casefold() for text in self.banned_strings)

    def apply(self, options: Options, branch: Branch) -> Options:
        if not branch.job.follows_one_path:
            return options.remove(self._completing(branch))
        tried = self._tries(branch).by_branch.get(branch)
        for terms in branch.job.rules.recalled[branch.length : branch.length + 1]:
            tried = dict(zip(terms.get("taken_back_ids", ()), terms.get("taken_back", ()), strict=False))
        if not tried:
            return options
        left = options.remove(list(tried))
        return left.with_values(left.values, taken_back=list(tried.values()), taken_back_ids=list(tried))

    def after(self, child: Branch) -> Branch:
        if not child.job.follows_one_path or (start := self._watch(child).match) is None:
            return child
        lineage = child.lineage(child.length - start)
        free = [one for one in lineage if not one.choice.forced and one.length > len(child.job.rules.given)]
        if not free:
            return child
        first = free[0]
        assert first.parent is not None
        tries = self._tries(child)
        tries.count += 1
        tries.longest = max(tries.longest, first.length)
        if tries.count > _MOST_RETURNS + _MORE_FOR_EACH_TOKEN * tries.longest:
            child.job.fail(first.parent, f"{self.key} sent it back {tries.count:,} times; ban less")
        tried = tries.by_branch.setdefault(first.parent, {})
        tried[first.choice.token] = self._text_between(first.parent, child)
        return first.parent

    def settled(self, branch: Branch) -> Branch:
        return branch.ancestor(self._watch(branch).floor) if branch.job.follows_one_path else branch

    def notes(self, output: Branch) -> Iterator[str]:
        text = "".join(pieces(output)).casefold()
        for banned in self.banned_strings:
            if banned.casefold() in text:
                yield f"the banned string {banned!r:.60} is in text that was given, which no stage can remove"

    def _tries(self, branch: Branch) -> _Tries:
        tries: _Tries = branch.job.memo.setdefault("tries", _Tries())
        return tries

    def _watch(self, branch: Branch) -> _Watch:
        """Every branch's is kept, since going back needs those of ancestors. Each is small."""
        known: dict[Branch, _Watch] = branch.job.memo.setdefault(self.key, {})
        unread = []
        step = branch
        while step not in known and step.parent is not None:
            unread.append(step)
            step = step.parent
        watch = known.setdefault(step, _Watch(branch.job.rules.cursor))
        for step in reversed(unread):
            watch = self._advanced(watch, step.choice.token, step.length - 1, step.scan.overshoot if step.scan else 0)
            open_since = min((*watch.starts[:1], step.length if watch.pending_since is None else watch.pending_since))
            floor = step.length if open_since == step.length else known[step.ancestor(open_since)].floor
            watch = known[step] = watch._replace(floor=floor)
        return watch

    def _advanced(self, watch: _Watch, token: int, position: int, cut: int = 0) -> _Watch:
        """A stop may have `cut` some characters from the end, which then are not in the text."""
        piece, cursor = watch.cursor.advance(token)
        new = piece.casefold()
        began = position if watch.pending_since is None else watch.pending_since
        text = watch.tail + new
        starts = (*watch.starts, began, *[position] * len(new))[: len(text)]
        shown = text[: max(len(text) - cut, 0)]
        found = (shown.find(banned, max(len(watch.tail) - len(banned) + 1, 0)) for banned in self._folded)
        match = min((starts[at] for at in found if at >= 0), default=None)
        is_open = (any(banned.startswith(text[at:]) for banned in self._folded) for at in range(len(text)))
        keep = next((at for at, could_match in enumerate(is_open) if could_match), len(text))
        pending_since = None
        if cursor.pending:
            pending_since = position if new else began
        return _Watch(cursor, text[keep:], starts[keep:], pending_since, match)

    def _completing(self, branch: Branch) -> Ints:
        """Every token that would complete a match."""
        watch = self._watch(branch)
        vocabulary = branch.job.rules.vocabulary
        tokens = _completing_tokens(vocabulary, self._folded, watch.tail)
        cursor = watch.cursor
        # The table is of tokens after a word. Elsewhere a token may read otherwise, so each is tried.
        if cursor.pending:
            tokens = np.union1d(tokens, _partial_tokens(vocabulary))
        if cursor.pending or cursor.owed or not cursor.context or not cursor.skips_special:
            doubtful = (*tokens.tolist(), *(() if cursor.skips_special else _special_tokens(vocabulary)))
            return np.array([one for one in doubtful if self._advanced(watch, one, 0).match is not None], np.int64)
        return tokens

    def _text_between(self, start: Branch, end: Branch) -> str:
        cursor = self._watch(start).cursor
        text = ""
        for token in end.tokens(end.length - start.length):
            piece, cursor = cursor.advance(token)
            text += piece
        return text


@lru_cache(256)
def _completing_tokens(vocabulary: Vocabulary, banned: tuple[str, ...], tail: str) -> Ints:
    texts = _folded_texts(vocabulary)
    if not tail:
        return np.flatnonzero([any(one in text for one in banned) for text in texts])
    rests = tuple(one[at:] for one in banned for at in range(1, len(one)) if tail.endswith(one[:at]))
    continuing = np.flatnonzero([text.startswith(rests) for text in texts])
    return np.union1d(continuing, _completing_tokens(vocabulary, banned, ""))


@lru_cache(2)
def _folded_texts(vocabulary: Vocabulary) -> list[str]:
    return [text.casefold() for text in token_texts(vocabulary)]


@lru_cache(2)
def _partial_tokens(vocabulary: Vocabulary) -> Ints:
    return np.flatnonzero(["\ufffd" in text for text in token_texts(vocabulary)])


@lru_cache(2)
def _special_tokens(vocabulary: Vocabulary) -> list[int]:
    return list(filter(vocabulary.codec.is_special, range(vocabulary.size)))
