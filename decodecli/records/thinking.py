"""Splits an output into the model's thought and its answer. Every part of decode that tells them apart uses this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

DEFAULT_TAGS = ("<think>", "</think>")
THINKING_FIELDS = {"thinking": str, "thinking_tokens": int, "after_thinking": str, "thinking_finished": bool}

# The kinds of character: the first or a later one of a token's text, or of a special token that the text omits.
_FIRST, _LATER, _HIDDEN_FIRST, _HIDDEN_LATER = "F", "l", "H", "h"

_CONSTRAINT_KEYS = ("choices", "regex", "json_schema", "grammar")


class Span(NamedTuple):
    """A run of the output's text that lies wholly inside or wholly outside a thought. Tags are never part of one."""

    text: str
    in_thought: bool
    tokens: int = 0  # The number of tokens that start in the span.
    # A second closing tag follows the span. So all the text since the previous tag was thought, although it looked
    # like an answer when it was read.
    closes_again: bool = False


class ThoughtScan(NamedTuple):
    """The state of the search for the thinking tags, in an output that arrives token by token."""

    tags: tuple[str, ...] = DEFAULT_TAGS  # The opening and the closing tag. With no tags, nothing is a thought.
    is_open: bool = False
    closed: int = 0  # The number of thoughts that have ended.
    in_answer: bool = False  # Whether more than whitespace has followed the last thought, or the output's start.
    overran: bool = False  # Whether a second closing tag has shown that such text was still thought.
    only_at_start: bool = False  # Whether tags after the first thought are ordinary text, as in a constrained answer.
    held: str = ""  # The end of the text, which is held back because the next tag may have begun there.
    held_kinds: str = ""

    @property
    def has_thought(self) -> bool:
        return self.is_open or self.closed > 0

    @property
    def may_open(self) -> bool:
        """Whether an opening tag would start a thought here."""
        return bool(self.tags) and not self.is_open and not (self.only_at_start and (self.closed or self.in_answer))

    def advance(self, text: str, label: str = "") -> "tuple[list[Span], ThoughtScan]":
        """Read one token, and return the spans that are now certain, with the new state.

        A tag may be a special token, which has no text. So the token's `label` is searched if its `text` is empty.
        """
        if not text and (not label or "\ufffd" in label):  # The token holds part of a character.
            return [Span("", self.is_open, 1)], self
        kinds = self.held_kinds + (
            _FIRST.ljust(len(text), _LATER) if text else _HIDDEN_FIRST.ljust(len(label), _HIDDEN_LATER)
        )
        rest = self.held + (text or label)
        scan = self
        spans = []
        while True:
            start, tag = scan._next_tag(rest)
            spans.append(_span(rest[:start], kinds[:start], scan.is_open))
            in_answer = not scan.is_open and (scan.in_answer or bool(spans[-1].text.strip()))
            if not tag:
                return spans, scan._replace(in_answer=in_answer, held=rest[start:], held_kinds=kinds[start:])
            rest, kinds = rest[start + len(tag) :], kinds[start + len(tag) :]
            if scan.is_open or tag == scan.tags[0]:
                scan = scan._replace(is_open=not scan.is_open, closed=scan.closed + scan.is_open, in_answer=False)
            else:
                spans[-1] = spans[-1]._replace(closes_again=True)
                scan = scan._replace(overran=scan.overran or in_answer, in_answer=False)

    def _next_tag(self, text: str) -> tuple[int, str]:
        """Where the next tag starts, and the tag. Without a whole tag: where one may have begun, and empty text."""
        if not self.is_open and not self.may_open:
            return len(text), ""
        tag = self.tags[self.is_open]
        start = _start_of(tag, text)
        if self.closed and not self.is_open and (again := _start_of(self.tags[1], text)) < start:
            start, tag = again, self.tags[1]
        if self.only_at_start and not self.is_open and text[:start].strip():
            return len(text), ""
        return start, tag if text.startswith(tag, start) else ""

    def flush(self) -> list[Span]:
        """The last span of an output that has ended. A closing tag that was cut off is not part of the thought."""
        return [] if self.is_open else [_span(self.held, self.held_kinds, False)]


def _start_of(tag: str, text: str) -> int:
    """Where the tag starts, or else where it may have begun at the end of the text, or else the text's length."""
    if (start := text.find(tag)) >= 0:
        return start
    starts = range(max(len(text) - len(tag) + 1, 0), len(text))
    return next((start for start in starts if tag.startswith(text[start:])), len(text))


def _span(text: str, kinds: str, in_thought: bool) -> Span:
    if _HIDDEN_FIRST in kinds or _HIDDEN_LATER in kinds:
        text = "".join(character for character, kind in zip(text, kinds, strict=True) if kind in (_FIRST, _LATER))
    return Span(text, in_thought, kinds.count(_FIRST) + kinds.count(_HIDDEN_FIRST))


def _in_hindsight(spans: Iterable[Span]) -> list[Span]:
    """The spans, with those that lead up to a second closing tag marked as thought."""
    found = []
    is_overrun = False
    for span in reversed(list(spans)):
        is_overrun = span.closes_again or (is_overrun and not span.in_thought)
        found.append(span._replace(in_thought=True) if is_overrun else span)
    return found[::-1]


class StreamSplitter:
    """Splits an output that is sent on as it arrives, so that no text can be taken back.

    Text that comes before a thought has to count as answer. So does text before a second closing tag, once any of it
    has been sent. That tag is then sent too, to show the reader where the real answer starts.
    """

    def __init__(self, scan: ThoughtScan) -> None:
        self._scan = scan
        self._blank = ""  # Whitespace at the output's start is held back, and is dropped if a thought follows it.
        self._has_answered = False  # Whether more than whitespace has been sent as answer since the last thought.

    def split(self, tokens: Iterable[tuple[str, str]], *, is_last: bool) -> tuple[str | None, str]:
        """The new thought and the new answer, given each new token's text and label. The thought may be None."""
        thought = answer = latest = ""  # `latest` is the new answer since the last tag.
        for text, label in tokens:
            before = self._scan
            spans, self._scan = before.advance(text, label)
            if before.may_open and not (before.has_thought or before.in_answer):
                self._blank += spans.pop(0).text
                if self._blank.strip():
                    answer += self._blank
                if self._blank.strip() or self._scan.has_thought:
                    self._blank = ""
            for span in spans:
                if span.in_thought:
                    thought += span.text
                    answer += latest
                    latest = ""
                    self._has_answered = False
                elif span.closes_again and not self._has_answered:
                    thought += latest + span.text
                    latest = ""
                else:
                    latest += span.text + (before.tags[1] if span.closes_again else "")
        answer += latest
        self._has_answered |= bool(latest.strip())
        if is_last:
            answer += self._blank + "".join(span.text for span in self._scan.flush())
        return thought if thought or (is_last and self._scan.has_thought) else None, answer


def thinking_fields(scan: ThoughtScan, tokens: Iterable[tuple[str, str]], *, always: bool = False) -> dict[str, Any]:
    """The record's fields for an output, given each token's text and label. They are empty if it has no thought."""
    spans: list[Span] = []
    for text, label in tokens:
        more, scan = scan.advance(text, label)
        spans += more
    if not (scan.has_thought or always):
        return {}
    spans += scan.flush()
    inside = [span for span in _in_hindsight(spans) if span.in_thought]
    return {
        "thinking": "".join(span.text for span in inside),
        "thinking_tokens": sum(span.tokens for span in inside),
        "after_thinking": after_last_thought(spans),
        "thinking_finished": not scan.is_open,
    }


def after_last_thought(spans: Sequence[Span]) -> str:
    last = max((at for at, span in enumerate(spans) if span.in_thought or span.closes_again), default=-1)
    return "".join(span.text for span in spans[last + 1 :])


def saved_tags(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The thinking tags in a record's settings. There are none if the setting is damaged."""
    tags = settings.get("thinking_tags", DEFAULT_TAGS)
    is_pair = isinstance(tags, list | tuple) and len(tags) == 2 and all(isinstance(tag, str) and tag for tag in tags)
    return tuple(tags) if is_pair else ()


def _is_ours(record: Mapping[str, Any]) -> bool:
    # A table of records has null in the fields that only some of them have.
    return record.get("schema") is not None and isinstance(record.get("settings"), Mapping)


def saved_reference(record: Mapping[str, Any]) -> Any:
    """A record's reference or list of references, each without the thought that it may start with."""
    tags = saved_tags(record["settings"]) if _is_ours(record) else DEFAULT_TAGS

    def answer(reference: Any) -> Any:
        if not (tags and isinstance(reference, str) and tags[1] in reference):
            return reference
        return reference.rpartition(tags[1])[2].lstrip() or reference

    given = record.get("reference")
    return list(map(answer, given)) if isinstance(given, list | tuple) else answer(given)


def saved_thinking_fields(record: Mapping[str, Any], text: str) -> dict[str, Any]:
    """The thinking fields of a saved record with this text. They are empty if it has no thought.

    Records from other tools and from earlier releases may lack the fields, and are split here. `thinking_tokens` is
    then left out unless the record lists its tokens.
    """
    saved = {name: record[name] for name, kind in THINKING_FIELDS.items() if type(record.get(name)) is kind}
    if {"after_thinking", "thinking_finished"} <= saved.keys():
        return saved
    is_ours = _is_ours(record)
    settings = record["settings"] if is_ours else {}
    tags = saved_tags(settings)
    if not tags or any(settings.get(key) for key in _CONSTRAINT_KEYS):  # A constrained text is all answer.
        return saved | {"thinking_finished": True} if saved.get("after_thinking") else {}

    prompt = record.get("rendered_prompt") or record.get("prompt")
    is_open = isinstance(prompt, str) and prompt.rstrip().endswith(tags[0])
    # Other tools rarely save the chat template's text, so a closing tag that nothing opened shows that it opened one.
    is_open |= not is_ours and tags[1] in text.partition(tags[0])[0]
    tokens = [(token["text"], token["label"]) for token in record.get("tokens") or ()] if is_ours else []
    has_tokens = bool(tokens) and "".join(piece for piece, _ in tokens) == text
    fields = thinking_fields(ThoughtScan(tags, is_open), tokens if has_tokens else [(text, "")])
    if not has_tokens:
        fields.pop("thinking_tokens", None)
    return fields | (saved if "after_thinking" in saved else {})
