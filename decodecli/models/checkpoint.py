"""A model's or an adapter's folder, and what its JSON files say, read without importing transformers."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError
from decodecli.models import hub
from decodecli.models.fingerprint import fingerprint, samples

log = logging.getLogger("decodecli")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None
    trust_remote_code: bool = False

    @staticmethod
    def find(name: str, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        folder, commit = hub.locate(name, revision)
        if not (folder / hub.MODEL_CONFIG).is_file() and not (folder / hub.ADAPTER_CONFIG).is_file():
            raise DecodeError(f"{name} has no config.json", "give a folder written by transformers' save_pretrained")
        return Checkpoint(name, folder.resolve(), commit, trust_remote_code)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(hub.MODEL_CONFIG)

    @property
    def has_adapter(self) -> bool:
        return (self.folder / hub.ADAPTER_CONFIG).is_file()

    @property
    def is_adapter(self) -> bool:
        """Whether an adapter is all that it holds."""
        return self.has_adapter and not any(hub.weight_files(self.folder, name) for name in hub.MODEL_WEIGHTS)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError, OSError):
            raise self.damaged(name) from None

    def fingerprint(self, config: str, weights: tuple[str, ...]) -> str:
        """Of the files that bear on outputs. Others, such as a trainer's state or saved records, may come and go."""
        small = {self.folder / name for name in (config, *hub.OPTIONAL_FILES)} | set(hub.vocabulary_files(self.folder))
        try:
            return fingerprint(
                samples([*filter(Path.is_file, sorted(small)), *hub.whole_weights(self.folder, weights)])
            )
        except OSError as error:
            raise self.damaged(str(error.filename)) from None

    def note_unused_layers(self, used: Iterable[str], unused: Iterable[str]) -> None:
        """Given the names of tensors. Whole layers that are left over mean that the config names too few."""
        read = _layers(used)
        stacks = {stack for stack, _ in read}
        if left := sorted(layer for layer in _layers(unused) - read if layer[0] in stacks):
            stack = left[0][0]
            named = sum(other == stack for other, _ in read)
            held = named + sum(other == stack for other, _ in left)
            log.warning(
                "the config of %s names %d of the %d layers that its weights hold, so the rest are not used; "
                "if that is not meant, correct config.json",
                *(self.name, named, held),
            )

    def damaged(self, what: str) -> DecodeError:
        cure = f"run `hf download {self.name} --force-download`" if self.revision else "copy or save the model again"
        return DecodeError(f"{self.name} is damaged: cannot read {what}", cure)

    def lacks(self, tensors: list[str]) -> DecodeError:
        more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
        named = ", ".join(tensors[:3]) + more
        return DecodeError(f"{self.name} lacks the weights {named}, which would be random", "use a whole checkpoint")


def bare_name(tensor: str) -> str:
    """A checkpoint may be saved with or without the name that its body has inside the model."""
    return tensor.removeprefix("transformer.").removeprefix("model.").removeprefix("gpt_neox.")


def _layers(tensors: Iterable[str]) -> set[tuple[str, int]]:
    """`layers.3.mlp.weight` is of the layer ("layers", 3)."""
    matches = (re.match(r"(.+?)\.(\d+)\.", bare_name(name)) for name in tensors)
    return {(match[1], int(match[2])) for match in matches if match}
