"""Which tokens a grammar allows next. llguidance does the parsing."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import label, token_texts, tokens_spelling
from decodecli.decoding.grammar.tokens import (
    byte_matcher,
    can_tokenise,
    cannot_spell,
    new_matcher,
    token_bytes,
    tokenizer_for,
)
from decodecli.decoding.thinking import allowed_in_thought, tokens_opening_a_thought
from decodecli.models.arrays import Mask
from decodecli.models.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4  # In bytes of UTF-8.


@dataclass
class _Parser:
    """A mutable llguidance matcher. A branch advances its parent's parser, unless a sibling did so first."""

    matcher: Any
    consumed: int = 0  # The number of tokens that the matcher has consumed.


class _ParseState(NamedTuple):
    """A branch's position in the grammar."""

    parser: _Parser
    consumed: int = 0
    started: bool = False  # Whether the output's visible text has begun.
    valid: bool = True  # False once a prefix or a scored text has broken the grammar.

    def own_parser(self) -> _Parser:
        """A parser at this position. If the shared one has moved on, a copy of it is rolled back."""
        if self.parser.consumed == self.consumed:
            return self.parser
        matcher = self.parser.matcher.deep_copy()
        matcher.rollback(self.parser.consumed - self.consumed)
        return _Parser(matcher, self.consumed)


def allowed(grammar: str, branch: Branch) -> Mask:
    vocabulary = branch.job.rules.vocabulary
    thought = branch.thought
    if thought.is_open:
        return allowed_in_thought(vocabulary, thought)
    mask = _allowed_in_answer(grammar, branch)
    mask[tokens_opening_a_thought(vocabulary, thought)] = True
    return mask


def _allowed_in_answer(grammar: str, branch: Branch) -> Mask:
    vocabulary = branch.job.rules.vocabulary
    state = _parse_state(grammar, branch)
    if not state.valid:
        if error := state.parser.matcher.get_error():  # The parser reached one of its limits.
            branch.job.fail(branch, *_why_stuck(grammar, branch, error))
        return np.zeros(vocabulary.size, np.bool_)
    matcher = state.own_parser().matcher
    mask = _next_tokens(matcher, vocabulary)
    if not state.started and (hidden := _hidden_start(branch)):
        mask[list(_remainders(vocabulary, hidden))] = _can_start(grammar, vocabulary, hidden)
    if matcher.is_error() or not mask.any():
        branch.job.fail(branch, *_why_stuck(grammar, branch, matcher.get_error()))
    return mask


def _next_tokens(matcher: Any, vocabulary: Vocabulary) -> Mask:
    forced = matcher.compute_ff_bytes()
    if not forced or can_tokenise(vocabulary, forced):
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    # The tokenizer drops some of the bytes that the grammar forces, so llguidance would allow tokens that skip them.
    mask = np.zeros(vocabulary.size, np.bool_)
    for token, piece in enumerate(token_bytes(vocabulary)):
        if piece[:1] == forced[:1]:
            mask[token] = matcher.validate_tokens([token]) == 1
    return mask


def _why_stuck(grammar: str, branch: Branch, error: str) -> tuple[str, str]:
    """The cause and its fix. Parsing the text byte by byte shows whether the tokenizer or the grammar is at fault."""
    if error and not error.startswith("NoExtension"):
        return f"the constraint's parser gave up ({gist(error)})", "simplify the constraint"
    matcher = byte_matcher(grammar)
    pieces = (step.decoded.piece for step in branch.lineage() if step.thought.in_answer or not step.thought.has_thought)
    matcher.consume_tokens(list("".join(pieces).encode()))
    if character := _next_character(matcher):
        return f"{cannot_spell(character)}, or anything else that the constraint allows here", "choose another model"
    return "the constraint allows nothing after this text, not even an end", "fix that part of it"


def _next_character(matcher: Any) -> str | None:
    """Any one character that a byte-level matcher allows next."""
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
    if branch.thought.is_open or (branch.scan and branch.scan.cut):
        return False
    state = _parse_state(grammar, branch)
    return state.valid and bool(state.own_parser().matcher.is_accepting())


def _parse_state(grammar: str, branch: Branch) -> _ParseState:
    first = partial(_first_state, grammar, branch.job.rules.vocabulary)
    state: _ParseState = branch.fold(grammar, first, partial(_next_state, grammar))
    return state


def _first_state(grammar: str, vocabulary: Vocabulary) -> _ParseState:
    return _ParseState(_Parser(new_matcher(tokenizer_for(vocabulary), grammar)))


def _next_state(grammar: str, state: _ParseState, branch: Branch) -> _ParseState:
    vocabulary = branch.job.rules.vocabulary
    token = branch.choice.token
    _, _, thought, spans = branch.decoded
    if thought.is_open:
        return state
    if len(spans) > 1:  # The thought has just ended. Only a token that was given can hold some of the answer too.
        state = _first_state(grammar, vocabulary)
        return _consumed(state, tokenizer_for(vocabulary).greedy_tokenize(spans[-1].text), started=bool(spans[-1].text))
    is_forced_special = branch.choice.forced and vocabulary.codec.is_special(token)
    if not state.valid or is_forced_special or token in vocabulary.eos_ids:
        return state
    tokens = [token]
    if not state.started and branch.parent and (hidden := _hidden_start(branch.parent)):
        tokens = _remainders(vocabulary, hidden).get(token, tokens)
    return _consumed(state, tokens, started=not branch.text_to_respell("prompt"))


def _consumed(state: _ParseState, tokens: list[int], *, started: bool) -> _ParseState:
    parser = state.own_parser()
    taken = parser.matcher.try_consume_tokens(tokens)
    parser.consumed += taken
    return _ParseState(parser, parser.consumed, started, valid=taken == len(tokens))


def _hidden_start(branch: Branch) -> str:
    """Text that the first tokens spell but the output hides: a rolled-back end of the prompt, or a leading space."""
    codec = branch.tokenizer
    drops_a_space = not branch.decoded.detokenizer.context and label(codec, codec.encode("a")[0]).startswith(" ")
    return branch.text_to_respell("prompt") or (" " if drops_a_space else "")


@lru_cache(8)
def _remainders(vocabulary: Vocabulary, hidden: str) -> dict[int, list[int]]:
    """For each token that can spell the hidden text, its remaining text as ids. Only that goes to the parser."""
    tokenizer = tokenizer_for(vocabulary)
    never = [vocabulary.eos_ids[0]] * 2  # No grammar accepts two EOS tokens.
    remainders = {}
    for token in tokens_spelling(vocabulary, hidden).tolist():
        rest = token_texts(vocabulary)[token][len(hidden) :]
        ids = list(tokenizer.greedy_tokenize(rest))
        remainders[token] = ids if tokenizer.decode_str(ids) == rest else never
    return remainders


@lru_cache(16)
def _can_start(grammar: str, vocabulary: Vocabulary, hidden: str) -> list[bool]:
    matcher = new_matcher(tokenizer_for(vocabulary), grammar)
    return [not ids or matcher.validate_tokens(ids) == len(ids) for ids in _remainders(vocabulary, hidden).values()]


def gist(message: str) -> str:
    """An llguidance error without the parser state, token lists and grammar listing that follow it."""
    message = re.split(r"<state>|<grammar>|; following special tokens|⟦", message)[0]
    lines = (line.strip() for line in message.splitlines() if not re.fullmatch(r"\s*(\d*\s*\|.*|[\s^]*)", line))
    return " ".join(lines)[:300]
