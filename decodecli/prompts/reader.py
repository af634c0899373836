"""Reading several files and pipes as one run of prompts, with their ids, references and files' names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from decodecli.errors import DecodeError, InputError
from decodecli.files.rows import Row
from decodecli.files.spool import Spool
from decodecli.files.text import STDIN, files_in, is_file, name_of
from decodecli.prompts.choices import READINGS, Reading, best_reading
from decodecli.prompts.formats import InputFormat, is_folder, is_plain_text, read_rows, short_names
from decodecli.prompts.layout import Layout
from decodecli.prompts.paths import has_options
from decodecli.prompts.prompt import Entry, LastMessage, Prompt, read_variants, with_last_message, with_letters
from decodecli.prompts.references import with_references


class Input(NamedTuple):
    name: str
    entries: Iterable[Entry]
    is_pipe: bool  # Whether reading an entry may have to wait.


@dataclass(frozen=True)
class Reader:
    """How rows become prompts. The examples of `--shots-from` are read in the same way as the prompts."""

    input_format: InputFormat | None
    layouts: Sequence[Layout]
    last_message: LastMessage | None = None
    columns: Sequence[str] = ()
    folder: Path | None = None  # If given, a path in an id is relative to this folder, rather than as it was typed.

    def open(self, locations: Sequence[str], references: Sequence[str] = (), *, keep: bool = False) -> Input:
        """With `keep`, the entries can be iterated more than once. Otherwise they are read lazily, if they can be."""
        name = " and ".join(map(name_of, locations))
        files = _expand_locations(locations, self.input_format)
        entries = self._entries(files, are_named=len(files) > 1 or files != list(locations))
        if references:
            entries = with_references(entries, name, references, self.layouts[0])
        # Only the whole input shows whether the references are aligned, and how they name their options.
        if not (keep or references or any(has_options(layout.template or "") for layout in self.layouts)):
            is_pipe = not all(is_file(file) or is_folder(file) for file in files)
            return Input(name, _with_letters(entries, READINGS), is_pipe)
        whole = _spooled(entries)
        readings: list[Reading] = [self._reading(whole, name), "letter"]
        return Input(name, _spooled(_with_letters(whole, readings)), is_pipe=False)

    def _entries(self, locations: Sequence[str], *, are_named: bool) -> Iterator[Entry]:
        note = self.layouts[0].note
        position = 0  # Positions continue from one input to the next.
        earlier_ids: set[str] = set()
        for location, file in zip(locations, short_names(locations), strict=True):
            start = position
            ids = set()
            is_line = is_plain_text(location, self.input_format)
            for row in read_rows(location, self.input_format, self.layouts[0], self.columns):
                if row.blank:
                    yield Entry(row.where, None, is_line)
                    continue
                position += 1
                prompt = self._prompt(row, position)
                if prompt.id in earlier_ids:
                    note(f"ids in {name_of(location)} that an earlier input used get its name as a prefix")
                    path = os.path.relpath(location, self.folder) if self.folder and location != STDIN else location
                    prompt = replace(prompt, id=f"{path}:{prompt.id}")
                ids.add(prompt.id)
                if are_named:
                    prompt = prompt.with_each_variant(partial(_with_file, file))
                yield Entry(row.where, prompt, is_line)
            if position == start and len(locations) > 1:
                note(f"{name_of(location)} holds no prompts")
            earlier_ids |= ids

    def _prompt(self, row: Row, position: int) -> Prompt:
        if row.error:
            own_id = row.value.get("id") if isinstance(row.value, dict) else None
            return Prompt(own_id or str(position), error=row.error.at(row.where))
        return with_last_message(read_variants(row.value, position, self.layouts, row.where), self.last_message)

    def _reading(self, entries: Iterable[Entry], name: str) -> Reading:
        """How the references name the options that a template lays out."""
        variants = (one for _, prompt, _ in entries if prompt for one in (prompt, *prompt.variants.values()))
        reading = best_reading(
            (one.choices, reference)
            for one in variants
            if one.choices and one.is_lettered
            for reference in one.references
        )
        if reading != "letter":
            self.layouts[0].note(f"each reference in {name} is read as an option's {reading}, and becomes its letter")
        return reading


def _spooled(entries: Iterable[Entry]) -> Spool[Entry]:
    spool = Spool[Entry]("the prompts")
    for entry in entries:
        spool.add(entry)
    return spool


def _with_letters(entries: Iterable[Entry], readings: Sequence[Reading]) -> Iterator[Entry]:
    for entry in entries:
        yield entry._replace(prompt=with_letters(entry.prompt, readings, entry.where)) if entry.prompt else entry


def _with_file(file: str, prompt: Prompt) -> Prompt:
    return replace(prompt, fields={"file": file} | prompt.fields)


def _expand_locations(locations: Sequence[str], input_format: InputFormat | None) -> list[str]:
    """Check that each input exists. If a format is given, replace each folder with the files in it."""
    expanded: dict[str, str] = {}
    for location in locations:
        if location != STDIN:
            try:
                os.stat(location)  # noqa: PTH116 - Path would take an empty name for the current folder.
            except OSError as error:
                raise InputError(f"cannot read {location}: {error.strerror}") from None
        members = map(str, files_in(Path(location))) if input_format and is_folder(location) else [location]
        for member in members:
            key = member if member == STDIN else os.path.realpath(member)
            if key in expanded:
                raise DecodeError(f"--prompts names {name_of(member)} twice", "for several outputs a prompt, use -n")
            expanded[key] = member
    return list(expanded.values())
