import json
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from decodecli.cli.destination import Destination
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import FileOptions
from decodecli.cli.replaying import RecordOptions, as_meant, load_as_recorded
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.records import saved
from decodecli.records.output import strict_json
from decodecli.render import explain_view
from decodecli.workbench import explaining
from decodecli.workbench.replay import Replay, profile_of


@with_groups
def explain(
    records: Annotated[str, typer.Argument(metavar="RECORDS", help="A saved JSON Lines or JSON file; - is a pipe.")],
    which: RecordOptions,
    model: ModelOptions,
    file: FileOptions,
    profile: Annotated[str | None, option("Record", "The profile's name.", "--profile", "-p", metavar="NAME")] = None,
    token: Annotated[
        list[str] | None, option("Output", "Follow this token too; may be repeated.", metavar="TEXT")
    ] = None,
    alternatives: Annotated[
        int, option("Output", "Show the N likeliest tokens. Default: 8.", min=1, max=1000, metavar="N")
    ] = 8,
    output_format: Annotated[
        Literal["auto", "table", "json", "jsonl"], option("Output", "A table, or JSON.", "--format")
    ] = "auto",
) -> int:
    """Replay a saved output, and show one step stage by stage."""
    record = saved.pick(records, which.prompt_id, profile, which.index)
    step, settings = which.required_step(record), profile_of(record)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        chosen = destination.choose_format(output_format, "table")
        if chosen in ("csv", "html"):
            raise DecodeError(f"explain writes a table or JSON, not {chosen}; end the file's name with .json or .txt")
        bench = load_as_recorded(model, record)
        replay = Replay.of(record, settings, bench._model, bench._engine(), len(record.tokens[0].alternatives))
        spelled = {text: replay.spell(step, as_meant(text, record, step)) for text in token or ()}
        for text, ids in spelled.items():
            if len(ids) > 1:
                say(f"{text!r} is {len(ids)} tokens; following the first")
        found = explaining.explain(replay, step, alternatives, [ids[0] for ids in spelled.values()])
        if not found.reproduced:
            unchanged = ["the model revision, dtype and runner are as recorded"] * (len(found.differences) == 1)
            say(f"the replay does not reproduce the record: {'; '.join(found.differences + unchanged)}", "warning")
        if chosen in ("json", "jsonl"):
            fields = strict_json(asdict(found) | {"token": found.token.to_dict()})
            destination.write(json.dumps(fields, indent=2 if chosen == "json" else None) + "\n")
        else:
            explain_view.show(destination.console(), found, record)
    return 0
