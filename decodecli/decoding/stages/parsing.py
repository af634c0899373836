"""Which tokens a grammar allows next. llguidance does the parsing."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.spelling import settled_text
from decodecli.decoding.stages.grammar_tokens import (
    byte_matcher,
    can_tokenise,
    cannot_spell,
    library,
    token_bytes,
    tokenizer_for,
)
from decodecli.decoding.stages.token_healing import owed, spelling
from decodecli.decoding.text import label, token_texts
from decodecli.models.arrays import Mask
from decodecli.models.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4  # bytes


@dataclass
class _Parser:
    """A line of branches shares one, each moving it on by its token. A fork copies it."""

    matcher: Any
    consumed: int = 0


class _Place(NamedTuple):
    """How far a branch is through the grammar."""

    parser: _Parser
    consumed: int = 0
    started: bool = False
    valid: bool = True  # A prefix or a scored text may leave the grammar.

    def own_parser(self) -> _Parser:
        if self.parser.consumed == self.consumed:
            return self.parser
        matcher = self.parser.matcher.deep_copy()
        matcher.rollback(self.parser.consumed - self.consumed)
        return _Parser(matcher, self.consumed)


def allowed(grammar: str, branch: Branch) -> Mask:
    vocabulary = branch.job.rules.vocabulary
    place = _place(grammar, branch)
    if not place.valid:
        return np.zeros(vocabulary.size, np.bool_)
    matcher = place.own_parser().matcher
    mask = _next_tokens(matcher, vocabulary)
    if not place.started and (unshown := _unshown(branch)):
        mask[list(_respelled(vocabulary, unshown))] = _can_start(grammar, vocabulary, unshown)
    if matcher.is_error() or not mask.any():
        branch.job.fail(branch, _why_stuck(grammar, branch, matcher.get_error()))
    return mask


def _next_tokens(matcher: Any, vocabulary: Vocabulary) -> Mask:
    dictated = matcher.compute_ff_bytes()
    if not dictated or can_tokenise(vocabulary, dictated):
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    # llguidance would tokenise the dictated bytes, and then allow tokens that skip those which were dropped.
    mask = np.zeros(vocabulary.size, np.bool_)
    for token, piece in enumerate(token_bytes(vocabulary)):
        if piece[:1] == dictated[:1]:
            mask[token] = matcher.validate_tokens([token]) == 1
    return mask


def _why_stuck(grammar: str, branch: Branch, error: str) -> str:
    """Reading the same text byte by byte tells a gap in the tokenizer from one in the grammar."""
    if error and not error.startswith("NoExtension"):
        return f"the constraint's parser gave up ({gist(error)}); simplify the constraint"
    matcher = byte_matcher(grammar)
    matcher.consume_tokens(list(settled_text(branch).encode()))
    if character := _next_character(matcher):
        return f"{cannot_spell(character)}, or anything else that the constraint allows here; choose another model"
    return "the constraint allows nothing after this text, not even an end; mend that part of it"


def _next_character(matcher: Any) -> str | None:
    """One that a matcher of bytes allows next."""
    taken = bytearray()
    for _ in range(_LONGEST_CHARACTER):
        choices = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256])
        if matcher.is_error() or not len(choices):
            return None
        taken.append(choices[0])
        matcher.consume_token(taken[-1])
        if character := taken.decode(errors="ignore"):
            return character
    return None


def accepts(grammar: str, branch: Branch) -> bool:
    if branch.scan and branch.scan.overshoot:
        return False
    place = _place(grammar, branch)
    return place.valid and bool(place.own_parser().matcher.is_accepting())


def _place(grammar: str, branch: Branch) -> _Place:
    return branch.fold(grammar, partial(_first_place, grammar, branch.job.rules.vocabulary), _next_place)


def _first_place(grammar: str, vocabulary: Vocabulary) -> _Place:
    return _Place(_Parser(library().LLMatcher(tokenizer_for(vocabulary), grammar, log_level=0)))


def _next_place(place: _Place, branch: Branch) -> _Place:
    vocabulary = branch.job.rules.vocabulary
    token = branch.choice.token
    is_frame = branch.choice.forced and vocabulary.codec.is_special(token)
    if not place.valid or is_frame or token in vocabulary.eos_ids:
        return place
    tokens = [token]
    if not place.started and branch.parent and (unshown := _unshown(branch.parent)):
        tokens = _respelled(vocabulary, unshown).get(token, tokens)
    parser = place.own_parser()
    taken = parser.matcher.try_consume_tokens(tokens)
    parser.consumed += taken
    return _Place(parser, parser.consumed, started=not owed(branch, "prompt"), valid=taken == len(tokens))


def _unshown(branch: Branch) -> str:
    """What the first tokens spell before the text starts: a healed prompt's end, or SentencePiece's space."""
    rules = branch.job.rules
    codec = rules.vocabulary.codec
    drops_a_space = not rules.cursor.context and label(codec, codec.encode("a")[0]).startswith(" ")
    return owed(branch, "prompt") or (" " if drops_a_space else "")


@lru_cache(8)
def _respelled(vocabulary: Vocabulary, unshown: str) -> dict[int, list[int]]:
    """For each token that spells some or all of that, the rest of it."""
    tokenizer = tokenizer_for(vocabulary)
    never = [vocabulary.eos_ids[0]] * 2  # No grammar takes this.
    respelled = {}
    for token in spelling(vocabulary, unshown).tolist():
        rest = token_texts(vocabulary)[token][len(unshown) :]
        ids = list(tokenizer.greedy_tokenize(rest))
        respelled[token] = ids if tokenizer.decode_str(ids) == rest else never
    return respelled


@lru_cache(16)
def _can_start(grammar: str, vocabulary: Vocabulary, unshown: str) -> list[bool]:
    matcher = library().LLMatcher(tokenizer_for(vocabulary), grammar, log_level=0)
    return [not ids or matcher.validate_tokens(ids) == len(ids) for ids in _respelled(vocabulary, unshown).values()]


def gist(message: str) -> str:
    """llguidance follows its message with the parser's state, lists of tokens, and the grammar with carets."""
    message = re.split(r"<state>|<grammar>|; following special tokens|⟦", message)[0]
    lines = (line.strip() for line in message.splitlines() if not re.fullmatch(r"\s*(\d*\s*\|.*|[\s^]*)", line))
    return " ".join(lines)[:300]
