"""Options that pick one step of one saved record."""

from dataclasses import dataclass
from typing import Annotated

from decodecli import DecodeError, Output
from decodecli.cli.options.groups import option
from decodecli.records.output import Token
from decodecli.render.safe import unescape


@dataclass
class WhichOptions:
    prompt_id: Annotated[str | None, option("Record", "The prompt's id, if there are several.", "--id")] = None
    index: Annotated[int | None, option("Record", "The output's number, counted from 0.", metavar="N")] = None


@dataclass
class RecordOptions(WhichOptions):
    step: Annotated[int | None, option("Record", "The step, counted from 1.", metavar="N")] = None

    def required_step(self, record: Output) -> int:
        """It is checked here, so that a bad one costs no loading."""
        if self.step is None:
            raise DecodeError("--step is required", f"this record has {len(record.tokens)} steps")
        record.token_at(self.step)
        return self.step


def as_meant(text: str, token: Token) -> str:
    """Tables show a newline as an escape, so that is how people type it. The token's own text is taken as it is."""
    return text if text in (token.text, token.label) else unescape(text)
