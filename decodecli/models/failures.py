"""Explaining an error that a library raised while a model loaded. Advice is given only for a cause that is known."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from decodecli.errors import ModelError, Option, first_line

# torch reports most failed allocations as a plain RuntimeError, in words that vary by device and system.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc|Invalid buffer size", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_failures(name: str, device: str, dtype: str) -> Iterator[None]:
    """Turn a failure of the device or the system into an error for the user."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise ModelError(f"cannot load {name} on {device}: {first_line(error)}") from None
        full = device if isinstance(error, RuntimeError) else "cpu"  # Weights pass through the host's memory.
        narrower = [Option("try {}", "dtype", "bfloat16")] if dtype == "float32" else []
        cause = f"{name} does not fit on {full} ({first_line(error)})"
        raise ModelError(cause, *narrower, "try a smaller model", kind="memory") from None
