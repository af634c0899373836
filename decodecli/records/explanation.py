"""What each stage did at one step of a record. docs/records.md describes its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from decodecli.records.output import Output, Shown, Token, strict_json


@dataclass(frozen=True)
class TokenChance:
    id: int
    text: str
    probability: float
    cumulative: float  # The total probability of this token and all likelier ones. It is 0 for a removed token.


@dataclass(frozen=True)
class StageResult:
    name: str
    kept: int
    entropy: float
    tokens: list[TokenChance]  # The probability after this stage of each of the explanation's tokens.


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
    hypothesis: str  # The text that the candidate extends.
    fate: str
    chosen: bool
    score: float | None
    terms: dict[str, Any]
    hypothesis_ids: list[int]  # The tokens that the candidate extends.


@dataclass(frozen=True)
class Explanation(Shown):
    id: str
    profile: str
    index: int
    step: int
    token: Token  # The chosen token, with the scores from the replay.
    reproduced: bool
    differences: list[str]
    stages: list[StageResult]
    tokens: list[TokenFate]
    candidates: list[Candidate]
    output: Output = field(repr=False, compare=False)  # The explained output. It is left out of the JSON.

    def to_dict(self) -> dict[str, Any]:
        """What `decode explain --format json` prints."""
        parts = {name: [asdict(one) for one in getattr(self, name)] for name in ("stages", "tokens", "candidates")}
        own = {name: value for name, value in vars(self).items() if name != "output"}
        return dict(strict_json(own | parts | {"token": self.token.to_dict()}))
