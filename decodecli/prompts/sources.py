"""Prompts from a file, checked before any work starts, or from a pipe, as they arrive."""

import hashlib
import io
import json
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

from decodecli.errors import DecodeError
from decodecli.files.text import encoding_of, marked_encoding, open_text
from decodecli.prompts import formats
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.prompt import Prompt, placeholders, to_prompt

_READ_AHEAD = 256


class Shard(NamedTuple):
    """Every n-th prompt. Job arrays count from 0 or from 1, so shard 0 is shard n and either way covers all."""

    number: int
    of: int

    @staticmethod
    def parse(text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or not 0 < int(match[2]) >= int(match[1]):
            raise DecodeError(f"--shard {text}: expected I/N with I at most N, such as 1/4")
        return Shard(int(match[1]), int(match[2]))

    def holds(self, position: int) -> bool:
        return (position - self.number) % self.of == 0


WHOLE = Shard(1, 1)


class PromptSource:
    """An iterator of prompts. Building one raises `DecodeError` if the input as a whole is unusable."""

    def __init__(
        self, location: str, input_format: InputFormat | None = None, template: str | None = None, shard: Shard = WHOLE
    ) -> None:
        path = Path(location)
        self.name = "standard input" if location == "-" else location
        self.total: int | None = None  # known for a file only
        self.digest: str | None = None  # likewise
        self.rows = 0  # read so far, blank ones included
        self.failure: DecodeError | None = None  # why a pipe could not be read to its end
        self._format = input_format or formats.ENDINGS.get(path.suffix.lower(), "text")
        self._template, self._shard = template, shard
        self._reread: Callable[[], Iterator[Prompt]] | None = None
        self._where = self.name  # the row read last
        self._queue: queue.Queue[Prompt | None] | None = None
        if location != "-" and path.is_file():
            encoding = encoding_of(path)
            self._reread = lambda: self._read(open_text(path, encoding))
            self._check(self._read(open_text(path, encoding), WHOLE))
            self._prompts = self._reread()
        else:
            self._prompts = self._listen(open_pipe(location))

    def __iter__(self) -> "PromptSource":
        return self

    def __next__(self) -> Prompt:
        return next(self._prompts)

    def ready(self) -> bool:
        """Whether `next` would return at once. The workbench asks, so that a slow pipe stalls no running job."""
        return self._queue is None or not self._queue.empty()

    def preview(self) -> Iterable[Prompt]:
        """All the prompts, without using them up. A pipe is read to its end for that."""
        if self._reread:
            return self._reread()
        every = list(self._prompts)
        self._prompts, self._queue = iter(every), None
        return every

    def changed(self, change: Callable[[Prompt], Prompt]) -> "PromptSource":
        self._prompts = map(change, self._prompts)
        return self

    def _read(self, file: TextIO, shard: Shard | None = None) -> Iterator[Prompt]:
        position, self.rows, shard = 0, 0, shard or self._shard
        with file:
            for row in formats.rows(file, self.name, self._format, placeholders(self._template or "")):
                position += not row.blank
                self.rows += shard == WHOLE or (not row.blank and shard.holds(position))
                if row.blank or not shard.holds(position):
                    continue
                prompt = to_prompt(row.value, position, self._template, row.where)
                if row.problem:
                    prompt = Prompt(prompt.id, error=f"{row.where}: {row.problem}")
                self._where = row.where
                yield replace(prompt, row=self.rows)

    def _check(self, prompts: Iterator[Prompt]) -> None:
        seen, whole, usable, first_error, self.total = set[str](), hashlib.sha256(), False, None, 0
        for position, prompt in enumerate(prompts, 1):
            if prompt.id in seen and not prompt.error:
                raise DecodeError(f"{self._where}: the id {prompt.id!r} is repeated; give each prompt its own")
            seen.add(prompt.id)
            whole.update(json.dumps(prompt.content).encode())
            usable, first_error = usable or not prompt.error, first_error or prompt.error
            self.total += self._shard.holds(position)
        if not usable:
            raise DecodeError(first_error or f"{self.name} holds no prompts")
        self.digest = whole.hexdigest()[:16]

    def _listen(self, file: TextIO) -> Iterator[Prompt]:
        arrivals = self._queue = queue.Queue(_READ_AHEAD)

        def fill() -> None:
            try:
                for prompt in self._read(file):
                    arrivals.put(prompt)
            except DecodeError as error:
                self.failure = error
            except (OSError, UnicodeError) as error:
                self.failure = DecodeError(f"cannot read {self.name}: {error}")
            finally:
                arrivals.put(None)

        threading.Thread(target=fill, daemon=True).start()
        first = arrivals.get()
        if first is None and (self.failure or self._shard == WHOLE):
            raise self.failure or DecodeError(f"{self.name} holds no prompts")
        if first is None:
            return iter(())
        return (prompt for part in ([first], iter(arrivals.get, None)) for prompt in part)


def open_pipe(location: str) -> TextIO:
    """Not `sys.stdin`: Python aborts at exit if another thread is still reading that."""
    try:
        raw = io.BufferedReader(io.FileIO(0, closefd=False) if location == "-" else io.FileIO(location))
        encoding = marked_encoding(raw.peek(4)) or "utf-8"
    except OSError as error:
        raise DecodeError(f"cannot read {location}: {error.strerror}") from None
    # Bad bytes become lone surrogates, which fail their own prompt and no other.
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
