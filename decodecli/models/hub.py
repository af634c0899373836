"""Finding a model's folder, locally or on the Hugging Face Hub. A cached model needs no network."""

import errno
import glob
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from decodecli.errors import DecodeError, ModelError, Option, first_line, log

MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NAMED_TEMPLATES = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json")
# A model loads without any of these, but may then tokenize prompts or end outputs differently.
OPTIONAL_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
SPLIT_GGUF = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<count>\d{5})\.gguf")

_GGUF_COMPANIONS = re.compile("mmproj|imatrix|(^|-)(mtp|eagle3|dflash)-", re.IGNORECASE)  # These files are not models.
_QUANTIZATION = re.compile(r"(?<![^-./])(UD-)?([IT]?Q\d\w*|B?F(16|32)|FP16|[A-Z]{2}FP4\w*)(?![^-.])", re.IGNORECASE)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "*.py"]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_CANNOT_WRITE = (*_DISK_FULL, errno.EACCES, errno.EROFS)


def locate(model: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder of a model or an adapter, and its commit on the Hub, which is None for a local folder."""
    if folder := _local_folder(model):
        if revision:
            raise DecodeError(f"{model} is a folder, which has no revisions", Option("remove {}", "revision"))
        if not (folder / MODEL_CONFIG).is_file() and (files := _gguf_models(one.name for one in folder.glob("*.gguf"))):
            raise ModelError(f"{model} is a folder of GGUF files", f"give one of them, such as {folder / files[0]}")
        return folder, None
    if folder := _cached_folder(model, revision):
        _fetch_optional_files(model, folder)
    else:
        folder = _download(model, revision)
    return folder, folder.name


def locate_gguf(repository: str, quantization: str, revision: str | None) -> tuple[Path, str]:
    """The path of a repository's GGUF file, or of its first part, and the commit. Only that file is downloaded."""
    folder = _cached_snapshot(repository, revision)
    listed = (_repo_files(repository, folder) or _files_in(folder)) if folder else []
    parts = _gguf_parts(listed, quantization)
    if not folder or not parts or not all((folder / part).is_file() for part in parts):
        with _explaining_download(repository, revision):
            folder = _fetch(repository, revision, [])  # This fetches only the list of files.
            listed = _repo_files(repository, folder) or []
            parts = _gguf_parts(listed, quantization)
            if not parts:
                raise ModelError(f"{repository} has no GGUF file for {quantization}", _gguf_choices(repository, listed))
            _fetch(repository, folder.name, list(map(glob.escape, parts)))
    return folder / parts[0], folder.name


def small_file(model: str, name: str) -> Path:
    """The path of one of a model's files, which is fetched without the model's weights."""
    from huggingface_hub import errors, hf_hub_download

    if folder := _local_folder(model):
        return folder / name
    folder = _cached_folder(model, None)
    if folder and (folder / name).is_file():
        return folder / name
    try:
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        raise ModelError(f"{model} has no {name}") from None
    except Exception as error:
        raise _download_error(model, error) from None


def fetch_adapter_weights(model: str, folder: Path) -> None:
    """Fetch the adapter from a repository that also has full weights, since `locate` fetches only those."""
    offered = [name for name in ADAPTER_WEIGHTS if name in (_repo_files(model, folder) or ADAPTER_WEIGHTS)]
    try:
        _fetch(model, folder.name, offered[:1])
    except Exception as error:
        raise _download_error(model, error) from None


def weight_files(folder: Path, name: str) -> list[Path]:
    """The file `name`, or else all the shards that its index lists, even those that are not downloaded yet."""
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    if not index.is_file():
        return []
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    except OSError as error:
        raise ModelError(f"cannot read {index}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelError(f"{index} is damaged", "delete it and fetch the model again") from None


def complete_weights(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The weight files of the first format in `names` whose files all exist."""
    for name in names:
        files = weight_files(folder, name)
        if files and all(map(Path.is_file, files)):
            return files
    return []


def vocabulary_files(folder: Path) -> list[Path]:
    return [path for pattern in VOCABULARIES for path in sorted(folder.glob(pattern))]


def _gguf_models(names: Iterable[str]) -> list[str]:
    """The GGUF files that are models. A split file is listed by its first part."""
    files = sorted(name for name in names if name.endswith(".gguf") and not _GGUF_COMPANIONS.search(Path(name).name))
    return [name for name in files if not (split := SPLIT_GGUF.fullmatch(name)) or int(split["part"]) == 1]


def _gguf_parts(names: Iterable[str], quantization: str) -> list[str]:
    """As with llama.cpp's `-hf`, this picks the first file whose name has `quantization` as a whole word."""
    word = re.compile(rf"(^|[-./]){re.escape(quantization.removesuffix('.gguf'))}[.-]", re.IGNORECASE)
    matches = [name for name in _gguf_models(names) if word.search(name)]
    # An exact name comes first, so that each of the listed choices, such as Q4_K_M beside UD-Q4_K_M, can be chosen.
    matches.sort(key=lambda name: _quantization_of(name).lower() != quantization.lower())
    if split := matches and SPLIT_GGUF.fullmatch(matches[0]):
        return [f"{split['stem']}-{part:05}-of-{split['count']}.gguf" for part in range(1, int(split["count"]) + 1)]
    return matches[:1]


def _quantization_of(name: str) -> str:
    *_, found = [Path(name).stem, *(match[0] for match in _QUANTIZATION.finditer(name))]
    return found


def _gguf_choices(repository: str, names: Iterable[str]) -> str:
    choices = list(dict.fromkeys(map(_quantization_of, _gguf_models(names))))
    if not choices:
        return "it has no GGUF models at all, so remove the suffix"
    return f"choose from {', '.join(choices)}, as in {repository}:{'Q4_K_M' if 'Q4_K_M' in choices else choices[0]}"


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """The repository's folder in the Hub's cache, however few files it has."""
    from huggingface_hub import snapshot_download

    try:
        return Path(str(snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])))
    except (OSError, ValueError):
        return None


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _local_folder(model: str) -> Path | None:
    """Return the folder that `model` names, or None if it is a Hub name."""
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if model and folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise ModelError(f"{model!r} is neither a model's folder nor a Hub name such as openai-community/gpt2")
    return None


def _cached_folder(model: str, revision: str | None) -> Path | None:
    """The model's folder in the Hub's cache, if it has enough files to load."""
    folder = _cached_folder_with(model, revision, MODEL_CONFIG)
    if folder and complete_weights(folder, MODEL_WEIGHTS):
        return folder if vocabulary_files(folder) else None
    folder = _cached_folder_with(model, revision, ADAPTER_CONFIG)
    return folder if folder and complete_weights(folder, ADAPTER_WEIGHTS) else None


def _cached_folder_with(model: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(model, name, revision=revision)
    except ValueError:
        return None
    return Path(path).parent if isinstance(path, str) else None


def _fetch_optional_files(model: str, folder: Path) -> None:
    """Another program may have cached only the files that it needed, so fetch any optional files that are missing."""
    if not _missing_optional_files(model, folder):
        return
    obstacle, remedy = "the Hub cannot be reached", "run this once with a network"
    try:
        _fetch_small_files(model, folder.name)
    except Exception as error:  # The Hub's client lets its HTTP library's own error types through.
        log.debug("cannot complete %s", model, exc_info=True)
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            obstacle, remedy = f"the cache cannot be written ({error.strerror})", "set HF_HOME to another folder"
    if names := _missing_optional_files(model, folder):
        log.warning(
            f"the cached copy of {model} lacks {', '.join(names)}, and {obstacle}; if the model has them, its prompts "
            f"or stop tokens are wrong, so {remedy}"
        )


def _missing_optional_files(model: str, folder: Path) -> list[str]:
    """The optional files that are neither present nor known to be absent."""
    from huggingface_hub import try_to_load_from_cache

    listed = _repo_files(model, folder)
    if listed is None:
        return [name for name in OPTIONAL_FILES if try_to_load_from_cache(model, name, revision=folder.name) is None]
    wanted = [name for name in listed if name in OPTIONAL_FILES or name.startswith(f"{NAMED_TEMPLATES}/")]
    return [name for name in wanted if not (folder / name).is_file()]


def _repo_files(model: str, folder: Path) -> list[str] | None:
    """The names of the commit's files, if an earlier download cached that list."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(model, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _download(model: str, revision: str | None) -> Path:
    with _explaining_download(model, revision):
        # Weights are fetched last, so a folder that has them is complete, even after an interrupted download.
        folder = _fetch_small_files(model, revision)
        listed = _repo_files(model, folder) or []
        for config, formats in ((MODEL_CONFIG, MODEL_WEIGHTS), (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
            offered = [name for name in formats if name in listed or weight_files(folder, name)]
            if offered and (folder / config).is_file():
                _fetch(model, folder.name, [file.name for file in weight_files(folder, offered[0])] or offered[:1])
                if complete_weights(folder, formats):
                    return folder
    if _gguf_models(listed):
        raise ModelError(f"{model} holds GGUF files, so it needs a quantisation", _gguf_choices(model, listed))
    cause = f"{model} has no config.json with PyTorch weights, or they could not be fetched"
    raise ModelError(cause, "check the network")


@contextmanager
def _explaining_download(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except DecodeError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated", "accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{model} has no revision {revision!r}", Option("check {}", "revision")) from None
    except Exception as error:
        raise _download_error(model, error) from None


def _fetch_small_files(model: str, revision: str | None) -> Path:
    folder = _fetch(model, revision, _SMALL_FILES, ignored=["*/*"])
    if templates := [name for name in _repo_files(model, folder) or () if name.startswith(f"{NAMED_TEMPLATES}/")]:
        _fetch(model, folder.name, templates)
    return folder


def _fetch(model: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    # The download runs in another thread, because on Ctrl-C the client waits for every file that it has started.
    executor = ThreadPoolExecutor(1)
    download = executor.submit(
        snapshot_download, model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
    )
    executor.shutdown(wait=False)
    return Path(str(download.result()))


def _download_error(model: str, error: BaseException) -> ModelError:
    """Explain any error of the Hub's client, which lets its HTTP library's own error types through."""
    from huggingface_hub.errors import HFValidationError

    cause = error.__cause__ or error
    response = getattr(error, "response", None) or getattr(cause, "response", None)
    if isinstance(error, HFValidationError) or getattr(response, "status_code", None) in (401, 403, 404):
        log_in = "run `hf auth login` if it is private"
        return ModelError(f"no model named {model!r} is available", "check the name", log_in)
    if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
        make_room = ["free some space"] if error.errno in _DISK_FULL else []
        return ModelError(f"cannot save {model}: {error.strerror}", *make_room, "set HF_HOME to another folder")
    failure = f"{model} is not cached and could not be downloaded ({first_line(cause)})"
    return ModelError(failure, "check the network", "give a folder")
