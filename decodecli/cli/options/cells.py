"""Expands profiles into cells. A cell is one profile with one model, one template and one value of each grid key."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from decodecli import DecodeError
from decodecli.cli import guard
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.model import ModelOptions, ModelsOptions
from decodecli.cli.terminal import say
from decodecli.jobs.model_pool import url_outside_flag
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.grid import Point, axis, check_size, read_grid
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import ProfileSpec, expand_own_grid, from_mapping, resolve
from decodecli.records.identity import is_folder, is_url

Specs = ProfileSpec | Sequence[ProfileSpec]


def read_cells(
    specs: Specs,
    flags: Settings,
    models: ModelsOptions,
    inputs: InputOptions,
    grid: Sequence[str] = (),
    template_names: Sequence[str] = (),
) -> list[Profile]:
    """Given once, `--template` and `--model` act as any flag does. Given more often, each is an axis of the grid."""
    listed = specs if isinstance(specs, Sequence) and not isinstance(specs, str) else [specs]
    expanded = [cell for spec in listed for cell in expand_own_grid(spec)]
    check_size(len(expanded))
    axes = read_grid(grid)
    for key, values in (("template", inputs.template or []), ("model", models.model or [])):
        if values and key in axes:
            raise DecodeError(f"--{key} and --grid set the same key", "remove one")
        if key == "template" and template_names:
            axes[key] = _named_templates(values, template_names)
        elif len(values) == 1:
            flags = flags | from_mapping({key: values[0]}, f"--{key}")
        elif values:
            axes[key] = axis(key, [_normalised(value) for value in values] if key == "model" else values, f"--{key}")
    return _with_models(resolve(expanded, flags, axes), models.adapter or DEFAULT_MODEL, models.model or [])


def read_cell(spec: ProfileSpec, flags: Settings, model: ModelOptions, inputs: InputOptions) -> Profile:
    """The cell of a command that runs only one profile."""
    templates = inputs.template or []
    if len(templates) > 1:
        say(f"--template is given {len(templates)} times; only the last is used, but compare and sweep use all")
    models = ModelsOptions(model=None if model.model is None else [model.model], adapter=model.adapter)
    cell, *others = read_cells(spec, flags, models, replace(inputs, template=templates[-1:]))
    if others:
        raise DecodeError(f"-p {spec} lists several values, but this command runs one profile", "use compare or sweep")
    return cell


def _named_templates(templates: Sequence[str], names: Sequence[str]) -> list[Point]:
    if len(names) != len(templates):
        cause = f"--template is given {len(templates)} times, and --template-name {len(names)}"
        raise DecodeError(cause, "give each template one name, in the same order")
    for name in names:
        if not re.fullmatch(r"[\w.+-]+", name) or names.count(name) > 1:
            raise DecodeError(f"a template cannot be named {name!r}", "give each its own word, such as short or steps")
    points = axis("template", templates, "--template")
    return [point._replace(typed=name) for point, name in zip(points, names, strict=True)]


def _normalised(model: str) -> str:
    """Normalise a folder's path, so that `m`, `m/` and `./m` give a cell the same name."""
    return os.path.normpath(model) if is_folder(model) else model


def _with_models(profiles: Sequence[Profile], default: str, typed: Sequence[str]) -> list[Profile]:
    """Give every profile a model. If there are several models, each profile's name gets its model appended.

    `typed` are the values of `--model`, which is the only place that may name a server.
    """
    named = list(dict.fromkeys(profile.about.model for profile in profiles if profile.about.model))
    if any(is_url(model) and model not in typed for model in named):
        raise url_outside_flag()
    if is_url(default):
        raise DecodeError("--adapter takes a Hub name or a folder, not a URL")
    guard.protect_models(named)
    if len(named) == 1:
        default = named[0]
    unnamed = [profile.name for profile in profiles if profile.about.model is None]
    if named and unnamed:
        say(f"no model is named for {', '.join(unnamed):.200}, so {default} is used")

    cells = []
    for profile in profiles:
        model = profile.about.model or default
        name = profile.name
        if len(named) > 1 and ",model=" not in name:
            name += f",model={model}"
        about = profile.about.model_copy(update={"model": model})
        given = {"model": Setting(model, "the default")} | profile.given
        cells.append(replace(profile, name=name, about=about, given=given))
    return cells
