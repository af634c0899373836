"""One search on one prompt: what a strategy works with, and what it leaves."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.draws import Draws
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.sketch import raw_options
from decodecli.decoding.stage import Stage
from decodecli.decoding.stops import StopScan
from decodecli.decoding.trace import Fate, Staged, Trace
from decodecli.errors import StepError
from decodecli.records.output import FinishReason


class Job:
    def __init__(self, rules: Rules, stages: Sequence[Stage], sample: int = 0, trace: Trace | None = None) -> None:
        self.rules = rules
        self.stages = stages
        self.methods = [stage for stage in stages if isinstance(stage, Method)]
        # Whoever starts a strategy's search sets these two. A job that follows given text does neither.
        self.follows_one_path = False
        self.is_drawn = False
        self.reach = 1  # How many steps back its search usually goes on from.
        self.sample = sample
        self.trace = trace
        self.draws = Draws(rules.seed, rules.prompt, sample)
        self.memo: dict[Hashable, Any] = {}  # Whatever a stage would be too slow to work out afresh at each step.
        self.root = Branch(self, scan=StopScan(rules.cursor) if rules.stop_strings else None)
        self.leader = self.root  # The best branch so far, for live views and for what a failed job leaves.
        self.results: list[Branch] = []
        self.error: str | None = None
        shaping = [stage for stage in stages if type(stage).apply is not Stage.apply]
        self._predicting: list[Stage] = [stage for stage in shaping if isinstance(stage, Method) and stage.predicts]
        self._later = [stage for stage in shaping if stage not in self._predicting]
        self._vocabulary = [_InVocabulary()] if rules.vocabulary.unknown_ids else []

    @property
    def task(self) -> Rules:
        """Another name for the rules, which plug-ins may use."""
        return self.rules

    def options(self, branch: Branch, *first: Stage, may_be_empty: bool = False) -> Options:
        """What may follow `branch`, after the stages `first` and then the job's own."""
        name, options = self.trail(branch, *first)[-1]
        if branch.length < len(self.rules.given):
            return options.confined_to(self.rules.given[branch.length])
        if not options.kept and not may_be_empty:
            cure = "loosen that setting"
            if 0 < branch.length == len(self.rules.prefix):
                cure += ", or change the prefix"
            self.fail(branch, f"no token is left after {name}; {cure}")
        return options

    def trail(self, branch: Branch, *first: Stage) -> list[Staged]:
        """The model's prediction, and what each stage made of it."""
        options = raw_options(branch.prediction.logits)
        if not math.isfinite(options.moments.peak):
            self.fail(branch, "the model gave NaN or infinite logits")
        if self.rules.on_logprobs:
            options = options.normalised()
        trail = [Staged("raw", options)]
        forced = self._forced_after(branch)
        if forced is None:
            trail += self._staged(options, branch, (*self._vocabulary, *first, *self._later))
        else:
            trail.append(Staged("forced", Options.only(forced)))
        if self.trace:
            self.trace.note_trail(branch, trail)
        return trail

    def extend(self, branch: Branch, token: int, options: Options, **terms: float) -> Branch:
        """`branch` plus one token chosen from `options`, scored and checked for an ending.

        On a single path, a stage may take that token back, and more. An ancestor is returned then.
        """
        logits = branch.prediction.logits
        raw = raw_options(logits)
        options = options.whole or options
        alternatives = logits.likeliest(self.rules.alternatives)
        leaders = [leader for leader, _ in alternatives]
        choice = Choice(
            token=token,
            logprob=raw.logprob(token),
            final_logprob=options.logprob(token),
            rank=1 + leaders.index(token) if token in leaders else raw.rank(token),
            entropy=raw.moments.entropy,
            kept=options.kept,
            forced=self._forced_after(branch) is not None,
            alternatives=alternatives,
            terms={name: term(token) if callable(term) else term for name, term in options.terms.items()} | terms,
        )
        child = Branch(self, branch, branch.length + 1, choice)
        child.scan = self._scan(branch, token)
        child.finish_reason = self._stop(child) or self.rules.limit_at(child.length)
        if self.trace:
            self.trace.note_choice(branch, child)
        for method in self.methods:
            if (resumed := method.after(child)) is not child:
                return resumed
        return child

    def settled(self, branch: Branch) -> Branch:
        """As much of an unfinished output as no stage can take back."""
        return min((method.settled(branch) for method in self.methods), key=lambda one: one.length, default=branch)

    def judge(self, candidate: Branch, fate: Fate) -> None:
        """Strategies that weigh several candidates say here what became of each."""
        if self.trace:
            self.trace.fates[candidate] = fate

    def fail(self, branch: Branch, cause: str) -> NoReturn:
        """End the job. Its record keeps `branch`."""
        self.leader = branch
        dtype = self.rules.contexts[0].origin.runner.dtype
        raise StepError(f"step {branch.length + 1}: {cause} (dtype {dtype})")

    def _forced_after(self, branch: Branch) -> int | None:
        forced = self.rules.forced_after(branch.length)
        if forced is not None or branch.length < len(self.rules.given):
            return forced
        return next((token for method in self.methods if (token := method.forces(branch)) is not None), None)

    def _staged(self, options: Options, branch: Branch, stages: Sequence[Stage]) -> list[Staged]:
        """Guidance keeps only plausible tokens. If a later stage wants none of those, that stage goes before it."""
        place = 0
        while True:
            trail = self._through_stages(options, branch, (*stages[:place], *self._predicting, *stages[place:]))
            emptied_at = len(trail) - len(self._predicting)
            if not self._predicting or trail[-1].options.kept or emptied_at <= place:
                return trail
            place = emptied_at

    def _through_stages(self, options: Options, branch: Branch, stages: Sequence[Stage]) -> list[Staged]:
        trail = []
        # Extreme settings push values to -inf, as they should.
        with np.errstate(over="ignore", divide="ignore"):
            for stage in stages:
                options = stage.apply(options, branch)
                trail.append(Staged(stage.name, options))
                if options.is_empty:
                    break
        return trail

    def _scan(self, branch: Branch, token: int) -> StopScan | None:
        if branch.scan is None:
            return None
        if branch.length < len(self.rules.prefix) or ("prefix", branch.length, token) in self.rules.healed:
            return branch.scan.skip(token)
        return branch.scan.advance(token, self.rules.stop_strings, armed=self.rules.may_stop_at(branch.length + 1))

    def _stop(self, branch: Branch) -> FinishReason | None:
        rules = self.rules
        token = branch.choice.token
        unforced = branch.length - len(rules.prefix)
        if unforced <= 0:
            return None
        if branch.scan and branch.scan.overshoot:
            return "stop"
        if token in rules.vocabulary.eos_ids and branch.length >= len(rules.given):
            return "eos"
        if branch.scan and branch.scan.matched:
            return "stop"  # It matched special tokens alone, so there is no text to cut.
        if rules.may_stop_at(branch.length):
            for ids in rules.stop_sequences:
                if ids[-1] == token and branch.tokens(min(len(ids), unforced)) == ids:
                    return "stop"
        return None


class _InVocabulary(Stage):
    key = "vocabulary"

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.remove(branch.job.rules.vocabulary.unknown_ids)
