"""Every strategy, stage and key, found by looking in their packages."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from decodecli import filters, strategies
from decodecli.core.algorithm import Keys, Stage, Strategy
from decodecli.profiles.common import About, Common

K = TypeVar("K", bound=Keys)
Schema = dict[str, Any]


def _defined_in(package: ModuleType, kind: type[K]) -> Iterator[type[K]]:
    for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for name, found in vars(importlib.import_module(info.name)).items():
            defined_here = isinstance(found, type) and found.__module__ == info.name
            if defined_here and issubclass(found, kind) and not name.startswith("_"):
                yield found


@cache
def all_strategies() -> dict[str, type[Strategy]]:
    return {strategy.key: strategy for strategy in _defined_in(strategies, Strategy)}


@cache
def all_stages() -> list[type[Stage]]:
    return sorted(_defined_in(filters, Stage), key=lambda stage: stage.order)


def declarations() -> list[type[Keys]]:
    return [About, Common, *all_stages(), *all_strategies().values()]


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
    declared: list[type[Keys]] = [About, Common, type(strategy), *filter(strategy.takes, all_stages())]
    return {"strategy"}.union(*(owner.model_fields for owner in declared))


def strategies_taking(key: str) -> list[str]:
    return [name for name, strategy in all_strategies().items() if key in keys_taken(strategy())]
