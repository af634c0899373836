"""Running the user's own grader, which may fail, hang or print without end."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
from time import monotonic
from typing import IO

from decodecli.errors import Option, RunError

_MAX_LINE_BYTES = 1 << 20


def run_grader(command: str, records: IO[bytes], expected: int, timeout: float) -> list[str]:
    """Return the line that a shell command prints for each record, allowing `timeout` seconds for each line."""
    name = f"the grader `{command:.60}`"
    lines: list[str] = []
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            command,
            shell=True,
            stdin=records,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},  # A slow script that buffers would seem to hang.
            process_group=0,
        ) as process,
    ):
        assert process.stdout is not None
        try:
            _read_lines(process.stdout, lines, expected, timeout)
            if len(lines) > expected:
                raise RunError(f"{name} printed more lines than the {expected:,} records", "print one score for each")
            status = process.wait(timeout)
        except (TimeoutError, subprocess.TimeoutExpired):
            cause = f"{name} hung for {timeout:g} s after {len(lines):,} of {expected:,} scores"
            raise RunError(cause, "fix the grader", Option("raise {}", "grade_timeout")) from None
        finally:
            if process.returncode is None:  # Killing the group also ends whatever the shell has started.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status:
            raise RunError(f"{name} failed with status {status}: {_last_line(stderr)}")
    if len(lines) < expected:
        raise RunError(f"{name} printed {len(lines):,} lines for {expected:,} records", "print one score for each")
    return lines


def _read_lines(pipe: IO[bytes], lines: list[str], expected: int, timeout: float) -> None:
    """Append to `lines` until the pipe closes or there are too many. Blank lines are skipped."""
    unfinished = b""
    deadline = monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while len(lines) <= expected:
            if monotonic() > deadline or not selector.select(deadline - monotonic()):
                raise TimeoutError
            chunk = os.read(pipe.fileno(), 1 << 16)
            *whole, unfinished = (unfinished[:_MAX_LINE_BYTES] + (chunk or b"\n")).split(b"\n")
            if new := [line.decode(errors="replace").strip() for line in whole if line.strip()]:
                lines.extend(new)
                deadline = monotonic() + timeout
            if not chunk:
                return


def _last_line(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 300, 0))
    lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it gave no message"
