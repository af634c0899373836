"""`--grid`: for each key, the values to try."""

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
    typed: str  # for the cell's name
    setting: Setting


Grid = dict[str, list[Point]]


def read_grid(specs: Iterable[str]) -> Grid:
    """Each is KEY=A,B,C or KEY=START:STOP:STEP, or a YAML file with a list or such a range for each key."""
    grid: Grid = {}
    for spec in specs:
        for key, node, origin in _axes(spec):
            if key in grid:
                raise DecodeError(f"{origin}: {key} is in the grid twice", "join its values")
            grid[key] = _points(key, node, origin)
            check_size(math.prod(map(len, grid.values())))
    return grid


def axis(key: str, texts: Sequence[str], flag: str) -> list[Point]:
    """The values of a flag that was repeated."""
    nodes = [yaml.ScalarNode("", text, style='"') for text in texts]
    points = _points(key, yaml.SequenceNode("", nodes), flag)
    return [point._replace(typed=_plainly(point.setting.value)) for point in points]


def _plainly(text: str) -> str:
    """Quoted only where it could not be typed after `-p` otherwise."""
    return text if re.fullmatch(r"[^\s,\"'{}\[\]]+", text) else json.dumps(text, ensure_ascii=False)


def _points(key: str, node: yaml.Node, origin: str) -> list[Point]:
    if key in About.model_fields.keys() - {"model", "template"}:
        raise DecodeError(f"{origin}: {key} cannot be swept", "run one sweep for each")
    points = []
    try:
        for item in _items(node):
            setting = files.setting(key, values.from_node(key, item), origin)
            points.append(Point(_spell(item), setting))
    except ValueError as error:
        cure = f"; quote each value, or repeat --{key}" if key in About.model_fields else ""
        raise DecodeError(f"{origin}: {key}: {error}{cure}") from None
    if not points:
        raise DecodeError(
            f"{origin}: {key} has no values, so the grid is empty", "list some, or check the range's step"
        )
    if len({repr(point.setting.value) for point in points}) < len(points):
        raise DecodeError(f"{origin}: {key} has a value twice", "remove one")
    return points


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise DecodeError(f"the grid has {cells:,} cells or more, above the limit of {MAX_CELLS:,}", "use fewer values")


def _axes(spec: str) -> Iterator[tuple[str, yaml.Node, str]]:
    typed, equals, text = spec.partition("=")
    if equals:
        key = typed.strip().replace("-", "_")
        files.check_key(key, "--grid")
        node = yaml.ScalarNode("", text) if _RANGE.fullmatch(text) else files.parse(f"[{text}]", f"--grid {key}")
        assert node is not None
        yield key, node, "--grid"
    elif Path(spec).suffix.lower() in (".yaml", ".yml", ".json"):
        yield from files.entries(Path(spec), "a grid needs at least a line such as `top_p: [0.5, 0.9]`")
    else:
        raise DecodeError(f"--grid {spec}: expected KEY=A,B,C or KEY=START:STOP:STEP or a .yaml file")


def _items(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        check_size(len(node.value))
        return list(node.value)
    if isinstance(node, yaml.ScalarNode) and (span := _RANGE.fullmatch(node.value)):
        return _range(*map(Decimal, span.groups()))
    return [node] if node.value else []


def _range(start: Decimal, stop: Decimal, step: Decimal) -> list[yaml.Node]:
    """The stop is included. In floats, 0.7 + 2 * 0.3 would miss 1.3."""
    if not step:
        raise ValueError("the step of a range cannot be 0")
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
