"""One search on one prompt, and the rules that every strategy shares: forced tokens, stages and stops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from decodecli.decoding.algorithm import Stage, Strategy
from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.draws import Draws
from decodecli.decoding.options import Options
from decodecli.decoding.stops import StopScan
from decodecli.decoding.text import Cursor
from decodecli.decoding.trace import Fate, Staged, Trace
from decodecli.errors import StepError
from decodecli.models.vocabulary import Vocabulary
from decodecli.records.output import FinishReason


@dataclass(frozen=True)
class Task:
    """A profile applied to a prompt, all in token ids."""

    strategy: Strategy
    stages: Sequence[Stage]
    vocabulary: Vocabulary
    start: tuple[int, ...]  # what the decoder reads first: the prompt, or an encoder-decoder's start token
    source: tuple[int, ...]  # what the encoder reads, if there is one
    cursor: Cursor  # where the output's text begins
    max_new_tokens: int
    room: float = math.inf  # new tokens that the model's window can hold
    min_new_tokens: int = 0
    prefix: tuple[int, ...] = ()
    given: tuple[int, ...] = ()  # how the output starts when it is a branch or scored text, the prefix included
    imposed: frozenset[int] = frozenset()  # positions in `given` that are forced; the rest score as if chosen
    forced_eos: int | None = None
    stop_strings: Sequence[str] = ()
    stop_sequences: Sequence[list[int]] = ()
    outputs: int = 1
    alternatives: int = 0
    seed: int = 0

    @property
    def rows(self) -> int:
        return self.strategy.rows(self.outputs)

    @property
    def limit(self) -> int:
        return int(min(self.max_new_tokens, self.room))


@dataclass
class Clock:
    """Seconds, filled in by the engine. Jobs share passes, so their times overlap."""

    prefill: float = 0.0
    first_token: float | None = None
    total: float = 0.0
    rows: float = 0.0  # rows of forward passes; a row that several jobs share is split evenly


class Job:
    def __init__(self, task: Task, sample: int = 0, trace: Trace | None = None) -> None:
        self.task = task
        self.sample = sample
        self.trace = trace
        self.draws = Draws(task.seed, task.source or task.start, sample)
        self.root = Branch(self, scan=StopScan(task.cursor) if task.stop_strings else None)
        self.leader = self.root  # the best branch so far, for live views and for what a failed job leaves
        self.results: list[Branch] | None = None
        self.error: str | None = None
        self.clock = Clock()
        self.memo: dict[str, Any] = {}  # by key: whatever a stage would be too slow to work out afresh at each step
        if task.room < 1:
            self.root.finish_reason, self.results = "context", [self.root]

    @property
    def ended(self) -> bool:
        return self.results is not None or self.error is not None

    def forced_token(self, branch: Branch) -> int | None:
        if branch.length < len(self.task.given):
            forced = branch.length in self.task.imposed or branch.length < len(self.task.prefix)
            return self.task.given[branch.length] if forced else None
        if branch.length < len(self.task.prefix):
            return self.task.prefix[branch.length]
        return self.task.forced_eos if branch.length + 1 == self.task.max_new_tokens else None

    def options(self, branch: Branch, *first: Stage, may_be_empty: bool = False) -> Options:
        """What may follow `branch`, after the stages `first` and then the task's."""
        name, options = self.trail(branch, *first)[-1]
        if branch.length < len(self.task.given):
            return options.confined_to(self.task.given[branch.length])
        if not options.kept and not may_be_empty:
            after_prefix = ", or change the prefix" * (0 < branch.length == len(self.task.prefix))
            self.fail(branch, f"no token is left after {name}; loosen that setting{after_prefix}")
        return options

    def trail(self, branch: Branch, *first: Stage) -> list[Staged]:
        """The model's prediction, and what each stage made of it."""
        options, vocabulary = branch.node.raw, self.task.vocabulary
        if not math.isfinite(options.moments.peak):
            self.fail(branch, "the model gave NaN or infinite logits")
        trail = [Staged("raw", options.with_values(options.logprobs()) if self.task.strategy.on_logprobs else options)]
        if (forced := self.forced_token(branch)) is not None:
            trail.append(Staged("forced", Options.only(forced)))
        else:
            if vocabulary.unknown_ids:
                trail.append(Staged("vocabulary", trail[-1].options.remove(vocabulary.unknown_ids)))
            with np.errstate(over="ignore", divide="ignore"):  # extreme settings push values to -inf, as they should
                for stage in (*first, *self.task.stages):
                    if trail[-1].options.kept:
                        trail.append(Staged(stage.name, stage.apply(trail[-1].options, branch)))
        if self.trace and self.trace.follows(branch):
            self.trace.trails[trail[-1].options] = trail
        return trail

    def fail(self, branch: Branch, cause: str) -> NoReturn:
        """End the job, whose record keeps `branch`."""
        self.leader = branch
        raise StepError(f"step {branch.length + 1}: {cause}")

    def extend(self, branch: Branch, token: int, options: Options, **terms: float) -> Branch:
        """`branch` plus one token chosen from `options`, scored and checked for an ending."""
        raw, task, options = branch.node.raw, self.task, options.whole or options
        choice = Choice(
            token=token,
            logprob=raw.logprob(token),
            final_logprob=options.logprob(token),
            rank=raw.rank(token),
            entropy=raw.moments.entropy,
            kept=options.kept,
            forced=self.forced_token(branch) is not None,
            alternatives=branch.node.likeliest(task.alternatives),
            terms={**options.terms, **terms},
        )
        child = Branch(self, branch, branch.length + 1, choice)
        in_prefix, armed = child.length <= len(task.prefix), child.length >= max(task.min_new_tokens, len(task.given))
        if branch.scan:
            child.scan = branch.scan.advance(token, task.stop_strings, forced=in_prefix, armed=armed)
        child.finish_reason = (None if in_prefix else self._stop(child, armed)) or self.limit_reached(child)
        if self.trace and self.trace.follows(branch):
            self.trace.chosen_from[child] = options
        return child

    def judge(self, candidate: Branch, fate: Fate) -> None:
        """Strategies that weigh several candidates say here what became of each."""
        if self.trace:
            self.trace.fates[candidate] = fate

    def limit_reached(self, branch: Branch) -> FinishReason | None:
        if branch.length >= self.task.max_new_tokens:
            return "length"
        return "context" if branch.length >= self.task.room else None

    def _stop(self, branch: Branch, armed: bool) -> FinishReason | None:
        token = branch.choice.token
        if branch.scan and branch.scan.overshoot:
            return "stop"
        if token in self.task.vocabulary.eos_ids and branch.length >= len(self.task.given):
            return "eos"
        for ids in self.task.stop_sequences if armed else ():
            if ids[-1] == token and branch.tokens()[len(self.task.prefix) :][-len(ids) :] == ids:
                return "stop"
        return None
