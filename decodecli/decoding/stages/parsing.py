"""Which tokens a grammar allows next. llguidance does the parsing."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Task
from decodecli.decoding.text import label
from decodecli.errors import needs_extra
from decodecli.models.arrays import Mask
from decodecli.models.vocabulary import Vocabulary


class Parser:
    """One for a job. It moves between hypotheses by rolling back to where they fork, so none of them holds state."""

    def __init__(self, grammar: str, task: Task) -> None:
        self._grammar, self._vocabulary = grammar, task.vocabulary
        self._matcher = library().LLMatcher(tokenizer_for(task.vocabulary), grammar, log_level=0)
        self._as_first = {} if task.cursor.context else _without_space(task.vocabulary)
        self._read: list[int] = []

    def allowed(self, branch: Branch) -> Mask:
        if not self._move_to(branch):
            return np.zeros(self._vocabulary.size, np.bool_)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            branch.job.fail(branch, f"the constraint's parser gave up: {gist(self._matcher.get_error())}")
        if self._as_first and not self._written(branch):
            mask[list(self._as_first)] = _can_start(self._grammar, self._vocabulary)
        return mask

    def accepts(self, branch: Branch) -> bool:
        return not (branch.scan and branch.scan.overshoot) and self._move_to(branch) and self._matcher.is_accepting()

    def _written(self, branch: Branch) -> list[int]:
        ends, special = self._vocabulary.eos_ids, self._vocabulary.codec.is_special
        return [
            one.token for one in branch.choices() if one.token not in ends and not (one.forced and special(one.token))
        ]

    def _move_to(self, branch: Branch) -> bool:
        """False if the grammar does not allow its tokens, as can happen to a prefix or to scored text."""
        tokens = self._written(branch)
        if tokens and tokens[0] in self._as_first:
            tokens[:1] = self._as_first[tokens[0]]
        common = next((at for at, token in enumerate(self._read) if tokens[at : at + 1] != [token]), len(self._read))
        if common < len(self._read):
            self._matcher.rollback(len(self._read) - common)
        self._read = tokens[: common + self._matcher.try_consume_tokens(tokens[common:])]
        return len(self._read) == len(tokens)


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
