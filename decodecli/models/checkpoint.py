"""What a model's JSON files say, read without importing transformers."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError
from decodecli.models import hub


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None
    trust_remote_code: bool = False

    @staticmethod
    def find(name: str, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        folder, commit = hub.locate(name, revision)
        if not (folder / "config.json").is_file():
            raise DecodeError(f"{name} has no config.json; give a folder written by transformers' save_pretrained")
        return Checkpoint(name, folder, commit, trust_remote_code)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError, OSError):
            raise self.damaged(name) from None

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Token ids are all that is ever taken from generation_config.json."""
        for source in (self.read_json("generation_config.json"), self.config, self.config.get("text_config") or {}):
            if (value := source.get(key)) is not None:
                return tuple(dict.fromkeys(value)) if isinstance(value, list) else (value,)
        return ()

    def damaged(self, what: str) -> DecodeError:
        cure = f"run `hf download {self.name} --force-download`" if self.revision else "copy or save the model again"
        return DecodeError(f"{self.name} is damaged: cannot read {what}; {cure}")

    def lacks(self, tensors: list[str]) -> DecodeError:
        more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
        named = ", ".join(tensors[:3]) + more
        return DecodeError(f"{self.name} lacks the weights {named}, which would be random; use a whole checkpoint")
