"""Identifying the model in a record's `runtime`: a local model by its files, and any other by its name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decodecli.errors import ModelError

Runtime = Mapping[str, Any]

REMOTE = "remote"  # The `runner` of a record that a server made.

# For the base model and its adapter, these are the runtime key that holds the name, and the prefix of the other keys.
_PARTS = (("model", ""), ("adapter", "adapter_"))
_IN_MEMORY = "the record's model was in memory"
_IN_MEMORY_FIXES = "save it and give its folder with --model", "use Workbench in Python"


def is_url(name: object) -> bool:
    """Whether a model's name stands for a server."""
    return isinstance(name, str) and re.match(r"https?://", name, re.IGNORECASE) is not None


def is_remote(runtime: Runtime) -> bool:
    return runtime.get("runner") == REMOTE


def needs_local_model(what: str) -> ModelError:
    cause = f"{what} needs the model's whole distribution at each step, which a server does not give"
    return ModelError(cause, "use the model's own folder or GGUF file; a server can run, compare, sweep and tune")


def model_key(runtime: Runtime) -> tuple[str, ...]:
    """A key that is equal for all records of one model, however its path was typed."""
    return tuple(str(runtime.get(f"{prefix}fingerprint") or runtime.get(name) or "") for name, prefix in _PARTS)


def model_version(runtime: Runtime) -> str:
    """The model's revision on the Hub, or the fingerprint of its files."""
    found = (runtime.get(f"{prefix}revision") or runtime.get(f"{prefix}fingerprint") for _, prefix in _PARTS)
    return "+".join(map(str, filter(None, found)))


def model_label(runtime: Runtime) -> str:
    return "+".join(str(runtime[name]) for name, _ in _PARTS if runtime.get(name))


def model_changes(saved: Runtime, now: Runtime) -> list[str]:
    """How the model that is loaded now differs from the one that wrote a record, as clauses for a message."""
    if saved.get("in_memory") != now.get("in_memory"):
        return [f"the model was {_describe(saved)}, and is now {_describe(now)}"]
    changes = [_describe_change(saved, now, name, prefix) for name, prefix in _PARTS]
    for name, version in now.get("other_models", {}).items():
        if (saved.get("other_models") or {}).get(name, version) != version:
            changes.append(f"the model {name} has changed")
    return [change for change in changes if change]


def is_named(runtime: Runtime, typed: str) -> bool:
    """Whether a Hub name, or a path from the working folder, refers to the record's model or adapter."""
    return any(
        typed == runtime.get(name) or _same_file(typed, runtime.get(f"{prefix}path") or runtime.get(name))
        for name, prefix in _PARTS
    )


def is_folder(typed: str) -> bool:
    """Whether a model's name is an existing path, rather than a Hub name."""
    return _same_file(typed, typed)


def recorded_model(runtime: Runtime) -> str:
    """The name or path that loads the record's model from the working folder."""
    name = str(runtime["model"])
    if not runtime.get("in_memory"):
        return _locate(runtime, "model", "")
    if name.startswith("<"):
        raise ModelError(_IN_MEMORY, *_IN_MEMORY_FIXES)
    return name


def recorded_adapter(runtime: Runtime) -> str | None:
    if not runtime.get("adapter"):
        return None
    if runtime.get("in_memory"):
        raise ModelError(_IN_MEMORY, *_IN_MEMORY_FIXES)
    if runtime.get("adapter_revision"):
        return f"{runtime['adapter']}@{runtime['adapter_revision']}"
    return _locate(runtime, "adapter", "adapter_")


def _describe(runtime: Runtime) -> str:
    return model_label(runtime) + (" in memory" if runtime.get("in_memory") else "")


def _locate(runtime: Runtime, name: str, prefix: str) -> str:
    typed = str(runtime[name])
    path = str(runtime.get(f"{prefix}path") or "")
    if not path or _same_file(typed, path):
        return typed
    # If the folder has moved, as it has on another machine, the name that was typed may still find it.
    for place in (path, typed):
        if is_folder(place):
            return place
    flags = "--model BASE --adapter FOLDER" if runtime.get("adapter") else "--model"
    raise ModelError(f"the record's {name} was in {path}, which is gone", f"say where it is now with {flags}")


def _describe_change(saved: Runtime, now: Runtime, name: str, prefix: str) -> str | None:
    before = saved.get(name)
    after = now.get(name)
    fingerprint = f"{prefix}fingerprint"
    revision = f"{prefix}revision"
    same_place = before == after or _same_file(before, now.get(f"{prefix}path"))
    comparable = saved.get(fingerprint) and now.get(fingerprint)
    same_files = comparable and saved[fingerprint] == now[fingerprint]
    if comparable and not same_files and same_place:
        return f"the weights or settings of the {name} {before} have changed"
    if not same_files and not same_place:
        return f"the {name} was {before or 'none'}, and is now {after or 'none'}"
    if saved.get(revision) != now.get(revision):
        return f"the {name}'s revision was {saved.get(revision)}, and is now {now.get(revision)}"
    return None


def _same_file(typed: object, path: object) -> bool:
    if not typed or not path:
        return False
    try:
        return Path(str(typed)).expanduser().samefile(Path(str(path)).expanduser())
    except (OSError, RuntimeError, ValueError):
        return False
