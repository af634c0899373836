"""Which tokens a grammar allows next. llguidance does the parsing."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.text import label
from decodecli.errors import needs_extra
from decodecli.models.arrays import Mask
from decodecli.models.vocabulary import Vocabulary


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
    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    if matcher.is_error():
        branch.job.fail(branch, f"the constraint's parser gave up: {gist(matcher.get_error())}")
    if not place.started and (respelled := _respelled_when_first(branch)):
        mask[list(respelled)] = _can_start(grammar, vocabulary)
    return mask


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
    tokens = [token] if place.started else _respelled_when_first(branch).get(token, [token])
    parser = place.own_parser()
    taken = parser.matcher.try_consume_tokens(tokens)
    parser.consumed += taken
    return _Place(parser, parser.consumed, started=True, valid=taken == len(tokens))


def _respelled_when_first(branch: Branch) -> dict[int, list[int]]:
    rules = branch.job.rules
    return {} if rules.cursor.context else _without_space(rules.vocabulary)


@lru_cache(2)
def _without_space(vocabulary: Vocabulary) -> dict[int, list[int]]:
    """SentencePiece drops the space before a text's first word. For each token that has one, the rest of it."""
    codec, tokenizer = vocabulary.codec, tokenizer_for(vocabulary)
    if not label(codec, codec.encode("a")[0]).startswith(" "):
        return {}
    labels = ((token, label(codec, token)) for token in range(vocabulary.size))
    spaced = ((token, text[1:]) for token, text in labels if text.startswith(" "))
    respelled = {token: (rest, list(tokenizer.greedy_tokenize(rest))) for token, rest in spaced}
    # What cannot be spelled without its space stands for a token that no grammar takes.
    never = [vocabulary.eos_ids[0]] * 2
    return {token: ids if tokenizer.decode_str(ids) == rest else never for token, (rest, ids) in respelled.items()}


@lru_cache(16)
def _can_start(grammar: str, vocabulary: Vocabulary) -> list[bool]:
    matcher = library().LLMatcher(tokenizer_for(vocabulary), grammar, log_level=0)
    return [not ids or matcher.validate_tokens(ids) == len(ids) for ids in _without_space(vocabulary).values()]


def library() -> Any:
    return needs_extra("llguidance", "grammar")


@lru_cache(2)
def tokenizer_for(vocabulary: Vocabulary) -> Any:
    llguidance, eos = library(), list(vocabulary.eos_ids)
    try:
        return llguidance.LLTokenizer(vocabulary.codec.serialised() or "{}", n_vocab=vocabulary.size, eos_token=eos)
    except ValueError:  # it reads byte-level tokenizers only; for the rest, each token's text will do
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Spellings(vocabulary)), eos_token=eos)


class _Spellings:
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        codec, ids = vocabulary.codec, range(vocabulary.size)
        self.eos_token_id = vocabulary.eos_ids[0]
        self.special_token_ids = [*filter(codec.is_special, ids), *vocabulary.unknown_ids]
        self.tokens = [label(codec, token).encode() for token in ids]
        self._ids = {text: token for token, text in enumerate(self.tokens) if not codec.is_special(token)}

    def __call__(self, text: bytes) -> list[int]:
        """Longest match first. The tokenizer's own rules would add a space before the text."""
        ids = []
        while size := next((size for size in range(min(len(text), 64), 0, -1) if text[:size] in self._ids), 0):
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids


def gist(message: str) -> str:
    """llguidance quotes the grammar under its message, with a line of carets."""
    lines = (line.strip() for line in message.splitlines() if not re.fullmatch(r"\s*(\d*\s*\|.*|[\s^]*)", line))
    return " ".join(lines)[:300]
