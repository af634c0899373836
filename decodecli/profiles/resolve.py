"""Merges the sources of settings. From the strongest: inline overrides, flags, the profile, and what it extends."""

import json
import math
import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import Any

from decodecli.decoding.strategy import Ranker
from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files, values
from decodecli.profiles.common import About
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.grid import Grid, Point, check_size, own_values
from decodecli.profiles.profile import Profile, build, build_strategy, validate

MAX_EXTENDS = 32

ProfileSpec = str | os.PathLike[str] | Mapping[str, Any] | Profile

_OVERRIDE = re.compile(
    r"""
    ,\s*([\w-]+)=                    # A comma and a key, and then its value:
    (   "(?:[^"\\]|\\.)*"(?=,|$)     # in double quotes,
    |   '[^']*'(?=,|$)               # or in single quotes,
    |   .*?(?=,\s*[\w-]+=|\Z)        # or all up to the next key.
    )
    """,
    re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True)
class _Unchecked:
    """A profile that has been read, but not yet merged with the flags or validated."""

    stem: str | None  # The name of its file, without the ending.
    settings: Settings  # Its own settings, and those that it inherits.
    inline: Settings  # The overrides after its name, as in `top_p,top_p=0.5`.
    typed: str = ""  # The same overrides as they were typed, which become part of its name.
    label: str = "profile"  # The profile's name in error messages.

    def merged(self, flags: Settings) -> Settings:
        return _without_nulls(self.settings | flags | self.inline)


def resolve(
    specs: ProfileSpec | Iterable[ProfileSpec], flags: Settings | None = None, grid: Grid | None = None
) -> list[Profile]:
    listed = [specs] if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable) else list(specs)
    if not listed:
        raise DecodeError("no profile was given")
    unchecked = [_read(spec) for spec in listed]
    flags = flags or {}
    if "extends" in flags:
        raise DecodeError("extends belongs in a profile", "use --profile", key="extends").at(flags["extends"].origin)
    if grid:
        unchecked = _cells(unchecked, flags, grid)
    shares = [flags] if len(unchecked) == 1 else _share_out(flags, unchecked)
    profiles = [_finish(source, share) for source, share in zip(unchecked, shares, strict=True)]
    return _with_distinct_names(profiles)


def from_mapping(mapping: Mapping[str, Any], origin: str) -> Settings:
    for key in mapping:
        files.check_key(key, origin)
    return {key: files.setting(key, values.from_python(key, value), origin) for key, value in mapping.items()}


def from_assignments(pairs: Iterable[tuple[str, str]], origin: str) -> Settings:
    """Parse keys and values that were typed on the command line."""
    settings: Settings = {}
    for typed, text in pairs:
        key = typed.strip().replace("-", "_")
        files.check_key(key, origin)
        if key in settings:
            raise DecodeError(f"{key} is set twice", "remove one", key=key).at(origin)
        try:
            value = values.from_text(key, text)
        except DecodeError as error:
            raise error.at(origin) from None
        settings[key] = files.setting(key, value, origin)
    return settings


def agreed(profiles: Iterable[Profile], key: str, fix: str) -> str | None:
    """The `model` or `prompt` that the profiles name, which must be the same in all that name one."""
    named = {value: profile.name for profile in profiles if (value := getattr(profile.about, key)) is not None}
    if len(named) > 1:
        listed = ", ".join(f"{name} has {value!r:.60}" for value, name in named.items())
        raise DecodeError(f"the profiles disagree about the {key} ({listed})", fix)
    return next(iter(named), None)


def _read(spec: ProfileSpec) -> _Unchecked:
    if isinstance(spec, Profile):
        return _Unchecked(None, {**spec.given, "name": Setting(spec.name, spec.name)}, {})
    if isinstance(spec, Mapping):
        return _Unchecked(None, _inherit(from_mapping(spec, "profile"), []), {})
    if not isinstance(spec, str | os.PathLike):
        raise DecodeError(f"a profile is a name, a path or a mapping, not {type(spec).__name__}")
    text = os.fspath(spec)
    name, typed = split_overrides(text)
    path = files.find(name)
    inline = from_assignments(overrides_of(text), f"-p {text}")
    if "extends" in inline:
        raise DecodeError(f"-p {text}: extends belongs in a profile file")
    if "name" in inline:
        typed = ""  # An explicit name does not get the overrides appended.
    return _Unchecked(path.stem, _inherit(files.read(path), [path]), inline, typed, name)


def split_overrides(text: str) -> tuple[str, str]:
    """The profile's name, and the overrides after it. An existing file's name is never split."""
    first = _OVERRIDE.search(text)
    if first is None or os.path.isfile(text):  # noqa: PTH113 - Path raises on overlong names.
        return text, ""
    return text[: first.start()], text[first.start() :]


def overrides_of(text: str) -> list[tuple[str, str]]:
    """Each key and value after a profile's name, as they were typed."""
    return _OVERRIDE.findall(split_overrides(text)[1])


def expand_own_grid(spec: ProfileSpec) -> list[ProfileSpec]:
    """Expand a profile's own grid, as in `top_p,top_p=0.5|0.9`, into a spec for each cell."""
    if not isinstance(spec, str):
        return [spec]
    pairs = overrides_of(spec)
    axes = {key: listed for key, text in pairs if (listed := own_values(key.replace("-", "_"), text, f"-p {spec}"))}
    if not axes:
        return [spec]
    check_size(math.prod(map(len, axes.values())))
    own_name = from_assignments([pair for pair in pairs if pair[0] == "name"], f"-p {spec}").get("name")
    specs: list[ProfileSpec] = []
    for point in product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        if own_name and own_name.value:  # An explicit name hides the overrides, but the cells' names must differ.
            chosen["name"] = json.dumps(own_name.value + _joined(chosen.items()), ensure_ascii=False)
        specs.append(split_overrides(spec)[0] + _joined((key, chosen.get(key, text)) for key, text in pairs))
    return specs


def _joined(overrides: Iterable[tuple[str, str]]) -> str:
    return "".join(f",{key}={text}" for key, text in overrides)


def _inherit(settings: Settings, chain: list[Path]) -> Settings:
    """Merge `settings` over the profile that they extend. `chain` lists the files that led here, to detect cycles."""
    parent_name = validate(About, _without_nulls(settings)).extends
    own = {key: setting for key, setting in settings.items() if key != "extends"}
    if parent_name is None:
        return own
    origin = settings["extends"].origin
    child = chain[-1] if chain else None  # A mapping has no file.
    try:
        path = files.find(parent_name, child.parent if child else Path(), but_not=child)
    except DecodeError as error:
        raise error.at("extends", key="extends").at(origin) from None
    if any(path.samefile(earlier) for earlier in chain):
        circle = " > ".join(file.name for file in [*chain, path])
        raise DecodeError(f"{origin}: extends goes in a circle: {circle}")
    if len(chain) > MAX_EXTENDS:
        raise DecodeError(f"{origin}: extends goes more than {MAX_EXTENDS} files deep")
    parent = _inherit(files.read(path), [*chain, path])
    inherited = {key: setting for key, setting in parent.items() if key not in ("name", "description")}
    return inherited | own


def _cells(unchecked: list[_Unchecked], flags: Settings, grid: Grid) -> list[_Unchecked]:
    """Expand each profile over the grid. A grid key applies only to the profiles that would take it as a flag."""
    if twice := grid.keys() & flags.keys():
        raise DecodeError(f"{flags[twice.pop()].origin} and --grid set the same key", "remove one")
    cells: list[_Unchecked] = []
    used: set[str] = set()
    for source in unchecked:
        seen: set[str] = set()
        for points in product(*grid.values()):
            cell = _points_taken(dict(zip(grid, points, strict=True)), flags, source, alone=len(unchecked) == 1)
            typed = source.typed + _joined((key, point.typed) for key, point in cell.items())
            if typed not in seen:
                seen.add(typed)
                used.update(cell)
                cells.append(replace(source, inline=source.inline | _settings_of(cell), typed=typed))
                check_size(len(cells))
    if unused := [key for key in grid if key not in used]:
        raise DecodeError(f"--grid: none of these profiles takes {unused[0]}, or each has it as an override")
    return cells


def _points_taken(cell: dict[str, Point], flags: Settings, source: _Unchecked, *, alone: bool) -> dict[str, Point]:
    """The values of a grid cell that this profile takes, and does not override inline."""
    offered = {key: point for key, point in cell.items() if key not in source.inline}
    taken = _keys_for_flags(flags | _settings_of(offered), source, alone=alone)
    return {key: point for key, point in offered.items() if key in taken}


def _settings_of(cell: dict[str, Point]) -> Settings:
    return {key: point.setting for key, point in cell.items()}


def _share_out(flags: Settings, unchecked: list[_Unchecked]) -> list[Settings]:
    """For each profile, the flags that it takes. A flag that no profile takes is an error."""
    shares = [_flags_taken(flags, source) for source in unchecked]
    for key, setting in flags.items():
        if not any(key in share for share in shares):
            cause = f"none of these profiles takes {key} as a flag"
            raise DecodeError(cause, f"see -p NAME,{key}=VALUE", key=key).at(setting.origin)
    return shares


def _keys_for_flags(flags: Settings, source: _Unchecked, *, alone: bool = False) -> set[str]:
    """The keys that flags may set in this profile. `alone` says that it is the only profile."""
    strategy = build_strategy(source.label, source.merged(flags))
    taken = catalog.keys_taken(strategy)
    if alone:
        return taken
    # Among several profiles, --top-k means the filter, and not contrastive search's key of the same name.
    refused = [stage for stage in catalog.all_stages() if not strategy.takes(stage)]
    taken -= {key for stage in refused for key in stage.model_fields}
    if isinstance(strategy, Ranker):  # Its `choices` do mean what the constraint's do: the texts that may be output.
        taken = catalog.keys_taken(strategy) - set(strategy.refused_keys)
    return taken


def _flags_taken(flags: Settings, source: _Unchecked) -> Settings:
    taken = _keys_for_flags(flags, source)
    share = {key: setting for key, setting in flags.items() if key in taken and key != "num_return_sequences"}
    # A deterministic profile does not take -n, since its outputs would all be equal.
    outputs = flags.get("num_return_sequences")
    if outputs and (outputs.value == 1 or _finish(source, share).outputs_can_differ):
        share["num_return_sequences"] = outputs
    return share


def _finish(source: _Unchecked, flags: Settings) -> Profile:
    settings = source.merged(flags)
    strategy = build_strategy(source.label, settings)
    name = validate(About, settings).name or source.stem or strategy.key
    return build(name + source.typed, settings)


def _without_nulls(settings: Settings) -> Settings:
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def _with_distinct_names(profiles: list[Profile]) -> list[Profile]:
    """A repeated name gets -2, -3 and so on, skipping names that other profiles were given."""
    given = {profile.name for profile in profiles}
    used: set[str] = set()
    named = []
    for profile in profiles:
        name = unique_name(profile.name, used | given) if profile.name in used else profile.name
        used.add(name)
        named.append(replace(profile, name=name))
    return named


def unique_name(name: str, taken: Container[str]) -> str:
    """Number a profile's name if it is taken, because records are told apart by that name."""
    numbered = (f"{name}-{number}" for number in count(2))
    return name if name not in taken else next(one for one in numbered if one not in taken)
