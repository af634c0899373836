from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from decodecli import DecodeError, Outcomes, Output
from decodecli.cli import live
from decodecli.cli.destination import Destination
from decodecli.cli.options.cells import read_cell
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelOptions, load_as_recorded, load_workbench, refuse_replay, refuse_servers
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.options.record import WhichOptions
from decodecli.cli.signals import uninterrupted
from decodecli.cli.typer_app import option
from decodecli.cli.writer import Notes, note_idle_full
from decodecli.errors import as_flag
from decodecli.profiles.files import Settings
from decodecli.prompts.prompt import Prompt
from decodecli.records import saved
from decodecli.records.identity import model_key
from decodecli.records.outcomes import DEFAULT_BUDGET, DEFAULT_TOP
from decodecli.records.output import with_failure
from decodecli.render.outcomes_page import OutcomesPage
from decodecli.render.outcomes_view import OutcomesView
from decodecli.render.sinks import JsonLinesSink, JsonSink
from decodecli.study.grading import GRADE_NAMES, GRADE_TIMEOUT, grader_for

# A function that loads the model and starts the search, given the arguments of `Workbench.outcomes`.
_Start = Callable[..., Generator[Outcomes]]


def outcomes(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    file: FileOptions,
    which: WhichOptions,
    profile: Annotated[list[str] | None, profile_option("A profile that samples. Default: sample.")] = None,
    top: Annotated[
        int, option("Search", f"List the N likeliest outputs. Default: {DEFAULT_TOP}.", min=1, metavar="N")
    ] = DEFAULT_TOP,
    budget: Annotated[
        int,
        option("Search", f"The most tokens to run for a prompt. Default: {DEFAULT_BUDGET}.", min=1, metavar="ROWS"),
    ] = DEFAULT_BUDGET,
    grade: Annotated[
        str | None,
        option("Grading", f"Give the chance of each answer. Rules: {', '.join(GRADE_NAMES)}.", metavar="RULE"),
    ] = None,
    reference: Annotated[
        list[str] | None, option("Grading", "The right answer. Repeat it if several are right.", metavar="TEXT")
    ] = None,
    grade_timeout: Annotated[
        float,
        option("Grading", f"The time that a grading command may take. Default: {GRADE_TIMEOUT:g}.", metavar="SECONDS"),
    ] = GRADE_TIMEOUT,
    records: Annotated[
        str | None,
        option("Record", "Find where saved outputs went wrong. -p then picks records.", "--from", metavar="RECORDS"),
    ] = None,
    tree: Annotated[bool, option("Output", "Draw the outputs as a prefix tree.", "--tree")] = False,
    full: Annotated[bool, option("Output", "Shorten nothing.", "--full")] = False,
    output_format: Annotated[
        Literal["auto", "table", "json", "jsonl", "html"],
        option("Output", "table, json, jsonl or html.", "--format", metavar="FORMAT"),
    ] = "auto",
) -> int:
    """List the likeliest whole outputs, and the chance of a right one.

    Examples:
        decode outcomes "Name a colour." -p top_p --max-new-tokens 8
        decode outcomes "What is 7 times 8?" --grade number --reference 56
        decode outcomes --from run.jsonl --grade number --reference 56
    """
    if profile and len(profile) > 1:
        raise DecodeError("outcomes takes one profile", "run it once for each")
    if grade is None and (reference or records is not None):
        raise DecodeError(f"{'--reference' if reference else '--from'} needs a rule", "add --grade RULE")
    grader_for(grade, grade_timeout)  # A misspelt rule should fail before the model loads.
    flags = keys.settings()
    if "num_return_sequences" in flags:
        raise DecodeError("the search covers all outputs, so -n would be ignored", "use --top")

    chosen_profile = profile[0] if profile else None
    start: _Start
    source = None
    if records is not None:
        if inputs != InputOptions():
            raise DecodeError("--from takes its prompts from the records", "remove other inputs")
        found = _matching(records, which.filter(chosen_profile), model)
        start = partial(_from_records, found, model, flags)
        total: int | None = len(found)
    elif which != WhichOptions():
        raise DecodeError("--id, --index and --last need --from RECORDS")
    else:
        refuse_servers([model.model], "outcomes")
        cell = read_cell(chosen_profile or "sample", flags, model, inputs)
        prompts = read_prompts(inputs, [cell])
        source = None if isinstance(prompts, Prompt) else prompts
        total = source.total if source else 1

        def start(**options: Any) -> Generator[Outcomes]:
            bench = load_workbench(replace(model, model=cell.about.model))
            # Reading the prompts has already applied --last-message, so the workbench must not apply it again.
            options["last_message"] = "continue" if inputs.last_message else None
            return bench.outcomes(prompts, cell, truncate=inputs.truncate, **options)

    with Destination(file.out, overwrite=file.overwrite) as destination:
        chosen = destination.choose_format(output_format, "table", tree=tree)
        sink = _sink(chosen, destination, many=total != 1, full=full, tree=tree)
        results = start(
            top=top,
            budget=budget,
            grade=grade,
            reference=reference[0] if reference and len(reference) == 1 else reference,
            grade_timeout=grade_timeout,
            watch=lambda _: destination.check_reader(),
        )
        status = _write(results, sink, destination, total)
    if source and source.failure:
        raise source.failure
    return status


def _matching(location: str, wanted: saved.RecordFilter, model: ModelOptions) -> list[Output]:
    found = list(map(saved.to_output, wanted.read(location)))
    for record in found:
        refuse_replay(model, record, "outcomes --from")
    if model.model is None and len({model_key(record.runtime) for record in found}) > 1:
        raise DecodeError(f"the records in {location} are from several models", "choose with --profile")
    return found


def _from_records(records: list[Output], model: ModelOptions, flags: Settings, **options: Any) -> Generator[Outcomes]:
    overrides: dict[str, Any] = dict(flags)
    return load_as_recorded(model, records[0]).outcomes(records, **options, **overrides)


_Sink = OutcomesView | OutcomesPage | JsonSink | JsonLinesSink


def _sink(chosen: str, destination: Destination, *, many: bool, full: bool, tree: bool) -> _Sink:
    if chosen == "csv":
        raise DecodeError("outcomes writes a table, JSON or a page, not csv", "end the file's name with .json")
    if chosen in ("table", "text"):
        return OutcomesView(destination.console(), many=many, full=full, tree=tree)
    if full:
        note_idle_full(chosen)
    if chosen == "html":
        return OutcomesPage(destination.write)
    return JsonSink(destination.write) if chosen == "json" else JsonLinesSink(destination.write)


def _write(results: Generator[Outcomes], sink: _Sink, destination: Destination, total: int | None) -> int:
    """Returns the exit status. Even after Ctrl-C, what was written is left well formed."""
    notes = Notes(names_profiles=False, strict=False)
    shared = sink.console if isinstance(sink, OutcomesView) and destination.is_terminal else None
    with closing(sink), live.progress_bar(total, shared, "prompts") as progress:
        for found in uninterrupted(results):
            result = found
            if failure := found.record.failure:
                result = replace(found, record=with_failure(found.record, failure, as_flag))
            notes.add(replace(result.record, extra={}))
            sink.add(result)
            progress.advance()
    notes.close()
    return notes.status
