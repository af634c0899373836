"""Counters of the work that a workbench has done."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Usage:
    load_seconds: float = 0.0
    passes: int = 0  # Forward passes of the model.
    rows: int = 0  # Rows of logits that those passes computed.
    cache_bytes: int = 0  # The size of the prefix cache now.

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(self.load_seconds, self.passes - earlier.passes, self.rows - earlier.rows, self.cache_bytes)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(own + more for own, more in zip(astuple(self), astuple(other), strict=True)))
