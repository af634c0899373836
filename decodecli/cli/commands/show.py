from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Annotated

import typer

from decodecli import Output, load
from decodecli.cli import guard
from decodecli.cli.destination import Destination
from decodecli.cli.options.output import FileOptions, FormatOption, FullOption, TreeOption
from decodecli.cli.options.record import WhichOptions
from decodecli.cli.typer_app import option
from decodecli.cli.writer import DifferenceNotes, Notes, note_idle_full, record_sink
from decodecli.profiles.resolve import unique_name
from decodecli.render import sinks
from decodecli.render.page import PageSink
from decodecli.render.saved_view import SavedView
from decodecli.render.settings import profile_identity


def show(
    records: Annotated[
        list[str], typer.Argument(metavar="RECORDS...", help="Files of records, or - for standard input.")
    ],
    which: WhichOptions,
    file: FileOptions,
    profile: Annotated[
        str | None, option("Record", "Pick records by their profile.", "--profile", "-p", metavar="NAME")
    ] = None,
    output_format: FormatOption = "auto",
    full: FullOption = False,
    tree: TreeOption = False,
) -> int:
    """Show saved records as tables, text, a tree or a page.

    Examples:
        decode show run.jsonl
        decode show branches.jsonl --tree
        decode show sweep.jsonl --id 7 -o prompt-7.html
    """
    guard.protect(*records)
    outputs = _by_prompt(which.filter(profile).outputs(chain.from_iterable(map(load, records)), ", ".join(records)))
    start = list(islice(outputs, 2))
    with Destination(file.out, overwrite=file.overwrite) as destination:
        chosen = destination.choose_format(output_format, "table", tree=tree)
        many = len(start) > 1
        sink: sinks.Sink
        if chosen == "table":
            sink = SavedView(destination.console(), many=many, full=full, tree=tree)
        elif chosen == "html":
            sink = PageSink(destination.write, expected=0)
        elif chosen == "text" and (many or len(start[0]) > 1):
            sink = sinks.LinesSink(destination.write)
        else:
            sink = record_sink(chosen, destination.write, expected=len(start[0]))

        if full and chosen != "table":
            note_idle_full(chosen)
        every = [sink, DifferenceNotes()] if chosen == "text" else [sink]
        groups: Iterator[list[Output]] = chain(start, outputs)
        if chosen in ("table", "html", "text"):  # The other formats hold the records as they were.
            groups = _named_apart(groups)
        notes = Notes(names_profiles=True, strict=False)
        try:
            for output in chain.from_iterable(groups):
                notes.add(output)
                for sink in every:
                    sink.add(output)
        finally:
            for sink in every:
                sink.close()
        notes.close()
    return 0


def _by_prompt(outputs: Iterator[Output]) -> Iterator[list[Output]]:
    """Group consecutive records of the same prompt. Different files may use one id for different prompts."""
    for row, (_, group) in enumerate(groupby(outputs, lambda output: (output.id, output.prompt)), 1):
        yield [replace(output, row=row) for output in group]


def _named_apart(groups: Iterator[list[Output]]) -> Iterator[list[Output]]:
    """Number a profile's name if it comes again with other settings, as it may in a second file."""
    names: dict[tuple[str, str, int], str] = {}
    for group in groups:
        repeats: Counter[tuple[str, str, int]] = Counter()  # Runs that differ only in their seed repeat an index.
        renamed = []
        for output in group:
            profile = output.profile, profile_identity(output)
            key = (*profile, repeats[*profile, output.index])
            repeats[*profile, output.index] += 1
            if key not in names:
                names[key] = unique_name(output.profile, names.values())
            renamed.append(replace(output, profile=names[key]))
        yield renamed
