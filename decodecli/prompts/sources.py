"""Prompts from a file, checked before any work starts, or from a pipe, as they arrive."""

import io
import queue
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from decodecli import textfiles
from decodecli.errors import DecodeError
from decodecli.prompts import formats
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.prompt import Prompt, placeholders, to_prompt

_READ_AHEAD = 256


class PromptSource:
    """An iterator of prompts. Building one raises `DecodeError` if the input as a whole is unusable."""

    def __init__(self, location: str, input_format: InputFormat | None = None, template: str | None = None) -> None:
        path = Path(location)
        self.name = "standard input" if location == "-" else location
        self.total: int | None = None  # known for a file only
        self.rows = 0  # read so far, blank ones included
        self.failure: DecodeError | None = None  # why a pipe could not be read to its end
        self._format = input_format or formats.ENDINGS.get(path.suffix.lower(), "text")
        self._template = template
        self._queue: queue.Queue[Prompt | None] | None = None
        if location != "-" and path.is_file():
            encoding = textfiles.encoding_of(path)
            self.total = self._check(self._read(textfiles.open_text(path, encoding)))
            self._prompts = self._read(textfiles.open_text(path, encoding))
        else:
            self._prompts = self._listen(open_pipe(location))

    def __iter__(self) -> "PromptSource":
        return self

    def __next__(self) -> Prompt:
        return next(self._prompts)

    def ready(self) -> bool:
        """Whether `next` would return at once. The workbench asks, so that a slow pipe stalls no running job."""
        return self._queue is None or not self._queue.empty()

    def _read(self, file: TextIO) -> Iterator[Prompt]:
        position, self.rows, seen = 0, 0, set[str]()
        with file:
            for row in formats.rows(file, self.name, self._format, placeholders(self._template or "")):
                self.rows += 1
                if row.blank:
                    continue
                position += 1
                prompt = to_prompt(row.value, position, self._template, row.where)
                if row.problem:
                    prompt = Prompt(prompt.id, error=f"{row.where}: {row.problem}")
                elif prompt.id in seen and self.total is None and self._queue is None:
                    raise DecodeError(f"{row.where}: the id {prompt.id!r} is repeated; give each prompt its own")
                seen.add(prompt.id)
                yield replace(prompt, row=self.rows)

    def _check(self, prompts: Iterator[Prompt]) -> int:
        total, usable, first_error = 0, 0, None
        for prompt in prompts:
            total, usable, first_error = total + 1, usable + (not prompt.error), first_error or prompt.error
        if not usable:
            raise DecodeError(first_error or f"{self.name} holds no prompts")
        return total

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
        if first is None:
            raise self.failure or DecodeError(f"{self.name} holds no prompts")
        return (prompt for part in ([first], iter(arrivals.get, None)) for prompt in part)


def open_pipe(location: str) -> TextIO:
    """Not `sys.stdin`: Python aborts at exit if another thread is still reading that."""
    try:
        raw = io.BufferedReader(io.FileIO(0, closefd=False) if location == "-" else io.FileIO(location))
        encoding = textfiles.marked_encoding(raw.peek(4)) or "utf-8"
    except OSError as error:
        raise DecodeError(f"cannot read {location}: {error.strerror}") from None
    # Bad bytes become lone surrogates, which fail their own prompt and no other.
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
