"""Errors that a user is meant to read."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

OUT_OF_MEMORY = "out of memory; lower --batch-size, --cache-size or max_new_tokens"
POOL_IS_FULL = "the cache's pool is full; raise --pool-size, or lower max_new_tokens"


class DecodeError(Exception):
    """Bad settings or input. The message names the cause and, where there is one, the cure."""


class RunError(DecodeError):
    """The input was sound, but the work could not be finished."""


class StepError(DecodeError):
    """One output cannot go on. Its neighbours are unaffected."""


class PoolFull(MemoryError):
    """A pass needs more cache slots than a fixed pool has free."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message, or nothing when no known word is close."""
    word = word.lower().replace("-", "_")
    known = list(known)
    close = [one for one in known if one.startswith(f"{word}_")] or difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


def needs_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DecodeError(f"this needs {module.partition('.')[0]}; run pip install 'decodecli[{extra}]'") from None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to a page."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    gist = lines.pop(0) if lines else type(error).__name__
    while lines and gist.endswith((":", ",")):  # The sentence goes on.
        gist += f" {lines.pop(0)}"
    return gist[:300]
