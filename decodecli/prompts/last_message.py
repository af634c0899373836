"""What becomes of a chat's last message when it is the assistant's."""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args

from decodecli.errors import DecodeError
from decodecli.prompts.messages import text_of
from decodecli.prompts.prompt import Prompt

LastMessage = Literal["continue", "reference"]


def with_last_message(prompt: Prompt, choice: LastMessage | None, *, scoring: bool = False) -> Prompt:
    """`reference` moves that message into the reference; `continue` leaves it for the model to go on with.

    With no choice, `scoring` takes the message as the reference of a prompt that has none.
    """
    if choice not in (None, *get_args(LastMessage)):
        raise DecodeError(f"last_message should be continue or reference, got {choice!r}")
    change = partial(_with_last_message, choice=choice, scoring=scoring)
    return prompt.with_each_variant(change) if prompt.variants else change(prompt)


def _with_last_message(prompt: Prompt, choice: LastMessage | None, scoring: bool) -> Prompt:
    if choice is None and scoring and prompt.reference is None and prompt.reference_ids is None:
        choice = "reference"
    if choice != "reference" or prompt.error or not prompt.messages or prompt.messages[-1]["role"] != "assistant":
        return prompt
    *earlier, last = prompt.messages
    if not earlier:
        return replace(prompt, error="its only message is the assistant's, which leaves no prompt; add the user's")

    # What the new reference displaces or cannot hold stays in the record.
    displaced = {"reference": prompt.reference, "reference_ids": prompt.reference_ids}
    fields = prompt.fields | {name: value for name, value in displaced.items() if value is not None}
    if last.keys() - {"role", "content"}:
        fields["last_message"] = last
    return replace(prompt, messages=earlier, reference=text_of(last), reference_ids=None, fields=fields)
