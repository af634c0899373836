"""Bookkeeping for a translation: every setting is carried over, harmless, or named as lost."""

from collections.abc import Iterable, Mapping
from typing import Any

from decodecli.errors import DecodeError

_NUMBER = (int, float)


class Conversion:
    """A translation takes settings out of `unread` and writes into `result`. What it never takes is lost."""

    def __init__(self, given: Mapping[str, Any], origin: str) -> None:
        self.origin = origin
        self.unread = {key: value for key, value in given.items() if value is not None}
        self.nulls = given.keys() - self.unread.keys()
        self.result: dict[str, Any] = {}
        self.lost: list[str] = []
        self.notes: list[str] = []  # differences too small to refuse over

    def take(self, key: str, default: Any = None, *kinds: type) -> Any:
        """The value, which must be of the default's kind unless `kinds` are named."""
        if key not in self.unread:
            return default
        value = self.unread.pop(key)
        kinds = kinds or _kinds_like(default)
        if kinds and type(value) not in kinds:
            names = dict.fromkeys("a number" if kind in _NUMBER else kind.__name__ for kind in kinds)
            raise DecodeError(f"{self.origin}: {key} should be {' or '.join(names)}, got {value!r:.60}")
        return value

    def take_first(self, *keys: str, default: Any) -> Any:
        """One setting that has several spellings, of which the earliest wins."""
        value = default
        for key in reversed(keys):
            value = self.take(key, value)
        return value

    def take_each(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.take(key, default) for key, default in defaults.items()}

    def carry(self, **defaults: Any) -> None:
        """Keys that both sides spell and read alike."""
        self.result |= self.take_each(defaults)

    def carry_if_set(self, key: str, renamed: str | None = None) -> None:
        if key in self.unread:
            self.result[renamed or key] = self.take(key)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.unread.pop(key, None)

    def drop_neutral(self, **neutral: Any) -> None:
        self.drop([key for key, value in neutral.items() if self.unread.get(key) == value])

    def lose(self, key: str, reason: str) -> None:
        self.drop([key])
        self.lost.append(f"{key} ({reason})")

    def note(self, difference: str) -> None:
        self.notes.append(difference)

    def close(self, reason: str) -> None:
        for key in list(self.unread):
            self.lose(key, reason)


def _kinds_like(default: Any) -> tuple[type, ...]:
    if default is None:
        return ()
    if type(default) in _NUMBER:
        return _NUMBER
    return (type(default),)
