"""Finding a model's folder. A cached model touches no network."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from decodecli.errors import DecodeError, first_line

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes", ".py")
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "spiece.model", "tokenizer.model")


def locate(model: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder, and the commit that it holds (None for a local one)."""
    if folder := _local(model):
        if revision:
            raise DecodeError(f"--revision is for models on the Hub, but {model} is a folder")
        return folder, None
    folder = _cached(model, revision) or _download(model, revision)
    return folder, folder.name


def small_file(model: str, name: str) -> Path:
    """One of a model's files, without fetching its weights."""
    from huggingface_hub import errors, hf_hub_download

    folder = _local(model) or _cached(model, None)
    try:
        return folder / name if folder else Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        raise DecodeError(f"{model} has no {name}") from None
    except Exception as error:  # the Hub client passes on its transport's own error types
        raise DecodeError(_why_not(model, error)) from None


def _local(model: str) -> Path | None:
    """None for a name on the Hub."""
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if model and folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise DecodeError(f"{model!r} is neither a model's folder nor a Hub name such as openai-community/gpt2")
    return None


def weight_files(folder: Path, name: str) -> list[Path]:
    """`name` or its shards, whether or not they are all there yet; nothing if the model has neither."""
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()
        return [folder / shard for shard in sorted(shards)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DecodeError(f"{index} is damaged; delete it and fetch the model again") from None


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_weights = any((files := weight_files(folder, name)) and all(map(Path.is_file, files)) for name in _WEIGHTS)
    return folder if has_weights and any((folder / name).is_file() for name in _TOKENIZERS) else None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        # In another thread, because on Ctrl-C the client waits for every file that it has started.
        aside = ThreadPoolExecutor(1)
        done = aside.submit(
            snapshot_download, model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
        aside.shutdown(wait=False)
        return Path(str(done.result()))

    try:
        # Weights come last, so a folder that has them has everything, even after an interruption.
        folder = fetch([f"*{ending}" for ending in _SMALL_FILES])
        for name in _WEIGHTS if (folder / "config.json").is_file() else ():
            fetch([file.name for file in weight_files(folder, name)] or [name])
            if (files := weight_files(folder, name)) and all(map(Path.is_file, files)):
                return folder
    except errors.GatedRepoError:
        raise DecodeError(f"{model} is gated; accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise DecodeError(f"{model} has no revision {revision!r}; check --revision") from None
    except Exception as error:  # the Hub client passes on its transport's own error types
        raise DecodeError(_why_not(model, error)) from None
    raise DecodeError(
        f"{model} has no config.json with PyTorch weights, or they could not be fetched; check the network"
    )


def _why_not(model: str, error: BaseException) -> str:
    cause = error.__cause__ or error
    status = getattr(getattr(error, "response", None) or getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, ValueError) and not isinstance(error, OSError):  # noqa: RUF021
        return f"no model named {model!r} is available; check the name, or run `hf auth login` if it is private"
    if isinstance(error, OSError) and error.errno in (13, 28, 30):  # denied, full, read-only
        return f"cannot save {model}: {error.strerror}; free some space, or set HF_HOME to another folder"
    return (
        f"{model} is not cached and could not be downloaded ({first_line(cause)}); check the network, or give a folder"
    )
