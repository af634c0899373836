"""Running `decode`: in this process where that will do, and as a real one for pipes and signals."""

import contextlib
import io
import json
import os
import subprocess
import sys
from unittest import mock

from decodecli.cli.app import run_command

DECODE = [sys.executable, "-m", "decodecli"]


UNCHECKED = []  # Commands that failed, and whose status no test has looked at. A fixture fails the test that left one.


class Result:
    def __init__(self, status, out, err):
        self._status = status
        self.out = out
        self.err = err
        if status:
            UNCHECKED.append(self)

    @property
    def status(self):
        UNCHECKED[:] = [result for result in UNCHECKED if result is not self]
        return self._status

    def __eq__(self, other):
        return (self.status, self.out, self.err) == other

    def __repr__(self):
        return f"Result(status={self._status}, out={self.out!r}, err={self.err!r})"

    @property
    def records(self):
        return [json.loads(line) for line in self.out.split("\n") if line]

    def refused(self, *words, status=2):
        """The message, after checking that it is one line holding `words` and that nothing else came."""
        errors = [line for line in self.err.splitlines() if not line.startswith("note: ")]
        assert (self.status, self.out, len(errors)) == (status, "", 1), self
        assert errors[0].startswith("error: ")
        assert all(word in errors[0] for word in words), errors[0]
        return errors[0]


def decode(*arguments, columns=120):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="", write_through=True) for _ in range(2))
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, COLUMNS=str(columns)),
    ):
        status = run_command([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def process(*arguments, stdin=None, env=None, **more):
    """`stdin` is text or bytes for a pipe; without it, standard input is the null device."""
    source = (
        {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin if type(stdin) is bytes else stdin.encode()}
    )
    done = subprocess.run(
        [*DECODE, *map(str, arguments)],
        **source,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=300,
        **more,
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


@contextlib.contextmanager
def start(*arguments, **more):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*DECODE, *map(str, arguments)], **(pipes | more), text=True) as child:
        try:
            yield child
        except BaseException:  # or a failed test would wait for it
            child.kill()
            raise


def on_terminal(*arguments, columns=100, lines=24, env=None, script=()):
    """Everything written to a terminal. The script's steps are (text to wait for, keys or function of the process)."""
    import pty

    ours, theirs = pty.openpty()
    settings = {key: value for key, value in os.environ.items() if key not in ("NO_COLOR", "CI")}
    settings |= {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(lines), **(env or {})}
    with start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=settings) as child:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux reports that the other side has closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
                while script and script[0][0].encode() in shown:
                    (_, action), *script = script
                    action(child) if callable(action) else os.write(ours, action.encode())
    os.close(ours)
    return Result(child.returncode, shown.decode(), "")


def final_screen(*arguments, columns=100, lines=24):
    """The lines that a terminal emulator is left with, those that scrolled off its top included."""
    import pyte

    result = on_terminal(*arguments, columns=columns, lines=lines)
    assert result.status == 0, result
    screen = pyte.HistoryScreen(columns, lines, history=10_000)
    pyte.Stream(screen).feed(result.out)
    assert not screen.cursor.hidden
    scrolled = ["".join(line[at].data for at in range(columns)) for line in screen.history.top]
    return [line.rstrip() for line in (*scrolled, *screen.display)]
