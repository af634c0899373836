"""Comparing a JSON answer with a reference that is an object, field by field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from decodecli.study.fields import as_text

_MAX_DEPTH = 4  # An object that is nested more deeply is compared as one value.
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class FieldPair:
    """One field's values, as JSON text. None means that the answer or the reference lacks the field."""

    field: str
    answer: str | None
    reference: str | None

    @property
    def is_right(self) -> bool:
        return self.answer == self.reference


def pair_fields(answer: Any, reference: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[FieldPair]:
    """The reference's fields, and then those that only the answer has. A nested field has a dotted name."""
    given = answer if isinstance(answer, dict) else {}
    for key in reference | given:
        ours, wanted = given.get(key, _ABSENT), reference.get(key, _ABSENT)
        if wanted and isinstance(wanted, dict) and len(path) + 1 < _MAX_DEPTH:
            yield from pair_fields(ours, wanted, (*path, key))
        else:
            yield FieldPair(".".join((*path, key)), _as_json(ours), _as_json(wanted))


def _as_json(value: Any) -> str | None:
    """Values are compared as JSON text, because Python takes `true` for equal to 1."""
    return None if value is _ABSENT else as_text([value])[1:-1]
