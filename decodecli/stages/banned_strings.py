"""Banned strings, in any tokenization.

A strategy with one hypothesis backtracks to the token where a match began, and removes that token. A search with
several hypotheses cannot backtrack, so it removes every token that would complete a match.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import Detokenizer, token_texts
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Method, Options

# Backtracking could try every possible sequence, so each output has a limit, which grows with its length.
_MAX_BACKTRACKS = 2000
_MORE_FOR_EACH_TOKEN = 50


class _Matcher(NamedTuple):
    """The state of the search for banned strings after a branch's last token. Positions count tokens from 0."""

    detokenizer: Detokenizer
    tail: str = ""  # The longest end of the case-folded text that could be the start of a banned string.
    starts: tuple[int, ...] = ()  # For each character of the tail, the position of the token in which it began.
    pending_since: int | None = None  # The position of the first token of a character that is still incomplete.
    match: int | None = None  # If the last token completed any matches, the position at which the earliest begins.
    floor: int = 0  # No future backtracking can make the output shorter than this.


@dataclass
class _Backtracks:
    count: int = 0
    longest: int = 0
    # For each branch that was returned to: the tokens that are now removed there, and the text that each led to.
    by_branch: dict[Branch, dict[int, str]] = field(default_factory=dict)


class BannedStrings(Method):
    key = "banned_strings"
    order = 26
    replaceable = True
    record_columns: ClassVar = {
        "taken_back": Column("taken back", "banned text that was tried at this step"),
        "taken_back_ids": Column(None),
    }

    banned_strings: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Texts that the output never contains, in any letter case or tokenisation."
    )

    @cached_property
    def _folded(self) -> tuple[str, ...]:
        return tuple(text.casefold() for text in self.banned_strings)

    def apply(self, options: Options, branch: Branch) -> Options:
        if not branch.job.follows_one_path:
            return options.remove(self._completing(branch))
        tried = self._backtracks(branch).by_branch.get(branch)
        if branch.length < len(branch.job.rules.recorded_terms):  # A replay uses the removals in the record.
            terms = branch.job.rules.recorded_terms[branch.length]
            tried = dict(zip(terms.get("taken_back_ids", ()), terms.get("taken_back", ()), strict=False))
        if not tried:
            return options
        left = options.remove(list(tried))
        return left.with_values(left.values, taken_back=list(tried.values()), taken_back_ids=list(tried))

    def after_token(self, child: Branch) -> Branch:
        if not child.job.follows_one_path or (start := self._matcher(child).match) is None:
            return child
        lineage = child.lineage(child.length - start)
        free = [one for one in lineage if not one.choice.forced and one.length > len(child.job.rules.given)]
        if not free:
            return child
        first = free[0]
        assert first.parent is not None
        backtracks = self._backtracks(child)
        backtracks.count += 1
        backtracks.longest = max(backtracks.longest, first.length)
        if backtracks.count > _MAX_BACKTRACKS + _MORE_FOR_EACH_TOKEN * backtracks.longest:
            child.job.fail(first.parent, f"{self.key} backtracked {backtracks.count:,} times", "ban less", key=self.key)
        tried = backtracks.by_branch.setdefault(first.parent, {})
        tried[first.choice.token] = self._text_between(first.parent, child)
        return first.parent

    def settled(self, branch: Branch) -> Branch:
        return branch.ancestor(self._matcher(branch).floor) if branch.job.follows_one_path else branch

    def notes(self, output: Branch) -> Iterator[str]:
        text = output.text.casefold()
        for banned in self.banned_strings:
            if banned.casefold() in text:
                yield f"the banned string {banned!r:.60} is in text that was given, which no stage can remove"

    def _backtracks(self, branch: Branch) -> _Backtracks:
        backtracks: _Backtracks = branch.job.memo.setdefault("backtracks", _Backtracks())
        return backtracks

    def _matcher(self, branch: Branch) -> _Matcher:
        """The state after `branch`. Every branch's state is cached, because backtracking needs those of ancestors."""
        known: dict[Branch, _Matcher] = branch.job.memo.setdefault(self.key, {})
        uncached = []
        step = branch
        while step not in known and step.parent is not None:
            uncached.append(step)
            step = step.parent
        matcher = known.setdefault(step, _Matcher(branch.job.rules.detokenizer))
        for step in reversed(uncached):
            matcher = self._advanced(matcher, step.choice.token, step.length - 1, step.scan.cut if step.scan else 0)
            open_since = min(
                (*matcher.starts[:1], step.length if matcher.pending_since is None else matcher.pending_since)
            )
            floor = step.length if open_since == step.length else known[step.ancestor(open_since)].floor
            matcher = known[step] = matcher._replace(floor=floor)
        return matcher

    def _advanced(self, matcher: _Matcher, token: int, position: int, cut: int = 0) -> _Matcher:
        """The state after one more token. `cut` is how many characters a stop string removes from the end."""
        piece, detokenizer = matcher.detokenizer.advance(token)
        new = piece.casefold()
        began = position if matcher.pending_since is None else matcher.pending_since
        text = matcher.tail + new
        starts = (*matcher.starts, began, *[position] * len(new))[: len(text)]
        shown = text[: max(len(text) - cut, 0)]
        found = (shown.find(banned, max(len(matcher.tail) - len(banned) + 1, 0)) for banned in self._folded)
        match = min((starts[at] for at in found if at >= 0), default=None)
        is_open = (any(banned.startswith(text[at:]) for banned in self._folded) for at in range(len(text)))
        keep = next((at for at, could_match in enumerate(is_open) if could_match), len(text))
        pending_since = None
        if detokenizer.pending:
            pending_since = position if new else began
        return _Matcher(detokenizer, text[keep:], starts[keep:], pending_since, match)

    def _completing(self, branch: Branch) -> Ints:
        """Every token that would complete a match."""
        matcher = self._matcher(branch)
        vocabulary = branch.job.rules.vocabulary
        tokens = _completing_tokens(vocabulary, self._folded, matcher.tail)
        detokenizer = matcher.detokenizer
        # The table holds each token's text after a word. In other places the text may differ, so each token is tried.
        if detokenizer.pending:
            tokens = np.union1d(tokens, _partial_tokens(vocabulary))
        if detokenizer.pending or detokenizer.prompt_tail or not detokenizer.context or not detokenizer.skips_special:
            doubtful = (*tokens.tolist(), *(() if detokenizer.skips_special else _special_tokens(vocabulary)))
            return np.array([one for one in doubtful if self._advanced(matcher, one, 0).match is not None], np.int64)
        return tokens

    def _text_between(self, start: Branch, end: Branch) -> str:
        detokenizer = self._matcher(start).detokenizer
        text = ""
        for token in end.tokens(end.length - start.length):
            piece, detokenizer = detokenizer.advance(token)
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
