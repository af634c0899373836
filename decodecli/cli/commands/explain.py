import json
import re
from bisect import bisect_right
from itertools import accumulate, product
from typing import Annotated, Literal

import typer

from decodecli import DecodeError, Explanation, Output
from decodecli.cli.destination import Destination
from decodecli.cli.options.model import ModelOptions, load_as_recorded, refuse_replay
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.record import RecordOptions, token_text
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.records import saved
from decodecli.render import explain_view
from decodecli.render.safe import unescape


def explain(
    records: Annotated[str, typer.Argument(metavar="RECORDS", help="A file of records, or - for standard input.")],
    which: RecordOptions,
    model: ModelOptions,
    file: FileOptions,
    profile: Annotated[
        str | None, option("Record", "Pick the record by its profile.", "--profile", "-p", metavar="NAME")
    ] = None,
    at: Annotated[
        str | None, option("Record", r"Find the step at which this text starts. \n means a newline.", metavar="TEXT")
    ] = None,
    token: Annotated[
        list[str] | None, option("Output", r"Show this token too. May be repeated. \n means a newline.", metavar="TEXT")
    ] = None,
    alternatives: Annotated[
        int, option("Output", "Show the N likeliest tokens. Default: 8.", min=1, max=1000, metavar="N")
    ] = 8,
    output_format: Annotated[
        Literal["auto", "table", "json", "jsonl"],
        option("Output", "table, json or jsonl.", "--format", metavar="FORMAT"),
    ] = "auto",
) -> int:
    """Show why a saved output chose its token at one step.

    Examples:
        decode explain run.jsonl --step 12 --token " however"
        decode explain traffic.jsonl --last --at heron
    """
    if at is not None and which.step is not None:
        raise DecodeError("--at and --step both choose the step", "keep one")
    record = saved.pick(records, which.prompt_id, profile, which.index, which.last)
    refuse_replay(model, record, "explain")
    if at is None and which.step is None:
        raise DecodeError("--step is required, or --at TEXT", f"this record has {len(record.tokens)} steps")
    step = which.required_step(record) if at is None else _step_at(record, at)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        chosen = destination.choose_format(output_format, "table")
        if chosen in ("csv", "html"):
            raise DecodeError(f"explain writes a table or JSON, not {chosen}", "end the file's name with .json or .txt")
        followed = [token_text(text, record.token_at(step)) for text in token or ()]
        found = load_as_recorded(model, record).explain(record, step, alternatives=alternatives, tokens=followed)
        if not found.reproduced:
            say(f"the replay does not reproduce the record: {'; '.join(_causes(found))}", "warning")
        if chosen in ("json", "jsonl"):
            indent = 2 if chosen == "json" else None
            destination.write(json.dumps(found.to_dict(), indent=indent) + "\n")
        else:
            explain_view.show(destination.console(), found)
    return 0


def _step_at(record: Output, text: str) -> int:
    """The step at which the text first starts in the output. A special token is found by its label."""
    if not text:
        raise DecodeError("--at is empty", "give some of the output's text")
    # A token that holds only part of a character has no text either, and its label is U+FFFD.
    is_partial = [not token.text and "\ufffd" in token.label for token in record.tokens]
    visible = [token.text for token in record.tokens]
    spelled = [
        one.text or ("" if partial else one.label) for one, partial in zip(record.tokens, is_partial, strict=True)
    ]
    for pieces, wanted in product((visible, spelled), (text, unescape(text))):
        ends = list(accumulate(map(len, pieces)))
        steps = []
        for match in re.finditer(re.escape(wanted), "".join(pieces)):
            at = bisect_right(ends, match.start())
            while at and is_partial[at - 1] and match.start() == ends[at - 1]:  # The character began earlier.
                at -= 1
            steps.append(at + 1)
        if steps:
            first, *later = dict.fromkeys(steps)
            if others := saved.listed(list(map(str, later))):
                say(f"{text!r:.40} first starts at step {first}; for a later place, use --step {others}")
            return first
    record.token_at(1)  # An output with no tokens gets an error that says why.
    raise DecodeError(f"the output does not contain {text!r:.60}", f"its text is {record.text!r:.200}")


def _causes(explanation: Explanation) -> list[str]:
    mismatch, *changes = explanation.differences
    return [mismatch, *(changes or ["the model revision, dtype and runner are as recorded"])]
