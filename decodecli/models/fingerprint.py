"""A short hash that identifies a local model. It is quick for any size of model, and does not depend on the path."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_SMALL_FILE_BYTES = 64 << 20  # A file up to this size is hashed whole.
_SAMPLE_BYTES = 4096
_SAMPLES_PER_TENSOR = 16
_SAMPLES_PER_FILE = 4096  # This applies when the offsets of the tensors are unknown.


def fingerprint(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def file_samples(paths: Iterable[Path]) -> Iterator[bytes]:
    """Yield small files whole, and samples of every tensor in large files. Folder names and dates are ignored."""
    for path in paths:
        size = path.stat().st_size
        yield f"{path.name} {size}".encode()
        yield from _read_ranges(path, _sample_ranges(path, size))


def tensor_samples(path: Path, header_bytes: int, tensors: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yield a small file whole, and otherwise its header and samples of each tensor, given as an offset and a size."""
    size = path.stat().st_size
    return _read_ranges(path, [(0, size)] if size <= _SMALL_FILE_BYTES else _tensor_ranges(header_bytes, tensors))


def read_header(path: Path) -> tuple[int, dict[str, dict[str, Any]]]:
    """Return the offset at which a safetensors file's data starts, and each tensor's header entry.

    The library only validates the file. Reading bfloat16 with it would need ml_dtypes, whose import takes 0.6 s.
    """
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        names = checked.keys()
    return 8 + size, {name: header[name] for name in names}


def _sample_ranges(path: Path, size: int) -> Iterator[tuple[int, int]]:
    if size <= _SMALL_FILE_BYTES:
        yield 0, size
        return
    try:
        data, entries = read_header(path)
    except SafetensorError:
        yield from _evenly_spaced(0, size, _SAMPLES_PER_FILE)
        return
    offsets = (entry["data_offsets"] for entry in entries.values())
    yield from _tensor_ranges(data, [(data + start, end - start) for start, end in offsets])


def _tensor_ranges(header_bytes: int, tensors: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield 0, header_bytes
    for start, length in sorted(tensors):
        yield from _evenly_spaced(start, length, _SAMPLES_PER_TENSOR)


def _read_ranges(path: Path, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        for start, length in ranges:
            file.seek(start)
            yield file.read(length)


def _evenly_spaced(start: int, length: int, count: int) -> list[tuple[int, int]]:
    """The offsets and lengths of evenly spaced samples that include the first and last bytes."""
    if length <= count * _SAMPLE_BYTES:
        return [(start, length)]
    return [(start + (length - _SAMPLE_BYTES) * at // (count - 1), _SAMPLE_BYTES) for at in range(count)]
