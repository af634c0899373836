"""Saves the session as records, a profile or an HTML page, and writes a recovery file after a crash."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from decodecli import DecodeError
from decodecli.explorer import inspecting
from decodecli.explorer.branch import Branch
from decodecli.explorer.record_file import Record, RecordFile, write_atomically
from decodecli.explorer.session import Session
from decodecli.explorer.settings import to_profile
from decodecli.explorer.view_state import write_state
from decodecli.profiles.schema import to_yaml
from decodecli.records.identity import recorded_adapter, recorded_model
from decodecli.render.branches_page import BranchesPage, with_removals
from decodecli.render.safe import inline, json_line

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", "")


class Saver:
    def __init__(self, session: Session, path: Path | None, source: RecordFile | None = None) -> None:
        """`path` is the file for the records. If it exists now, it is overwritten, unless it is the `source`."""
        self.path = path
        self.source = source
        self._session = session
        self._files = {source.path.resolve(): source} if source else {}
        self._may_overwrite = {*self._files, *([path.resolve()] if path and path.exists() else [])}
        if path is None and source and not source.is_a_jobs:
            self.path = source.path

    def check_path(self, typed: str, suffixes: Sequence[str]) -> Path:
        """The path that the user typed. It must be new, or a file that this session has opened or written."""
        name = typed.strip()
        if "\n" in name:
            raise DecodeError("the file's name has several lines", "keep one")
        if inline(name) != name:
            raise DecodeError("the file's name has a control character", "remove it")
        path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises on an unknown user.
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
        """Finish every branch and save it. Returns the number of other records that the file still holds."""
        await self._finish_all()
        target = Path(os.path.realpath(path))
        if not self._is_free(path):
            raise DecodeError(f"something else has written {path} since the explorer started")
        file = self._files.get(target) or RecordFile(path)
        others = file.save(self._records())
        self._files[target] = file
        self._may_overwrite.add(target)
        self._session.saved = set(self._session.branches)
        self.path = path
        return others

    async def export_page(self, path: Path) -> None:
        await self._finish_all()
        session = self._session
        groups = [[branch.output for branch in group] for group in group_by_prompt(session.branches)]
        pieces: list[str] = []
        page = BranchesPage(pieces.append, is_encoder_decoder=session.bench.is_encoder_decoder)
        for row, outputs in enumerate(groups, 1):
            for output in outputs:
                removals = {}
                with contextlib.suppress(DecodeError):  # The page says that it does not know, for such a record.
                    removals = await inspecting.removals(session, output)
                page.add(replace(with_removals(output, removals), row=row))
        page.close()
        self._write(path, "".join(pieces))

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
        text = "".join(json_line(record) + "\n" for record in self._records().values())
        with contextlib.suppress(OSError):
            return _write_new(text, Path())
        return _write_new(text, None)

    def _is_free(self, path: Path) -> bool:
        return not os.path.lexists(path) or Path(os.path.realpath(path)) in self._may_overwrite

    async def _finish_all(self) -> None:
        while any(branch.request for branch in self._session.branches):  # The user may add more while this waits.
            await self._session.finish(self._session.branches)

    def _records(self) -> dict[Branch, Record]:
        session = self._session
        second_model = session.pair.benches[1].runtime if session.pair else None
        records = {}
        for branch in itertools.chain(*group_by_prompt(session.branches)):
            records[branch] = branch.output.to_dict() | write_state(session, branch, second_model)
            records[branch].pop("job", None)  # This field ties a record to the run that can resume its own file.
        return records

    def _write(self, path: Path, text: str) -> None:
        write_atomically(path, text)
        self._may_overwrite.add(path.resolve())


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
