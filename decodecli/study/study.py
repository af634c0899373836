"""`decodecli.report`, and the same a record at a time, for commands that are still making their records."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.records.saved import Saved
from decodecli.study.choices import ALL, Choices
from decodecli.study.collection import REFERENCES, Collection
from decodecli.study.grading import GRADE_TIMEOUT, Grade, grader_for
from decodecli.study.judge import Progress, judge_outputs
from decodecli.study.measure import checked, measure
from decodecli.study.metrics.catalog import check_metric, metric_name
from decodecli.study.metrics.overlap import OVERLAP_METRICS
from decodecli.study.names import baseline_among
from decodecli.study.report import Report
from decodecli.workbench.workbench import Workbench

Source = Output | Mapping[str, Any] | str | os.PathLike[str]


class Study:
    """Its options are those of `report`. A bad one is refused here, before any record is made or read."""

    def __init__(
        self,
        *,
        grade: Grade | None = None,
        grade_timeout: float = GRADE_TIMEOUT,
        metrics: str | Sequence[str] | None = None,
        sort: str | None = None,
        by: str | None = None,
        baseline: str | None = None,
        best: str | None = None,
        wrong: bool = False,
        seed: int = 0,
        cut_references: bool = False,
        tokenize: str = "auto",
    ) -> None:
        if wrong and grade is None:
            raise DecodeError("--wrong needs --grade RULE, to tell right from wrong")
        if not 0 < grade_timeout <= 86_400:
            raise DecodeError(f"--grade-timeout should be above 0 seconds and at most a day, got {grade_timeout}")
        listing = metrics if isinstance(metrics, str) else ",".join(metrics or ())
        names = tuple(name.strip() for name in listing.split(",") if name.strip())
        for typed in names:
            if typed != ALL:
                check_metric("--metrics", typed, graded=grade is not None)
        if sort is not None:
            check_metric("--sort", sort, graded=grade is not None)
        self.choices = Choices(
            metrics=names, sort=sort, baseline=baseline, best=best, wrong=wrong, seed=seed, tokenize=tokenize
        )
        self.collection = Collection(None if grade is None else grader_for(grade, grade_timeout), by)
        self._cut_references = cut_references

    def check_cells(self, names: Sequence[str]) -> None:
        """Before a job, so that a slip costs no decoding."""
        if self.choices.baseline not in (None, REFERENCES):
            baseline_among(names, str(self.choices.baseline))

    def check_prompts(self, prompts: Iterable[Prompt]) -> None:
        """Likewise."""
        if self.needs_references and all(prompt.reference is None for prompt in prompts):
            cure = "name one with --field reference=NAME, or grade by command:CMD"
            raise DecodeError("no prompt has a reference to compare its outputs with", cure)

    @property
    def needs_references(self) -> bool:
        grader = self.collection.grader
        asked = [metric_name(typed) for typed in (*self.choices.metrics, self.choices.sort or "")]
        return bool(grader and grader.needs_reference) or any(name in OVERLAP_METRICS for name in asked)

    def add(self, record: Saved) -> None:
        self.collection.add(record)

    def report(
        self, judge: str | Workbench | None = None, device: str = "auto", progress: Progress | None = None
    ) -> Report:
        collection = self.collection
        collection.grade()
        if self._cut_references:
            collection.cut_references()
        collection.add_references()
        choices = checked(collection, self.choices)
        if judge is not None:
            bench = judge if isinstance(judge, Workbench) else Workbench(judge, device=device)
            judge_outputs(collection, bench, progress)
        return measure(collection, choices)


def report(
    outputs: Source | Iterable[Source],
    *,
    grade: Grade | None = None,
    grade_timeout: float = GRADE_TIMEOUT,
    metrics: str | Sequence[str] | None = None,
    sort: str | None = None,
    by: str | None = None,
    baseline: str | None = None,
    best: str | None = None,
    wrong: bool = False,
    seed: int = 0,
    cut_references: bool = False,
    tokenize: str = "auto",
    judge: str | Workbench | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Report:
    """Measure outputs, with intervals and a verdict. The options are those of `decode report`.

    `outputs` are `Output`s, mappings that have `text`, or paths of saved records. `grade` is a rule, or a function
    of a record, or of a text and its reference, that returns true, false or a number from 0 to 1. `progress` is
    told how many outputs the judge has scored, and of how many.
    """
    study = Study(
        grade=grade,
        grade_timeout=grade_timeout,
        metrics=metrics,
        sort=sort,
        by=by,
        baseline=baseline,
        best=best,
        wrong=wrong,
        seed=seed,
        cut_references=cut_references,
        tokenize=tokenize,
    )
    paths: list[str] = []
    for number, source in enumerate(_each(outputs), 1):
        if isinstance(source, str | os.PathLike):
            paths.append(os.fspath(source))
        elif isinstance(source, Output):
            study.add(Saved(f"output {number}", source.to_dict()))
        elif isinstance(source, Mapping):
            study.add(Saved(f"record {number}", dict(source)))
        else:
            raise DecodeError(f"report takes Outputs, mappings or paths, not {type(source).__name__}")
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise DecodeError("a file is named twice, which would duplicate its records", "name it once")
    study.collection.read(*paths)
    if not study.collection.cells:
        raise DecodeError(f"no records in {', '.join(paths) or 'what was given'}")
    return study.report(judge, device, progress)


def _each(outputs: Any) -> Iterable[Any]:
    if hasattr(outputs, "iterrows"):  # A DataFrame would yield the names of its columns.
        return list(json.loads(outputs.to_json(orient="records", double_precision=15)))
    if isinstance(outputs, str | Mapping) or not isinstance(outputs, Iterable):
        return [outputs]
    return outputs
