"""The rule `math`, which leaves all algebra to math-verify.

math-verify runs in a process of its own. Its own timeouts are signals, which work only on the main thread, and it
treats a timeout as a wrong answer.
"""

import contextlib
import json
import subprocess
import sys
import weakref
from pathlib import Path

from decodecli.decoding.answers.formulas import read_formula, read_formula_reference
from decodecli.decoding.answers.rule import Rule
from decodecli.errors import RunError, needs_extra

MATH_SECONDS = 5.0  # The processor time that one comparison may take.


class Undecided(Exception):
    """A comparison ran out of time or memory, so the two formulas may or may not be equal."""


def math_rule() -> Rule:
    needs_extra("math_verify", "math")
    return Rule("math", read_formula, read_formula_reference, _Verifier().matches)


class _Verifier:
    """Starts the process when it is first needed, and again after a comparison has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def matches(self, answer: str, expected: str) -> bool:
        """The order matters: 2x + 1 = 5 is a right answer for the reference 5, but not the reverse."""
        if answer == expected:
            return True
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([answer, expected, MATH_SECONDS]).encode() + b"\n")
            process.stdin.flush()
        if not (reply := process.stdout.readline()):
            self._process = None
            self._stop()
            raise Undecided
        return bool(json.loads(reply))

    def _start(self) -> "subprocess.Popen[bytes]":
        # -P keeps the modules of this folder from hiding others of the same name.
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)
        self._stop = weakref.finalize(self, _end, process)
        assert process.stdout is not None
        if not any(line == b"ready\n" for line in process.stdout):
            raise RunError("math-verify could not be started", "run pip install 'decodecli[math]'")
        return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.communicate()
