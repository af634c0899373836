"""Finding a model's folder. A cached model touches no network."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from decodecli.errors import DecodeError, first_line

MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NAMED_TEMPLATES = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json")
# A model loads without any of these, but then reads its prompts or ends its outputs otherwise.
OPTIONAL_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "*.py"]

log = logging.getLogger("decodecli")


def locate(model: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder of a model or an adapter, and the commit that it holds (None for a local one)."""
    if folder := _local(model):
        if revision:
            raise DecodeError(f"--revision is for models on the Hub, but {model} is a folder")
        return folder, None
    if folder := _cached(model, revision):
        _complete(model, folder)
    else:
        folder = _download(model, revision)
    return folder, folder.name


def small_file(model: str, name: str) -> Path:
    """One of a model's files, without fetching its weights."""
    from huggingface_hub import errors, hf_hub_download

    if folder := _local(model):
        return folder / name
    folder = _cached(model, None)
    if folder and (folder / name).is_file():
        return folder / name
    try:
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        raise DecodeError(f"{model} has no {name}") from None
    except Exception as error:  # the Hub client passes on its transport's own error types
        raise DecodeError(_why_not(model, error)) from None


def fetch_adapter_weights(model: str, folder: Path) -> None:
    """For a repository that holds full weights too, which are all that `locate` fetches of it."""
    offered = [name for name in ADAPTER_WEIGHTS if name in (_listed(model, folder) or ADAPTER_WEIGHTS)]
    try:
        _fetch(model, folder.name, offered[:1])
    except Exception as error:  # the Hub client passes on its transport's own error types
        raise DecodeError(_why_not(model, error)) from None


def weight_files(folder: Path, name: str) -> list[Path]:
    """`name` or its shards, whether or not they are all there yet; nothing if the model has neither."""
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    if not index.is_file():
        return []
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DecodeError(f"{index} is damaged", "delete it and fetch the model again") from None


def whole_weights(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The files of the first of these formats that is all there."""
    for name in names:
        files = weight_files(folder, name)
        if files and all(map(Path.is_file, files)):
            return files
    return []


def vocabulary_files(folder: Path) -> list[Path]:
    return [path for pattern in VOCABULARIES for path in sorted(folder.glob(pattern))]


def _local(model: str) -> Path | None:
    """None for a name on the Hub."""
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if model and folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise DecodeError(f"{model!r} is neither a model's folder nor a Hub name such as openai-community/gpt2")
    return None


def _cached(model: str, revision: str | None) -> Path | None:
    """The cached folder, if it can be loaded."""
    folder = _cached_beside(model, revision, MODEL_CONFIG)
    if folder and whole_weights(folder, MODEL_WEIGHTS):
        return folder if vocabulary_files(folder) else None
    folder = _cached_beside(model, revision, ADAPTER_CONFIG)
    return folder if folder and whole_weights(folder, ADAPTER_WEIGHTS) else None


def _cached_beside(model: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(model, name, revision=revision)
    except ValueError:
        return None
    return Path(path).parent if isinstance(path, str) else None


def _complete(model: str, folder: Path) -> None:
    """Another program may have cached only the files that it needed."""
    if not _unaccounted(model, folder):
        return
    try:
        _fetch_small_files(model, folder.name)
    except Exception:  # the Hub client passes on its transport's own error types
        log.debug("cannot complete %s", model, exc_info=True)
    if names := _unaccounted(model, folder):
        log.warning(
            "the cached copy of %s lacks %s, and the Hub cannot be reached; if the model has them, its prompts or "
            "endings are wrong, so run this once with a network",
            model,
            ", ".join(names),
        )


def _unaccounted(model: str, folder: Path) -> list[str]:
    """The optional files that are neither present nor known to be absent."""
    from huggingface_hub import try_to_load_from_cache

    listed = _listed(model, folder)
    if listed is None:
        return [name for name in OPTIONAL_FILES if try_to_load_from_cache(model, name, revision=folder.name) is None]
    wanted = [name for name in listed if name in OPTIONAL_FILES or name.startswith(f"{NAMED_TEMPLATES}/")]
    return [name for name in wanted if not (folder / name).is_file()]


def _listed(model: str, folder: Path) -> list[str] | None:
    """The names of the commit's files, where a download has left its listing in the cache."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(model, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors

    try:
        # Weights come last, so a folder that has them has everything, even after an interruption.
        folder = _fetch_small_files(model, revision)
        listed = _listed(model, folder) or []
        for config, formats in ((MODEL_CONFIG, MODEL_WEIGHTS), (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
            offered = [name for name in formats if name in listed or weight_files(folder, name)]
            if offered and (folder / config).is_file():
                _fetch(model, folder.name, [file.name for file in weight_files(folder, offered[0])] or offered[:1])
                if whole_weights(folder, formats):
                    return folder
    except errors.GatedRepoError:
        raise DecodeError(f"{model} is gated", "accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise DecodeError(f"{model} has no revision {revision!r}", "check --revision") from None
    except Exception as error:  # the Hub client passes on its transport's own error types
        raise DecodeError(_why_not(model, error)) from None
    raise DecodeError(
        f"{model} has no config.json with PyTorch weights, or they could not be fetched", "check the network"
    )


def _fetch_small_files(model: str, revision: str | None) -> Path:
    folder = _fetch(model, revision, _SMALL_FILES, ignored=["*/*"])
    if templates := [name for name in _listed(model, folder) or () if name.startswith(f"{NAMED_TEMPLATES}/")]:
        _fetch(model, folder.name, templates)
    return folder


def _fetch(model: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    # In another thread, because on Ctrl-C the client waits for every file that it has started.
    aside = ThreadPoolExecutor(1)
    done = aside.submit(snapshot_download, model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored)
    aside.shutdown(wait=False)
    return Path(str(done.result()))


def _why_not(model: str, error: BaseException) -> str:
    cause = error.__cause__ or error
    response = getattr(error, "response", None) or getattr(cause, "response", None)
    bad_name = isinstance(error, ValueError) and not isinstance(error, OSError)
    if bad_name or getattr(response, "status_code", None) in (401, 403, 404):
        return f"no model named {model!r} is available; check the name, or run `hf auth login` if it is private"
    if isinstance(error, OSError) and error.errno in (13, 28, 30):  # denied, full, read-only
        return f"cannot save {model}: {error.strerror}; free some space, or set HF_HOME to another folder"
    return (
        f"{model} is not cached and could not be downloaded ({first_line(cause)}); check the network, or give a folder"
    )
