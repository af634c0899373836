"""The state of one import or export, which accounts for every setting as converted, harmless or lost."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from decodecli.errors import DecodeError

_NUMBER = (int, float)
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


class Loss(NamedTuple):
    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.key} ({self.reason})"


def is_same(value: Any, other: Any) -> bool:
    """Equality as JSON has it. In Python, false equals 0 and true equals 1."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


class Conversion:
    """A dialect takes settings out of `pending` and writes into `result`. Whatever it leaves is reported as lost."""

    def __init__(self, given: Mapping[str, Any], origin: str, engine: str) -> None:
        self.origin = origin
        self.engine = engine  # The other engine's name, for messages.
        self.pending = {key: value for key, value in given.items() if value is not None}
        self.nulls = given.keys() - self.pending.keys()
        self.result: dict[str, Any] = {}
        self.fields: dict[str, str] = {}  # For each key that `set` wrote, the field that gave its value.
        self.lost: list[Loss] = []
        self.notes: list[str] = []  # Differences that are too small to count as losses.

    def take(self, key: str, default: Any = None, *kinds: type) -> Any:
        """Remove and return a value, which must have one of `kinds` or else the type of the default."""
        if key not in self.pending:
            return default
        value = self.pending.pop(key)
        if not kinds and default is not None:
            kinds = _NUMBER if type(default) in _NUMBER else (type(default),)
        if kinds and type(value) not in kinds:
            names = [_TYPE_NAMES[kind] for kind in kinds if kind is not int or float not in kinds]
            raise self.invalid(key, f"should be {' or '.join(names)}, got {value!r:.60}")
        return value

    def invalid(self, key: str, problem: str) -> DecodeError:
        return DecodeError(f"{key} {problem}", key=key).at(self.origin)

    def take_first(self, *keys: str, default: Any) -> Any:
        """Take a setting that has several names. The earliest name wins."""
        value = default
        for key in reversed(keys):
            value = self.take(key, value)
        return value

    def take_each(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.take(key, default) for key, default in defaults.items()}

    def set(self, field: str, key: str, value: Any) -> None:
        """Write the key for which `field` stands, unless another field has given it a different value."""
        if self.result.get(key) not in (None, value):
            raise self.invalid(field, f"and {self.fields.get(key, key)} both set {key}; remove one")
        self.result[key] = value
        self.fields[key] = field

    def copy(self, **defaults: Any) -> None:
        """Copy keys that have the same name and meaning on both sides, or else their defaults."""
        self.result |= self.take_each(defaults)

    def copy_if_set(self, key: str, renamed: str | None = None) -> None:
        if key in self.pending:
            self.result[renamed or key] = self.take(key)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.pending.pop(key, None)

    def drop_neutral(self, **neutral: Any) -> None:
        """Drop each key whose value is the one that has no effect."""
        self.drop([key for key, value in neutral.items() if is_same(self.pending.get(key), value)])

    def lose(self, key: str, reason: str) -> None:
        self.drop([key])
        self.lost.append(Loss(key, reason))

    def lose_if_set(self, **reasons: str) -> None:
        for key, reason in reasons.items():
            if key in self.pending:
                self.lose(key, reason)

    def lose_rest(self, reason: str) -> None:
        for key in list(self.pending):
            self.lose(key, reason)

    def note(self, difference: str) -> None:
        self.notes.append(difference)
