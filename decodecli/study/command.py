"""Running the user's own grader, which may fail, hang or print without end."""

import contextlib
import os
import selectors
import signal
import subprocess
from collections.abc import Callable, Iterator
from time import monotonic
from typing import IO, TypeVar

from decodecli.errors import DecodeError, Option, RunError

_MAX_LINE_BYTES = 1 << 20
_TAIL_BYTES = 300  # This much of the end of standard error is kept, for the message about a grader that fails.

T = TypeVar("T")


def run_grader(
    command: str, records: IO[bytes], expected: int, timeout: float, read: Callable[[int, str], T]
) -> list[T]:
    """Run a shell command that prints a line for each record, allowing `timeout` seconds for each line.

    `read` gets each line's index and text, and only its results are kept, since a line may be long.
    """
    name = f"the grader `{command:.60}`"
    results: list[T] = []
    unreadable: DecodeError | None = None  # This waits, because a failure or a wrong count of lines would explain it.
    count = 0
    tail = bytearray()
    with subprocess.Popen(
        command,
        shell=True,
        stdin=records,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},  # A slow script that buffers would seem to hang.
        process_group=0,
    ) as process:
        try:
            for count, line in enumerate(_lines(process, tail, timeout), 1):
                if count > expected:
                    cause = f"{name} printed more lines than the {expected:,} records"
                    raise RunError(cause, "print one score for each")
                try:
                    results.append(read(count - 1, line))
                except DecodeError as error:
                    unreadable = unreadable or error
        except TimeoutError:
            cause = f"{name} hung for {timeout:g} s after {count:,} of {expected:,} scores"
            raise RunError(cause, "fix the grader", Option("raise {}", "grade_timeout")) from None
        finally:
            if process.returncode is None:  # Killing the group also ends whatever the shell has started.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        message = tail.decode(errors="replace").strip().splitlines() or ["it gave no message"]
        raise RunError(f"{name} failed with status {process.returncode}: {message[-1]}")
    if count < expected:
        raise RunError(f"{name} printed {count:,} lines for {expected:,} records", "print one score for each")
    if unreadable:
        raise unreadable
    return results


def _lines(process: "subprocess.Popen[bytes]", tail: bytearray, timeout: float) -> Iterator[str]:
    """The printed lines that are not blank, until the process ends. `tail` gets the end of standard error."""
    assert process.stdout is not None and process.stderr is not None
    unfinished = b""
    deadline = monotonic() + timeout
    has_ended = False
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        selector.register(process.stderr, selectors.EVENT_READ)
        while not has_ended:
            if monotonic() > deadline:
                raise TimeoutError
            # The end of standard error is not awaited, because a server that the grader started may hold it open.
            has_ended = process.stdout not in selector.get_map() and process.poll() is not None
            for pipe, _ in selector.select(0 if has_ended else 0.02):
                if not (chunk := os.read(pipe.fd, 1 << 16)):
                    selector.unregister(pipe.fileobj)
                if pipe.fileobj is process.stderr:
                    tail[:] = (tail + chunk)[-_TAIL_BYTES:]
                    continue
                *whole, unfinished = (unfinished[:_MAX_LINE_BYTES] + (chunk or b"\n")).split(b"\n")
                for line in filter(bytes.strip, whole):
                    yield line.decode(errors="replace").strip()
                    deadline = monotonic() + timeout
