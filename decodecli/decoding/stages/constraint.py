"""Output held to a schema, a pattern, a list or a grammar."""

import json
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.decoding.stages.parsing import accepts, allowed, gist, library, tokenizer_for
from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Vocabulary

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
        if self._given and (problem := library().LLMatcher.validate_grammar(self.compiled)):
            raise ValueError(f"{self.name} is not valid: {gist(problem)}")
        return self

    @cached_property
    def compiled(self) -> str:
        try:
            if self.json_schema is not None:
                return str(library().LLMatcher.grammar_from_json_schema(self.json_schema, defaults=_LAYOUT))
            kind = "choice" if self.choices else self.name
            return str(library().grammar_from(kind, json.dumps(self.choices) if self.choices else getattr(self, kind)))
        except ValueError as error:
            raise ValueError(f"{self.name} is not valid: {gist(str(error))}") from None

    def check(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.eos_ids:
            raise DecodeError(f"{self.name} needs an EOS token to end on, and this model has none")
        if problem := library().LLMatcher.validate_grammar(self.compiled, tokenizer_for(vocabulary)):
            raise DecodeError(f"{self.name} does not suit this model: {gist(problem)}")

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.keep(allowed(self.compiled, branch)[options.ids])

    def unmet(self, output: Branch) -> str | None:
        if accepts(self.compiled, output):
            return None
        note = f"the output was cut short, and does not satisfy {self.name}"
        if output.job.rules.limit_at(output.length) == "length":
            note += "; raise max_new_tokens"
        return note
