"""The files of `--references`, which hold one reference a line in step with the prompts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from decodecli.errors import InputError
from decodecli.files.rows import lines, text_rows
from decodecli.files.text import name_of, open_text
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import Entry, Prompt, check_encoding

_NO_PROMPT = "some blank lines among the prompts have a reference, which is skipped with them"
_NO_REFERENCE = "some prompts have a blank line in --references, and so no reference"


def with_references(entries: Iterable[Entry], name: str, locations: Sequence[str], layout: Layout) -> Iterator[Entry]:
    """Give each prompt its line of every file. Whether the files are aligned is known only after the last entry."""
    files = {name_of(location): _read_lines(location) for location in locations}
    count = last_prompt = 0  # Both count the lines of a text, blank or not, and the prompts of any other format.
    unpaired: dict[str, str] = {}  # The first place of each kind where only one side is blank.
    for entry in entries:
        if entry.prompt or entry.is_line:
            found = [line for own in files.values() for line in own[count : count + 1] if line.strip()]
            count += 1
            if entry.prompt:
                last_prompt = count
                change = partial(_with_reference, found, layout)
                entry = entry._replace(prompt=entry.prompt.with_each_variant(change))
            if bool(found) != bool(entry.prompt):
                unpaired.setdefault(_NO_PROMPT if found else _NO_REFERENCE, entry.where)
        yield entry

    for file, own in files.items():
        last_reference = max((number for number, line in enumerate(own, 1) if line.strip()), default=0)
        # Blank lines at the end are padding, unless they stand for missing references in a file of the right length.
        if last_reference != last_prompt and (len(own) != count or not last_reference or _NO_PROMPT in unpaired):
            cause = f"--references {file} ends at line {last_reference:,}, but {name} needs {last_prompt:,}"
            raise InputError(cause, "give one line for each prompt, and keep blank lines in step")
    for problem, where in unpaired.items():
        layout.note(f"{problem}; the first is at {where}")


def _read_lines(location: str) -> list[str]:
    name = name_of(location)
    with open_text(location) as file:
        rows = list(text_rows(lines(file, name), name))
    for row in rows:
        try:
            check_encoding({"the reference": row.value})
        except InputError as error:
            raise error.at(row.where) from None
    return [row.value for row in rows]


def _with_reference(found: Sequence[str], layout: Layout, prompt: Prompt) -> Prompt:
    """A reference that the row had already is kept among its fields."""
    parts = [layout.listed("reference", line) for line in found]
    references = [one for part in parts for one in ([part] if isinstance(part, str) else part)]
    displaced = {"reference": prompt.reference, "reference_ids": prompt.reference_ids}
    fields = prompt.fields | {name: value for name, value in displaced.items() if value is not None}
    reference = references[0] if len(references) == 1 else references or None
    return replace(prompt, reference=reference, reference_ids=None, fields=fields)
