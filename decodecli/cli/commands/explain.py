import json
from typing import Annotated, Literal

import typer

from decodecli import DecodeError, Explanation
from decodecli.cli.destination import Destination
from decodecli.cli.options.model import ModelOptions, load_as_recorded, refuse_replay
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.record import RecordOptions, token_text
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.records import saved
from decodecli.render import explain_view


def explain(
    records: Annotated[str, typer.Argument(metavar="RECORDS", help="A file of records, or - for standard input.")],
    which: RecordOptions,
    model: ModelOptions,
    file: FileOptions,
    profile: Annotated[
        str | None, option("Record", "Pick the record by its profile.", "--profile", "-p", metavar="NAME")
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
    """
    record = saved.pick(records, which.prompt_id, profile, which.index)
    refuse_replay(model, record, "explain")
    step = which.required_step(record)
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


def _causes(explanation: Explanation) -> list[str]:
    mismatch, *changes = explanation.differences
    return [mismatch, *(changes or ["the model revision, dtype and runner are as recorded"])]
