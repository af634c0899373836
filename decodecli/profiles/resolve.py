"""Precedence: a profile's inline overrides, then flags, then the profile, then what it extends."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files, values
from decodecli.profiles.common import About
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.grid import Grid, Point, check_size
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
class _Draft:
    """A profile that has been read, but has not met the flags or been checked."""

    stem: str | None  # of its file
    settings: Settings  # its own and those that it inherits
    inline: Settings  # the overrides after its name
    typed: str = ""  # those overrides as typed, for the name
    source: str = "profile"  # for messages

    def merged(self, flags: Settings) -> Settings:
        return _without_nulls(self.settings | flags | self.inline)


def resolve(
    specs: ProfileSpec | Iterable[ProfileSpec], flags: Settings | None = None, grid: Grid | None = None
) -> list[Profile]:
    listed = [specs] if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable) else list(specs)
    if not listed:
        raise DecodeError("no profile was given")
    drafts = [_draft(spec) for spec in listed]
    flags = flags or {}
    if "extends" in flags:
        raise DecodeError(f"{flags['extends'].origin}: extends belongs in a profile", "use --profile")
    if grid:
        drafts = _cells(drafts, flags, grid)
    shares = [flags] if len(drafts) == 1 else _share_out(flags, drafts)
    profiles = [_finish(draft, share) for draft, share in zip(drafts, shares, strict=True)]
    return _with_distinct_names(profiles)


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
            raise DecodeError(f"{origin}: {key} is set twice", "remove one")
        settings[key] = files.setting(key, values.from_text(key, text), origin)
    return settings


def agreed(profiles: Iterable[Profile], key: str, cure: str) -> str | None:
    """The `model` or `prompt` that the profiles name, which must be the same in all that name one."""
    named = {value: profile.name for profile in profiles if (value := getattr(profile.about, key)) is not None}
    if len(named) > 1:
        listed = ", ".join(f"{name} has {value!r:.60}" for value, name in named.items())
        raise DecodeError(f"the profiles disagree about the {key} ({listed})", cure)
    return next(iter(named), None)


def _draft(spec: ProfileSpec) -> _Draft:
    if isinstance(spec, Profile):
        return _Draft(None, {**spec.given, "name": Setting(spec.name, spec.name)}, {})
    if isinstance(spec, Mapping):
        return _Draft(None, _inherit(from_mapping(spec, "profile"), []), {})
    if not isinstance(spec, str | os.PathLike):
        raise DecodeError(f"a profile is a name, a path or a mapping, not {type(spec).__name__}")
    text = os.fspath(spec)
    name, typed = _split_overrides(text)
    path = files.find(name)
    inline = from_assignments(_OVERRIDE.findall(typed), f"-p {text}")
    if "extends" in inline:
        raise DecodeError(f"-p {text}: extends belongs in a profile file")
    if "name" in inline:
        typed = ""  # A name that is given is used as it stands.
    return _Draft(path.stem, _inherit(files.read(path), [path]), inline, typed, name)


def _split_overrides(text: str) -> tuple[str, str]:
    """The profile's name, and the overrides after it. An existing file's name is never split."""
    first = _OVERRIDE.search(text)
    if first is None or os.path.isfile(text):  # noqa: PTH113 - Path raises on overlong names
        return text, ""
    return text[: first.start()], text[first.start() :]


def _inherit(settings: Settings, chain: list[Path]) -> Settings:
    """`settings` laid over what they extend. `chain` is the files that led here."""
    parent_name = validate(About, _without_nulls(settings)).extends
    own = {key: setting for key, setting in settings.items() if key != "extends"}
    if parent_name is None:
        return own
    origin = settings["extends"].origin
    child = chain[-1] if chain else None  # A mapping has no file.
    try:
        path = files.find(parent_name, child.parent if child else Path(), but_not=child)
    except DecodeError as error:
        raise DecodeError(f"{origin}: extends: {error}") from None
    if any(path.samefile(earlier) for earlier in chain):
        circle = " > ".join(file.name for file in [*chain, path])
        raise DecodeError(f"{origin}: extends goes in a circle: {circle}")
    if len(chain) > MAX_EXTENDS:
        raise DecodeError(f"{origin}: extends goes more than {MAX_EXTENDS} files deep")
    parent = _inherit(files.read(path), [*chain, path])
    inherited = {key: setting for key, setting in parent.items() if key not in ("name", "description")}
    return inherited | own


def _cells(drafts: list[_Draft], flags: Settings, grid: Grid) -> list[_Draft]:
    """A grid's key goes where a flag would, so a profile that would ignore it is not run again for each value."""
    if twice := grid.keys() & flags.keys():
        raise DecodeError(f"{flags[twice.pop()].origin} and --grid set the same key", "remove one")
    cells: list[_Draft] = []
    used: set[str] = set()
    for draft in drafts:
        seen: set[str] = set()
        for points in product(*grid.values()):
            cell = _points_taken(dict(zip(grid, points, strict=True)), flags, draft, alone=len(drafts) == 1)
            typed = draft.typed + "".join(f",{key}={point.typed}" for key, point in cell.items())
            if typed not in seen:
                seen.add(typed)
                used.update(cell)
                cells.append(replace(draft, inline=draft.inline | _settings_of(cell), typed=typed))
                check_size(len(cells))
    if unused := [key for key in grid if key not in used]:
        raise DecodeError(f"--grid: none of these profiles takes {unused[0]}, or each has it as an override")
    return cells


def _points_taken(cell: dict[str, Point], flags: Settings, draft: _Draft, *, alone: bool) -> dict[str, Point]:
    """Those of a cell's values that this profile takes and does not override."""
    offered = {key: point for key, point in cell.items() if key not in draft.inline}
    taken = _keys_for_flags(flags | _settings_of(offered), draft, alone=alone)
    return {key: point for key, point in offered.items() if key in taken}


def _settings_of(cell: dict[str, Point]) -> Settings:
    return {key: point.setting for key, point in cell.items()}


def _share_out(flags: Settings, drafts: list[_Draft]) -> list[Settings]:
    """For each profile, the flags that it takes. Every flag must find a taker."""
    shares = [_flags_taken(flags, draft) for draft in drafts]
    for key, setting in flags.items():
        if not any(key in share for share in shares):
            raise DecodeError(
                f"{setting.origin}: none of these profiles takes {key} as a flag", f"see -p NAME,{key}=VALUE"
            )
    return shares


def _keys_for_flags(flags: Settings, draft: _Draft, *, alone: bool = False) -> set[str]:
    """`alone` is for a profile that has the flags to itself."""
    strategy = build_strategy(draft.source, draft.merged(flags))
    taken = catalog.keys_taken(strategy)
    if alone:
        return taken
    # Among several profiles, --top-k means the filter, and not contrastive search's key of the same name.
    refused = [stage for stage in catalog.all_stages() if not strategy.takes(stage)]
    return taken - {key for stage in refused for key in stage.model_fields}


def _flags_taken(flags: Settings, draft: _Draft) -> Settings:
    taken = _keys_for_flags(flags, draft)
    share = {key: setting for key, setting in flags.items() if key in taken and key != "num_return_sequences"}
    # A profile that would only repeat itself keeps its one output.
    outputs = flags.get("num_return_sequences")
    if outputs and (outputs.value == 1 or _finish(draft, share).outputs_can_differ):
        share["num_return_sequences"] = outputs
    return share


def _finish(draft: _Draft, flags: Settings) -> Profile:
    settings = draft.merged(flags)
    strategy = build_strategy(draft.source, settings)
    name = validate(About, settings).name or draft.stem or strategy.key
    return build(name + draft.typed, settings)


def _without_nulls(settings: Settings) -> Settings:
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def _with_distinct_names(profiles: list[Profile]) -> list[Profile]:
    """A repeated name gets -2, -3 and so on, passing over names that other profiles were given."""
    given = {profile.name for profile in profiles}
    used: set[str] = set()
    named = []
    for profile in profiles:
        name = profile.name
        if name in used:
            numbered = (f"{profile.name}-{number}" for number in count(2))
            name = next(one for one in numbered if one not in used and one not in given)
        used.add(name)
        named.append(replace(profile, name=name))
    return named
