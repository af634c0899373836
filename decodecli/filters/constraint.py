"""Output held to a schema, a pattern, a list or a grammar. llguidance does the parsing."""

import json
import re
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from decodecli.core.algorithm import Stage
from decodecli.core.arrays import Mask
from decodecli.core.branch import Branch
from decodecli.core.options import Options
from decodecli.core.text import label
from decodecli.core.vocabulary import Vocabulary
from decodecli.errors import DecodeError, needs_extra

# Free whitespace lets a small model write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint(Stage):
    key = "constraint"
    order = 0
    movable = False

    json_schema: dict[str, Any] | str | None = Field(
        None,
        description="The output is JSON that fits this schema: inline, or a .json file.",
        json_schema_extra={"files": [".json"]},
    )
    regex: str | None = Field(None, description="The whole output matches this (Rust's syntax: no look-around).")
    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = Field(
        None, description="The output is one of these texts."
    )
    grammar: str | None = Field(
        None,
        description="The output follows this Lark or GBNF grammar: inline, or a .lark or .gbnf file.",
        json_schema_extra={"files": [".lark", ".gbnf"]},
    )

    @property
    def name(self) -> str:
        return next(iter(self._given), self.key)

    @property
    def active(self) -> bool:
        return bool(self._given)

    @property
    def _given(self) -> list[str]:
        return [key for key in type(self).model_fields if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if len(self._given) > 1:
            raise ValueError(f"{' and '.join(self._given)} are both set; keep one constraint")
        if self._given and (problem := _library().LLMatcher.validate_grammar(self.compiled)):
            raise ValueError(f"{self.name} is not valid: {_gist(problem)}")
        return self

    @cached_property
    def compiled(self) -> str:
        library = _library()
        try:
            if self.json_schema is not None:
                return str(library.LLMatcher.grammar_from_json_schema(self.json_schema, defaults=_LAYOUT))
            kind = "choice" if self.choices else self.name
            return str(library.grammar_from(kind, json.dumps(self.choices) if self.choices else getattr(self, kind)))
        except ValueError as error:
            raise ValueError(f"{self.name} is not valid: {_gist(str(error))}") from None

    def check(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.eos_ids:
            raise DecodeError(f"{self.name} needs an EOS token to end on, and this model has none")
        if problem := _library().LLMatcher.validate_grammar(self.compiled, _tokenizer(vocabulary)):
            raise DecodeError(f"{self.name} does not suit this model: {_gist(problem)}")

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.keep(self._parser(branch).allowed(branch)[options.ids])

    def remark(self, output: Branch) -> str | None:
        if self._parser(output).accepts(output):
            return None
        cure = "; raise max_new_tokens" * (output.job.limit_reached(output) == "length")
        return f"the output was cut short, and does not satisfy {self.name}{cure}"

    def _parser(self, branch: Branch) -> "_Parser":
        memo = branch.job.memo
        if self.key not in memo:
            memo[self.key] = _Parser(self.compiled, branch.job.task.vocabulary)
        parser: _Parser = memo[self.key]
        return parser


class _Parser:
    """One for a job. It moves between hypotheses by rolling back to where they fork, so none of them holds state."""

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        self._matcher = _library().LLMatcher(_tokenizer(vocabulary), grammar, log_level=0)
        self._vocabulary = vocabulary
        self._read: list[int] = []

    def allowed(self, branch: Branch) -> Mask:
        if not self._move_to(branch):
            return np.zeros(self._vocabulary.size, np.bool_)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            branch.job.fail(branch, f"the constraint's parser gave up: {_gist(self._matcher.get_error())}")
        return mask

    def accepts(self, branch: Branch) -> bool:
        return not (branch.scan and branch.scan.overshoot) and self._move_to(branch) and self._matcher.is_accepting()

    def _move_to(self, branch: Branch) -> bool:
        """False if the grammar does not allow its tokens, as can happen to a prefix or to scored text."""
        ignored, special = self._vocabulary.eos_ids, self._vocabulary.codec.is_special
        tokens = [
            one.token
            for one in branch.choices()
            if one.token not in ignored and not (one.forced and special(one.token))
        ]
        common = next((at for at, token in enumerate(self._read) if tokens[at : at + 1] != [token]), len(self._read))
        if common < len(self._read):
            self._matcher.rollback(len(self._read) - common)
        self._read = tokens[: common + self._matcher.try_consume_tokens(tokens[common:])]
        return len(self._read) == len(tokens)


def _library() -> Any:
    return needs_extra("llguidance", "grammar")


@lru_cache(2)
def _tokenizer(vocabulary: Vocabulary) -> Any:
    library, eos = _library(), list(vocabulary.eos_ids)
    try:
        return library.LLTokenizer(vocabulary.codec.serialised() or "{}", n_vocab=vocabulary.size, eos_token=eos)
    except ValueError:  # it reads byte-level tokenizers only; for the rest, each token's text will do
        return library.LLTokenizer(library.TokenizerWrapper(_Spellings(vocabulary)), eos_token=eos)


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


def _gist(message: str) -> str:
    """llguidance quotes the grammar under its message, with a line of carets."""
    lines = (line.strip() for line in message.splitlines() if not re.fullmatch(r"\s*(\d*\s*\|.*|[\s^]*)", line))
    return " ".join(lines)[:300]
