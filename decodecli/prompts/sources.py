"""Prompts from files, checked before any work starts, or from a pipe, as they arrive."""

import hashlib
import json
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from decodecli.errors import DecodeError, RunError, first_line
from decodecli.files.folders import files_in
from decodecli.files.rows import Row
from decodecli.files.spool import Spool
from decodecli.files.text import STDIN, is_file, name_of
from decodecli.prompts import formats
from decodecli.prompts.formats import InputFormat, is_folder
from decodecli.prompts.last_message import LastMessage, with_last_message
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import Prompt, read_under
from decodecli.prompts.shard import WHOLE, Shard

_READ_AHEAD = 256


class _Found(NamedTuple):
    prompt: Prompt
    where: str
    in_shard: bool


class PromptSource:
    """An iterator of prompts. Building one raises `DecodeError` if the input as a whole is unusable."""

    def __init__(
        self,
        locations: str | Sequence[str],
        input_format: InputFormat | None = None,
        template: str | Sequence[str | None] | None = None,
        shard: Shard = WHOLE,
        *,
        fields: Sequence[str] = (),
        last_message: LastMessage | None = None,
    ) -> None:
        """Each location is a file, a folder, or `-` for standard input. `fields` are the texts of `--field`."""
        locations = [locations] if isinstance(locations, str) else locations
        self.name = " and ".join(map(name_of, locations))
        self.total: int | None = None  # unknown if any input is a pipe
        self.digest: str | None = None  # likewise
        self.rows = 0  # read so far, blank ones included
        self.failure: DecodeError | None = None  # why a pipe could not be read to its end
        templates = [template] if template is None or isinstance(template, str) else template
        self._layouts = Layout.for_each(templates, fields)
        self._layout = self._layouts[0]
        self._locations = _expanded(locations, input_format)
        self._format = input_format
        self._shard = shard
        self._last_message = last_message
        self._spool: Spool[Prompt] | None = None
        self._queue: queue.Queue[Prompt | None] | None = None
        if all(is_file(location) or is_folder(location) for location in self._locations):
            self._spool = self._check_and_keep()
            self._prompts = iter(self._spool)
        else:
            self._prompts = self._listen()

    def __iter__(self) -> "PromptSource":
        return self

    def __next__(self) -> Prompt:
        return next(self._prompts)

    def ready(self) -> bool:
        """Whether `next` would return at once. The workbench asks, so that a slow pipe stalls no running job."""
        return self._queue is None or not self._queue.empty()

    def preview(self) -> Iterable[Prompt]:
        """All the prompts, without using them up. A pipe is read to its end for that."""
        if self._spool is not None:
            return iter(self._spool)
        every = list(self._prompts)
        self._prompts = iter(every)
        self._queue = None
        return every

    def changed(self, change: Callable[[Prompt], Prompt]) -> "PromptSource":
        self._prompts = map(change, self._prompts)
        return self

    def _read(self) -> Iterator[_Found]:
        """Every prompt of every shard. Positions run on from one input to the next."""
        position = 0
        taken: set[str] = set()  # the ids of earlier inputs
        for location in self._locations:
            start = position
            ids = set()
            for row in formats.rows(location, self._format, self._layout):
                if row.blank:
                    if self._shard == WHOLE:
                        self.rows += 1
                    continue
                position += 1
                in_shard = self._shard.holds(position)
                if in_shard:
                    self.rows += 1
                prompt = self._prompt(row, position)
                if prompt.id in taken:
                    self._layout.note(f"ids in {name_of(location)} that an earlier input has get its name in front")
                    prompt = replace(prompt, id=f"{location}:{prompt.id}")
                ids.add(prompt.id)
                yield _Found(replace(prompt, row=self.rows), row.where, in_shard)
            if position == start and len(self._locations) > 1:
                self._layout.note(f"{name_of(location)} holds no prompts")
            taken |= ids

    def _prompt(self, row: Row, position: int) -> Prompt:
        if row.problem:
            own_id = row.value.get("id") if isinstance(row.value, dict) else None
            return Prompt(own_id or str(position), error=f"{row.where}: {row.problem}")
        return with_last_message(read_under(row.value, position, self._layouts, row.where), self._last_message)

    def _check_and_keep(self) -> Spool[Prompt]:
        """The copy lets the files change or go while the job runs."""
        spool = Spool[Prompt]("the prompts")
        digest = hashlib.sha256()
        seen: set[str] = set()
        problems: dict[str | None, str | None] = {}  # By template: its first error, until a prompt is usable.
        for prompt, where, in_shard in self._read():
            if prompt.id in seen and not prompt.error:
                cure = "give each prompt its own, or number them with --field id="
                raise DecodeError(f"{where}: the id {prompt.id!r} is repeated", cure)
            seen.add(prompt.id)
            digest.update(json.dumps(prompt.content).encode())
            for layout in self._layouts:
                error = prompt.under(layout.template).error
                if not error or layout.template not in problems:
                    problems[layout.template] = error
            if in_shard:
                spool.add(prompt)
        if not problems:
            raise DecodeError(f"{self.name} holds no prompts")
        for problem in filter(None, problems.values()):
            raise DecodeError(problem)
        self._layout.check_all_found(self.name)
        self.total = len(spool)
        self.digest = digest.hexdigest()[:16]
        return spool

    def _listen(self) -> Iterator[Prompt]:
        self._queue = queue.Queue(_READ_AHEAD)
        threading.Thread(target=self._fill, args=[self._queue], daemon=True).start()
        first = self._queue.get()
        if first is not None:
            return chain([first], iter(self._queue.get, None))
        if self.failure or self._shard == WHOLE:
            raise self.failure or DecodeError(f"{self.name} holds no prompts")
        return iter(())

    def _fill(self, arrivals: queue.Queue[Prompt | None]) -> None:
        try:
            for found in self._read():
                if found.in_shard:
                    arrivals.put(found.prompt)
        except DecodeError as error:
            self.failure = error
        except Exception as error:  # left to end this thread, it would pass for the end of the input
            self.failure = RunError(f"cannot read {self.name}: {first_line(error)}")
        finally:
            arrivals.put(None)


def _expanded(locations: Sequence[str], input_format: InputFormat | None) -> list[str]:
    """The inputs, each known to exist. With a format, a folder stands for its files, and not for documents."""
    expanded: dict[str, str] = {}
    for location in locations:
        if location != STDIN:
            try:
                os.stat(location)  # noqa: PTH116 - Path would take an empty name for the current folder
            except OSError as error:
                raise DecodeError(f"cannot read {location}: {error.strerror}") from None
        members = map(str, files_in(Path(location))) if input_format and is_folder(location) else [location]
        for member in members:
            key = member if member == STDIN else os.path.realpath(member)
            if key in expanded:
                raise DecodeError(f"--prompts names {name_of(member)} twice", "for several outputs a prompt, use -n")
            expanded[key] = member
    return list(expanded.values())
