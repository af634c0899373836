"""Stops a command from overwriting its own input, even through a link, and whichever of the two it opens first."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from decodecli.errors import DecodeError
from decodecli.files.text import STDIN, files_in, name_of, reporting_reads

# A model's folder may hold results too, so only the model's own files are protected.
_MODEL_FILES = (
    *("*config.json", "*.safetensors", "*.bin", "*.index.json", "chat_template.*", "tokenizer.*", "*.model"),
    *("vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)

_Identity = tuple[int, int]  # A file's device and inode, which all its names and links share.

_inputs: dict[str | Path, None] = {}
_outputs: list[Path] = []


@contextmanager
def guarding() -> Iterator[None]:
    """Guard one command. Every text file that it opens is protected, including profiles, schemas and records."""
    _inputs[STDIN] = None
    try:
        with reporting_reads(protect):
            yield
    finally:
        _inputs.clear()
        _outputs.clear()


def protect(*locations: str | Path) -> None:
    """Declare files and folders that the command reads."""
    for location in locations:
        _inputs[location] = None
        for output in _outputs:
            _check(output, location)


def protect_models(names: Iterable[str]) -> None:
    paths = list(map(os.path.expanduser, names))
    protect(*filter(os.path.isfile, paths))  # A GGUF file is a whole model.
    for folder in filter(os.path.isdir, paths):
        for pattern in _MODEL_FILES:
            protect(*Path(folder).glob(pattern))


def claim(output: Path) -> None:
    """Declare a file that the command is about to write."""
    for location in list(_inputs):
        _check(output, location)
    for other in _outputs:
        if _is_same(_identity(output), other):
            raise DecodeError(f"{output} is named for two outputs", "give each a file of its own")
    _outputs.append(output)


def release(output: Path) -> None:
    if output in _outputs:
        _outputs.remove(output)


def check_redirection(descriptor: int) -> None:
    """Refuse a standard output that the shell has pointed at an input, as in `>> prompts.txt`."""
    for location in list(_inputs):
        if _is_same(_identity(descriptor), location):
            raise DecodeError(f"standard output goes to {name_of(location)}, which is an input", "send it elsewhere")


def _check(output: Path, location: str | Path) -> None:
    identity = _identity(output)
    if location != STDIN and os.path.isdir(location):  # noqa: PTH112 - Path raises on overlong names.
        folder = Path(location)
        is_linked_in = identity is not None and any(_is_same(identity, file) for file in files_in(folder))
        if is_linked_in or _lies_in(output, folder):
            raise DecodeError(f"{output} lies in {folder}, which is an input", "write to a file outside that folder")
    elif _is_same(identity, location):
        alias = "" if Path(location) == output else f" ({name_of(location)})"
        raise DecodeError(f"{output} is also an input{alias}, and would be destroyed", "write to another file")


def _lies_in(output: Path, folder: Path) -> bool:
    """Whether the output is inside the folder, by its path as written or with its links resolved."""
    places = {Path(os.path.realpath(output)), *(Path(os.path.realpath(one)) for one in _written_parents(output))}
    return any(place.is_relative_to(os.path.realpath(folder)) for place in places)


def _written_parents(output: Path) -> Iterator[Path]:
    for parent in output.absolute().parents:
        yield parent
        if parent.name == "..":  # The path steps out of whatever comes before this.
            return


def _is_same(identity: _Identity | None, location: str | Path) -> bool:
    return identity is not None and identity == _identity(0 if location == STDIN else location)


def _identity(file: str | Path | int) -> _Identity | None:
    """None for anything but a regular file, since writing to a terminal or a pipe destroys nothing."""
    try:
        status = os.stat(file)  # noqa: PTH116 - The file may be a descriptor.
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
