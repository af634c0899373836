"""`decodecli.report`, and `Study`, which builds the same report from records that arrive one at a time."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError, InputError, Option, RunError
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import is_remote, is_url, needs_local_model
from decodecli.records.output import Output
from decodecli.records.saved import Saved
from decodecli.study import labelling, tasks
from decodecli.study.caveats import refuse_given_texts
from decodecli.study.cells import Cell, Sample
from decodecli.study.collection import FILE, REFERENCES, Collection
from decodecli.study.field_map import Assignments, FieldMap
from decodecli.study.fields import with_object_reference
from decodecli.study.graders import Graders
from decodecli.study.grading import GRADE_TIMEOUT, GradeRule, check_timeout
from decodecli.study.labels import LABEL_RULES
from decodecli.study.measure import measure, resolve_settings
from decodecli.study.metrics.catalog import check_metric, is_graded, metric_name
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
        grade: GradeRule | Sequence[GradeRule] | None = None,
        grade_timeout: float = GRADE_TIMEOUT,
        metrics: str | Sequence[str] | None = None,
        by: str | None = None,
        **settings: Any,
    ) -> None:
        listing = metrics if isinstance(metrics, str) else ",".join(metrics or ())
        self.settings = ReportSettings(metrics=tuple(filter(None, map(str.strip, listing.split(",")))), **settings)
        check_timeout(grade_timeout)
        rules: list[Any] = list(grade) if isinstance(grade, list | tuple) else [] if grade is None else [grade]
        graders = Graders(rules, grade_timeout) if rules else None
        if graders and graders.tasks and by is None:
            cause = f"--grade {graders.tasks[0]}=... gives a rule for one value of the field that --by names"
            raise DecodeError(cause, Option("add {}", "by", FILE), "write a rule's argument after a colon")
        if self.settings.calibrate and graders and [one.name in LABEL_RULES for one in graders.every] != [True]:
            cause = "--calibrate changes which choice is output, so the outputs are graded by label"
            raise DecodeError(cause, Option("use {}", "grade", "exact"))
        self.collection = Collection(graders, by)
        self._expects_choices = False

    def expect(self, profiles: Iterable[Profile]) -> None:
        """Tell the checks before decoding which profiles will run, since `classify` is graded without a rule."""
        self._expects_choices = any(profile.strategy.key == "classify" for profile in profiles)

    @property
    def is_graded(self) -> bool:
        return self.collection.grader is not None or self._expects_choices

    def check_names(self, cells: Sequence[str]) -> None:
        """Refuse a misspelt metric or baseline before any decoding."""
        self.collection.planned = list(cells)
        self._check_wrong()
        self._check_metrics()
        if self.settings.baseline not in (None, REFERENCES):
            find_baseline(str(self.settings.baseline), cells)

    def check_prompts(self, prompts: Iterable[Prompt]) -> None:
        """Refuse prompts that lack the references that the report needs, before any decoding."""
        if not self.needs_references:
            return
        references = (reference for reference in map(self.reference_of, prompts) if reference is not None)
        if (first := next(references, None)) is None:
            fixes = "name one with --field reference=NAME", "give them with --references FILE", "grade by command:CMD"
            raise InputError("no prompt has a reference to compare its outputs with", *fixes)
        if self._grades_json and (self._named_metrics or self.settings.axes):
            self._check_metrics([first, *references])

    def check_metric(self, flag: str, typed: str, references: Sequence[object] | None = None) -> None:
        """Refuse a metric that the records cannot have. The prompts' `references` tell which fields JSON has."""
        graders = self.collection.grader
        check_metric(flag, typed, graded=self.is_graded, scores=graders.possible_scores(references) if graders else [])

    def reference_of(self, prompt: Prompt) -> Any:
        """A prompt's reference, which only the rule `json` takes as an object."""
        fields = {"reference": prompt.reference, "fields": prompt.fields}
        return (with_object_reference(fields) if self._grades_json else fields)["reference"]

    def _check_metrics(self, references: Sequence[object] | None = None) -> None:
        for flag, typed in (*self.settings.named_metrics(self.collection.planned), *self.settings.axes):
            self.check_metric(flag, typed, references)

    def _check_wrong(self) -> None:
        if self.settings.wrong and not self.is_graded:
            raise DecodeError("--wrong lists outputs that were graded wrong", Option("it needs {}", "grade", "RULE"))

    @property
    def _grades_json(self) -> bool:
        return self.collection.grader is not None and any(one.name == "json" for one in self.collection.grader.every)

    @property
    def needs_references(self) -> bool:
        if graders := self.collection.grader:
            for_grades = any(grader.needs_reference for grader in graders.every)
        else:
            for_grades = self.settings.wrong or any(map(is_graded, self._named_metrics))
        return for_grades or any(name in OVERLAP_METRICS for name in self._named_metrics)

    @property
    def needs_judge(self) -> bool:
        return "coherence" in self._named_metrics

    @property
    def _named_metrics(self) -> list[str]:
        return [metric_name(typed) for _, typed in (*self.settings.named_metrics(()), *self.settings.axes)]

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
        for grader in collection.grader.every if collection.grader else ():
            if not grader.name.startswith("field:"):  # That rule does not read the text.
                refuse_given_texts(collection, f"--grade {grader.name}")
        if collection.by == FILE and not collection.grader and (evident := tasks.evident_graders(collection)):
            collection.grade_by(evident)
        self.grade(collection)
        if collection.grader:
            collection.grader.check_all_used()
        self._check_wrong()
        if collection.by == FILE:
            tasks.join_profiles(collection)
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
    field: Assignments = (),
    grade: GradeRule | Sequence[GradeRule] | None = None,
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
    of a record, or of a text and its reference, that returns true, false, a number from 0 to 1, or a mapping of such
    scores. It may also be a list of these. `field` maps a record's fields to those of another tool's log, as in
    `{"text": "response"}`. `progress` is called with the number of outputs that the judge has scored, and the total.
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
    field_map = FieldMap(field)
    for record in field_map.apply(_records(outputs, paths), study.collection.rules_for(None)):
        study.add(record)
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("a file is named twice, which would duplicate its records", "name it once")
    study.collection.read(*paths, field_map=field_map)
    field_map.check_all_found()
    if not study.collection.cells:
        raise InputError(f"no records in {', '.join(paths) or 'what was given'}")
    return study.report(judge, device, progress)


def _records(outputs: Any, paths: list[str]) -> Iterator[Saved]:
    """The records that are given as objects. Any paths among them are appended to `paths`."""
    for number, source in enumerate(_sources(outputs), 1):
        if isinstance(source, str | os.PathLike):
            paths.append(os.fspath(source))
        elif isinstance(source, Output):
            yield Saved(f"output {number}", source.to_dict())
        elif isinstance(source, Mapping):
            yield Saved(f"record {number}", dict(source))
        else:
            raise InputError(f"report takes Outputs, mappings or paths, not {type(source).__name__}")


def _sources(outputs: Any) -> Iterable[Any]:
    if hasattr(outputs, "iterrows"):  # Iterating over a DataFrame would yield its column names.
        return list(json.loads(outputs.to_json(orient="records", double_precision=15)))
    if isinstance(outputs, str | Mapping) or not isinstance(outputs, Iterable):
        return [outputs]
    return outputs
