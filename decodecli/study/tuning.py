"""A race on the records of a study, and what to say of its result."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from decodecli.errors import DecodeError, RunError
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import listed
from decodecli.study import intervals
from decodecli.study.collection import Collection
from decodecli.study.counts import Counts
from decodecli.study.intervals import Difference
from decodecli.study.measure import checked, measure
from decodecli.study.metrics.catalog import Catalog, check_direction, in_order, metric_name, title
from decodecli.study.metrics.metric import Metric
from decodecli.study.names import baseline_among, short_names
from decodecli.study.race import HOLDOUT, Heat, Race, split
from decodecli.study.report import Report, Verdict
from decodecli.study.study import Study
from decodecli.study.verdict import amount, as_gain, margin, noise_clause

log = logging.getLogger("decodecli")


class Tuning:
    """The race is on the metric that the study sorts by. Its caller runs the heats, and adds their records to it."""

    def __init__(self, study: Study, cells: Sequence[str], seed: int, holdout: float = HOLDOUT) -> None:
        if study.choices.sort is None:
            raise DecodeError("tune needs something to aim for", "pass --grade RULE, or --metric NAME such as chrf")
        check_direction("--metric", study.choices.sort)
        if len(cells) < 2:
            raise DecodeError(
                "tune needs several cells to choose between", "add --grid KEY=VALUES, or repeat --profile"
            )
        if not 0 < holdout < 1:
            raise DecodeError(f"--holdout should be a share above 0 and below 1, got {holdout}")
        self.study = study
        self.cells = cells
        self.baseline = baseline_among(cells, study.choices.baseline or cells[0])
        self.names = short_names(cells)
        self.race: Race  # from `enter`
        self.metric: Metric  # from the first round
        self._metric_name = metric_name(study.choices.sort)
        self._seed = seed
        self._holdout = holdout
        self._failure: DecodeError | None = RunError("the race did not end")

    def enter(self, prompts: Iterable[Prompt]) -> None:
        """Splits those that can be scored."""
        usable = [prompt for prompt in prompts if not prompt.error]
        self.study.check_prompts(usable)
        if self.study.needs_references:
            unscored = [prompt.id for prompt in usable if prompt.reference is None]
            usable = [prompt for prompt in usable if prompt.reference is not None]
            if unscored:
                log.warning("prompts without a reference are left out: %s", listed(unscored))
        prompt_ids = [prompt.id for prompt in usable]
        self.race = Race(self.cells, self.baseline, split(prompt_ids, self._seed, self._holdout), self._score)

    def heats(self) -> Iterator[Heat]:
        """A grader that fails only ends them, so that the caller can close its files. `report` then says why."""
        try:
            yield from self.race.heats()
        except DecodeError as error:
            self._failure = error
        else:
            self._failure = None

    def report(self) -> Report:
        """Of the winner and the baseline on the prompts set aside; or of the race, if all cells tied in it."""
        if self._failure:
            raise self._failure
        race = self.race
        if race.winner is None:
            collection = self._narrowed(self.cells, race.prompts.racing)
        else:
            collection = self._narrowed([self.baseline, race.winner], race.prompts.set_aside)
        # The sentence gives the difference, so a baseline is needed only to list the disagreements.
        lists_disagreements = self.study.choices.wrong and race.gain is not None
        choices = replace(self.study.choices, baseline=self.baseline if lists_disagreements else None)
        report = measure(collection, checked(collection, choices))
        if race.winner is None:
            return report
        verdict = Verdict(self._sentence(race.winner, report), report.verdict.best)
        return replace(report, verdict=verdict, winner=race.winner)

    def shown(self, value: float) -> str:
        """One of the race's values, which are signed so that more is better."""
        if value == -math.inf:
            return "none"
        return amount(self.metric, -value if self.metric.better == "lower" else value)

    def _narrowed(self, cells: Sequence[str], prompts: Sequence[str]) -> Collection:
        self.study.collection.grade()
        return self.study.collection.narrowed(cells, prompts)

    def _score(self, cells: list[str], prompts: list[str]) -> "_Scores":
        collection = self._narrowed(cells, prompts)
        catalog = Catalog(collection, tokenize=self.study.choices.tokenize, wanted=[self._metric_name])
        offered = {name: in_order(catalog.metrics_of(cell)) for name, cell in collection.cells.items()}
        counts = {
            name: Counts(collection.cells[name].by_prompt(), [own[self._metric_name]])
            for name, own in offered.items()
            if self._metric_name in own
        }
        if counts:
            self.metric = next(iter(counts.values())).metrics[self._metric_name]
        elif not self.race.rounds:
            others = dict.fromkeys(name for own in offered.values() for name, metric in own.items() if metric.better)
            raise DecodeError(
                f"no cell has a value of {self._metric_name}", f"choose --metric from {', '.join(others)}"
            )
        return _Scores(self.metric, counts)

    def _sentence(self, winner: str, report: Report) -> str:
        name = self.metric.name
        values = {
            row.name: amount(self.metric, row.metrics[name].value) for row in report.profiles if name in row.metrics
        }
        on = f"on the {len(self.race.prompts.set_aside):,} prompts set aside"
        baseline = f"the baseline {self.names[self.baseline]}"
        if winner == self.baseline:
            return f"No cell beat {baseline}, whose {title(name)} {on} is {values.get(winner, 'unknown')}."
        won = f"{self.names[winner]} won the race"
        gain = self.race.gain
        if gain is None:
            return f"{won}, but {on} it cannot be compared with {baseline}: one of them has no {title(name)}."

        result = f"{on} its {title(name)} is {values[winner]} against {values[self.baseline]} for {baseline}"
        if gain.low > 0:
            return f"{won}, and its gain is real: {result}, better by {margin(self.metric, gain)}."
        if gain.value <= 0:
            return f"{won}, but shows no gain: {result}."
        return f"{won}, but {result}, and that gain of {margin(self.metric, gain)} {noise_clause(gain)}."


class _Scores:
    def __init__(self, metric: Metric, counts: dict[str, Counts]) -> None:
        """`counts` lacks the cells that do not have the metric."""
        self._metric = metric
        self._counts = counts

    def value(self, cell: str) -> float:
        value = self._counts[cell].value(self._metric.name) if cell in self._counts else math.nan
        if math.isnan(value):
            return -math.inf
        return -value if self._metric.better == "lower" else value

    def lead(self, cell: str, other: str, level: float) -> Difference | None:
        if cell not in self._counts or other not in self._counts:
            return None
        ours = self._counts[cell]
        if not self._metric.is_proportion:
            level = intervals.widened(level, len(ours.prompt_ids))
        difference = ours.differences(self._counts[other], level=level).get(self._metric.name)
        return as_gain(self._metric, difference) if difference else None
