"""Ollama's local store, where a manifest lists the blobs of each model. Ollama itself need not be running."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodecli.errors import ModelError, suggest

_DEFAULT_PREFIX = ("registry.ollama.ai", "library")  # The host and namespace of a name that gives neither.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Ollama's installer for Linux runs it as its own user.
_LAYER = "application/vnd.ollama.image."
_ADDITIONS = {"system": "a system message", "messages": "earlier messages", "adapter": "a LoRA adapter"}


@dataclass(frozen=True)
class OllamaModel:
    name: str
    weights: Path
    layers: frozenset[str]  # The kinds of the manifest's layers, such as "template".
    parameters: dict[str, Any]  # The PARAMETER lines of its Modelfile.
    has_renderer: bool  # Whether Ollama formats its chats with built-in code instead of a template.

    @staticmethod
    def find(name: str) -> "OllamaModel":
        """`name` is [[HOST/]NAMESPACE/]MODEL[:TAG], in any case."""
        stores = _stores()
        manifests = {_short_name(path.parts[-4:]): (store, path) for store in stores for path in _manifests(store)}
        model, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "latest")
        parts = model.split("/")
        wanted = _short_name((*_DEFAULT_PREFIX[: max(3 - len(parts), 0)], *parts, tag))
        if wanted not in manifests:
            tags = ", ".join(one for one in manifests if one.startswith(f"{wanted.rpartition(':')[0]}:"))
            close = f"choose from {tags}" if tags else suggest(wanted, manifests)
            cause = f"Ollama's store in {stores[-1]} has no model {name!r}"
            raise ModelError(cause, close or f"run `ollama pull {name}`", "set OLLAMA_MODELS to the store's folder")
        store, path = manifests[wanted]
        try:
            return _from_manifest(name, store, json.loads(path.read_bytes()))
        except OSError as error:
            raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(f"Ollama's manifest {path} is damaged", f"pull or create {name} again") from None

    @property
    def use_its_server(self) -> str:
        return f"use Ollama's server, with http://localhost:11434/v1#{self.name} as the model"

    def note(self) -> str | None:
        """What Ollama would apply besides the file, if anything."""
        applied = ["a chat template of its own"] if "template" in self.layers or self.has_renderer else []
        applied += [words for layer, words in _ADDITIONS.items() if layer in self.layers]
        applied += [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in self.parameters.items()]
        if not applied:
            return None
        return (
            f"Ollama would run {self.name} with {', '.join(applied)}; only the file's own template and your profile "
            f"apply here; for Ollama's results, {self.use_its_server}"
        )


def _stores() -> list[Path]:
    """The store that takes precedence comes last."""
    if folder := os.environ.get("OLLAMA_MODELS"):
        return [Path(folder).expanduser()]
    return [_SERVICE_STORE, Path.home() / ".ollama" / "models"]


def _manifests(store: Path) -> list[Path]:
    try:
        return sorted(store.glob("manifests/*/*/*/*"))
    except OSError:
        return []


def _short_name(parts: tuple[str, ...]) -> str:
    """The name that `ollama list` shows for a host, namespace, model and tag, in lower case."""
    *path, tag = (part.lower() for part in parts)
    for default in _DEFAULT_PREFIX:
        if path[0] != default or len(path) == 1:
            break
        del path[0]
    return f"{'/'.join(path)}:{tag}"


def _from_manifest(name: str, store: Path, manifest: dict[str, Any]) -> OllamaModel:
    def blob(layer: dict[str, Any]) -> Path:
        if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", layer["digest"]):
            raise ValueError
        return store / "blobs" / str(layer["digest"]).replace(":", "-")

    layers = {layer["mediaType"].removeprefix(_LAYER): layer for layer in manifest["layers"] or ()}
    parameters = dict(json.loads(blob(layers["params"]).read_bytes())) if "params" in layers else {}
    has_renderer = bool(json.loads(blob(manifest["config"]).read_bytes()).get("renderer"))
    model = OllamaModel(
        name, blob(layers.get("model", manifest["config"])), frozenset(layers), parameters, has_renderer
    )
    if "model" not in layers:  # It runs in Ollama's cloud, or its weights are in another format.
        raise ModelError(f"Ollama's store has no GGUF file for {name}", model.use_its_server)
    return model
