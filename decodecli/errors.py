"""Errors that a user is meant to read. Each carries its parts separately, so that nothing has to parse a message."""

import copy
import difflib
import importlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

log = logging.getLogger("decodecli")  # For notes and warnings. Each front end adds a handler that shows them.

Kind = Literal["setting", "input", "context_length", "memory", "model", "run"]

# A front end's way to write an option and its value. It returns None if its users cannot set that option.
OptionStyle = Callable[[str, object], str | None]


class Option(NamedTuple):
    """A fix that changes an option, which is a flag on the command line and an argument in Python."""

    advice: str  # A phrase with {} in the option's place, such as "raise {}".
    name: str  # The name in Python, such as "pool_size".
    value: object = None


def as_argument(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


def as_flag(name: str, value: object) -> str:
    flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


class DecodeError(Exception):
    """Something that the user can put right: by default a setting, and otherwise what `kind` says."""

    kind: Kind = "setting"

    def __init__(self, cause: str = "", *fixes: str | Option, key: str | None = None, kind: Kind | None = None) -> None:
        """`fixes` are alternatives, any one of which would do. `key` is the profile key at fault, if there is one."""
        super().__init__(cause)
        self.cause = cause
        self.fixes = fixes
        self.key = key
        self.kind = kind or self.kind
        self.where: tuple[str, ...] = ()  # The places that lead to the fault, outermost first, such as a file's name.

    def __str__(self) -> str:
        return self.describe()

    @property
    def hint(self) -> str | None:
        """The suggested fix, worded for a Python program."""
        return self._hint(as_argument) or None

    def describe(self, style: OptionStyle = as_argument, *, with_place: bool = True) -> str:
        """The whole message, with each option written in a front end's `style`."""
        cause = ": ".join([*self.where, self.cause]) if with_place else self.cause
        return "; ".join(filter(None, [cause, self._hint(style)]))

    def at(self, place: str, *, key: str | None = None) -> Self:
        """A copy of the error whose message starts with `place`. `key` is used if the error has none yet."""
        placed = copy.copy(self)
        placed.where = (place, *self.where)
        placed.key = self.key or key
        return placed

    def _hint(self, style: OptionStyle) -> str:
        worded = []
        for fix in self.fixes:
            if isinstance(fix, str):
                worded.append(fix)
            elif option := style(fix.name, fix.value):
                worded.append(fix.advice.replace("{}", option))
        return ", or ".join(filter(None, worded))


class InputError(DecodeError):
    """A prompt, a record or a file of them is at fault."""

    kind = "input"


class ModelError(DecodeError):
    """The model cannot be found, loaded or run."""

    kind = "model"


class RunError(DecodeError):
    """The settings and the input were valid, but the work could not be finished. A command exits with status 1."""

    kind = "run"


class ServerGone(RunError):
    """The server that runs the model has stopped answering. The outputs that it had finished are kept."""


class StepError(DecodeError):
    """One job cannot continue. The error goes into that job's record, and all other jobs carry on."""


class PoolFull(MemoryError):
    """A forward pass needs more slots than the fixed-size KV cache has free."""


def out_of_memory() -> StepError:
    lower = Option("lower {}", "batch_size"), Option("lower {}", "cache_size"), "lower max_new_tokens"
    return StepError("out of memory", *lower, kind="memory")


def refuse_unused(options: Mapping[str, Any], owner: str) -> None:
    """Refuse any of these options that is set, since only `owner` would use them."""
    for name, value in options.items():
        if value is not None and value is not False and value != "auto":
            raise DecodeError(f"an option that is only for {owner} would be ignored", Option("remove {}", name))


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix that names the known word closest to a misspelt one. It is empty if none is close."""
    word = word.lower().replace("-", "_")
    known = list(known)
    close = [one for one in known if one.startswith(f"{word}_")] or difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]}?" if close else ""


def needs_extra(module: str, extra: str) -> Any:
    """Import a module that comes with one of our optional extras."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DecodeError(f"this needs {module.partition('.')[0]}", f"run pip install 'decodecli[{extra}]'") from None


def first_line(error: BaseException) -> str:
    """The first sentence of a library's error, whose whole message may fill a page."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first = lines.pop(0) if lines else type(error).__name__
    while lines and first.endswith((":", ",")):  # The sentence continues on the next line.
        first += f" {lines.pop(0)}"
    return first[:300]
