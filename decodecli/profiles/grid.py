"""Parsing `--grid` into the values to try for each key."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import yaml

from decodecli.errors import DecodeError
from decodecli.profiles import files, values
from decodecli.profiles.common import About
from decodecli.profiles.files import Setting

MAX_CELLS = 10_000

_NUMBER = r"\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?)\s*"
_RANGE = re.compile(f"{_NUMBER}:{_NUMBER}:{_NUMBER}")  # START:STOP:STEP


class Point(NamedTuple):
    typed: str  # The value as it is written in the cell's name.
    setting: Setting


Grid = dict[str, list[Point]]


def read_grid(specs: Iterable[str]) -> Grid:
    """Each spec is KEY=A,B,C or KEY=START:STOP:STEP, or a YAML file with a list or such a range for each key."""
    grid: Grid = {}
    for spec in specs:
        for key, node, origin in _axes(spec):
            if key in grid:
                raise DecodeError(f"{key} is in the grid twice", "join its values", key=key).at(origin)
            grid[key] = _points(key, node, origin)
            check_size(math.prod(map(len, grid.values())))
    return grid


def own_values(key: str, text: str, origin: str) -> list[str] | None:
    """The values that one profile's override lists, as in 0.5|0.9 or in a range. None if it is a single value."""
    files.check_key(key, origin)
    if not values.number_type(key) or not ("|" in text or _RANGE.fullmatch(text)):
        return None
    items = [yaml.ScalarNode("", part.strip()) for part in text.split("|")]
    return [point.typed for point in _points(key, yaml.SequenceNode("", items) if "|" in text else items[0], origin)]


def axis(key: str, texts: Sequence[str], flag: str) -> list[Point]:
    """The values of a flag that was repeated."""
    nodes = [yaml.ScalarNode("", text, style='"') for text in texts]
    points = _points(key, yaml.SequenceNode("", nodes), flag)
    return [point._replace(typed=as_override(text)) for point, text in zip(points, texts, strict=True)]


def as_override(text: str) -> str:
    """A text in a cell's name. It is quoted only if it could not otherwise be typed after `-p`."""
    return text if re.fullmatch(r"[^\s,\"'{}\[\]]+", text) else json.dumps(text, ensure_ascii=False)


def _points(key: str, node: yaml.Node, origin: str) -> list[Point]:
    if key in About.model_fields.keys() - {"model", "template"}:
        raise DecodeError(f"{key} cannot be swept", "run one sweep for each", key=key).at(origin)
    try:
        parsed = [(_spell(item), values.from_node(key, item)) for item in _items(key, node)]
    except DecodeError as error:
        if key in About.model_fields:
            error.fixes += (f"repeat --{key} with one value each time",)
        raise error.at(origin, key=key) from None
    points = [Point(typed, files.setting(key, value, origin)) for typed, value in parsed]
    if not points:
        fixes = "list some", "check the range's step"
        raise DecodeError(f"{key} has no values, so the grid is empty", *fixes, key=key).at(origin)
    if len({repr(point.setting.value) for point in points}) < len(points):
        raise DecodeError(f"{key} has a value twice", "remove one", key=key).at(origin)
    return points


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise DecodeError(f"the grid has {cells:,} cells or more, above the limit of {MAX_CELLS:,}", "use fewer values")


def _axes(spec: str) -> Iterator[tuple[str, yaml.Node, str]]:
    typed, equals, text = spec.partition("=")
    if equals:
        key = typed.strip().replace("-", "_")
        files.check_key(key, "--grid")
        try:
            node = yaml.ScalarNode("", text) if _RANGE.fullmatch(text) else values.parse_yaml(f"[{text}]", spec)
        except DecodeError as error:
            raise values.about_key(key, error).at("--grid") from None
        assert node is not None
        yield key, node, "--grid"
    elif Path(spec).suffix.lower() in (".yaml", ".yml", ".json"):
        yield from files.entries(Path(spec), "a grid needs at least a line such as `top_p: [0.5, 0.9]`")
    else:
        raise DecodeError("expected KEY=A,B,C or KEY=START:STOP:STEP or a .yaml file").at(f"--grid {spec}")


def _items(key: str, node: yaml.Node) -> list[yaml.Node]:
    """A node for each value of a list or a range. A range includes its stop."""
    if isinstance(node, yaml.SequenceNode):
        check_size(len(node.value))
        return list(node.value)
    span = isinstance(node, yaml.ScalarNode) and _RANGE.fullmatch(node.value)
    if not span:
        return [node] if node.value else []
    start, stop, step = map(Decimal, span.groups())  # In floats, 0.7 + 2 * 0.3 would miss 1.3.
    if not step:
        raise DecodeError(f"{key}: the step of a range cannot be 0")
    count = math.floor((stop - start) / step) + 1
    check_size(min(count, 10**12))  # The cap keeps the message short.
    return [yaml.ScalarNode("", f"{start + at * step:f}") for at in range(count)]


def _spell(node: yaml.Node) -> str:
    """A value on one line, as it could be typed after `-p`."""
    if isinstance(node, yaml.SequenceNode):
        return f"[{','.join(map(_spell, node.value))}]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ",".join(f"{_spell(name)}: {_spell(item)}" for name, item in node.value) + "}"
    quoted = getattr(node, "style", None)
    return json.dumps(node.value, ensure_ascii=False) if quoted else str(node.value)
