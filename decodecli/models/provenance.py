"""Where a model comes from: a folder or the Hub, with or without an adapter."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError, needs_extra
from decodecli.models import hub
from decodecli.models.checkpoint import Checkpoint

log = logging.getLogger("decodecli")


@dataclass(frozen=True)
class Provenance:
    base: Checkpoint
    adapter: Checkpoint | None = None

    @staticmethod
    def find(name: str, adapter: str | None, revision: str | None, trust_remote_code: bool) -> "Provenance":
        """`revision` is that of `name`, which may itself be an adapter. A Hub adapter may end in `@REVISION`."""
        given: Checkpoint | None
        if adapter == name:
            named = given = find_adapter(name, trust_remote_code, revision)
        else:
            named = Checkpoint.find(name, revision, trust_remote_code)
            given = None if adapter is None else find_adapter(adapter, trust_remote_code)
        if named.is_adapter:
            if given and given.folder != named.folder:
                raise DecodeError(
                    f"{name} is an adapter itself", "give --adapter with a whole model, or merge the first"
                )
            return Provenance(_base_of(_checked(named)), named)
        if named.has_adapter and not given:
            log.warning("%s holds an adapter beside full weights, and only they are used; add --adapter %s", name, name)
        if given and given.folder != named.folder:
            _note_other_base(named, given)
        return Provenance(named, given)

    @property
    def tokenizer_files(self) -> Checkpoint:
        """An adapter that was trained with new tokens or a new chat template brings its own tokenizer."""
        return self.adapter if self.adapter and hub.vocabulary_files(self.adapter.folder) else self.base

    def runtime(self) -> dict[str, Any]:
        """What a record needs to find this model again, and to tell whether it has changed."""
        found = {"model": self.base.name} | _whereabouts(self.base, hub.MODEL_CONFIG, hub.MODEL_WEIGHTS)
        return found | _adapter_runtime(self.adapter)


def find_adapter(name: str, trust_remote_code: bool, revision: str | None = None) -> Checkpoint:
    if "@" in name and not Path(name).exists():
        name, _, revision = name.rpartition("@")
    folder, commit = hub.locate(name, revision)
    if commit and (folder / hub.ADAPTER_CONFIG).is_file() and not hub.whole_weights(folder, hub.ADAPTER_WEIGHTS):
        hub.fetch_adapter_weights(name, folder)
    return _checked(Checkpoint(name, folder.resolve(), commit, trust_remote_code))


def _adapter_runtime(adapter: Checkpoint | None) -> dict[str, Any]:
    if adapter is None:
        return {}
    whereabouts = _whereabouts(adapter, hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS)
    return {"adapter": adapter.name} | {f"adapter_{key}": value for key, value in whereabouts.items()}


def _whereabouts(checkpoint: Checkpoint, config: str, weights: tuple[str, ...]) -> dict[str, Any]:
    if checkpoint.revision:
        return {"revision": checkpoint.revision}
    return {"revision": None, "path": str(checkpoint.folder), "fingerprint": checkpoint.fingerprint(config, weights)}


def _checked(adapter: Checkpoint) -> Checkpoint:
    if not adapter.has_adapter:
        raise DecodeError(
            f"{adapter.name} has no {hub.ADAPTER_CONFIG}", "give a folder written by peft's save_pretrained"
        )
    if not hub.whole_weights(adapter.folder, hub.ADAPTER_WEIGHTS):
        raise adapter.damaged(hub.ADAPTER_WEIGHTS[0])
    needs_extra("peft", "peft")  # before a base is downloaded
    return adapter


def _base_of(adapter: Checkpoint) -> Checkpoint:
    config = adapter.read_json(hub.ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    cure = f"name the base yourself, as in -m BASE --adapter {adapter.name}"
    if not name or not isinstance(name, str):
        raise DecodeError(f"the adapter {adapter.name} names no base model", cure)
    revision = None if Path(name).is_dir() else config.get("revision")
    try:
        base = Checkpoint.find(name, revision, adapter.trust_remote_code)
    except DecodeError as error:
        raise DecodeError(f"cannot find the base of the adapter {adapter.name}: {error}", f"or {cure}") from None
    if base.is_adapter:
        raise DecodeError(f"the base of {adapter.name}, {name}, is an adapter too", cure)
    return base


def _note_other_base(base: Checkpoint, adapter: Checkpoint) -> None:
    trained_on = str(adapter.read_json(hub.ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    # Only the last part is compared, since the same model has many paths, and `gpt2` is `openai-community/gpt2`.
    if trained_on and Path(trained_on).name not in (Path(base.name).name, base.folder.name):
        log.warning("the adapter %s was trained on %s, and is applied to %s", adapter.name, trained_on, base.name)
