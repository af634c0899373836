"""Options that pick one step of one saved record."""

from dataclasses import dataclass
from typing import Annotated

from decodecli import DecodeError, Output, Token
from decodecli.cli.typer_app import option
from decodecli.records.saved import RecordFilter
from decodecli.render.safe import unescape


@dataclass
class WhichOptions:
    prompt_id: Annotated[
        str | None, option("Record", "Pick the record by its prompt's id, or the id's start.", "--id", metavar="ID")
    ] = None
    index: Annotated[int | None, option("Record", "Pick the output by its number, counted from 0.", metavar="N")] = None
    last: Annotated[bool, option("Record", "Pick the newest record.", "--last")] = False

    def filter(self, profile: str | None) -> RecordFilter:
        return RecordFilter(self.prompt_id, profile, self.index, self.last)


@dataclass
class RecordOptions(WhichOptions):
    step: Annotated[int | None, option("Record", "The step, counted from 1.", metavar="N")] = None

    def required_step(self, record: Output) -> int:
        """The step, checked against the record before any model is loaded."""
        if self.step is None:
            raise DecodeError("--step is required", f"this record has {len(record.tokens)} steps")
        record.token_at(self.step)
        return self.step


def token_text(text: str, token: Token) -> str:
    """Interpret escapes, since tables show a newline as one. Text that equals the token's own is left as typed."""
    return text if text in (token.text, token.label) else unescape(text)
