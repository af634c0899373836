"""The profile keys for models that think before they answer. `records/thinking.py` finds the thought."""

from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from decodecli.decoding.detokenize import encode_continuation, label
from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Method, Options, Stage
from decodecli.records.thinking import DEFAULT_TAGS


class _WithTags(Stage):
    movable = False
    replaceable = True
    record_columns: ClassVar = {
        "thinking_tokens": Column("thinking tokens", "tokens inside the thinking tags"),
    }

    thinking_tags: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        list(DEFAULT_TAGS), description="The tags that open and close a thought. With `[]`, nothing is a thought."
    )

    @field_validator("thinking_tags")
    @classmethod
    def _is_a_pair(cls, tags: list[str]) -> list[str]:
        if len(tags) not in (0, 2):
            raise ValueError("give the opening tag and the closing one, or [] for none")
        return tags


class ThinkFirst(_WithTags):
    key = "think_first"
    order = 3
    keys_only = True

    think_first: bool | None = Field(
        None,
        description="Constraints and stop strings begin after the thought. Unset, it is true if there is a "
        "`thinking_budget`.",
    )

    @property
    def active(self) -> bool:
        return bool(self.model_dump(exclude_defaults=True))


class WhileThinking(Stage):
    key = "while_thinking"
    order = 3
    sampling = True
    movable = False
    replaceable = True
    keys_only = True

    while_thinking: dict[str, Any] = Field(
        {}, description="Sampling keys that apply only inside the thought, such as `{temperature: 1.0}`."
    )


class _Spent(NamedTuple):
    tokens: int = 0  # The number of tokens inside the tags so far.
    closing: int = 0  # How many of the closing tag's tokens have been forced.


class ThinkingBudget(_WithTags, Method):
    key = "thinking_budget"
    order = 3

    thinking_budget: int | None = Field(
        None, ge=0, description="After this many tokens inside the thinking tags, the closing tag is forced."
    )

    @model_validator(mode="after")
    def _has_tags(self) -> Self:
        if self.active and not self.thinking_tags:
            raise DecodeError("thinking_budget would be ignored without thinking_tags", key=self.key)
        return self

    def check(self, vocabulary: Vocabulary) -> None:
        ids = self._closing_ids(vocabulary)
        vocabulary.check("thinking_tags", ids)
        if self.thinking_tags[1] not in "".join(label(vocabulary.codec, token) for token in ids):
            raise DecodeError(
                f"thinking_tags: this model's tokenizer cannot spell {self.thinking_tags[1]!r}", key="thinking_tags"
            )

    def forced_token(self, branch: Branch) -> int | None:
        spent = branch.fold(self.key, _Spent, self._after)
        if not branch.thought.is_open or not self._is_overdue(spent):
            return None
        return self._closing_ids(branch.job.rules.vocabulary)[spent.closing]

    def apply(self, options: Options, branch: Branch) -> Options:
        """Remove every token but the closing tag once the budget is spent.

        While generating, the job takes `forced_token` and runs no stage at that step. So this matters only to `score`,
        which runs the stages on a given text, and reports that the budget would have removed the text's token.
        """
        token = self.forced_token(branch)
        return options if token is None else options.keep(options.ids == token)

    def _after(self, spent: _Spent, child: Branch) -> _Spent:
        assert child.parent is not None
        if not (child.parent.thought.is_open and child.thought.is_open):
            return _Spent(spent.tokens)
        ids = self._closing_ids(child.job.rules.vocabulary)
        if self._is_overdue(spent) and ids[spent.closing] == child.choice.token:
            return _Spent(spent.tokens, (spent.closing + 1) % len(ids))
        return _Spent(spent.tokens + 1)

    def _is_overdue(self, spent: _Spent) -> bool:
        return self.thinking_budget is not None and spent.tokens >= self.thinking_budget

    def _closing_ids(self, vocabulary: Vocabulary) -> list[int]:
        own = vocabulary.codec.encode(self.thinking_tags[1])
        return own if len(own) == 1 else encode_continuation(vocabulary.codec, self.thinking_tags[1])
