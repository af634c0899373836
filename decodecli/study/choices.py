"""What a report is asked for."""

from dataclasses import dataclass

from decodecli.errors import DecodeError
from decodecli.study.metrics.overlap import TOKENIZERS

ALL = "all"  # among `metrics`, every one that the records have


@dataclass(frozen=True, kw_only=True)
class Choices:
    metrics: tuple[str, ...] = ()
    sort: str | None = None
    baseline: str | None = None
    best: str | None = None
    wrong: bool = False
    seed: int = 0
    tokenize: str = "auto"

    def __post_init__(self) -> None:
        if type(self.seed) is not int or self.seed < 0:
            raise DecodeError(f"seed should be a whole number of at least 0, got {self.seed!r}")
        if self.tokenize not in ("auto", *TOKENIZERS):
            raise DecodeError(f"--tokenize: choose from auto, {', '.join(TOKENIZERS)}, not {self.tokenize!r:.40}")
