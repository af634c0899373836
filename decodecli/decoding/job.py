"""One search on one prompt: what a strategy works with, and what it leaves."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.draws import Draws
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.decoding.stops import StopScan
from decodecli.decoding.trace import Fate, Staged, Trace
from decodecli.errors import StepError
from decodecli.records.output import FinishReason


class Job:
    def __init__(self, rules: Rules, stages: Sequence[Stage], sample: int = 0, trace: Trace | None = None) -> None:
        self.rules = rules
        self.stages = stages
        self.sample = sample
        self.trace = trace
        self.draws = Draws(rules.seed, rules.prompt, sample)
        self.memo: dict[Hashable, Any] = {}  # Whatever a stage would be too slow to work out afresh at each step.
        self.root = Branch(self, scan=StopScan(rules.cursor) if rules.stop_strings else None)
        self.leader = self.root  # The best branch so far, for live views and for what a failed job leaves.
        self.results: list[Branch] = []
        self.error: str | None = None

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
        options = Options.of(branch.prediction.logits)
        if not math.isfinite(options.moments.peak):
            self.fail(branch, "the model gave NaN or infinite logits")
        if self.rules.on_logprobs:
            options = options.with_values(options.logprobs())
        trail = [Staged("raw", options)]
        forced = self.rules.forced_after(branch.length)
        if forced is None:
            trail += self._through_stages(options, branch, (*first, *self.stages))
        else:
            trail.append(Staged("forced", Options.only(forced)))
        if self.trace:
            self.trace.note_trail(branch, trail)
        return trail

    def extend(self, branch: Branch, token: int, options: Options, **terms: float) -> Branch:
        """`branch` plus one token chosen from `options`, scored and checked for an ending."""
        logits = branch.prediction.logits
        raw = Options.of(logits)
        options = options.whole or options
        choice = Choice(
            token=token,
            logprob=raw.logprob(token),
            final_logprob=options.logprob(token),
            rank=raw.rank(token),
            entropy=raw.moments.entropy,
            kept=options.kept,
            forced=self.rules.forced_after(branch.length) is not None,
            alternatives=logits.likeliest(self.rules.alternatives),
            terms={**options.terms, **terms},
        )
        child = Branch(self, branch, branch.length + 1, choice)
        child.scan = self._scan(branch, token)
        child.finish_reason = self._stop(child) or self.rules.limit_at(child.length)
        if self.trace:
            self.trace.note_choice(branch, child)
        return child

    def judge(self, candidate: Branch, fate: Fate) -> None:
        """Strategies that weigh several candidates say here what became of each."""
        if self.trace:
            self.trace.fates[candidate] = fate

    def fail(self, branch: Branch, cause: str) -> NoReturn:
        """End the job. Its record keeps `branch`."""
        self.leader = branch
        dtype = self.rules.contexts[0].origin.runner.dtype
        raise StepError(f"step {branch.length + 1}: {cause} (dtype {dtype})")

    def _through_stages(self, options: Options, branch: Branch, stages: Sequence[Stage]) -> list[Staged]:
        trail = []
        if unknown := self.rules.vocabulary.unknown_ids:
            options = options.remove(unknown)
            trail.append(Staged("vocabulary", options))
        # Extreme settings push values to -inf, as they should.
        with np.errstate(over="ignore", divide="ignore"):
            for stage in stages:
                if not options.kept:
                    break
                options = stage.apply(options, branch)
                trail.append(Staged(stage.name, options))
        return trail

    def _scan(self, branch: Branch, token: int) -> StopScan | None:
        if branch.scan is None:
            return None
        if branch.length < len(self.rules.prefix):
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
