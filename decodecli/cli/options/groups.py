"""Declaring options once, as groups that several commands take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer


def with_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Let a command take a dataclass of options as one parameter. Typer sees its fields instead."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in parameters.items() if dataclasses.is_dataclass(one.annotation)
    }

    @functools.wraps(command)
    def grouped(**values: Any) -> int:
        built = {}
        for name, group in groups.items():
            own = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            built[name] = group(**own)
        return command(**built, **values)

    flat = [one for name, one in parameters.items() if name not in groups]
    flat += [one for group in groups.values() for one in inspect.signature(group).parameters.values()]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {one.name: one.annotation for one in flat}
    return grouped


def option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)
