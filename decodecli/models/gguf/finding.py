"""Finding a GGUF file by its path, in a Hub repository, or in Ollama's store."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from decodecli.errors import DecodeError, Option
from decodecli.models import hub
from decodecli.models.gguf.header import MAGIC
from decodecli.models.gguf.ollama import OllamaModel

_OLLAMA = "ollama:"
_ON_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*):(?P<quantization>[\w.-]+)")


class Location(NamedTuple):
    name: str  # As it was given.
    path: Path  # The file, or the first part of a split one.
    remedy: str  # What to do about a damaged file.
    revision: str | None = None  # The commit on the Hub.
    ollama: OllamaModel | None = None


def names_gguf(name: str) -> bool:
    """Whether a `-m` value stands for a GGUF file. This needs no network."""
    path = _as_path(name)
    if os.path.isdir(path):  # noqa: PTH112 - Unlike Path's, this function accepts a name that is too long.
        return False
    if name.lower().endswith(".gguf") or name.startswith(_OLLAMA) or _ON_HUB.fullmatch(name):
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def find(name: str, revision: str | None) -> Location:
    path = _as_path(name)
    is_file = os.path.lexists(path)
    if not is_file and (named := _ON_HUB.fullmatch(name)):
        first, commit = hub.locate_gguf(named["repository"], named["quantization"], revision)
        inside = first.as_posix().rpartition(f"/{commit}/")[2]
        return Location(name, first, f"run `hf download {named['repository']} {inside} --force-download`", commit)
    if revision:
        raise DecodeError(f"{name} is a local file, which has no revisions", Option("remove {}", "revision"))
    if not is_file and name.startswith(_OLLAMA):
        model = OllamaModel.find(name.removeprefix(_OLLAMA))
        return Location(name, model.weights, f"pull or create {model.name} again", ollama=model)
    # A link keeps its own name, since the parts of a split file are found by their names.
    return Location(name, path.parent.resolve() / path.name, "download or convert it again")


def _as_path(name: str) -> Path:
    return Path(name).expanduser() if name.startswith("~/") else Path(name)
