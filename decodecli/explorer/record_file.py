"""A file of records that the explorer saves to. Saving leaves the records that are not the explorer's as they are."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from decodecli import DecodeError
from decodecli.explorer.branch import Branch
from decodecli.explorer.view_state import FIELD
from decodecli.jobs.resume import digest
from decodecli.records import saved
from decodecli.records.output import strict_json
from decodecli.render.safe import json_line

Record = dict[str, Any]


class _Entry(NamedTuple):
    """A branch as it was when the file was last read or written."""

    digest: str
    name: str


class RecordFile:
    def __init__(self, path: Path, opened: Mapping[Branch, Record] | None = None) -> None:
        """`opened` has the record that each branch was read from. Without it, the first save replaces the file."""
        self.path = path
        self._entries = None if opened is None else _entries(opened)
        # A file that a job wrote cannot be resumed once it holds other records.
        fields = {name for record in (opened or {}).values() for name in record}
        self.is_a_jobs = "job" in fields and FIELD not in fields

    def save(self, records: Mapping[Branch, Record]) -> int:
        """The file is read again, since it may have grown. Returns the number of other records that it keeps."""
        with _locked(self.path):
            merged = self._merged(records)
            lines = [json_line(strict_json(record)) for _, record in merged]
            is_array = self.path.suffix.lower() == ".json"
            write_atomically(self.path, "[\n" + ",\n".join(lines) + "\n]\n" if is_array else "\n".join(lines) + "\n")
        self._entries = _entries({branch: record for branch, record in merged if branch})
        return len(merged) - len(records)

    def _merged(self, records: Mapping[Branch, Record]) -> list[tuple[Branch | None, Record]]:
        """The file's records without those of deleted branches. A new one follows the last record of its prompt."""
        entries = self._entries or {}
        owners: dict[str, list[Branch]] = {}
        for branch, entry in entries.items():
            owners.setdefault(entry.digest, []).append(branch)
        new = dict(records)
        merged: list[tuple[Branch | None, Record]] = []
        for _, old in saved.read(str(self.path)) if entries and self.path.exists() else ():
            if not (own := owners.get(_digest(old))):
                merged.append((None, old))
            elif (branch := own.pop(0)) in new:
                merged.append((branch, _updated(old, new.pop(branch), entries[branch].name)))

        last = {_prompt(record): place for place, (_, record) in enumerate(merged)}
        places = [*range(len(merged)), *(last.get(_prompt(record), len(merged)) for record in new.values())]
        merged += new.items()
        return [merged[at] for at in sorted(range(len(merged)), key=places.__getitem__)]


def write_atomically(path: Path, text: str) -> None:
    """A failure leaves the previous file as it was."""
    target = path.resolve()
    with _reporting(path), tempfile.TemporaryDirectory(dir=target.parent) as folder:
        temporary = Path(folder, target.name)
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """A job or a server locks the file that it writes, and would lose its later records if the file were replaced."""
    with _reporting(path), contextlib.ExitStack() as stack:
        if path.exists():
            file = stack.enter_context(path.open("r+b"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DecodeError(f"another process is writing to {path}") from None
            except OSError:
                pass  # Some network file systems have no locks.
        yield


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DecodeError(f"cannot write to {path}: {error.strerror}") from None


def _entries(records: Mapping[Branch, Record]) -> dict[Branch, _Entry]:
    return {branch: _Entry(_digest(record), branch.output.profile) for branch, record in records.items()}


def _updated(old: Record, new: Record, earlier_name: str) -> Record:
    """A record that is in the file keeps every field, except for its view state and a name that the user changed."""
    changed = [FIELD] if new["profile"] == earlier_name else [FIELD, "profile"]
    return _without_state(old) | {name: new[name] for name in changed if name in new}


def _without_state(record: Record) -> Record:
    return {name: value for name, value in record.items() if name != FIELD}


def _digest(record: Record) -> str:
    return digest(strict_json(_without_state(record)))


def _prompt(record: Record) -> str:
    return repr((record.get("id"), record.get("prompt")))
