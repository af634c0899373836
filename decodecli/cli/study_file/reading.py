"""Gives a command the options in a study file, as if they had been typed before the flags that override them."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer
import yaml

from decodecli import DecodeError
from decodecli.cli.study_file.keys import FORMAT, OUTPUTS, key_of, options_by_key, takes_pairs, why_flag_only
from decodecli.cli.study_file.paths import Relocation
from decodecli.cli.terminal import say
from decodecli.errors import suggest
from decodecli.profiles import files, values
from decodecli.profiles.catalog import known_keys
from decodecli.profiles.grid import as_override
from decodecli.profiles.resolve import overrides_of

_PROMPTS = {"argument", "prompt", "prompts"}  # A flag that gives the prompts in one way replaces the other ways.
_SET_PROFILE_KEYS = ("set", "grid")
_TUNE_ONLY = ("metric", "holdout", "save")

Entries = dict[str, tuple[list[str], str]]  # For each key, its values as they would be typed, and its file and line.


@dataclass(frozen=True)
class StudyFile:
    path: Path
    text: str
    used: list[str] = field(default_factory=list)  # The keys that took effect.
    flags: list[str] = field(default_factory=list)  # The keys of the flags that changed the study.
    moved: Mapping[str, str] = field(default_factory=dict)  # Each path as the command got it, and as the file has it.

    @property
    def stamp(self) -> dict[str, Any]:
        """The field `study` of the records."""
        stamp = {"file": self.path.name, "sha256": hashlib.sha256(self.text.encode()).hexdigest()}
        return stamp | ({"flags": self.flags} if self.flags else {})

    def as_written(self, name: str) -> str:
        """A cell's name with its paths as the file has them, so that it does not depend on the current folder."""
        for key, text in overrides_of(name):
            if written := self.moved.get(values.from_text("name", text)):
                name = name.replace(f",{key}={text}", f",{key}={as_override(written)}")
        return name


def study_file_of(context: Any) -> StudyFile | None:
    found: StudyFile | None = context.meta.get("study_file")
    return found


def typed_flags(context: Any) -> list[str]:
    """The keys of the options that are on the command line."""
    sources = ((one, context.get_parameter_source(one.name)) for one in context.command.params)
    return [key_of(one) for one, source in sources if source.name == "COMMANDLINE"]


def apply_study_file(context: Any) -> None:
    """Fill in the parsed command line's values from the file that `--study` names."""
    path = Path(context.params["study"])
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 - Path raises on overlong names.
        raise DecodeError(f"--study {path} is not a regular file", "save the study to one, which its records can name")
    options = options_by_key(context.command)
    typed = {key: context.params[options[key].name if key in options else key] for key in typed_flags(context)}
    relocation = Relocation(path.parent, Path())
    used, overridden = [], []
    entries = _entries(path, options)
    models = entries["model"][0] if "model" in entries else []
    for key, (texts, origin) in entries.items():
        kept = [text for text in texts if not _is_overridden(key, text, typed, options[key], models)]
        if kept != texts:
            overridden.append(key)
        if not kept:
            continue
        try:
            if key in OUTPUTS:
                _check_outputs(kept, path.parent)
            given = [*(relocation.option(options[key], text) for text in kept), *typed.get(key, ())]
            value = options[key].process_value(context, given if options[key].multiple else given[0])
        except typer.BadParameter as error:
            raise DecodeError(f"{key} cannot be {', '.join(kept):.60}: {error.message}").at(origin) from None
        except DecodeError as error:
            raise error.at(origin) from None
        context.params[options[key].name] = value
        used.append(key)
    if overridden:
        say(f"flags override {', '.join(overridden)} in {path}")
    changes = [key for key in typed if key not in (*OUTPUTS, "format") and not why_flag_only(key)]
    context.meta["study_file"] = StudyFile(path, files.read_text(path), used, changes, relocation.moved)


def _is_overridden(key: str, text: str, typed: Mapping[str, Any], option: Any, models: list[str]) -> bool:
    """Whether flags replace this value. Of an option that takes pairs, they replace only those with the same name."""
    # A profile key has three spellings: its own flag, --set and --grid.
    profile_keys = {*typed, *(_name_in(pair) for flag in _SET_PROFILE_KEYS for pair in typed.get(flag, ()))}
    if key in _SET_PROFILE_KEYS:
        return _name_in(text) in profile_keys
    if key == "revision" and key not in typed and "model" in profile_keys:
        # A revision belongs to the model that it names, or else to all the file's `models`.
        chosen = typed.get("model", ())
        return text.rpartition("=")[0] not in chosen if "=" in text else not (chosen and set(chosen) <= set(models))
    if key == "revision":
        return key in typed
    if option.multiple and takes_pairs(option):
        return _name_in(text) in map(_name_in, typed.get(key, ()))
    if key in _PROMPTS:
        return bool(typed.keys() & _PROMPTS)
    return key in profile_keys or (key == "template_name" and "template" in profile_keys)


def _name_in(pair: str) -> str:
    name = pair.partition("=")[0].strip().lower().replace("-", "_")
    return "stop" if name == "stop_strings" else name


def _check_outputs(texts: list[str], folder: Path) -> None:
    for text in texts:
        if not Path(os.path.realpath(folder / text)).is_relative_to(os.path.realpath(folder)) or text.startswith("~"):
            raise DecodeError(f"a study file may write only in its own folder, not to {text}", "pass that as a flag")


def _entries(path: Path, options: Mapping[str, Any]) -> Entries:
    entries: Entries = {}
    for typed, node, origin in files.mapping_in(path, "a study needs at least a line such as `prompts: q.jsonl`"):
        key = "num_return_sequences" if typed == "n" else typed
        try:
            for own_key, texts in _read_entry(key, node, options):
                if own_key in entries:
                    raise DecodeError(f"{own_key} is set twice", "remove one")
                if any("\0" in text for text in texts):
                    raise DecodeError(f"{own_key} holds a NUL character, which no flag can", "remove it")
                if reason := why_flag_only(own_key, texts):
                    raise _flag_only(own_key, reason)
                entries[own_key] = texts, origin
        except DecodeError as error:
            raise error.at(origin) from None
    return entries


def _flag_only(key: str, reason: str) -> DecodeError:
    return DecodeError(f"{key} {reason}, so a study file cannot set it", f"pass --{key.replace('_', '-')} yourself")


def _read_entry(key: str, node: yaml.Node, options: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yield the key with its values as they would be typed. Named templates also yield their names."""
    if key == "schema":
        if node.value != str(FORMAT):
            raise DecodeError(f"this release reads study files of schema {FORMAT} only", "upgrade decode")
        return
    if reason := why_flag_only(key):
        raise _flag_only(key, reason)
    if key not in options:
        raise _unknown_key(key, options)
    if values.is_null(node):
        return
    option = options[key]
    if key == "template" and isinstance(node, yaml.MappingNode):
        yield "template_name", [_text(key, name) for name, _ in node.value]
        texts = [_text(key, template) for _, template in node.value]
    elif isinstance(node, yaml.SequenceNode) and "," in (option.metavar or ""):
        texts = [",".join(_text(key, item) for item in node.value)]
    else:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        texts = [text for item in items for text in _as_typed(key, item, option)]
    if not texts or (len(texts) > 1 and not option.multiple):
        raise DecodeError(f"{key} takes {'at least ' * option.multiple}one value, but has {len(texts)}")
    yield key, texts


def _unknown_key(key: str, options: Mapping[str, Any]) -> DecodeError:
    if key in (*_TUNE_ONLY, "match"):
        command = "tune" if key in _TUNE_ONLY else "sweep"
        return DecodeError(f"{key} is an option of {command} alone", f"run the study with decode {command}")
    if key in known_keys():
        return DecodeError(f"{key} is a profile key with no flag of its own", f"write set: {{{key}: VALUE}}")
    fix = suggest(key, [known for known in options if not why_flag_only(known)])
    return DecodeError(f"unknown key {key!r:.60}", fix or "the keys are the flags in --help, with underscores")


def _as_typed(key: str, node: yaml.Node, option: Any) -> list[str]:
    if not isinstance(node, yaml.MappingNode) or not (key == "profile" or takes_pairs(option)):
        return [_text(key, node)]
    pairs = {_text(key, name): value for name, value in node.value}
    if len(pairs) < len(node.value):
        raise DecodeError(f"{key}: an inner key is repeated", "remove one")
    if key == "profile":
        return [_profile_spec(pairs)]
    if key == "set":
        return [_assignment(name, [value]) for name, value in pairs.items()]
    if key in ("grid", "match"):
        lists = {name: one.value if isinstance(one, yaml.SequenceNode) else [one] for name, one in pairs.items()}
        return [_assignment(name, items) for name, items in lists.items()]
    return [f"{name}={_text(key, value, may_be_empty=True)}" for name, value in pairs.items()]


def _profile_spec(pairs: dict[str, yaml.Node]) -> str:
    """A mapping as the argument of `-p`. As in a profile file, it has a strategy unless it extends a profile."""
    if "extends" in pairs:
        base = _text("extends", pairs.pop("extends"))
    elif "strategy" in pairs:
        base = "greedy"
        pairs.setdefault("name", pairs["strategy"])
    else:
        raise DecodeError("a profile needs the key extends or strategy", "add `extends: sample`, for example")
    for key in pairs:
        files.check_key(key, "profile")
    return base + "".join(f",{_assignment(key, [value])}" for key, value in pairs.items())


def _assignment(key: str, nodes: list[yaml.Node]) -> str:
    try:
        return f"{key}={','.join(map(values.as_typed, nodes))}"
    except DecodeError as error:
        raise values.about_key(key, error) from None


def _text(key: str, node: yaml.Node, *, may_be_empty: bool = False) -> str:
    if not isinstance(node, yaml.ScalarNode):
        found = "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
        raise DecodeError(f"{key}: YAML reads this as {found}", "quote text that holds a colon, braces or brackets")
    if not node.value and not node.style and not may_be_empty:
        raise DecodeError(f"{key} has no value", 'quote text that starts with #, as in "###", or that is in braces')
    return str(node.value)
