"""A short digest by which a local model is known, wherever it lies and however large it is."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_WHOLE = 64 << 20  # bytes; a file up to this size is read whole
_PIECE = 4096  # bytes
_PIECES_OF_A_TENSOR = 16
_PIECES_OF_A_FILE = 4096  # where the tensors' places are not known


def fingerprint(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def samples(paths: Iterable[Path]) -> Iterator[bytes]:
    """Small files whole, and pieces of every tensor of large ones. Names of folders and dates play no part."""
    for path in paths:
        size = path.stat().st_size
        yield f"{path.name} {size}".encode()
        with path.open("rb", buffering=0) as file:
            for start, length in _places(path, size):
                file.seek(start)
                yield file.read(length)


def read_header(path: Path) -> tuple[int, dict[str, dict[str, Any]]]:
    """Where a safetensors file's data starts, and each tensor's entry.

    The library checks the file, but gives NumPy no bfloat16 without ml_dtypes, whose import takes 0.6 s.
    """
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        names = checked.keys()
    return 8 + size, {name: header[name] for name in names}


def _places(path: Path, size: int) -> Iterator[tuple[int, int]]:
    if size <= _WHOLE:
        yield 0, size
        return
    try:
        data, entries = read_header(path)
    except SafetensorError:
        yield from _spread(0, size, _PIECES_OF_A_FILE)
        return
    yield 0, data
    for start, end in sorted(entry["data_offsets"] for entry in entries.values()):
        yield from _spread(data + start, end - start, _PIECES_OF_A_TENSOR)


def _spread(start: int, length: int, count: int) -> list[tuple[int, int]]:
    """Evenly spaced pieces, from the very start to the very end."""
    if length <= count * _PIECE:
        return [(start, length)]
    return [(start + (length - _PIECE) * at // (count - 1), _PIECE) for at in range(count)]
