"""The registry of strategies, stages and their profile keys, both built in and from plug-ins."""

import importlib
import importlib.metadata
import pkgutil
import re
import sys
import traceback
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import decodecli.stages
import decodecli.strategies
from decodecli.decoding.keys import Column, Keys
from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy
from decodecli.errors import DecodeError, first_line, log
from decodecli.files.text import read_small_file
from decodecli.profiles.common import About, Common

PLUG_INS = "decodecli.plugins"  # The group of entry points.
_MAX_PLUGIN_BYTES = 1 << 24


Algorithm = type[Stage] | type[Strategy]
A = TypeVar("A", bound=Algorithm)
Schema = dict[str, Any]

_registered: dict[tuple[bool, str], Algorithm] = {}
plugin_sources: dict[Path, str] = {}  # The files from `load_plugin`, which Ray's workers have to load too.


def register(algorithm: A) -> A:
    """Make a `Stage`, `Method` or `Strategy` class usable in profiles. It may be used as a decorator.

    Registering a key again replaces the class, so that a notebook's cell can be run twice.
    """
    if not isinstance(algorithm, type) or not issubclass(algorithm, Stage | Strategy):
        raise DecodeError(f"register takes a subclass of decodecli.plugin's Stage or Strategy, not {algorithm!r:.60}")
    place = _place_of(algorithm)
    try:
        _check(algorithm, [*_installed(), *(other for key, other in _registered.items() if key != place)])
    except ValueError as error:
        raise DecodeError(f"cannot register {algorithm.__name__}: {error}") from None
    _registered[place] = algorithm
    forget()
    return algorithm


def load_plugin(path: Path, source: str | None = None) -> None:
    """Run a Python file, and register every stage and strategy that it defines. `source` stands in for its content."""
    source = plugin_sources[path] = read_small_file(path, _MAX_PLUGIN_BYTES) if source is None else source
    name = "decode_plugin_" + re.sub(r"\W", "_", str(path))
    module = sys.modules[name] = ModuleType(name)  # pydantic and pickle look a class's module up by its name.
    module.__file__ = str(path)
    taken = {place for place, algorithm in _registered.items() if algorithm.__module__ != name}
    try:
        exec(compile(source, path, "exec"), vars(module))
        for algorithm in (algorithms := _defined_in(module)):
            if _place_of(register(algorithm)) in taken:
                raise DecodeError(f"another plug-in class has the key {algorithm.key} too", "rename one")
            taken.add(_place_of(algorithm))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        cause = error if isinstance(error, DecodeError) else DecodeError(f"{type(error).__name__}: {first_line(error)}")
        raise cause.at(f"{path}:{lines[-1]}" if lines else str(path)) from None
    if not algorithms:
        raise DecodeError(f"{path} defines no public subclass of Stage, Method or Strategy")


def _place_of(algorithm: Algorithm) -> tuple[bool, str]:
    """A stage and a strategy may have the same key, as `top_k` shows."""
    return issubclass(algorithm, Stage), getattr(algorithm, "key", "")


def forget() -> None:
    """Clear the caches that depend on the list of algorithms."""
    for cached in (all_strategies, all_stages, owners, columns, per_prompt_keys):
        cached.cache_clear()


def _defined_in(module: ModuleType) -> list[Algorithm]:
    public = (found for name, found in vars(module).items() if isinstance(found, type) and not name.startswith("_"))
    return [found for found in public if found.__module__ == module.__name__ and issubclass(found, Stage | Strategy)]


@cache
def _installed() -> list[Algorithm]:
    found: list[Algorithm] = []
    for package in (decodecli.stages, decodecli.strategies):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            found += _defined_in(importlib.import_module(module.name))
    for entry in importlib.metadata.entry_points(group=PLUG_INS):
        try:
            offered = _defined_in(importlib.import_module(entry.module))
            for algorithm in offered:
                _check(algorithm, found)
        except Exception as error:  # A broken package must not make the other strategies unusable.
            log.warning("the plug-in %s is left out: %s", entry.name, first_line(error))
        else:
            found += offered
    return found


def _is_replaceable(algorithm: Algorithm) -> bool:
    is_built_in = algorithm.__module__.startswith(("decodecli.stages.", "decodecli.strategies."))
    return is_built_in and getattr(algorithm, "replaceable", False)


def _check(algorithm: Algorithm, others: Sequence[Algorithm]) -> None:
    """Raise `ValueError` if the class is incomplete, or uses a key that is taken."""
    if not isinstance(getattr(algorithm, "key", None), str):
        raise ValueError(f"{algorithm.__name__} needs a key")
    if required := [name for name, field in algorithm.model_fields.items() if field.is_required()]:
        raise ValueError(f"the key {required[0]} needs a default")
    others = [one for one in others if not _is_replaceable(one)]
    if issubclass(algorithm, Strategy):
        if any(issubclass(other, Strategy) and other.key == algorithm.key for other in others):
            raise ValueError(f"there is a strategy named {algorithm.key} already")
        return
    declarations: list[type[Keys]] = [About, Common, Selection, *others]
    if taken := [key for key in algorithm.model_fields if any(key in one.model_fields for one in declarations)]:
        raise ValueError(f"the key {taken[0]} is taken")
    has_switch = algorithm.key in algorithm.model_fields or algorithm.active is not Stage.active
    if not has_switch or algorithm().active or not isinstance(getattr(algorithm, "order", None), int):
        raise ValueError(f"{algorithm.__name__} needs an order, and a field named by its key whose default is off")


@cache
def all_strategies() -> dict[str, type[Strategy]]:
    """A plug-in comes after the built-in strategies, and so takes the place of a replaceable one of its name."""
    return {one.key: one for one in (*_installed(), *_registered.values()) if issubclass(one, Strategy)}


def replaced_strategies() -> set[str]:
    """The names of the built-in strategies whose places plug-ins have taken."""
    replaceable = (one for one in _installed() if issubclass(one, Strategy) and _is_replaceable(one))
    return {one.key for one in replaceable if all_strategies()[one.key] is not one}


@cache
def all_stages() -> list[type[Stage]]:
    every = (*_installed(), *_registered.values())
    taken = {key for one in every if not _is_replaceable(one) for key in one.model_fields}
    found = [
        one
        for one in every
        if issubclass(one, Stage) and not (_is_replaceable(one) and taken & one.model_fields.keys())
    ]
    return sorted(found, key=lambda stage: stage.order)


def declarations() -> list[type[Keys]]:
    """The replaceable strategies come last, so that a plug-in which uses one of their keys gives that key its type."""
    return [About, Common, Selection, *all_stages(), *sorted(all_strategies().values(), key=_is_replaceable)]


@cache
def owners() -> dict[str, type[Keys]]:
    """The class that declares each key. If two classes share a key, as with `top_k`, the first gives its type."""
    found: dict[str, type[Keys]] = {}
    for declaration in declarations():
        for key in declaration.model_fields:
            found.setdefault(key, declaration)
    return found


@cache
def columns() -> dict[str, Column]:
    """The token terms and record fields that stages and strategies declare, by name."""
    return {name: column for one in declarations() for name, column in one.record_columns.items()}


@lru_cache
def per_prompt_keys(*strategies: str) -> list[str]:
    """The keys that a prompt's own record may set: those of the stages, and of the strategies with these names."""
    declared: list[type[Keys]] = [*all_stages(), *(one for name, one in all_strategies().items() if name in strategies)]
    extras = ((key, field.json_schema_extra) for one in declared for key, field in one.model_fields.items())
    return [key for key, extra in extras if isinstance(extra, dict) and extra.get("per_prompt")]


def known_keys() -> list[str]:
    return ["strategy", *owners()]


@cache
def properties(declaration: type[Keys]) -> dict[str, Schema]:
    return dict(declaration.model_json_schema()["properties"])


def key_schema(key: str) -> Schema:
    return {"type": "string"} if key == "strategy" else properties(owners()[key])[key]


def keys_taken(strategy: Strategy) -> set[str]:
    declared: list[type[Keys]] = [About, Common, Selection, type(strategy), *filter(strategy.takes, all_stages())]
    return {"strategy"}.union(*(owner.model_fields for owner in declared))


def strategies_taking(key: str) -> list[str]:
    return [name for name, strategy in all_strategies().items() if key in keys_taken(strategy())]
