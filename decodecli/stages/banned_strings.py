"""Banned strings, in any tokenization.

A strategy with one hypothesis backtracks to the token where a match began, and removes that token. If that leaves a
step with no token, it searches depth first for a way on. A search with several hypotheses cannot backtrack, so it
removes every token that would complete a match.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import token_texts
from decodecli.decoding.string_index import MatchState
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Method, Options

_LONGEST_TOKEN = 1024  # In characters. No vocabulary has a longer one.
_LAST_CHARACTER = chr(0x10FFFF)


class _Matcher(NamedTuple):
    """The state of the search for banned strings after a branch's last token. Positions count tokens from 0."""

    state: MatchState  # The longest end of the case-folded text that could be the start of a banned string.
    starts: tuple[int, ...] = ()  # For each character of that end, the position of the token in which it began.
    pending_since: int | None = None  # The position of the first token of a character that is still incomplete.
    match: int | None = None  # If the last token completed any matches, the position at which the earliest begins.
    floor: int = 0  # No future backtracking can make the output shorter than this.


@dataclass
class _Index:
    """The banned strings, which every job that has the same list shares."""

    start: MatchState
    completing: dict[tuple[Vocabulary, MatchState], Ints] = field(default_factory=dict)


@dataclass
class _Search:
    """One job's state."""

    index: _Index
    matchers: dict[Branch, _Matcher]  # Every branch's is kept, because backtracking needs those of ancestors.
    # For each branch that was returned to: the tokens that are now removed there, and the text that each led to.
    removed: dict[Branch, dict[int, str]] = field(default_factory=dict)
    stuck: set[Branch] = field(default_factory=set)  # The branches after which those removals leave no token.
    exhaustive: set[Branch] = field(default_factory=set)  # A match that begins after one loses only its last token.
    dead_texts: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)  # These lead nowhere in any tokenization.


class BannedStrings(Method):
    key = "banned_strings"
    order = 26
    replaceable = True
    record_columns: ClassVar = {
        "taken_back": Column("taken back", "banned text that was tried at this step"),
        "taken_back_ids": Column(None),
        "retries": Column(None),
    }

    banned_strings: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Texts that the output never contains, in any letter case or tokenisation."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        if not branch.job.follows_one_path:
            return options.remove(self._completing(branch))
        search = self._search(branch)
        removed = search.removed.get(branch)
        is_given = branch.length < len(branch.job.rules.recorded_terms)
        if is_given:  # A replay uses the removals in the record.
            terms = branch.job.rules.recorded_terms[branch.length]
            removed = dict(zip(terms.get("taken_back_ids", ()), terms.get("taken_back", ()), strict=False))
        if not removed:
            return options
        left = options.remove(list(removed))
        if left.is_empty and not is_given and (branch not in search.exhaustive or self._last_free(branch)):
            search.stuck.add(branch)  # Only `after_token` can backtrack, so the strategy has to choose some token.
            return options
        return left.with_values(left.values, taken_back=list(removed.values()), taken_back_ids=list(removed))

    def after_token(self, child: Branch) -> Branch:
        if not child.job.follows_one_path or (parent := child.parent) is None:
            return child
        search = self._search(child)
        if parent in search.stuck:
            return self._leave_dead_end(parent)
        if search.dead_texts and _text_key(child) in search.dead_texts and _is_free(child):
            return self._take_back(child, child)
        if (start := self._matcher(child).match) is None:
            return child
        free = list(filter(_is_free, child.lineage(child.length - start)))
        if not free:
            return child
        return self._take_back(free[-1] if free[0].parent in search.exhaustive else free[0], child)

    def _leave_dead_end(self, branch: Branch) -> Branch:
        search = self._search(branch)
        search.stuck.remove(branch)
        if branch not in search.exhaustive:
            # A token that began a match may also begin an allowed text, as "New" does when "New York" is banned.
            search.exhaustive.add(branch)
            del search.removed[branch]
            return branch
        search.dead_texts.add(_text_key(branch))
        last = self._last_free(branch)
        assert last is not None
        return self._take_back(last, branch)

    def _last_free(self, branch: Branch) -> Branch | None:
        """The branch's last token that was freely chosen, unless that token may have been streamed already."""
        return next(filter(_is_free, reversed(branch.lineage(branch.length - self.settled(branch).length))), None)

    def _take_back(self, first: Branch, last: Branch) -> Branch:
        """Remove the token of `first` at its step, because it led to `last`. Returns the branch before that step."""
        assert first.parent is not None
        text = "".join(step.decoded.piece for step in last.lineage(last.length - first.parent.length))
        self._search(first).removed.setdefault(first.parent, {})[first.choice.token] = text
        return first.parent

    def settled(self, branch: Branch) -> Branch:
        if not branch.job.follows_one_path:
            return branch
        # Under a constraint, any start may turn out to lead only to banned strings.
        return branch.ancestor(0 if branch.job.rules.is_constrained else self._matcher(branch).floor)

    def notes(self, output: Branch) -> Iterator[str]:
        text = output.text.casefold()
        if self._search(output).index.start.matches_within(text):
            for banned in self.banned_strings:
                if banned.casefold() in text:
                    yield f"the banned string {banned!r:.60} is in text that was given, which no stage can remove"

    def _search(self, branch: Branch) -> _Search:
        if self.key not in branch.job.memo:
            index = _index(tuple(self.banned_strings))
            branch.job.memo[self.key] = _Search(index, {branch.ancestor(0): _Matcher(index.start)})
        search: _Search = branch.job.memo[self.key]
        return search

    def _matcher(self, branch: Branch) -> _Matcher:
        known = self._search(branch).matchers
        uncached = []
        step = branch
        while step not in known and step.parent is not None:
            uncached.append(step)
            step = step.parent
        matcher = known[step]
        for step in reversed(uncached):
            matcher = _advanced(matcher, step)
            pending = step.length if matcher.pending_since is None else matcher.pending_since
            open_since = min((*matcher.starts[:1], pending))
            floor = step.length if open_since == step.length else known[step.ancestor(open_since)].floor
            matcher = known[step] = matcher._replace(floor=floor)
        return matcher

    def _completing(self, branch: Branch) -> Ints:
        """Every token that would complete a match."""
        state = self._matcher(branch).state
        vocabulary = branch.job.rules.vocabulary
        known = self._search(branch).index.completing
        keys = [(vocabulary, suffix) for suffix in state.suffixes()]
        known |= {key: _tokens_completing(*key) for key in keys if key not in known}
        tokens = np.concatenate([known[key] for key in keys])
        detokenizer = branch.decoded.detokenizer
        # The table holds each token's text after a word. In other places the text may differ, so each token is tried.
        if detokenizer.pending:
            tokens = np.union1d(tokens, _partial_tokens(vocabulary))
        if detokenizer.pending or detokenizer.prompt_tail or not detokenizer.context or not detokenizer.skips_special:
            doubtful = (*tokens.tolist(), *(() if detokenizer.skips_special else _special_tokens(vocabulary)))
            found = [one for one in doubtful if state.matches_within(detokenizer.advance(one)[0].casefold())]
            return np.array(found, np.int64)
        return tokens


def _is_free(step: Branch) -> bool:
    return not step.choice.forced and step.length > len(step.job.rules.given)


def _text_key(branch: Branch) -> tuple[str, tuple[int, ...]]:
    return branch.text, branch.decoded.detokenizer.pending


def _advanced(matcher: _Matcher, step: Branch) -> _Matcher:
    """The state after the last token of `step`."""
    new = step.decoded.piece.casefold()
    position = step.length - 1
    began = position if matcher.pending_since is None else matcher.pending_since
    starts = (*matcher.starts, began, *[position] * len(new))[: len(matcher.starts) + len(new)]
    shown = len(starts) - (step.scan.cut if step.scan else 0)  # A stop string removes the rest from the text.
    state = matcher.state
    matches = []
    for end, character in enumerate(new, len(matcher.starts) + 1):
        state = state.after(character)
        if state.matches and end <= shown:
            matches.append(starts[end - state.matches[0]])
    pending_since = None
    if step.decoded.detokenizer.pending:
        pending_since = position if new else began
    return _Matcher(state, starts[len(starts) - state.depth :], pending_since, min(matches, default=None))


@lru_cache(8)
def _index(banned: tuple[str, ...]) -> _Index:
    return _Index(MatchState.start(text.casefold() for text in banned))


def _tokens_completing(vocabulary: Vocabulary, state: MatchState) -> Ints:
    """The tokens that finish a string that `state` has begun. For the first state, those that hold a whole string."""
    texts, ids = _sorted_texts(vocabulary)
    if not state.depth:
        return ids[np.array([state.matches_within(text) for text in texts], np.bool_)]
    runs = [ids[:0]]
    for candidate in state.candidates:
        if rest := state.strings[candidate][state.depth : state.depth + _LONGEST_TOKEN]:
            runs.append(ids[bisect_left(texts, rest) : bisect_left(texts, rest + _LAST_CHARACTER)])
    return np.concatenate(runs)


@lru_cache(2)
def _sorted_texts(vocabulary: Vocabulary) -> tuple[list[str], Ints]:
    """The tokens' case-folded texts in sorted order, and the id of each."""
    texts = [text.casefold() for text in token_texts(vocabulary)]
    ids = sorted(range(len(texts)), key=texts.__getitem__)
    return [texts[token] for token in ids], np.array(ids, np.int64)


@lru_cache(2)
def _partial_tokens(vocabulary: Vocabulary) -> Ints:
    return np.flatnonzero(["\ufffd" in text for text in token_texts(vocabulary)])


@lru_cache(2)
def _special_tokens(vocabulary: Vocabulary) -> list[int]:
    return list(filter(vocabulary.codec.is_special, range(vocabulary.size)))
