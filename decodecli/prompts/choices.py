"""The options of a multiple-choice question: reading them from a field, and finding the one that a reference names."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from decodecli.errors import InputError
from decodecli.files.frames import parse_cell

Reading = Literal["letter", "index from 0", "text", "index from 1"]  # How a reference may name an option.

READINGS: tuple[Reading, ...] = ("letter", "index from 0", "text")  # The order for a row that is read on its own.

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# NumPy prints a list with no commas, and Python would join its texts into one. So this pattern requires the commas.
_PYTHON_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s*,\s*{_QUOTED})*+\s*\]")
LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LETTERS = re.compile(r"[A-Z](?:,? ?[A-Z])+")
INDEX = re.compile(r"([0-9]{1,9})(?:\.0)?")  # pandas writes 2.0 in a column that has gaps.


class Choices(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # The file's own name for each option, if it has them. Some of ARC's are 1 to 4.

    @staticmethod
    def parse(value: object, name: str = "choices") -> "Choices":
        """Read a list, which a table's cell holds as JSON or as Python prints it, or options that have labels."""
        items = parse_cell(value)
        if isinstance(items, str) and _PYTHON_LIST.fullmatch(items.strip()):
            with contextlib.suppress(SyntaxError, ValueError):
                items = ast.literal_eval(items.strip())
        labels: Sequence[Any] = ()
        match items:
            case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
                items = texts
            case [dict(), *_] if all(isinstance(item, dict) and {"text", "label"} <= item.keys() for item in items):
                labels, items = [item["label"] for item in items], [item["text"] for item in items]
            case dict() if items and all(len(label) == 1 for label in items):
                labels, items = list(items), list(items.values())
            case dict():
                inner = next((key for key, item in items.items() if key != "label" and isinstance(item, list)), "NAME")
                raise InputError(f"{name} should be a list, but is a mapping", _path_fix(name, inner))
        if (
            not isinstance(items, list)
            or not items
            or any(one is None or isinstance(one, list | dict) for one in items)
        ):
            fix = f"if one text holds them all, add --split {name}=SEPARATOR" if isinstance(items, str) else ""
            raise InputError(f'{name} should be a list of texts, such as ["yes", "no"], got {value!r:.40}', fix)
        return Choices(tuple(map(_as_text, items)), tuple(_as_text(label).strip() for label in labels))

    @property
    def letters(self) -> list[str]:
        if len(self.texts) > len(ascii_uppercase):
            raise InputError(f"there are {len(self.texts)} options, which is more than there are letters")
        return list(ascii_uppercase[: len(self.texts)])

    def position(self, reference: str, readings: Iterable[Reading]) -> int | None:
        """The option that a reference names, by the first reading that finds one. An option's own label comes first."""
        reference = reference.strip()
        if reference in self.labels:
            return self.labels.index(reference)
        letter, index = LETTER.fullmatch(reference), INDEX.fullmatch(reference)
        texts = [text.strip() for text in self.texts]
        found: Mapping[Reading, int] = {
            "letter": ascii_uppercase.index(letter[1].upper()) if letter else -1,
            "index from 0": int(index[1]) if index else -1,
            "index from 1": int(index[1]) - 1 if index else -1,
            "text": texts.index(reference) if reference in texts else -1,
        }
        return next((found[reading] for reading in readings if 0 <= found[reading] < len(texts)), None)

    def relabelled(self, reference: str) -> str:
        """A reference that is a label such as ARC's 1 becomes its option's letter. Any other stays as it is."""
        at = self.position(reference, ())
        return reference if at is None else self.letters[at]

    def letter_of(self, reference: str, readings: Sequence[Reading]) -> str:
        """Several letters, as in `AC` or `A, C`, are one answer for the rule `choice`, and stay as they are."""
        if (at := self.position(reference, readings)) is not None:
            return self.letters[at]
        if _LETTERS.fullmatch(reference.strip()) and set(reference) <= {*self.letters, ",", " "}:
            return reference
        ways = " or ".join(dict.fromkeys(readings))
        raise InputError(f"the reference {reference!r:.40} is no option's {ways}", "correct it")


def best_reading(
    questions: Iterable[tuple[Choices, str]], candidates: Sequence[Reading] = (*READINGS, "index from 1")
) -> Reading:
    """The reading that fits the most references. One row cannot tell, since the reference 2 may be an option's text."""
    fits = Counter(
        reading
        for choices, reference in questions
        for reading in candidates
        if choices.position(reference, [reading]) is not None
    )
    return max(candidates, key=fits.__getitem__)  # The earliest candidate wins a tie.


def _as_text(item: object) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def _path_fix(name: str, inner: str) -> str:
    return f"try --field choices=choices.{inner}" if name == "choices" else f"try the path {name}.{inner}"
