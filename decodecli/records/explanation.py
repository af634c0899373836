"""One step of a record, stage by stage. docs/records.md describes its JSON."""

from dataclasses import dataclass
from typing import Any

from decodecli.records.output import Token


@dataclass(frozen=True)
class TokenChance:
    id: int
    text: str
    probability: float


@dataclass(frozen=True)
class StageResult:
    name: str
    kept: int
    entropy: float
    tokens: list[TokenChance]  # one for each of the explanation's tokens


@dataclass(frozen=True)
class TokenFate:
    id: int
    text: str
    rank: int
    chosen: bool
    followed: bool
    removed_by: str | None


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    hypothesis: str  # the text that it extends
    fate: str
    chosen: bool
    score: float | None
    terms: dict[str, Any]


@dataclass(frozen=True)
class Explanation:
    id: str
    profile: str
    index: int
    step: int
    token: Token  # as replayed
    reproduced: bool
    differences: list[str]
    stages: list[StageResult]
    tokens: list[TokenFate]
    candidates: list[Candidate]
