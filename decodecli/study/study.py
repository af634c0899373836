"""`decodecli.report`, and `Study`, which builds the same report from records that arrive one at a time."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError, InputError, Option, RunError
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import is_remote, is_url, needs_local_model
from decodecli.records.output import Output
from decodecli.records.saved import Saved
from decodecli.study import labelling
from decodecli.study.caveats import refuse_given_texts
from decodecli.study.collection import REFERENCES, Cell, Collection, Sample
from decodecli.study.grading import GRADE_TIMEOUT, GradeRule, grader_for
from decodecli.study.labels import LABEL_RULES
from decodecli.study.measure import measure, resolve_settings
from decodecli.study.metrics.catalog import check_metric, metric_name
from decodecli.study.metrics.overlap import OVERLAP_METRICS
from decodecli.study.names import find_baseline
from decodecli.study.report import Report, ReportSettings
from decodecli.workbench.workbench import Workbench

Source = Output | Mapping[str, Any] | str | os.PathLike[str]
Progress = Callable[[int, int], None]  # The arguments are the number done and the total.


class Study:
    """The keywords are those of `report`. A bad value is refused before any record is made or read."""

    def __init__(
        self,
        *,
        grade: GradeRule | None = None,
        grade_timeout: float = GRADE_TIMEOUT,
        metrics: str | Sequence[str] | None = None,
        by: str | None = None,
        **settings: Any,
    ) -> None:
        listing = metrics if isinstance(metrics, str) else ",".join(metrics or ())
        self.settings = ReportSettings(metrics=tuple(filter(None, map(str.strip, listing.split(",")))), **settings)
        if self.settings.wrong and grade is None:
            raise DecodeError("--wrong lists outputs that were graded wrong", Option("it needs {}", "grade", "RULE"))
        if self.settings.calibrate and grade not in (None, *LABEL_RULES):
            cause = "--calibrate changes which choice is output, so the outputs are graded by label"
            raise DecodeError(cause, Option("use {}", "grade", "exact"))
        self.collection = Collection(grader_for(grade, grade_timeout), by)

    def check_names(self, cells: Sequence[str]) -> None:
        """Refuse a misspelt metric or baseline before any decoding."""
        for flag, typed in (*self.settings.named_metrics(cells), *self.settings.axes):
            check_metric(flag, typed, graded=bool(self.collection.grader))
        if self.settings.baseline not in (None, REFERENCES):
            find_baseline(str(self.settings.baseline), cells)

    def check_prompts(self, prompts: Iterable[Prompt]) -> None:
        """Refuse prompts that lack the references that the report needs, before any decoding."""
        if self.needs_references and all(prompt.reference is None for prompt in prompts):
            fixes = "name one with --field reference=NAME", "grade by command:CMD"
            raise InputError("no prompt has a reference to compare its outputs with", *fixes)

    @property
    def needs_references(self) -> bool:
        grader = self.collection.grader
        return bool(grader and grader.needs_reference) or any(name in OVERLAP_METRICS for name in self._named_metrics)

    @property
    def _named_metrics(self) -> list[str]:
        return [metric_name(typed) for _, typed in self.settings.named_metrics(())]

    def grade(self, collection: Collection, prior_from: Mapping[str, Cell] | None = None) -> None:
        """Grade the study's collection or a subset of it, after any calibration.

        `prior_from` has the same cells, on the prompts whose prior is removed. By default those are the same prompts.
        """
        wants_labels = "macro_f1" in self._named_metrics
        collection.grade()
        if self.settings.calibrate:
            labelling.check_can_calibrate(self.collection)
            labelling.calibrate(collection.cells, prior_from or collection.cells)
        labelling.grade(collection, wants_labels=wants_labels)

    def add(self, record: Saved) -> None:
        self.collection.add(record)

    def report(
        self, judge: str | Workbench | None = None, device: str = "auto", progress: Progress | None = None
    ) -> Report:
        if is_url(judge) or (isinstance(judge, Workbench) and is_remote(judge.runtime)):
            raise needs_local_model("a judge")
        collection = self.collection
        if collection.grader and not collection.grader.name.startswith("field:"):  # That rule does not read the text.
            refuse_given_texts(collection, f"--grade {collection.grader.name}")
        self.grade(collection)
        if self.settings.cut_references:
            collection.cut_references()
        collection.add_reference_cell()
        settings = resolve_settings(collection, self.settings)
        if judge is not None:
            bench = judge if isinstance(judge, Workbench) else Workbench(judge, device=device)
            _score_coherence(collection, bench, progress)
        return measure(collection, settings)


def _score_coherence(collection: Collection, judge: Workbench, progress: Progress | None) -> None:
    """Set each sample's `coherence` to its answer's mean log-probability under the judge, given its prompt."""
    pending: list[Sample] = []
    for cell in collection.cells.values():
        for prompt_id, own in cell.samples.items():
            samples = [sample for sample in own.values() if sample.answer.strip() and not sample.failed]
            if samples and prompt_id in collection.token_id_prompts:
                cause = f"prompt {prompt_id} was given as ids, which the judge cannot read"
                raise InputError(cause, "give prompts as text")
            pending += samples

    def as_input(sample: Sample) -> dict[str, Any]:
        prompt = sample.prompt or ""
        return {"prompt" if isinstance(prompt, str) else "messages": prompt, "reference": sample.answer}

    done = 0
    # A plain completion is judged as a completion, even by a model that has a chat template.
    for is_completion, chat in ((True, False), (False, "auto")):
        samples = [sample for sample in pending if sample.is_completion == is_completion]
        outputs = judge.score(map(as_input, samples), alternatives=0, truncate="left", chat=chat)
        for sample, scored in zip(samples, outputs, strict=True):
            if scored.failure:
                cause = scored.failure.describe(with_place=False)
                raise RunError(f"the judge cannot score {sample.answer!r:.40}: {cause}")
            sample.coherence = scored.logprob / len(scored.tokens)
            done += 1
            if progress:
                progress(done, len(pending))


def report(
    outputs: Source | Iterable[Source],
    *,
    grade: GradeRule | None = None,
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
    calibrate: bool = False,
    x: str | None = None,
    y: str | None = None,
    judge: str | Workbench | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Report:
    """Measure outputs, with intervals and a verdict. The options are those of `decode report`.

    `outputs` are `Output`s, mappings that have `text`, or paths of saved records. `grade` is a rule, or a function
    of a record, or of a text and its reference, that returns true, false or a number from 0 to 1. `progress` is
    called with the number of outputs that the judge has scored, and the total.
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
        calibrate=calibrate,
        x=x,
        y=y,
    )
    paths: list[str] = []
    for number, source in enumerate(_sources(outputs), 1):
        if isinstance(source, str | os.PathLike):
            paths.append(os.fspath(source))
        elif isinstance(source, Output):
            study.add(Saved(f"output {number}", source.to_dict()))
        elif isinstance(source, Mapping):
            study.add(Saved(f"record {number}", dict(source)))
        else:
            raise InputError(f"report takes Outputs, mappings or paths, not {type(source).__name__}")
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("a file is named twice, which would duplicate its records", "name it once")
    study.collection.read(*paths)
    if not study.collection.cells:
        raise InputError(f"no records in {', '.join(paths) or 'what was given'}")
    return study.report(judge, device, progress)


def _sources(outputs: Any) -> Iterable[Any]:
    if hasattr(outputs, "iterrows"):  # Iterating over a DataFrame would yield its column names.
        return list(json.loads(outputs.to_json(orient="records", double_precision=15)))
    if isinstance(outputs, str | Mapping) or not isinstance(outputs, Iterable):
        return [outputs]
    return outputs
