"""What every format of a prompt file is read into."""

import json
from typing import Any, NamedTuple

MAX_LINE = 4 << 20  # characters


class Row(NamedTuple):
    where: str
    value: Any = None
    problem: str | None = None
    blank: bool = False


def parse_json(text: str) -> Any:
    """Raises `ValueError` for every kind of bad text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
