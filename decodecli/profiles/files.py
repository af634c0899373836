"""Finding and reading profile files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from decodecli.errors import DecodeError, Option, suggest
from decodecli.files.text import read_small_file
from decodecli.profiles import values
from decodecli.profiles.catalog import key_schema, known_keys, replaced_strategies
from decodecli.records.identity import is_url

MAX_BYTES = 1 << 18
MAIN_SIX = ("greedy", "top_k", "top_p", "beam", "contrastive", "stratified")

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the shipped profiles inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAIN_FILES = [SHIPPED / f"{name}.yaml" for name in MAIN_SIX]  # Paths stop a local file from shadowing them.


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # Where the value was set, for error messages: a file and line, or a flag.


Settings = dict[str, Setting]


def shipped_names() -> list[str]:
    """A profile is left out if a plug-in has replaced its strategy, since its keys would not suit the plug-in."""
    names = [*MAIN_SIX, *sorted({path.stem for path in SHIPPED.glob("*.yaml")} - set(MAIN_SIX))]
    return [name for name in names if name not in replaced_strategies()]


def find(name: str, folder: Path = Path(), but_not: Path | None = None) -> Path:
    """Find a file, or else a shipped profile. `but_not` lets a local top_p.yaml extend the shipped one."""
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
    fix = suggest(name, near) or f"shipped profiles are {', '.join(shipped_names())}"
    raise DecodeError(f"no profile file or shipped profile is named {name!r}", fix)


def check_key(key: object, origin: str) -> None:
    if key == "trust_remote_code":
        fix = Option("pass {}", "trust_remote_code", True)
        raise DecodeError("a profile cannot turn on remote code", fix, key=str(key)).at(origin)
    if key not in known_keys():
        hint = suggest(str(key), known_keys()) or "`decode profile schema` lists the keys; a plug-in's need --plugin"
        raise DecodeError(f"unknown key {key!r}", hint, key=str(key)).at(origin)


def setting(key: str, value: Any, origin: str, folder: Path = Path()) -> Setting:
    """Replace the name of a schema or grammar file with the file's text, so that records are self-contained."""
    if key != "model" and is_url(value) and key_schema(key).get("model"):
        cause = f"{key} cannot be a server, because it needs the model's whole distribution"
        raise DecodeError(cause, "name a local model", key=key).at(origin)
    endings = tuple(key_schema(key).get("files", ()))
    if isinstance(value, str) and "\n" not in value and value.endswith(endings):
        try:
            value = read_text(folder / value)
        except DecodeError as error:
            raise values.about_key(key, error).at(origin) from None
    return Setting(value, origin)


def is_example(name: str, key: str, given: Setting) -> bool:
    """Whether a setting is the one that the shipped profile of this name has for the key."""
    is_from_file = given.origin.startswith(f"{name}.yaml:") and name in shipped_names()
    return is_from_file and read(SHIPPED / f"{name}.yaml").get(key) == given


def read(path: Path) -> Settings:
    settings: Settings = {}
    for key, node, origin in entries(path, "a profile needs at least a line such as `strategy: greedy`"):
        try:
            value = values.from_node(key, node)
        except DecodeError as error:
            raise error.at(origin) from None
        settings[key] = setting(key, value, origin, path.parent)
    return settings


def read_text(path: Path) -> str:
    """Read a file of settings. A failure is an error of the kind "setting", since the file is not input data."""
    try:
        return read_small_file(path, MAX_BYTES)
    except DecodeError as error:
        raise DecodeError(error.cause, *error.fixes) from None


def entries(path: Path, if_empty: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """As `mapping_in`, for a file whose keys are profile keys."""
    for key, node, origin in mapping_in(path, if_empty):
        check_key(key, origin)
        yield key, node, origin


def mapping_in(path: Path, if_empty: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """Yield each key of a file, with its value's node and its origin. `if_empty` is the fix for an empty file."""
    shown = path.name if path.parent == SHIPPED else str(path)
    root = values.parse_yaml(read_text(path), shown)
    if root is None or not root.value:
        raise DecodeError(f"{shown} is empty", if_empty)
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        raise DecodeError("expected `key: value` lines, with a space after the colon").at(f"{shown}:{line}")

    lines: dict[str, int] = {}
    for name, node in root.value:
        key = name.value if isinstance(name, yaml.ScalarNode) else "?"
        line = name.start_mark.line + 1
        origin = f"{shown}:{line}"
        if key in lines:
            raise DecodeError(f"{key} is set twice, on lines {lines[key]} and {line}", "remove one", key=key).at(origin)
        lines[key] = line
        yield key, node, origin
