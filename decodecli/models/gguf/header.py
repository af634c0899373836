"""The header of one GGUF file: its metadata, and where each tensor lies.

The gguf library's reader makes several arrays for each string, and so takes seconds over a model's vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from decodecli.errors import needs_extra

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
# The struct format of each other type of value.
_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")


class Malformed(Exception):
    """The message completes the sentence "the file ..."."""


class TensorInfo(NamedTuple):
    path: Path
    shape: tuple[int, ...]  # In NumPy's order.
    ggml_type: int
    start: int  # The offset in the file.
    size: int  # In bytes. It is 0 for a type that is newer than the gguf library.


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    size: int  # In bytes.


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise Malformed("does not start as a GGUF file does")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header = _Reader(path, data).header()
            except (struct.error, OverflowError):
                raise Malformed("is truncated or corrupt: its header runs past its end") from None
            needed = max((tensor.start + tensor.size for tensor in header.tensors.values()), default=0)
            if needed > len(data):
                raise Malformed(f"is truncated: it has {len(data):,} bytes, and its tensors need {needed:,}")
    return header


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = len(MAGIC)

    def header(self) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in _VERSIONS:
            raise Malformed(f"has GGUF version {version}, and only little-endian files of version 2 or 3 can be read")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(key_count)}
        entries = {self._string(): self._tensor_entry() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise Malformed(f"is corrupt: its alignment is {alignment!r:.40}")
        data_start = -(-self._at // alignment) * alignment
        tensors = {name: entry._replace(start=data_start + entry.start) for name, entry in entries.items()}
        return Header(metadata, tensors, self._at)

    def _tensor_entry(self) -> TensorInfo:
        [dimensions] = self._numbers("I")
        if dimensions > _MAX_DIMENSIONS:
            raise Malformed(f"is corrupt: a tensor has {dimensions} dimensions")
        *shape, ggml_type, offset = self._numbers(f"{dimensions}QIQ")
        block_values, block_bytes = needs_extra("gguf", "gguf").GGML_QUANT_SIZES.get(ggml_type, (1, 0))
        size = math.prod(shape) // block_values * block_bytes
        return TensorInfo(self._path, tuple(reversed(shape)), ggml_type, offset, size)

    def _value(self, kind: int) -> Any:
        count = None
        if kind == _ARRAY:
            kind, count = self._numbers("IQ")
        if kind == _STRING:
            return self._string() if count is None else [self._string() for _ in range(count)]
        if kind not in _FORMATS:
            raise Malformed(f"is corrupt: its header has a value of the unknown type {kind}")
        return self._numbers(_FORMATS[kind])[0] if count is None else list(self._numbers(f"{count}{_FORMATS[kind]}"))

    def _string(self) -> str:
        start = self._at + _LENGTH.size
        self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
        if self._at > len(self._data):
            raise struct.error
        return self._data[start : self._at].decode(errors="replace")

    def _numbers(self, formats: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{formats}", self._data, self._at)
        self._at += struct.calcsize(f"<{formats}")
        return values
