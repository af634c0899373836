"""What a report holds. docs/reports.md describes every field."""

from dataclasses import asdict, dataclass, field
from typing import Any

from decodecli.records.output import Shown, strict_json
from decodecli.study.collection import Collection
from decodecli.study.intervals import RESAMPLES, Difference, Estimate
from decodecli.study.metrics.metric import Direction


@dataclass(frozen=True)
class Part:
    """A cell's outputs that share one value of a field."""

    prompts: int
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class Miss:
    """A prompt that a cell got wrong, or on which it and the baseline disagree."""

    id: str
    score: float  # from 0 to 1
    answer: str | None
    reference: list[str]
    prompt: Any
    baseline_score: float | None = None
    baseline_answer: str | None = None


@dataclass
class Row:
    """One cell."""

    name: str
    prompts: int
    outputs: int
    finish_reasons: dict[str, int]
    metrics: dict[str, Estimate]
    differences: dict[str, Difference] = field(default_factory=dict)
    best_trade_off: bool = False  # No other cell is both likelier and more diverse.
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # its value of each swept key
    rank: int | None = None  # from 1, by the report's metric; equals share one
    by: dict[str, Part] = field(default_factory=dict)
    wrong: list[Miss] | None = None


@dataclass(frozen=True)
class Verdict:
    sentence: str
    best: list[str]  # empty if there is nothing to choose between
    runner_up: str | None = None
    lead: Difference | None = None  # of the one best cell over the runner-up


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Shown):
    """Each cell's metrics with their intervals, and a verdict. `decodecli.report` makes one."""

    verdict: Verdict
    metric: str | None  # the one that the verdict is about
    profiles: list[Row]
    better: dict[str, Direction | None]  # every metric that some cell has, in order
    baseline: str | None
    seed: int
    resamples: int = RESAMPLES
    grade: str | None
    tokenizer: str | None
    swept: list[str]
    by: str | None
    winner: str | None

    # These are for showing it, and are not saved.
    asked: list[str]  # the metrics that were named, if any were
    by_trade_off: bool  # No metric says which cell is best, so the star goes to the best trade-offs.
    collection: Collection = field(compare=False)

    @property
    def likelihood(self) -> str:
        return likelihood_among(self.better)

    @property
    def ranked(self) -> list[Row]:
        """Best first."""
        return best_first(self.profiles)

    def is_starred(self, row: Row) -> bool:
        return row.best_trade_off if self.by_trade_off else row.name in self.verdict.best

    def to_dict(self) -> dict[str, Any]:
        """What `decode report --format json` prints."""
        fields = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        fields["verdict"] = asdict(self.verdict, dict_factory=_less_unused)
        fields["profiles"] = [asdict(row, dict_factory=_less_unused) for row in self.profiles]
        return dict(strict_json(fields))

    def __repr__(self) -> str:
        return f"<Report: {self.verdict.sentence}>"


_NOT_SAVED = ("asked", "by_trade_off", "collection")
_ONLY_IF_SET = ("more_prompts", "wrong", "baseline_score", "baseline_answer")


def _less_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None or name not in _ONLY_IF_SET}


def likelihood_among(metrics: dict[str, Any]) -> str:
    """A judge's opinion where there is one, and otherwise the model's own."""
    return "coherence" if "coherence" in metrics else "mean_logprob"


def best_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.rank is None, row.rank))
