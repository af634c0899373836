"""The check `answers`: each model answers with its own template, tokenizer and arithmetic, and is graded."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from decodecli.diffing.check import Check
from decodecli.diffing.divergence import REFERENCE
from decodecli.errors import DecodeError
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.study.grading import GradeRule
from decodecli.study.report import Report, Row
from decodecli.study.study import Study
from decodecli.workbench.workbench import Workbench


class Answers:
    """All the candidates are in one report, whose intervals are corrected for their number."""

    def __init__(
        self, prompts: Sequence[Prompt], profile: Profile, grade: GradeRule, timeout: float, seed: int
    ) -> None:
        self._study = Study(
            grade=grade, grade_timeout=timeout, baseline=REFERENCE, wrong=True, metrics="accuracy", seed=seed
        )
        self._study.check_prompts(prompts)
        self._prompts = prompts
        self._settings = profile.changed | {"seed": seed}
        self._failures: dict[str, str] = {}

    def add(self, name: str, bench: Workbench) -> None:
        try:
            outputs = list(bench.generate(self._prompts, self._settings, alternatives=0))
            if failure := next((output.failure for output in outputs if output.failure), None):
                # A prompt that never ran must not count as a wrong answer.
                raise failure.at(f"prompt {next(output.id for output in outputs if output.failure)}")
        except DecodeError as error:
            if name == REFERENCE:
                raise
            self._failures[name] = ": ".join([*error.where, error.cause])
            return
        for output in outputs:
            self._study.add(Saved(f"{name}, prompt {output.id}", replace(output, profile=name).to_dict()))

    def checks(self) -> dict[str, Check]:
        """The check of each candidate, by its name."""
        report = self._study.report()
        found = {name: Check("skipped", f"the candidate cannot answer: {why}") for name, why in self._failures.items()}
        return found | {row.name: _check(report, row) for row in report.profiles if "accuracy" in row.differences}


def _check(report: Report, row: Row) -> Check:
    ours = next(one for one in report.profiles if one.name == REFERENCE).metrics["accuracy"]
    theirs = row.metrics["accuracy"]
    difference = row.differences["accuracy"]
    flipped = row.wrong or []
    lost = [miss for miss in flipped if miss.score < (miss.baseline_score or 0)]
    figures = {
        "reference_accuracy": ours.value,
        **{f"accuracy{end}": value for end, value in zip(("", "_low", "_high"), asdict(theirs).values(), strict=True)},
        "difference": difference.value,
        "difference_low": difference.low,
        "difference_high": difference.high,
        "within_noise": difference.within_noise,
        "prompts": row.prompts,
        "flipped": list(map(asdict, flipped)),
    }
    if not flipped:
        return Check(
            "same", f"both score {ours.value:.1f}%, and none of {row.prompts:,} prompts flipped", figures=figures
        )
    interval = f", 95% interval {difference.low:+.1f} to {difference.high:+.1f}" if difference.has_interval else ""
    detail = (
        f"accuracy goes from {ours.value:.1f}% to {theirs.value:.1f}% ({difference.value:+.1f} points{interval})"
        f"{', which is within noise' if difference.within_noise else ''}; "
        f"of {row.prompts:,} prompts, {len(lost):,} turned wrong and {len(flipped) - len(lost):,} right"
    )
    miss = min(lost or flipped, key=lambda one: len(str(one.prompt)))
    example = {"id": miss.id, "input": miss.prompt, "expected": miss.reference}
    example |= {"reference": miss.baseline_passage, "candidate": miss.passage}
    fix = "grade more prompts to tell" if difference.within_noise else "put right the causes above, and compare again"
    return Check("differs", detail, example, fix, figures)
