"""Every strategy, stage and key: those in our packages, in plug-ins, and registered by a program."""

import importlib
import importlib.metadata
import logging
import pkgutil
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from decodecli.decoding import stages, strategies
from decodecli.decoding.keys import Column, Keys
from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy
from decodecli.errors import DecodeError, first_line
from decodecli.profiles.common import About, Common

PLUG_INS = "decodecli.plugins"

log = logging.getLogger("decodecli")

Algorithm = type[Stage] | type[Strategy]
A = TypeVar("A", bound=Algorithm)
Schema = dict[str, Any]

# These stages came after plug-ins did, so a plug-in that has one of their keys takes their place.
_GIVE_WAY = {
    *("guidance_scale", "dola_layers", "speculation", "banned_strings", "token_healing", "thinking_budget"),
    *("stop_on_loop", "adaptive_target", "smoothing_factor", "p_less"),
}

_registered: dict[tuple[bool, str], Algorithm] = {}  # By whether it is a stage, and its key.


def register(algorithm: A) -> A:
    """Make a `Stage` or `Strategy` class usable in profiles. It may be used as a decorator.

    Registering a key again replaces the class, so that a notebook's cell can be run twice.
    """
    if not isinstance(algorithm, type) or not issubclass(algorithm, Stage | Strategy):
        raise DecodeError(f"register takes a subclass of decodecli.plugin's Stage or Strategy, not {algorithm!r:.60}")
    place = issubclass(algorithm, Stage), getattr(algorithm, "key", "")
    try:
        _check(algorithm, [*_installed(), *(other for key, other in _registered.items() if key != place)])
    except ValueError as error:
        raise DecodeError(f"cannot register {algorithm.__name__}: {error}") from None
    _registered[place] = algorithm
    forget()
    return algorithm


def forget() -> None:
    """Drop all that was worked out from the list of algorithms."""
    for cached in (all_strategies, all_stages, owners):
        cached.cache_clear()


def _defined_in(module: ModuleType) -> list[Algorithm]:
    public = (found for name, found in vars(module).items() if isinstance(found, type) and not name.startswith("_"))
    return [found for found in public if found.__module__ == module.__name__ and issubclass(found, Stage | Strategy)]


@cache
def _installed() -> list[Algorithm]:
    found: list[Algorithm] = []
    for package in (stages, strategies):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            found += _defined_in(importlib.import_module(module.name))
    for entry in importlib.metadata.entry_points(group=PLUG_INS):
        try:
            offered = _defined_in(importlib.import_module(entry.module))
            for algorithm in offered:
                _check(algorithm, found)
        except Exception as error:  # A stranger's code must not take the other strategies with it.
            log.warning("the plug-in %s is left out: %s", entry.name, first_line(error))
        else:
            found += offered
    return found


def _gives_way(algorithm: Algorithm) -> bool:
    return algorithm.key in _GIVE_WAY and algorithm.__module__.startswith(stages.__name__)


def _check(algorithm: Algorithm, others: Sequence[Algorithm]) -> None:
    """Raises `ValueError` if it is incomplete, or takes a name that is in use."""
    if not isinstance(getattr(algorithm, "key", None), str):
        raise ValueError(f"{algorithm.__name__} needs a key")
    if required := [name for name, field in algorithm.model_fields.items() if field.is_required()]:
        raise ValueError(f"the key {required[0]} needs a default")
    if issubclass(algorithm, Strategy):
        if any(issubclass(other, Strategy) and other.key == algorithm.key for other in others):
            raise ValueError(f"there is a strategy named {algorithm.key} already")
        return
    declarations: list[type[Keys]] = [About, Common, Selection, *(one for one in others if not _gives_way(one))]
    if taken := [key for key in algorithm.model_fields if any(key in one.model_fields for one in declarations)]:
        raise ValueError(f"the key {taken[0]} is taken")
    has_switch = algorithm.key in algorithm.model_fields or algorithm.active is not Stage.active
    if not has_switch or algorithm().active or not isinstance(getattr(algorithm, "order", None), int):
        raise ValueError(f"{algorithm.__name__} needs an order, and a field named by its key whose default is off")


@cache
def all_strategies() -> dict[str, type[Strategy]]:
    return {one.key: one for one in (*_installed(), *_registered.values()) if issubclass(one, Strategy)}


@cache
def all_stages() -> list[type[Stage]]:
    every = (*_installed(), *_registered.values())
    taken = {key for one in every if not _gives_way(one) for key in one.model_fields}
    found = [
        one for one in every if issubclass(one, Stage) and not (_gives_way(one) and taken & one.model_fields.keys())
    ]
    return sorted(found, key=lambda stage: stage.order)


def declarations() -> list[type[Keys]]:
    return [About, Common, Selection, *all_stages(), *all_strategies().values()]


@cache
def owners() -> dict[str, type[Keys]]:
    """Each key's declaration. Where two share a key (`top_k`), the first stands for its type."""
    found: dict[str, type[Keys]] = {}
    for declaration in declarations():
        for key in declaration.model_fields:
            found.setdefault(key, declaration)
    return found


def columns() -> dict[str, Column]:
    """The token terms and record fields that stages and strategies declare, by name."""
    return {name: column for one in declarations() for name, column in one.record_columns.items()}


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
