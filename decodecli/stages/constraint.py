"""Constrained decoding to a JSON Schema, a regular expression, a list of choices or a grammar."""

import json
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from decodecli.decoding.detokenize import is_in_a_word, label
from decodecli.decoding.grammar import schemas
from decodecli.decoding.grammar.matching import accepts, allowed, gist
from decodecli.decoding.grammar.pattern_properties import merge_exhausted_patterns
from decodecli.decoding.grammar.tokens import (
    byte_matcher,
    cannot_spell,
    first_unspellable,
    library,
    new_matcher,
    tokenizer_for,
)
from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Options, Stage

# JSON's whitespace is fixed, because a small model can otherwise write whitespace for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BEFORE_A_SPACE = ".,:;?!"
_LONGEST_START = 100_000  # The parser works through all the text that a grammar forces, and beyond this is slow.


class Constraint(Stage):
    key = "constraint"
    order = 0
    movable = False
    constrains = True

    json_schema: dict[str, Any] | str | None = Field(
        None,
        description="The output is JSON that matches this schema, given inline or as a .json file.",
        json_schema_extra={"files": [".json"]},
    )
    regex: str | None = Field(
        None, description="The whole output matches this pattern. The syntax is Rust's, without look-around."
    )
    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = Field(
        None, description="The output is one of these texts."
    )
    grammar: str | None = Field(
        None,
        description="The output follows this Lark or GBNF grammar, given inline or as a .lark or .gbnf file.",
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

    @field_validator("json_schema")
    @classmethod
    def _unwrap(cls, given: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
        return None if given is None else schemas.unwrapped(given)

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        if len(self._given) > 1:
            raise DecodeError(f"{' and '.join(self._given)} are both set", "keep one constraint", key=self.name)
        if not self._given:
            return self
        problem, start = _examined(self.compiled)
        if problem:
            raise DecodeError(f"{self.name} is not valid: {gist(problem)}", key=self.name)
        if len(start) > _LONGEST_START:
            cause = f"{self.name} makes every output over {_LONGEST_START:,} characters long"
            raise DecodeError(cause, "shorten it", key=self.name)
        return self

    @cached_property
    def compiled(self) -> str:
        try:
            return str(self._compile())
        except RecursionError:
            raise DecodeError(f"{self.name} is nested too deeply", key=self.name) from None
        except ValueError as error:
            raise DecodeError(f"{self.name} is not valid: {gist(str(error))}", key=self.name) from None

    def _compile(self) -> Any:
        if self.json_schema is not None:
            schema = merge_exhausted_patterns(schemas.as_mapping(self.json_schema))
            return library().LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        if self.choices:  # One lexeme holds all the choices, because a parser rule can have only so many alternatives.
            return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in self.choices)
        return library().grammar_from(self.name, getattr(self, self.name))

    def check(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.eos_ids:
            raise DecodeError(f"{self.name} needs an EOS token to end on, and this model has none")
        if problem := new_matcher(tokenizer_for(vocabulary), self.compiled).get_error():
            raise DecodeError(f"{self.name} does not suit this model: {gist(problem)}")
        for text in self.choices or [_examined(self.compiled)[1]]:
            if character := first_unspellable(vocabulary, text):
                raise DecodeError(
                    f"{cannot_spell(character)}, which {self.name} needs in {text!r:.40}",
                    "change that, or choose another model",
                )

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.keep(allowed(self.compiled, branch)[options.ids])

    def notes(self, output: Branch) -> Iterator[str]:
        if self.json_schema is not None:
            yield from self._schema_notes
        elif not output.thought.has_thought and self._forbids_the_usual_space(output):
            fix = 'start each with a space, as in " blue"' if self.choices else "let it start with a space"
            yield f"{self.name} makes the output follow the prompt directly; if it starts a new word, {fix}"

    @cached_property
    def _schema_notes(self) -> list[str]:
        assert self.json_schema is not None
        return list(dict.fromkeys(schemas.weaknesses(schemas.as_mapping(self.json_schema))))

    def _forbids_the_usual_space(self, output: Branch) -> bool:
        """Whether the first word had to join the prompt's last word, which the model finds unlikely whatever it is."""
        rules = output.job.rules
        if rules.prefix or rules.given or rules.rollbacks or not rules.detokenizer.context or not output.length:
            return False
        codec = rules.detokenizer.codec
        last = label(codec, rules.detokenizer.context[-1])[-1:]
        first = label(codec, output.tokens()[0])
        if not is_in_a_word(first[:1]) or not (is_in_a_word(last) or last in _BEFORE_A_SPACE):
            return False
        if first_unspellable(rules.vocabulary, " "):
            return False
        spaced = list(f" {first}".encode())
        return bool(byte_matcher(self.compiled).validate_tokens(spaced) < len(spaced))

    def unmet(self, output: Branch) -> str | None:
        if accepts(self.compiled, output):
            return None
        note = f"the output was cut short, and does not satisfy {self.name}"
        if output.job.rules.limit_at(output.length) == "length":
            note += "; raise max_new_tokens"
        return note


@lru_cache(32)
def _examined(grammar: str) -> tuple[str, str]:
    """The grammar's error if it has one, and the text that every output starts with.

    The result is cached, so that a server can validate a request without holding up the engine's thread.
    """
    problem = library().LLMatcher.validate_grammar(grammar)
    return problem, "" if problem else byte_matcher(grammar).compute_ff_bytes().decode(errors="ignore")
