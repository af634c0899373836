"""Writing what was found: records, a profile, a page, and the file that a crash leaves."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from decodecli import DecodeError, Output
from decodecli.explorer import turning
from decodecli.explorer.line import Line
from decodecli.explorer.session import Session
from decodecli.profiles.schema import to_yaml
from decodecli.records.identity import recorded_adapter, recorded_model
from decodecli.render import sinks
from decodecli.render.page import PageSink

RECORD_ENDINGS = (".jsonl", ".ndjson", ".json", "")


class Keeper:
    def __init__(self, session: Session, path: Path | None) -> None:
        """`path` is for the records, and may be replaced."""
        self.path = path
        self._session = session
        self._own = {path.resolve()} if path else set()

    def claim(self, typed: str, endings: Sequence[str]) -> Path:
        """A file that is new, or that the explorer has written before."""
        path = Path(os.path.expanduser(typed.strip()))  # noqa: PTH111 - Path raises on an unknown user
        if not path.name or path.suffix.lower() not in endings:
            raise DecodeError(f"give a file name that ends with {endings[0]}")
        if os.path.lexists(path) and path.resolve() not in self._own:
            raise DecodeError(f"{path} exists", "choose another name")
        return path

    async def save_records(self, path: Path) -> int:
        """Returns how many there were."""
        lines = await self._finished_lines()
        pieces: list[str] = []
        sink = sinks.JsonSink(pieces.append) if path.suffix.lower() == ".json" else sinks.JsonLinesSink(pieces.append)
        _pour(lines, sink)
        self._write(path, "".join(pieces))
        self._session.kept.update(lines)
        self.path = path
        return len(lines)

    async def export_page(self, path: Path) -> None:
        pieces: list[str] = []
        _pour(await self._finished_lines(), PageSink(pieces.append, expected=0))
        self._write(path, "".join(pieces))

    def save_profile(self, path: Path) -> None:
        line = self._session.current
        runtime = self._session.maker.bench.runtime
        about = {"model": recorded_adapter(runtime) or recorded_model(runtime)}
        if isinstance(line.output.prompt, str):
            about["prompt"] = line.output.prompt
        self._write(path, to_yaml(turning.in_effect(turning.checked(line.settings)) | about))

    def rescue(self) -> Path:
        """Every line as it stands, in a new file: here if that can be, and else among the temporary ones."""
        pieces: list[str] = []
        _pour(self._session.lines, sinks.JsonLinesSink(pieces.append))
        with contextlib.suppress(OSError):
            return _write_new("".join(pieces), Path())
        return _write_new("".join(pieces), None)

    async def _finished_lines(self) -> list[Line]:
        while any(line.recipe for line in self._session.lines):
            await self._session.finish(self._session.lines)
        return list(self._session.lines)

    def _write(self, path: Path, text: str) -> None:
        """A write that fails leaves the last one as it was."""
        target = path.resolve()
        try:
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                draft = Path(folder, target.name)
                draft.write_text(text, "utf-8", errors="backslashreplace")
                if target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise DecodeError(f"cannot write to {path}: {error.strerror}") from None
        self._own.add(target)


def by_prompt(lines: Sequence[Line]) -> list[list[Line]]:
    groups: dict[tuple[str, str], list[Line]] = {}
    for line in lines:
        groups.setdefault((line.output.id, repr(line.output.prompt)), []).append(line)
    return list(groups.values())


def _pour(lines: Sequence[Line], sink: sinks.Sink) -> None:
    for row, group in enumerate(by_prompt(lines), 1):
        for line in group:
            sink.add(_as_record(line.output, row))
    sink.close()


def _as_record(output: Output, row: int) -> Output:
    """The file is no longer that of the job which wrote some of its records."""
    return replace(output, row=row, extra={name: value for name, value in output.extra.items() if name != "job"})


def _write_new(text: str, folder: Path | None) -> Path:
    descriptor, name = tempfile.mkstemp(".jsonl", "decode-explore-", folder)
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:  # noqa: PTH123
        file.write(text)
    return Path(name)
