"""Banned strings, in any tokenization.

A strategy with one hypothesis backtracks to the token where a match began, and removes that token. If that leaves a
step with no token, it searches depth first for a way on. A search with several hypotheses cannot backtrack, so it
removes every token that would complete a match.

A thinking tag is not part of the thought or of the answer, so no match lies in it or across it. A list that spells
out a whole tag means to ban it, and that tag is then ordinary text.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Decoded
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
    doubtful: int | None = None  # Likewise for matches in what may become a thinking tag. They count if it does not.
    floor: int = 0  # No future backtracking can make the output shorter than this.


@dataclass
class _Index:
    """The banned strings, which every job that has the same list shares."""

    start: MatchState
    completing: dict[tuple[Vocabulary, MatchState], Ints] = field(default_factory=dict)

    def holds(self, text: str) -> bool:
        return any(text.casefold() in banned for banned in self.start.strings)


@dataclass
class _Search:
    """One job's state."""

    index: _Index
    tags: tuple[str, ...]  # The thinking tags that no banned string holds.
    matchers: dict[Branch, _Matcher]  # Every branch's is kept, because backtracking needs those of ancestors.
    # For each branch that was returned to: the tokens that are now removed there, and the text that each led to.
    removed: dict[Branch, dict[int, str]] = field(default_factory=dict)
    stuck: set[Branch] = field(default_factory=set)  # The branches after which those removals leave no token.
    # The branches that were stuck once, and are searched again depth first. If a match begins right after one of
    # them, the token that completed the match is removed, instead of the token that began it.
    exhaustive: set[Branch] = field(default_factory=set)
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
            return self._without_matches(options, branch)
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
        search = self._search(output)
        text = output.text.casefold()
        if output.thought.is_open and output.thought.tags[1] not in search.tags and output.finish_reason == "length":
            yield "a banned string holds the closing tag, which may have kept the model from ending its thought"
        has_match = (self._matcher(step).match is not None for step in output.lineage())
        if search.index.start.matches_within(text) and any(has_match):
            for banned in self.banned_strings:
                if banned.casefold() in text:
                    yield f"the banned string {banned!r:.60} is in text that was given, which no stage can remove"

    def _search(self, branch: Branch) -> _Search:
        if self.key not in branch.job.memo:
            index = _index(tuple(self.banned_strings))
            tags = tuple(tag for tag in branch.job.rules.first_scan.tags if not index.holds(tag))
            branch.job.memo[self.key] = _Search(index, tags, {branch.ancestor(0): _Matcher(index.start)})
        search: _Search = branch.job.memo[self.key]
        return search

    def _matcher(self, branch: Branch) -> _Matcher:
        search = self._search(branch)
        known = search.matchers
        uncached = []
        step = branch
        while step not in known and step.parent is not None:
            uncached.append(step)
            step = step.parent
        matcher = known[step]
        for step in reversed(uncached):
            assert step.parent is not None
            matcher = _advanced(search, matcher, step.parent, step.decoded, step.scan.cut if step.scan else 0)
            undecided = (*matcher.starts[:1], matcher.pending_since, matcher.doubtful, step.length)
            open_since = min(position for position in undecided if position is not None)
            floor = step.length if open_since == step.length else known[step.ancestor(open_since)].floor
            matcher = known[step] = matcher._replace(floor=floor)
        return matcher

    def _without_matches(self, options: Options, branch: Branch) -> Options:
        """Remove the tokens that would complete a match, unless the match is in a thinking tag."""
        search = self._search(branch)
        matcher = self._matcher(branch)
        in_tags = _tag_tokens(branch.job.rules.vocabulary, search.tags, branch.thought.held)
        if matcher.doubtful is not None:  # The match is in the text already, so only the rest of the tag may follow.
            return options.keep(np.isin(options.ids, self._harmless(branch, in_tags)))
        tokens = self._completing(branch)
        spared = self._harmless(branch, in_tags[np.isin(in_tags, tokens)])
        return options.remove(np.setdiff1d(tokens, spared) if spared else tokens)

    def _harmless(self, branch: Branch, tokens: Ints) -> list[int]:
        """Those of the tokens that add text after the branch, and complete no match that counts."""
        found = []
        for token in tokens.tolist():
            piece, detokenizer = branch.decoded.detokenizer.advance(token)
            spans, thought = branch.thought.advance(piece)
            decoded = Decoded(piece, detokenizer, thought, spans)
            if piece and _advanced(self._search(branch), self._matcher(branch), branch, decoded, 0).match is None:
                found.append(token)
        return found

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


def _advanced(search: _Search, matcher: _Matcher, parent: Branch, decoded: Decoded, cut: int) -> _Matcher:
    """The state after one more token. A stop string removes the last `cut` characters from the text."""
    piece, detokenizer, thought, spans = decoded
    before = parent.thought
    position = parent.length
    # Text that was held back as the possible start of a tag has turned out to be ordinary, if a span now has it.
    confirmed, doubtful = (matcher.doubtful, None) if spans[0].text else (None, matcher.doubtful)
    if len(spans) > 1 and before.tags[before.is_open or spans[0].closes_again] in search.tags:
        lead = piece[: max(len(spans[0].text) - len(before.held), 0)]
        confirmed = _earliest(confirmed, _read(matcher, lead, position, cut - len(piece) + len(lead), 0).match)
        matcher, doubtful = _Matcher(search.index.start), None
        piece = spans[-1].text + thought.held if piece else ""
    # Outside a thought, a tag is expected only before the answer, and one character is too little to suggest it.
    expects_a_tag = thought.is_open or (not thought.in_answer and len(thought.held) > 1)
    held = len(thought.held) if expects_a_tag and any(tag.startswith(thought.held) for tag in search.tags) else 0
    after = _read(matcher, piece, position, cut, held)
    pending_since = None
    if detokenizer.pending:
        pending_since = position if piece or matcher.pending_since is None else matcher.pending_since
    return _Matcher(
        after.state, after.starts, pending_since, _earliest(confirmed, after.match), _earliest(doubtful, after.doubtful)
    )


def _read(matcher: _Matcher, text: str, position: int, cut: int, held: int) -> _Matcher:
    """Search the text of the token at `position`. A match that ends in the last `held` characters is doubtful."""
    new = text.casefold()
    began = position if matcher.pending_since is None else matcher.pending_since
    starts = (*matcher.starts, began, *[position] * len(new))[: len(matcher.starts) + len(new)]
    state = matcher.state
    matches: list[int] = []
    doubtful: list[int] = []
    for end, character in enumerate(new, len(matcher.starts) + 1):
        state = state.after(character)
        if state.matches and end <= len(starts) - cut:
            (matches if end <= len(starts) - held else doubtful).append(starts[end - state.matches[0]])
    return _Matcher(state, starts[len(starts) - state.depth :], None, _earliest(*matches), _earliest(*doubtful))


def _earliest(*positions: int | None) -> int | None:
    return min((position for position in positions if position is not None), default=None)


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


@lru_cache(64)
def _tag_tokens(vocabulary: Vocabulary, tags: tuple[str, ...], held: str) -> Ints:
    """The tokens that begin, continue or complete a tag, if they follow the text `held`."""
    starts = [rf"{re.escape(tag[:length])}\Z" for tag in tags for length in range(1, len(tag))]
    pattern = re.compile("|".join([*map(re.escape, tags), *starts]) or "(?!)")
    return np.flatnonzero([bool(pattern.search(held + text)) for text in token_texts(vocabulary)])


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
