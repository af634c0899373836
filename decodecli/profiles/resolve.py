"""Precedence: a profile's inline overrides, then flags, then the profile, then what it extends."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files, values
from decodecli.profiles.common import About
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.grid import Grid, check_size
from decodecli.profiles.profile import Profile, build, build_strategy, validate

MAX_EXTENDS = 32

ProfileSpec = str | os.PathLike[str] | Mapping[str, Any] | Profile

# One `,key=value`. The value runs to the next `,key=` that is outside quotes and brackets.
_OVERRIDE = re.compile(r""",\s*([\w-]+)=("(?:[^"\\]|\\.)*"(?=,|$)|'[^']*'(?=,|$)|.*?(?=,\s*[\w-]+=|\Z))""", re.DOTALL)


@dataclass(frozen=True)
class _Draft:
    stem: str | None
    settings: Settings
    inline: Settings
    typed: str = ""  # the inline overrides, for the name
    source: str = "profile"


def resolve(
    specs: ProfileSpec | Iterable[ProfileSpec], flags: Settings | None = None, grid: Grid | None = None
) -> list[Profile]:
    listed = [specs] if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable) else list(specs)
    if not listed:
        raise DecodeError("no profile was given")
    drafts, flags = [_draft(spec) for spec in listed], flags or {}
    if "extends" in flags:
        raise DecodeError(f"{flags['extends'].origin}: extends belongs in a profile; use --profile")
    drafts = _cells(drafts, flags, grid) if grid else drafts
    shares = [flags] if len(drafts) == 1 else _share_out(flags, drafts)
    return _with_distinct_names([_finish(draft, share) for draft, share in zip(drafts, shares, strict=True)])


def from_mapping(mapping: Mapping[str, Any], origin: str) -> Settings:
    for key in mapping:
        files.check_key(key, origin)
    return {key: files.setting(key, values.from_python(key, value), origin) for key, value in mapping.items()}


def from_assignments(pairs: Iterable[tuple[str, str]], origin: str) -> Settings:
    """Keys and values as typed on the command line."""
    settings: Settings = {}
    for typed, text in pairs:
        key = typed.strip().replace("-", "_")
        files.check_key(key, origin)
        if key in settings:
            raise DecodeError(f"{origin}: {key} is set twice; remove one")
        settings[key] = files.setting(key, values.from_text(key, text), origin)
    return settings


def agreed(profiles: Iterable[Profile], key: str, cure: str) -> str | None:
    """The `model` or `prompt` that the profiles name, which must be the same in all that name one."""
    named = {value: profile.name for profile in profiles if (value := getattr(profile.about, key)) is not None}
    if len(named) > 1:
        listed = ", ".join(f"{name} has {value!r:.60}" for value, name in named.items())
        raise DecodeError(f"the profiles disagree about the {key} ({listed}); {cure}")
    return next(iter(named), None)


def _draft(spec: ProfileSpec) -> _Draft:
    if isinstance(spec, Profile):
        return _Draft(None, {**spec.given, "name": Setting(spec.name, spec.name)}, {})
    if isinstance(spec, Mapping):
        return _Draft(None, _inherit(from_mapping(spec, "profile"), []), {})
    if not isinstance(spec, str | os.PathLike):
        raise DecodeError(f"a profile is a name, a path or a mapping, not {type(spec).__name__}")
    text = os.fspath(spec)
    first = None if os.path.isfile(text) else _OVERRIDE.search(text)  # noqa: PTH113 - Path raises on overlong names
    name, typed = (text[: first.start()], text[first.start() :]) if first else (text, "")
    path = files.find(name)
    inline = from_assignments(_OVERRIDE.findall(typed), f"-p {text}")
    if "extends" in inline:
        raise DecodeError(f"-p {text}: extends belongs in a profile file")
    return _Draft(path.stem, _inherit(files.read(path), [path]), inline, "" if "name" in inline else typed, name)


def _inherit(settings: Settings, chain: list[Path]) -> Settings:
    """`settings` laid over what they extend. `chain` is the files that led here."""
    parent_name = validate(About, _without_nulls(settings)).extends
    own = {key: setting for key, setting in settings.items() if key != "extends"}
    if parent_name is None:
        return own
    origin = settings["extends"].origin
    try:
        path = files.find(parent_name, chain[-1].parent, chain[-1]) if chain else files.find(parent_name)
    except DecodeError as error:
        raise DecodeError(f"{origin}: extends: {error}") from None
    if any(path.samefile(earlier) for earlier in chain):
        raise DecodeError(f"{origin}: extends goes in a circle: {' > '.join(file.name for file in [*chain, path])}")
    if len(chain) > MAX_EXTENDS:
        raise DecodeError(f"{origin}: extends goes more than {MAX_EXTENDS} files deep")
    parent = _inherit(files.read(path), [*chain, path])
    return {key: setting for key, setting in parent.items() if key not in ("name", "description")} | own


def _cells(drafts: list[_Draft], flags: Settings, grid: Grid) -> list[_Draft]:
    """A grid's key goes where a flag would, so a profile that would ignore it is not run again for each value."""
    if twice := grid.keys() & flags.keys():
        raise DecodeError(f"{flags[twice.pop()].origin} and --grid set the same key; remove one")
    cells: dict[tuple[int, str], _Draft] = {}
    unused = list(grid)
    for (at, draft), points in product(enumerate(drafts), product(*grid.values())):
        cell = {key: point for key, point in zip(grid, points, strict=True) if key not in draft.inline}
        taken = _keys_for_flags(
            flags | {key: point.setting for key, point in cell.items()}, draft, own=len(drafts) == 1
        )
        cell = {key: point for key, point in cell.items() if key in taken}
        typed = draft.typed + "".join(f",{key}={point.typed}" for key, point in cell.items())
        inline = draft.inline | {key: point.setting for key, point in cell.items()}
        cells.setdefault((at, typed), replace(draft, inline=inline, typed=typed))
        unused = [key for key in unused if key not in cell]
        check_size(len(cells))
    for key in unused:
        raise DecodeError(f"--grid: none of these profiles takes {key}, or each has it as an override")
    return list(cells.values())


def _share_out(flags: Settings, drafts: list[_Draft]) -> list[Settings]:
    shares = [_flags_taken(flags, draft) for draft in drafts]
    for key, setting in flags.items():
        if not any(key in share for share in shares):
            raise DecodeError(
                f"{setting.origin}: none of these profiles takes {key} as a flag; see -p NAME,{key}=VALUE"
            )
    return shares


def _keys_for_flags(flags: Settings, draft: _Draft, *, own: bool = False) -> set[str]:
    """`own` is for a profile that has the flags to itself."""
    strategy = build_strategy(draft.source, _without_nulls(draft.settings | flags | draft.inline))
    taken = catalog.keys_taken(strategy)
    # A key that is also a filter's (top_k) means the filter, so it passes contrastive search by.
    passed_by = {key for stage in catalog.all_stages() if not strategy.takes(stage) for key in stage.model_fields}
    return taken if own else taken - passed_by


def _flags_taken(flags: Settings, draft: _Draft) -> Settings:
    taken = _keys_for_flags(flags, draft)
    share = {key: setting for key, setting in flags.items() if key in taken and key != "num_return_sequences"}
    outputs = flags.get("num_return_sequences")
    if outputs and (outputs.value == 1 or _finish(draft, share).outputs_can_differ):
        share["num_return_sequences"] = outputs
    return share


def _finish(draft: _Draft, flags: Settings) -> Profile:
    settings = _without_nulls(draft.settings | flags | draft.inline)
    strategy = build_strategy(draft.source, settings)
    name = validate(About, settings).name or draft.stem or strategy.key
    return build(name + draft.typed, settings)


def _without_nulls(settings: Settings) -> Settings:
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def _with_distinct_names(profiles: list[Profile]) -> list[Profile]:
    given, used, named = {profile.name for profile in profiles}, set[str](), []
    for profile in profiles:
        name, number = profile.name, 1
        while name in used or (number > 1 and name in given):
            number += 1
            name = f"{profile.name}-{number}"
        used.add(name)
        named.append(replace(profile, name=name))
    return named
