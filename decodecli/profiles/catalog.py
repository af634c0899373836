"""Every strategy, stage and key, found by looking in their packages and in plug-ins."""

import importlib
import importlib.metadata
import logging
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from decodecli.decoding import stages, strategies
from decodecli.decoding.algorithm import Keys, Stage, Strategy
from decodecli.decoding.selection import Selection
from decodecli.errors import first_line
from decodecli.profiles.common import About, Common

PLUG_INS = "decodecli.plugins"

log = logging.getLogger("decodecli")

K = TypeVar("K", bound=Keys)
Schema = dict[str, Any]


def _defined_in(module: ModuleType, kind: type[K]) -> Iterator[type[K]]:
    for name, found in vars(module).items():
        defined_here = isinstance(found, type) and found.__module__ == module.__name__
        if defined_here and issubclass(found, kind) and not name.startswith("_"):
            yield found


@cache
def _modules() -> list[ModuleType]:
    names = (
        one.name
        for package in (stages, strategies)
        for one in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    )
    modules = list(map(importlib.import_module, names))
    for entry in importlib.metadata.entry_points(group=PLUG_INS):
        try:
            module = importlib.import_module(entry.module)
            _check_plug_in(module, modules)
        except Exception as error:  # a stranger's code must not take the other strategies with it
            log.warning("the plug-in %s is left out: %s", entry.name, first_line(error))
        else:
            modules.append(module)
    return modules


def _check_plug_in(module: ModuleType, earlier: list[ModuleType]) -> None:
    names = {one.key for other in earlier for one in _defined_in(other, Strategy)}
    keys = {key for one in (About, Common, Selection) for key in one.model_fields}
    keys |= {key for other in earlier for one in _defined_in(other, Keys) for key in one.model_fields}
    for strategy in _defined_in(module, Strategy):
        if strategy().key in names:
            raise ValueError(f"there is a strategy named {strategy.key} already")
    for stage in _defined_in(module, Stage):
        if taken := keys & set(stage.model_fields):
            raise ValueError(f"the key {taken.pop()} is taken")
        if stage().active or not isinstance(stage.order, int):
            raise ValueError(f"{stage.__name__} needs an order, and a default that turns it off")


@cache
def all_strategies() -> dict[str, type[Strategy]]:
    return {strategy.key: strategy for module in _modules() for strategy in _defined_in(module, Strategy)}


@cache
def all_stages() -> list[type[Stage]]:
    return sorted((stage for module in _modules() for stage in _defined_in(module, Stage)), key=lambda one: one.order)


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
