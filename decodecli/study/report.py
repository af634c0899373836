"""A report's settings and contents. docs/reports.md describes every field."""

from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from decodecli.errors import DecodeError, Option
from decodecli.records.output import Shown, strict_json
from decodecli.study.cells import Cell
from decodecli.study.collection import Collection
from decodecli.study.confusion import LabelReport
from decodecli.study.intervals import RESAMPLES, Difference, Estimate
from decodecli.study.json_fields import FieldPair
from decodecli.study.metrics.metric import Direction
from decodecli.study.metrics.overlap import TOKENIZERS
from decodecli.study.names import with_template_labels

ALL = "all"  # Among `metrics`, this name stands for every metric that the records have.


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    metrics: tuple[str, ...] = ()
    sort: str | None = None
    baseline: str | None = None
    best: str | None = None
    wrong: bool = False
    seed: int = 0
    cut_references: bool = False
    tokenize: str = "auto"
    calibrate: bool = False
    x: str | None = None
    y: str | None = None

    def __post_init__(self) -> None:
        if type(self.seed) is not int or self.seed < 0:
            raise DecodeError(f"seed should be a whole number of at least 0, got {self.seed!r}")
        if (self.x is None) != (self.y is None):
            given, missing = ("x", "y") if self.y is None else ("y", "x")
            raise DecodeError(f"a figure has two axes, but only {given} is given", Option("add {}", missing, "METRIC"))
        if self.tokenize not in ("auto", *TOKENIZERS):
            fix = f"choose from auto, {', '.join(TOKENIZERS)}"
            raise DecodeError(f"BLEU has no tokenizer named {self.tokenize!r:.40}", fix)

    def named_metrics(self, cells: Container[str]) -> list[tuple[str, str]]:
        """Each metric as the user typed it, after its flag. `--best` may name one of the `cells` instead."""
        named = [] if self.sort is None else [("--sort", self.sort)]
        if self.best is not None and self.best not in cells:
            named.append(("--best", self.best))
        return named + [("--metrics", typed) for typed in self.metrics if typed != ALL]

    @property
    def axes(self) -> list[tuple[str, str]]:
        """The metrics on a figure's axes, each after its flag. They are measured, but do not rank the cells."""
        return [] if self.x is None or self.y is None else [("--x", self.x), ("--y", self.y)]


@dataclass(frozen=True)
class Group:
    """The results of a cell's outputs that share one value of the `--by` field."""

    prompts: int
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class Miss:
    """A prompt that a cell got wrong, or on which it and the baseline disagree."""

    id: str
    score: float  # A score runs from 0 to 1.
    answer: str | None
    reference: list[str]
    prompt: Any
    passage: str  # The part of the output that the answer came from.
    baseline_score: float | None = None
    baseline_answer: str | None = None
    baseline_passage: str | None = None
    fields: list[FieldPair] | None = None  # The fields in which a JSON answer differs from its reference.
    baseline_fields: list[FieldPair] | None = None


@dataclass(frozen=True)
class Counts:
    """How many of a graded cell's outputs have a grade that is in doubt. An output can count in several ways."""

    ambiguous: int
    cut_off: int | None  # The count is unknown if the records have no finish reasons.
    no_answer: int


@dataclass(frozen=True)
class Failure:
    """One of the error messages in a server's log."""

    error: str
    count: int
    id: str  # The id of one record that has the message.


@dataclass(frozen=True)
class Traffic:
    """A summary of the outputs in a server's log. The latencies are in seconds, and leave out failed outputs."""

    outputs: int
    failed: int
    cut_off: int
    latency_p50: float | None
    latency_p95: float | None
    latency_max: float | None
    includes_waiting: bool  # An older log's latencies lack the time in the queue.
    first: str | None  # The times of the first and the last request.
    last: str | None
    errors: list[Failure]  # The commonest comes first.


@dataclass
class Row:
    """A cell's results."""

    name: str
    prompts: int
    outputs: int
    finish_reasons: dict[str, int]
    metrics: dict[str, Estimate]
    differences: dict[str, Difference] = field(default_factory=dict)
    best_trade_off: bool = False  # No other cell is both likelier and more diverse.
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # The cell's value of each swept key.
    rank: int | None = None  # Ranks count from 1, by the leading metric. Tied cells share a rank.
    by: dict[str, Group] = field(default_factory=dict)
    by_mean: dict[str, Estimate] | None = None  # The mean over the values in `by`, if the cell has them all.
    traffic: Traffic | None = None
    counts: Counts | None = None
    wrong: list[Miss] | None = None
    labels: LabelReport | None = None
    prior: dict[str, float] | None = None  # The labels' mean log-probabilities, if `calibrate` has removed them.


@dataclass(frozen=True)
class Verdict:
    sentence: str
    best: list[str]  # The list is empty if there is nothing to choose between.
    runner_up: str | None = None
    lead: Difference | None = None  # The best cell's difference from the runner-up.


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Shown):
    """Each cell's metrics with their intervals, and a verdict. `decodecli.report` makes one."""

    verdict: Verdict
    metric: str | None  # The leading metric, which the verdict is about.
    profiles: list[Row]
    better: dict[str, Direction | None]  # The keys are all the metrics that some cell has, in order.
    baseline: str | None
    seed: int
    resamples: int = RESAMPLES
    comparisons: int  # The number of comparisons that the differences are corrected for.
    grade: str | None
    tokenizer: str | None
    swept: list[str]
    by: str | None
    winner: str | None
    traffic: Traffic | None = None  # The totals, if the records are a server's log and no comparison was asked for.

    # The remaining fields are for display, and are not saved.
    asked: list[str]  # The metrics that `--metrics` named.
    axes: list[str]  # The metrics that `--x` and `--y` named, or neither.
    by_trade_off: bool  # No metric says which cell is best, so the figure plots likelihood against diversity.
    collection: Collection = field(compare=False)

    @property
    def likelihood(self) -> str:
        return likelihood_metric(self.better)

    @property
    def ranked(self) -> list[Row]:
        """The cells, best first."""
        return best_first(self.profiles)

    @property
    def names(self) -> dict[str, str]:
        """Map each cell's name to the one to show, which has a label such as `T1` in place of a template's text."""
        return with_template_labels(self.collection.names)

    def cells_of(self, rows: Sequence[Row]) -> list[Cell]:
        cells = self.collection.cells
        return [cells[row.name] for row in rows]

    def is_starred(self, row: Row) -> bool:
        return row.name in self.verdict.best

    def to_dict(self) -> dict[str, Any]:
        """What `decode report --format json` prints."""
        fields = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        fields["verdict"] = asdict(self.verdict, dict_factory=_without_unset)
        if traffic := fields.pop("traffic"):
            fields["traffic"] = asdict(traffic)
        fields["profiles"] = [asdict(row, dict_factory=_without_unset) for row in self.profiles]
        return dict(strict_json(fields))

    def __repr__(self) -> str:
        return f"<Report: {self.verdict.sentence}>"


_NOT_SAVED = ("asked", "axes", "by_trade_off", "collection")
_ONLY_IF_SET = (
    *("more_prompts", "counts", "wrong", "labels", "prior", "by_mean", "traffic"),
    *("baseline_score", "baseline_answer", "baseline_passage", "fields", "baseline_fields"),
)


def _without_unset(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None or name not in _ONLY_IF_SET}


def likelihood_metric(metrics: dict[str, Any]) -> str:
    """The judge's mean log-probability if there is a judge, and otherwise the generating model's."""
    return "coherence" if "coherence" in metrics else "mean_logprob"


def best_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.rank is None, row.rank))
