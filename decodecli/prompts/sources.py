"""The prompts of a job. Files are validated before any work starts, and a pipe is streamed as its lines arrive."""

import hashlib
import json
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from decodecli.errors import DecodeError, InputError, RunError, first_line
from decodecli.files.spool import Spool
from decodecli.prompts.examples import Draw, Examples
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import LastMessage, Prompt
from decodecli.prompts.reader import Reader

_READ_AHEAD = 256


class Shard(NamedTuple):
    """Every n-th prompt of a job. Shard 0 is the same as shard n, so that a job array can count from 0 or from 1."""

    number: int
    of: int

    @staticmethod
    def parse(text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[2]) < max(int(match[1]), 1):
            raise DecodeError(f"--shard {text}: expected I/N with I at most N, such as 1/4")
        return Shard(int(match[1]), int(match[2]))

    def holds(self, position: int) -> bool:
        return (position - self.number) % self.of == 0


WHOLE = Shard(1, 1)


class PromptSource:
    """An iterator of prompts. The constructor raises `DecodeError` if the input as a whole is unusable."""

    def __init__(
        self,
        locations: str | Sequence[str],
        input_format: InputFormat | None = None,
        template: str | Sequence[str | None] | None = None,
        shard: Shard = WHOLE,
        *,
        fields: Sequence[str] = (),
        key_fields: Sequence[str] = (),
        last_message: LastMessage | None = None,
        columns: Sequence[str] = (),
        splits: Sequence[str] = (),
        references: Sequence[str] = (),
        limit: int | None = None,
        shots: Draw | None = None,
        folder: Path | None = None,
    ) -> None:
        """Each location is a file, a folder, or `-` for standard input. The keywords are the options of that name."""
        templates = [template] if template is None or isinstance(template, str) else template
        self._layouts = Layout.for_each(templates, fields, key_fields, splits)
        reader = Reader(input_format, self._layouts, last_message, columns, folder)
        locations = [locations] if isinstance(locations, str) else locations
        given = reader.open(locations, references, keep=shots is not None and shots.source is None)
        self.name = given.name
        self.total: int | None = None  # The total and the digest are None if a pipe is streamed.
        self.digest: str | None = None
        self.rows = 0  # The number of rows read so far, including blank ones.
        self.failure: DecodeError | None = None  # The error that stopped a pipe from being read to its end.
        self._entries = given.entries
        self._examples = Examples(shots, reader, given) if shots else None
        self._shard = shard
        self._limit = limit
        self._spool: Spool[Prompt] | None = None
        self._queue: queue.Queue[Prompt | None] | None = None
        if given.is_pipe:
            self._prompts = self._stream()
        else:
            self._spool = self._validate_and_spool()
            self._prompts = iter(self._spool)

    def __iter__(self) -> "PromptSource":
        return self

    def __next__(self) -> Prompt:
        return next(self._prompts)

    def ready(self) -> bool:
        """Whether `next` would return at once. Callers ask first, so that a slow pipe cannot stall running jobs."""
        return self._queue is None or not self._queue.empty()

    def preview(self) -> Iterable[Prompt]:
        """All the prompts, without consuming them. A pipe is read to its end."""
        if self._spool is not None:
            return iter(self._spool)
        every = list(self._prompts)
        self._prompts = iter(every)
        self._queue = None
        return every

    def transform(self, change: Callable[[Prompt], Prompt]) -> "PromptSource":
        """Apply `change` to each prompt that is yielded from now on."""
        self._prompts = map(change, self._prompts)
        return self

    def _read(self) -> Iterator[tuple[Prompt, str, bool]]:
        """Yield every prompt up to the limit, with its place in the input and whether it is in this shard."""
        position = 0
        for where, prompt, _ in self._entries:
            if prompt is None:
                if self._shard == WHOLE:
                    self.rows += 1
                continue
            position += 1
            in_shard = self._shard.holds(position)
            if in_shard:
                self.rows += 1
            yield replace(self._examples.give(prompt) if self._examples else prompt, row=self.rows), where, in_shard
            if position == self._limit:
                return

    def _validate_and_spool(self) -> Spool[Prompt]:
        """Read all the files and copy their prompts, so that the files may change or disappear while the job runs."""
        spool = Spool[Prompt]("the prompts")
        digest = hashlib.sha256()
        seen: set[str] = set()
        # For each template, this holds a prompt that is usable, or else the first one that failed.
        examples: dict[str | None, Prompt] = {}
        for prompt, where, in_shard in self._read():
            if prompt.id in seen and not prompt.error:
                fixes = "give each prompt its own", "number them with --field id="
                raise InputError(f"the id {prompt.id!r} is repeated", *fixes).at(where)
            seen.add(prompt.id)
            digest.update(json.dumps(prompt.content).encode())
            for layout in self._layouts:
                variant = prompt.for_template(layout.template)
                if not variant.error or layout.template not in examples:
                    examples[layout.template] = variant
            if in_shard:
                spool.add(prompt)
        if not examples:
            raise InputError(f"{self.name} holds no prompts")
        for example in examples.values():
            example.check()
        self._layouts[0].check_all_found(self.name)
        self.total = len(spool)
        self.digest = digest.hexdigest()[:16]
        return spool

    def _stream(self) -> Iterator[Prompt]:
        """Read ahead in a thread. Wait here for the first prompt, so that an unusable pipe raises at once."""
        self._queue = queue.Queue(_READ_AHEAD)
        threading.Thread(target=self._fill_queue, args=[self._queue], daemon=True).start()
        first = self._queue.get()
        if first is not None:
            return chain([first], iter(self._queue.get, None))
        if self.failure or self._shard == WHOLE:
            raise self.failure or InputError(f"{self.name} holds no prompts")
        return iter(())

    def _fill_queue(self, arrivals: queue.Queue[Prompt | None]) -> None:
        try:
            for prompt, _, in_shard in self._read():
                if in_shard:
                    arrivals.put(prompt)
        except DecodeError as error:
            self.failure = error
        except Exception as error:  # An uncaught error would look like the end of the input.
            self.failure = RunError(f"cannot read {self.name}: {first_line(error)}")
        finally:
            arrivals.put(None)
