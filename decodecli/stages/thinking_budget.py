"""A limit on how long a model thinks before it answers."""

from functools import partial
from itertools import accumulate
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from decodecli.decoding.detokenize import encode_continuation, label, spelled_out
from decodecli.decoding.rules import Rules
from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Method, Options


class _Thought(NamedTuple):
    is_open: bool
    tail: str = ""  # The latest text, in which the next tag may have begun.
    spent: int = 0  # The number of tokens inside the tags so far.
    closing: int = 0  # How many of the closing tag's tokens have been forced.


class ThinkingBudget(Method):
    key = "thinking_budget"
    order = 3
    replaceable = True
    record_columns: ClassVar = {
        "thinking_tokens": Column("thinking tokens", "tokens inside the thinking tags"),
    }

    thinking_budget: int | None = Field(
        None, ge=0, description="After this many tokens inside the thinking tags, the closing tag is forced."
    )
    thinking_tags: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=2, max_length=2)] = Field(
        ["<think>", "</think>"], description="The opening tag and the closing one."
    )

    def check(self, vocabulary: Vocabulary) -> None:
        ids = self._closing_ids(vocabulary)
        vocabulary.check("thinking_tags", ids)
        if self.thinking_tags[1] not in "".join(label(vocabulary.codec, token) for token in ids):
            raise DecodeError(
                f"thinking_tags: this model's tokenizer cannot spell {self.thinking_tags[1]!r}", key="thinking_tags"
            )

    def forced_token(self, branch: Branch) -> int | None:
        thought = branch.fold(self.key, partial(self._first, branch.job.rules), self._next)
        if not self._is_overdue(thought):
            return None
        return self._closing_ids(branch.job.rules.vocabulary)[thought.closing]

    def apply(self, options: Options, branch: Branch) -> Options:
        """A forced token skips the stages, so this acts only on given text, to show what would have been forced."""
        token = self.forced_token(branch)
        return options if token is None else options.keep(options.ids == token)

    def summary(self, output: Branch) -> dict[str, Any]:
        rules = output.job.rules
        texts = output.pieces()
        # A tag may be a special token, which the text leaves out, so special tokens are written out here.
        is_hidden = [rules.detokenizer.hides(token) for token in output.tokens()]
        labels = (label(rules.detokenizer.codec, token) for token in output.tokens())
        spelled = [own if hidden else text for own, text, hidden in zip(labels, texts, is_hidden, strict=True)]
        inside, answer_start = self._spans("".join(spelled), self._first(rules).is_open)

        thinking = answer = ""
        tokens = 0
        for text, hidden, start in zip(spelled, is_hidden, accumulate(map(len, spelled), initial=0), strict=False):
            if hidden:
                continue
            thought = "".join(text[max(span.start - start, 0) : max(span.stop - start, 0)] for span in inside)
            thinking += thought
            tokens += any(start in span for span in inside)
            answer += text[max(answer_start - start, 0) :]
        return {"thinking": thinking, "thinking_tokens": tokens, "after_thinking": answer}

    def _spans(self, text: str, is_open: bool) -> tuple[list[range], int]:
        """The ranges of characters inside the tags, and where the text after the last thought starts."""
        opening, closing = self.thinking_tags
        spans: list[range] = []
        at = 0
        while is_open or opening in text[at:]:
            start = at if is_open else text.index(opening, at) + len(opening)
            end = text.find(closing, start)
            if end < 0:
                return [*spans, range(start, len(text))], len(text)
            spans.append(range(start, end))
            at = end + len(closing)
            is_open = False
        return spans, at

    def _first(self, rules: Rules) -> _Thought:
        """The output starts inside a thought if the prompt's last turn leaves a tag open."""
        codec = rules.vocabulary.codec
        opening, closing = self.thinking_tags
        start = 0
        for at, token in enumerate(rules.start):
            if codec.is_special(token) and label(codec, token) != opening:
                start = at
        _, opened, since = spelled_out(codec, rules.start[start:]).rpartition(opening)
        return _Thought(is_open=bool(opened) and closing not in since)

    def _next(self, thought: _Thought, child: Branch) -> _Thought:
        vocabulary = child.job.rules.vocabulary
        token = child.choice.token
        opening, closing = self.thinking_tags
        text = thought.tail + label(vocabulary.codec, token)
        _, tag, rest = text.partition(closing if thought.is_open else opening)
        if tag:
            return _Thought(not thought.is_open, rest, thought.spent)
        tail = text[-max(len(opening), len(closing)) :]
        ids = self._closing_ids(vocabulary)
        if self._is_overdue(thought) and ids[thought.closing] == token:
            return thought._replace(tail=tail, closing=(thought.closing + 1) % len(ids))
        return _Thought(thought.is_open, tail, thought.spent + thought.is_open)

    def _is_overdue(self, thought: _Thought) -> bool:
        return thought.is_open and self.thinking_budget is not None and thought.spent >= self.thinking_budget

    def _closing_ids(self, vocabulary: Vocabulary) -> list[int]:
        own = vocabulary.codec.encode(self.thinking_tags[1])
        return own if len(own) == 1 else encode_continuation(vocabulary.codec, self.thinking_tags[1])
