"""Which model a record's `runtime` speaks of. A local model is known by its files, and a Hub model by its name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError

Runtime = Mapping[str, Any]

# A model has a base and may have an adapter. For each, the key of its name, and the prefix of its other keys.
_PARTS = (("model", ""), ("adapter", "adapter_"))
_IN_MEMORY = "the record's model was in memory; save it and give its folder with --model, or use Workbench in Python"


def model_key(runtime: Runtime) -> tuple[str, ...]:
    """Equal for records of one model, however its path was typed."""
    return tuple(str(runtime.get(f"{prefix}fingerprint") or runtime.get(name) or "") for name, prefix in _PARTS)


def model_version(runtime: Runtime) -> str:
    """Its revision on the Hub, or the fingerprint of its files."""
    found = (runtime.get(f"{prefix}revision") or runtime.get(f"{prefix}fingerprint") for _, prefix in _PARTS)
    return "+".join(map(str, filter(None, found)))


def model_label(runtime: Runtime) -> str:
    return "+".join(str(runtime[name]) for name, _ in _PARTS if runtime.get(name))


def model_changes(saved: Runtime, now: Runtime) -> list[str]:
    """How the model that is loaded now differs from the one that wrote a record, each as a clause."""
    if saved.get("in_memory") != now.get("in_memory"):
        return [f"the model was {_described(saved)}, and is now {_described(now)}"]
    changes = [_change(saved, now, name, prefix) for name, prefix in _PARTS]
    for name, version in now.get("other_models", {}).items():
        if (saved.get("other_models") or {}).get(name, version) != version:
            changes.append(f"the model {name} has changed")
    return [change for change in changes if change]


def is_named(runtime: Runtime, typed: str) -> bool:
    """Whether a name, read from the present folder, leads to the record's model or adapter."""
    for name, prefix in _PARTS:
        if typed == runtime.get(name) or _is_at(typed, runtime.get(f"{prefix}path") or runtime.get(name)):
            return True
    return False


def is_folder(typed: str) -> bool:
    return _is_at(typed, typed)


def recorded_model(runtime: Runtime) -> str:
    """What to load, from any working folder."""
    name = str(runtime["model"])
    if not runtime.get("in_memory"):
        return _whereabouts(runtime, "model", "")
    if name.startswith("<"):
        raise DecodeError(_IN_MEMORY)
    return name


def recorded_adapter(runtime: Runtime) -> str | None:
    if not runtime.get("adapter"):
        return None
    if runtime.get("in_memory"):
        raise DecodeError(_IN_MEMORY)
    if runtime.get("adapter_revision"):
        return f"{runtime['adapter']}@{runtime['adapter_revision']}"
    return _whereabouts(runtime, "adapter", "adapter_")


def _described(runtime: Runtime) -> str:
    return model_label(runtime) + (" in memory" if runtime.get("in_memory") else "")


def _whereabouts(runtime: Runtime, name: str, prefix: str) -> str:
    typed = str(runtime[name])
    path = str(runtime.get(f"{prefix}path") or "")
    if not path or _is_at(typed, path):
        return typed
    # The name as it was typed serves where the folder has moved, as it has on another machine.
    for place in (path, typed):
        if is_folder(place):
            return place
    cure = "--model BASE --adapter FOLDER" if runtime.get("adapter") else "--model"
    raise DecodeError(f"the record's {name} was in {path}, which is gone", f"say where it is now with {cure}")


def _change(saved: Runtime, now: Runtime, name: str, prefix: str) -> str | None:
    before = saved.get(name)
    after = now.get(name)
    fingerprint = f"{prefix}fingerprint"
    revision = f"{prefix}revision"
    same_place = before == after or _is_at(before, now.get(f"{prefix}path"))
    comparable = saved.get(fingerprint) and now.get(fingerprint)
    same_files = comparable and saved[fingerprint] == now[fingerprint]
    if comparable and not same_files and same_place:
        return f"the weights or settings of the {name} {before} have changed"
    if not same_files and not same_place:
        return f"the {name} was {before or 'none'}, and is now {after or 'none'}"
    if saved.get(revision) != now.get(revision):
        return f"the {name}'s revision was {saved.get(revision)}, and is now {now.get(revision)}"
    return None


def _is_at(typed: object, path: object) -> bool:
    """Whether a name, read from the present folder, leads to `path`."""
    if not typed or not path:
        return False
    try:
        return Path(str(typed)).expanduser().samefile(Path(str(path)).expanduser())
    except (OSError, RuntimeError, ValueError):
        return False
