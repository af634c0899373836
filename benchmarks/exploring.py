"""The explorer's latency, from sending a key to its terminal until the result has been drawn."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
from collections.abc import Iterator
from statistics import median
from time import perf_counter

from benchmarks.reuse import LATE_STEP, OUTPUT_TOKENS, WithPrefixCache
from benchmarks.tables import table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS

_LEFT = "\x1b[D"
_RIGHT = "\x1b[C"
_DOWN = "\x1b[B"
_END = "\x1b[F"
_EXPLAINING_SECONDS = 2  # Explaining every step of a finished output takes less time than this.
_STYLE = re.compile(rb"\x1b\[[0-9;]*m")


class _Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def settle(self, seconds: float = 0.2) -> None:
        """Wait until the screen has stopped changing."""
        while select.select([self._descriptor], [], [], seconds)[0]:
            os.read(self._descriptor, 1 << 16)

    def press(self, keys: str, until: str) -> float:
        """Send the keys, and return the seconds until text that matches `until` has been drawn."""
        started = perf_counter()
        os.write(self._descriptor, keys.encode())
        shown = b""
        while not re.search(until.encode(), _STYLE.sub(b"", shown)):
            shown = shown[-4096:] + os.read(self._descriptor, 1 << 16)
        return perf_counter() - started


@contextlib.contextmanager
def _explorer(seed: int) -> Iterator[_Terminal]:
    lengths = "--max-new-tokens", str(OUTPUT_TOKENS), "--set", f"min_new_tokens={OUTPUT_TOKENS}"
    prompt = f"Tell a story about the number {seed}."
    command = [sys.executable, "-m", "decodecli", "explore", prompt, "-p", "top_p", "--seed", str(seed), *lengths]
    ours, theirs = pty.openpty()
    screen = {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | screen) as process:
        os.close(theirs)
        try:
            yield _Terminal(ours)
        finally:
            process.kill()
            os.close(ours)


def _one_round(terminal: _Terminal) -> dict[str, float]:
    terminal.press("", until=r"[2-9]\d tokens · generating")
    moves_while_decoding = [terminal.press(_RIGHT, until=f"step {step} ") for step in range(2, 12)]
    terminal.press("", until=f"{OUTPUT_TOKENS} tokens · length")
    terminal.settle(_EXPLAINING_SECONDS)
    terminal.press(_END, until=f"step {OUTPUT_TOKENS} ")
    moves = []
    for step in range(OUTPUT_TOKENS - 1, LATE_STEP - 1, -1):
        terminal.settle()
        moves.append(terminal.press(_LEFT, until=f"step {step} "))
    terminal.press(_DOWN, until="")
    terminal.settle()
    longer_lengths = "|".join(map(str, range(LATE_STEP + 1, OUTPUT_TOKENS + 1)))
    branching = terminal.press("\r", rf"@\d+ ({longer_lengths}) tokens")
    return {
        "moving the cursor, and explaining its step": median(moves),
        "moving the cursor during decoding": median(moves_while_decoding),
        f"branching at step {LATE_STEP}, until the first new token": branching,
    }


def latency(rounds: int) -> None:
    worker = Worker(WithPrefixCache, MODELS["smollm2"])
    worker.call("generate", -1)
    steps = []
    measured = []
    for seed in range(rounds):
        steps.append(worker.call("generate", seed)["seconds"] / OUTPUT_TOKENS)
        with _explorer(seed) as terminal:
            measured.append(_one_round(terminal))
    worker.close()

    rows = []
    for title in measured[0]:
        seconds = [one[title] for one in measured]
        in_steps = median(own / step for own, step in zip(seconds, steps, strict=True))
        rows.append([title, f"{1000 * median(seconds):.0f} ms", f"{in_steps:.1f}"])
    print("### The explorer\n")
    table(["action", "latency", "in decoding steps"], rows)
