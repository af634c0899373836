"""Saves the session as records, a profile or an HTML page, and writes a recovery file after a crash."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from decodecli import DecodeError
from decodecli.explorer.branch import Branch
from decodecli.explorer.session import Session
from decodecli.explorer.settings import to_profile
from decodecli.profiles.schema import to_yaml
from decodecli.records.identity import recorded_adapter, recorded_model
from decodecli.render.page import PageSink
from decodecli.render.sinks import JsonLinesSink, JsonSink, Sink, Write

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", "")


class Saver:
    def __init__(self, session: Session, path: Path | None) -> None:
        """`path` is the file for the records, which may be overwritten."""
        self.path = path
        self._session = session
        self._may_overwrite = {path.resolve()} if path else set()

    def check_path(self, typed: str, suffixes: Sequence[str]) -> Path:
        """The path that the user typed. It must be new, or a file that this session has written."""
        path = Path(os.path.expanduser(typed.strip()))  # noqa: PTH111 - Path raises on an unknown user.
        if "\n" in str(path):
            raise DecodeError("the file's name has several lines", "keep one")
        if not path.name or path.suffix.lower() not in suffixes:
            raise DecodeError(f"the file's name should end with {suffixes[0]}")
        if not self._is_free(path):
            raise DecodeError(f"{path} exists", "choose another name")
        return path

    def suggest_name(self, stem: str, suffix: str) -> str:
        """A name that `check_path` accepts."""
        names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
        return next(name for name in names if self._is_free(Path(name)))

    async def save_records(self, path: Path) -> int:
        """Finish every branch and save it. Returns the number of records."""
        await self._finish_all()
        self._write(path, self._render(JsonSink if path.suffix.lower() == ".json" else JsonLinesSink))
        self._session.saved.update(self._session.branches)
        self.path = path
        return len(self._session.branches)

    async def export_page(self, path: Path) -> None:
        await self._finish_all()
        self._write(path, self._render(partial(PageSink, expected=0)))

    def save_profile(self, path: Path) -> None:
        branch = self._session.current
        runtime = self._session.bench.runtime
        about = {"model": recorded_adapter(runtime) or recorded_model(runtime)}
        if isinstance(branch.output.prompt, str):
            about["prompt"] = branch.output.prompt
        self._write(path, to_yaml(to_profile(branch.settings).effective_settings | about))

    def write_recovery_file(self) -> Path | None:
        """If any branch is unsaved, save them all as they are, in the current folder or else the temporary one."""
        if not self._session.unsaved:
            return None
        text = self._render(JsonLinesSink)
        with contextlib.suppress(OSError):
            return _write_new(text, Path())
        return _write_new(text, None)

    def _is_free(self, path: Path) -> bool:
        return not os.path.lexists(path) or path.resolve() in self._may_overwrite

    async def _finish_all(self) -> None:
        while any(branch.request for branch in self._session.branches):  # The user may add more while this waits.
            await self._session.finish(self._session.branches)

    def _render(self, make_sink: Callable[[Write], Sink]) -> str:
        pieces: list[str] = []
        sink = make_sink(pieces.append)
        for row, group in enumerate(group_by_prompt(self._session.branches), 1):
            for branch in group:
                # The field `job` ties a record to the run that can resume its file, and this is another file.
                extra = {name: value for name, value in branch.output.extra.items() if name != "job"}
                sink.add(replace(branch.output, row=row, extra=extra))
        sink.close()
        return "".join(pieces)

    def _write(self, path: Path, text: str) -> None:
        """Write atomically, so that a failure leaves the previous file as it was."""
        target = path.resolve()
        try:
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                temporary = Path(folder, target.name)
                temporary.write_text(text, "utf-8", errors="backslashreplace")
                if target.exists():
                    shutil.copymode(target, temporary)
                temporary.replace(target)
        except OSError as error:
            raise DecodeError(f"cannot write to {path}: {error.strerror}") from None
        self._may_overwrite.add(target)


def group_by_prompt(branches: Sequence[Branch]) -> list[list[Branch]]:
    groups: dict[tuple[str, str], list[Branch]] = {}
    for branch in branches:
        groups.setdefault((branch.output.id, repr(branch.output.prompt)), []).append(branch)
    return list(groups.values())


def _write_new(text: str, folder: Path | None) -> Path:
    descriptor, name = tempfile.mkstemp(".jsonl", "decode-explore-", folder)
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:  # noqa: PTH123
        file.write(text)
    return Path(name)
