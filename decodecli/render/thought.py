"""Where an output's thought lies among its tokens, so that views can dim or fold it."""

from typing import Any, NamedTuple

from decodecli.records.identity import is_remote
from decodecli.records.output import Output
from decodecli.records.thinking import DEFAULT_TAGS, THINKING_FIELDS, saved_tags, saved_thinking_fields

UNFINISHED = "never finished thinking"


class Thought(NamedTuple):
    """The start of an output, up to its answer. It is false if the output has no thought."""

    steps: int = 0  # The number of tokens before the answer, including those of the tags.
    spill: str = ""  # The end of the closing tag, if the answer's first token starts with it.
    tokens: int | None = 0  # The number of tokens inside the tags, unless a server has not counted them.
    finished: bool = True

    def __bool__(self) -> bool:
        return bool(self.steps or self.spill)

    @property
    def label(self) -> str:
        if self.tokens is None:
            return "thought" if self.finished else UNFINISHED
        count = f"{self.tokens:,} token{'' if self.tokens == 1 else 's'}"
        return f"thought for {count}" if self.finished else f"{UNFINISHED} in {count}"


def thought_of(output: Output) -> Thought:
    fields = thinking_of(output)
    if not fields or not output.tokens:
        return Thought()
    count = fields.get("thinking_tokens", 0)
    if not fields["thinking_finished"]:
        return Thought(len(output.tokens), "", count, finished=False)

    closing = (saved_tags(output.settings) or DEFAULT_TAGS)[1]
    left = len(output.text) - len(fields["after_thinking"])
    steps = 0
    for step, token in enumerate(output.tokens, 1):
        if len(token.text) > left:
            return Thought(steps, token.text[:left], count)
        left -= len(token.text)
        # Of the tokens with no text, a closing tag belongs to the thought, but an EOS after it does not.
        if token.text or left or token.label == closing:
            steps = step
    return Thought(steps, "", count)


def thinking_of(output: Output) -> dict[str, Any]:
    """The record's thinking fields, which an earlier release may not have saved. They are empty without a thought."""
    if is_remote(output.runtime):  # The server may have split the text by tags of its own, which the text lacks.
        fields = {name: output.extra.get(name) for name in THINKING_FIELDS}
        count = fields["thinking_tokens"]
        return fields if _are_valid(fields | {"thinking_tokens": 0 if count is None else count}, output.text) else {}
    # A scored text was given, and all of it is of interest.
    if "perplexity" in output.extra or not saved_tags(output.settings):
        return {}
    record = {"schema": 1, "settings": output.settings, "prompt": output.prompt, **output.extra}
    text = output.text
    if not _are_valid(record, text):
        record = {name: value for name, value in record.items() if name not in THINKING_FIELDS}
        # Splitting token by token is slow, so one search of the whole text first shows whether there is a thought.
        if not saved_thinking_fields(record, "".join(token.text or token.label for token in output.tokens)):
            return {}
        record["tokens"] = list(map(vars, output.tokens))
    return saved_thinking_fields(record, text)


def _are_valid(record: dict[str, Any], text: str) -> bool:
    """Whether the record has all the thinking fields, and they fit its text."""
    has_all = all(type(record.get(name)) is kind for name, kind in THINKING_FIELDS.items())
    return has_all and text.endswith(record["after_thinking"])
