"""Finding and reading profile files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from decodecli.errors import DecodeError, first_line, suggest
from decodecli.files.text import read_small_file
from decodecli.profiles import values
from decodecli.profiles.catalog import key_schema, known_keys

MAX_BYTES = 1 << 18
MAIN_SIX = ("greedy", "top_k", "top_p", "beam", "contrastive", "stratified")

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the shipped profiles inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAIN_FILES = [SHIPPED / f"{name}.yaml" for name in MAIN_SIX]  # paths, so that no local file stands in


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # for messages: a file and line, or a flag


Settings = dict[str, Setting]


def shipped_names() -> list[str]:
    return [*MAIN_SIX, *sorted({path.stem for path in SHIPPED.glob("*.yaml")} - set(MAIN_SIX))]


def find(name: str, folder: Path = Path(), but_not: Path | None = None) -> Path:
    """A file, else a shipped profile. `but_not` lets a local top_p.yaml extend the shipped one."""
    stem = name.removesuffix(".yaml").replace("-", "_")
    # A name may be too long for a path, or have ~ before an unknown user.
    with contextlib.suppress(OSError, RuntimeError):
        path = folder / Path(name).expanduser()
        if path.is_file():
            is_itself = but_not is not None and path.samefile(but_not)
            if not (is_itself and stem in shipped_names()):
                return path
    if stem in shipped_names():
        return SHIPPED / f"{stem}.yaml"
    near = [*shipped_names(), *(file.name for file in folder.glob("*.y*ml"))]
    advice = suggest(name, near) or f"shipped profiles are {', '.join(shipped_names())}"
    raise DecodeError(f"no profile file or shipped profile is named {name!r}", advice)


def check_key(key: object, origin: str) -> None:
    if key == "trust_remote_code":
        raise DecodeError(f"{origin}: a profile cannot turn on remote code", "pass --trust-remote-code")
    if key not in known_keys():
        advice = suggest(str(key), known_keys()) or "`decode profile schema` lists the keys"
        raise DecodeError(f"{origin}: unknown key {key!r}", advice)


def setting(key: str, value: Any, origin: str, folder: Path = Path()) -> Setting:
    """A value that names a schema or grammar file becomes that file's text, so that a record is complete in itself."""
    endings = tuple(key_schema(key).get("files", ()))
    if isinstance(value, str) and "\n" not in value and value.endswith(endings):
        try:
            value = read_small_file(folder / value, MAX_BYTES)
        except DecodeError as error:
            raise DecodeError(f"{origin}: {key}: {error}") from None
    return Setting(value, origin)


def read(path: Path) -> Settings:
    settings: Settings = {}
    for key, node, origin in entries(path, "a profile needs at least a line such as `strategy: greedy`"):
        try:
            settings[key] = setting(key, values.from_node(key, node), origin, path.parent)
        except ValueError as error:
            raise DecodeError(f"{origin}: {key}: {error}") from None
    return settings


def entries(path: Path, if_empty: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """Each key of a file, with its value's node and its origin."""
    shown = path.name if path.parent == SHIPPED else str(path)
    root = parse(read_small_file(path, MAX_BYTES), shown)
    if root is None or not root.value:
        raise DecodeError(f"{shown} is empty", if_empty)
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        raise DecodeError(f"{shown}:{line}: expected `key: value` lines, with a space after the colon")

    lines: dict[str, int] = {}
    for name, node in root.value:
        key = name.value if isinstance(name, yaml.ScalarNode) else "?"
        line = name.start_mark.line + 1
        origin = f"{shown}:{line}"
        check_key(key, origin)
        if key in lines:
            raise DecodeError(f"{origin}: {key} is set twice, on lines {lines[key]} and {line}", "remove one")
        lines[key] = line
        yield key, node, origin


def parse(text: str, shown: str) -> yaml.Node | None:
    try:
        return values.compose(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        raise DecodeError(f"{shown}:{line + 1}: {_plain_problem(error, text)}") from None
    # PyYAML lets a bad \U escape through as a ValueError or an OverflowError.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DecodeError(f"{shown}: {first_line(error)}") from None


def _plain_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML's message, or for a common slip its cause and cure."""
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        return "YAML does not allow tabs here; use spaces"
    if ":\xa0" in text:
        return "a no-break space follows a colon, as in text copied from a web page; type an ordinary one"
    if "mapping values are not allowed" in problem:
        return "a second colon, or an indented line; quote text that holds a colon, and keep keys at the margin"
    return problem
