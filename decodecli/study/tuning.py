"""`decode tune`: a race on the records of a study, and the verdict on its winner."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from decodecli.errors import DecodeError, RunError, log, suggest
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import listed
from decodecli.study.collection import Collection
from decodecli.study.intervals import Difference
from decodecli.study.measure import cell_stats, measure, resolve_settings
from decodecli.study.metrics.catalog import built_in_name, check_direction, metric_name, noun_and_unit, title
from decodecli.study.metrics.metric import Metric
from decodecli.study.names import find_baseline, shown_names
from decodecli.study.race import HOLDOUT, Race, Trial, split
from decodecli.study.report import Report, Verdict
from decodecli.study.stats import CellStats
from decodecli.study.study import Study
from decodecli.study.verdict import (
    as_gain,
    contrast_sentences,
    describe_gain,
    noise_clause,
    same_answer_sentence,
    sentences,
    with_unit,
)


class Tuning:
    """A race on the study's `sort` metric. The caller runs each trial, and adds its records to the study."""

    def __init__(self, study: Study, cells: Sequence[str], seed: int, holdout: float = HOLDOUT) -> None:
        if study.settings.sort is None and study.is_graded:
            study.settings = replace(study.settings, sort="accuracy")
        if study.settings.sort is None:
            raise DecodeError("tune needs something to aim for", "pass --grade RULE", "--metric NAME such as chrf")
        study.check_metric("--metric", study.settings.sort)
        study.check_names(cells)
        scores = study.collection.grader.possible_scores() if study.collection.grader else []
        if scores is not None or built_in_name(study.settings.sort):  # Otherwise it may be a score that a grader names.
            check_direction("--metric", study.settings.sort, scores or ())
        if len(cells) < 2:
            raise DecodeError("tune needs several cells to compare", "add --grid KEY=VALUES", "repeat --profile")
        if not 0 < holdout < 1:
            raise DecodeError(f"--holdout should be a share above 0 and below 1, got {holdout}")
        self.study = study
        self.cells = cells
        self.baseline = find_baseline(study.settings.baseline or cells[0], cells)
        self.names = shown_names(cells)
        self.race: Race  # `split_prompts` sets this.
        self.metric: Metric  # The first round sets this.
        self._typed_metric = study.settings.sort
        self._seed = seed
        self._holdout = holdout
        self._failure: DecodeError | None = RunError("the race did not end")

    def split_prompts(self, prompts: Iterable[Prompt]) -> None:
        """Divide the prompts that can be scored between the race and the held-out set."""
        usable = [prompt for prompt in prompts if not prompt.error]
        self.study.check_prompts(usable)
        if self.study.needs_references:
            unscored = [prompt.id for prompt in usable if self.study.reference_of(prompt) is None]
            usable = [prompt for prompt in usable if self.study.reference_of(prompt) is not None]
            if unscored:
                log.warning("prompts without a reference are left out: %s", listed(unscored))
        prompt_ids = [prompt.id for prompt in usable]
        self.race = Race(self.cells, self.baseline, split(prompt_ids, self._seed, self._holdout), self._score)

    def trials(self) -> Iterator[Trial]:
        """A grader's error only ends the trials, so that the caller can close its files. `report` then raises it."""
        try:
            yield from self.race.trials()
        except DecodeError as error:
            self._failure = error
        else:
            self._failure = None

    def report(self) -> Report:
        """Report on the winner and the baseline on the held-out prompts, or on the race if all cells tied."""
        if self._failure:
            raise self._failure
        race = self.race
        if race.winner is None:
            collection = self._subset(self.cells, race.prompts.racing)
        else:
            collection = self._subset([self.baseline, race.winner], race.prompts.held_out)
        # The sentence gives the gain, so a baseline is needed only to list the disagreements.
        lists_disagreements = self.study.settings.wrong and race.gain is not None
        settings = replace(self.study.settings, baseline=self.baseline if lists_disagreements else None)
        report = measure(collection, resolve_settings(collection, settings))
        if race.winner is None:
            return report
        for row in report.profiles:
            # The gain is the one comparison that tune makes. Testing other metrics too would add false claims.
            if row.differences and race.gain:
                row.differences = {self.metric.name: as_gain(self.metric, race.gain)}
        winner, baseline = collection.cells[race.winner], collection.cells[self.baseline]
        contrast = contrast_sentences(winner, {"the baseline": baseline})
        said = sentences(self._sentence(race.winner, report), same_answer_sentence([winner]), contrast)
        verdict = Verdict(said, report.verdict.best)
        return replace(report, verdict=verdict, winner=race.winner)

    def format_score(self, value: float) -> str:
        """Format one of the race's scores, undoing the sign that made higher better."""
        if value == -math.inf:
            return "none"
        return with_unit(self.metric, -value if self.metric.better == "lower" else value)

    def _subset(self, cells: Sequence[str], prompts: Sequence[str]) -> Collection:
        """Some cells on some prompts, graded. The held-out prompts are calibrated with the prior of the race's."""
        whole = self.study.collection
        whole.grade()
        subset = whole.subset(cells, prompts)
        in_race = None
        if self.study.settings.calibrate and prompts == self.race.prompts.held_out:
            in_race = {name: whole.cells[name].without(prompts) for name in cells}
        self.study.grade(subset, in_race)
        return subset

    def _score(self, cells: list[str], prompts: list[str]) -> "_Scores":
        collection = self._subset(cells, prompts)
        name = metric_name(self._typed_metric, collection.recorded)
        stats, available = cell_stats(collection, self.study.settings, [name])
        stats = {cell: own for cell, own in stats.items() if own.metrics}
        if stats:
            check_direction("--metric", self._typed_metric, collection.recorded)
            self.metric = next(iter(stats.values())).metrics[name]
        elif not self.race.rounds:
            fix = suggest(name, [*(available.keys() & collection.method_fields), *map(title, collection.score_names)])
            raise DecodeError(f"no cell has a value of {name}", fix or f"choose --metric from {', '.join(available)}")
        return _Scores(self.metric, stats, is_final=prompts == self.race.prompts.held_out)

    def _sentence(self, winner: str, report: Report) -> str:
        name = self.metric.name
        what = noun_and_unit(name)[0]
        values = {
            row.name: with_unit(self.metric, row.metrics[name].value) for row in report.profiles if name in row.metrics
        }
        on = f"on the {len(self.race.prompts.held_out):,} held-out prompts"
        baseline = f"the baseline {self.names[self.baseline]}"
        if winner == self.baseline:
            return f"No cell beat {baseline}, whose {what} {on} is {values.get(winner, 'unknown')}."
        won = f"{self.names[winner]} won the race"
        gain = self.race.gain
        if gain is None:
            return f"{won}, but {on} it cannot be compared with {baseline}: one of them has no {what}."

        result = f"{on} its {what} is {values[winner]} against {values[self.baseline]} for {baseline}"
        if gain.low > 0:
            return f"{won}, and its gain is real: {result}, better by {describe_gain(self.metric, gain)}."
        if gain.value <= 0:
            return f"{won}, but shows no gain: {result}."
        return f"{won}, but {result}, and that gain of {describe_gain(self.metric, gain)} {noise_clause(gain)}."


class _Scores:
    def __init__(self, metric: Metric, stats: dict[str, CellStats], *, is_final: bool) -> None:
        """`stats` omits the cells that do not have the metric. `is_final` means that the prompts were held out."""
        self._metric = metric
        self._stats = stats
        self._is_final = is_final

    def value(self, cell: str) -> float:
        value = self._stats[cell].value(self._metric.name) if cell in self._stats else math.nan
        if math.isnan(value):
            return -math.inf
        return -value if self._metric.better == "lower" else value

    def lead(self, cell: str, other: str, level: float) -> Difference | None:
        if cell not in self._stats or other not in self._stats:
            return None
        compare = CellStats.difference if self._is_final else CellStats.screening_difference
        difference = compare(self._stats[cell], self._stats[other], self._metric.name, level)
        return as_gain(self._metric, difference) if difference else None
