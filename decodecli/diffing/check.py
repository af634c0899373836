"""The result of checking one cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["same", "differs", "skipped"]


@dataclass(frozen=True)
class Check:
    status: Status
    detail: str  # What was found, in words. For a skipped check, the reason.
    example: Any = None  # The smallest example of a difference, as JSON.
    fix: str | None = None  # What to change.
    figures: Mapping[str, Any] = field(default_factory=dict)  # Further fields of the check's JSON, such as `kl`.

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, "detail": self.detail, "example": self.example, "fix": self.fix, **self.figures}
