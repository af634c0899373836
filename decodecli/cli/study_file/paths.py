"""Rewrites the paths in an option's value, since a file's are relative to that file, and a flag's to the shell."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from decodecli import DecodeError
from decodecli.cli.study_file.keys import MODELS, OUTPUTS, key_of
from decodecli.files.text import STDIN
from decodecli.profiles import files, values
from decodecli.profiles.catalog import key_schema
from decodecli.profiles.resolve import overrides_of, split_overrides


@dataclass
class Relocation:
    """Makes paths that are relative to `source` relative to `target`. An input that does not exist is an error."""

    source: Path
    target: Path
    moved: dict[str, str] = field(default_factory=dict)  # The keys are the new paths, and the values the old ones.

    def option(self, option: Any, text: str) -> str:
        key = key_of(option)
        if key == "profile":
            overrides = "".join(f",{self._assignment(*pair)}" for pair in overrides_of(text))
            return self._profile(split_overrides(text)[0]) + overrides
        if key in ("set", "grid") and "=" in text:
            return self._assignment(*text.split("=", 1), is_list=key == "grid")
        if key in MODELS:
            return self._model(text)
        if text != STDIN and (key == "grid" or option.metavar == "FILE"):
            return self._path(text, must_exist=key not in OUTPUTS)
        return text

    def _path(self, text: str, *, must_exist: bool = True) -> str:
        path = self.source / os.path.expanduser(text)  # noqa: PTH111 - Path raises on an unknown user.
        if must_exist and not (text and os.path.exists(path)):  # noqa: PTH110 - Path raises on overlong names.
            raise DecodeError(f"{path} does not exist", "give a path that is relative to the study file")
        if self.target != Path():
            # Links are resolved in the folders only, so that a link to a data file keeps its own name.
            located = path.parent.resolve() / path.name
            if not path.is_absolute() or located.is_relative_to(self.target.resolve()):
                path = Path(os.path.relpath(located, self.target.resolve()))
        self.moved[str(path)] = text
        return str(path)

    def _profile(self, name: str) -> str:
        found = files.find(name, self.source)
        if found.parent != files.SHIPPED or (self.source / name).is_file():
            return self._path(name)
        return str(found) if (self.target / name).is_file() else name  # A file there would hide the shipped profile.

    def _model(self, name: str) -> str:
        """A name that is a path in either folder is taken as one, so that it never means different models."""
        is_path = any(os.path.exists(folder / name) for folder in (self.source, self.target))  # noqa: PTH110
        return self._path(name) if is_path or name.startswith(".") or name.endswith(".gguf") else name

    def _assignment(self, typed_key: str, text: str, *, is_list: bool = False) -> str:
        """Rewrite KEY=VALUE or KEY=A,B if the profile key names a model, or a file such as a schema."""
        key = typed_key.strip().replace("-", "_")
        files.check_key(key, typed_key + "=…")
        endings = tuple(key_schema(key).get("files", ()))
        if endings:
            text = _changed(text, is_list, lambda one: self._path(one) if one.endswith(endings) else one)
        elif key == "model" or key_schema(key).get("model"):
            text = _changed(text, is_list, self._model)
        return f"{typed_key}={text}"


def _changed(text: str, is_list: bool, change: Callable[[str], str]) -> str:
    """Apply `change` to each text in a typed value. The value stays as it was typed if nothing changes."""
    node: yaml.Node | None = yaml.ScalarNode("", text)
    if is_list or text.startswith(("'", '"')):
        node = values.parse_yaml(f"[{text}]" if is_list else text, text)
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) and "\n" not in item.value for item in items):
        return text
    changed = [yaml.ScalarNode("", change(item.value), style=item.style) for item in items]
    is_same = [item.value for item in changed] == [item.value for item in items]
    return text if is_same else ",".join(map(values.as_typed, changed))
