"""Speculation that changes nothing. Drafts are only read ahead; the strategy then chooses as it always does."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.keys import Column
from decodecli.decoding.method import Context, Guess, Method
from decodecli.decoding.stages.repeats import followers
from decodecli.engine.edges import Edge
from decodecli.errors import StepError
from decodecli.models.arrays import resized
from decodecli.models.logits import Logits

_MOST_DRAFTS = 64
_LONGEST_NGRAM = 8
_PATIENCE = 3  # After this many rounds in a row in which no draft stood, it rests between tries.
_LONGEST_REST = 32  # steps


@dataclass
class _Rounds:
    """How one output's drafts have fared."""

    length: int  # Of the next draft.
    tip: Branch | None = None  # Where the open round began, or its last draft that stood.
    waiting: deque[int] = field(default_factory=deque)
    stood: int = 0  # In the open round.
    misses: int = 0
    rest: int = 0
    proposed: int = 0
    drafter: "_Drafter | None" = None
    failure: str | None = None

    def close(self) -> None:
        if self.tip is None:
            return
        self.misses = 0 if self.stood else self.misses + 1
        self.length = 2 * self.stood + 2
        if self.misses >= _PATIENCE:
            self.length = 1
            self.rest = min(2 ** (self.misses - _PATIENCE + 1), _LONGEST_REST)
        self.tip = None

    def open(self, branch: Branch, draft: tuple[int, ...]) -> None:
        if draft:
            self.tip = branch
            self.waiting = deque(draft)
            self.stood = 0
            self.proposed += len(draft)


class Speculation(Method):
    key = "speculation"
    order = 2
    needs_one_path = True
    record_columns: ClassVar = {
        "drafted": Column("drafted", "an accepted draft token", bold=True, varies=True),
        "drafts": Column("draft tokens", "tokens that were proposed"),
        "drafts_stood": Column("acceptance rate", "share of draft tokens accepted", "higher", percent_of="drafts"),
    }

    draft_model: str | None = Field(
        None,
        min_length=1,
        description="A smaller model with the same vocabulary, whose guesses one pass checks. Outputs do not change.",
        json_schema_extra={"model": True},
    )
    num_draft_tokens: int = Field(3, ge=1, le=_MOST_DRAFTS, description="The most that it guesses at a time.")
    prompt_lookup_num_tokens: int = Field(
        0, ge=0, le=_MOST_DRAFTS, description="Guesses up to this many from where the text ran alike before; 0 is off."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.draft_model and self.prompt_lookup_num_tokens:
            raise ValueError("draft_model and prompt_lookup_num_tokens are both set; keep one source of drafts")
        return self

    @property
    def name(self) -> str:
        return "draft_model" if self.draft_model or not self.active else "prompt_lookup_num_tokens"

    @property
    def active(self) -> bool:
        return bool(self.draft_model or self.prompt_lookup_num_tokens)

    @property
    def context(self) -> Context | None:
        return Context("draft_model", self.draft_model, on_demand=True) if self.draft_model else None

    def guess(self, branch: Branch, held: Sequence[Edge], spare_rows: int) -> Guess:
        rounds = self._rounds(branch)
        if branch is rounds.tip and rounds.stood:
            return ()  # It was itself a draft, so it has been read.
        rounds.close()
        if rounds.rest:
            rounds.rest -= 1
            return ()
        most = self.prompt_lookup_num_tokens or self.num_draft_tokens
        length = min(most, rounds.length, spare_rows, branch.job.rules.limit - branch.length - 1)
        if length < 1 or rounds.failure or _is_recurrent(branch):
            return ()
        draft: tuple[int, ...] = ()
        if not self.draft_model:
            draft = _looked_up(branch, length)
        elif held:  # The prompt is read first, so that its time is its own.
            rounds.drafter = rounds.drafter or _Drafter(branch, most)
            try:
                draft = yield from rounds.drafter.draft(branch, length, held)
            except StepError as error:
                rounds.failure = str(error)
                rounds.drafter = None
        rounds.open(branch, draft)
        return draft

    def holds(self, branch: Branch) -> Sequence[Edge]:
        drafter = self._rounds(branch).drafter
        return drafter.latest if drafter else ()

    def after(self, child: Branch) -> Branch:
        if not child.job.follows_one_path:
            return child
        rounds = self._rounds(child)
        stands = child.parent is rounds.tip and child.choice.token in islice(rounds.waiting, 1)
        child.choice.terms["drafted"] = stands
        if stands:
            rounds.waiting.popleft()
            rounds.tip = child
            rounds.stood += 1
        return child

    def summary(self, output: Branch) -> dict[str, Any]:
        if not output.job.follows_one_path:
            return {}
        stood = sum(choice.terms["drafted"] for choice in output.choices())
        return {"drafts": self._rounds(output).proposed, "drafts_stood": stood}

    def notes(self, output: Branch) -> Iterator[str]:
        if _is_recurrent(output):
            yield "this model cannot go back to a token within a pass, so nothing was drafted"
        if failure := self._rounds(output).failure:
            yield f"drafting was given up, which changes no token: {failure}"

    def _rounds(self, branch: Branch) -> _Rounds:
        if self.key not in branch.job.memo:
            branch.job.memo[self.key] = _Rounds(length=4)
        rounds: _Rounds = branch.job.memo[self.key]
        return rounds


def _is_recurrent(branch: Branch) -> bool:
    return any(context.origin.runner.capabilities.resumes != "anywhere" for context in branch.job.rules.contexts)


def _looked_up(branch: Branch, length: int) -> tuple[int, ...]:
    """What followed the latest earlier copy of the longest n-gram that the text ends in."""
    history = np.concatenate([np.array(branch.job.rules.source, np.int64), branch.history()])
    matches = list(islice(followers(history), _LONGEST_NGRAM))
    if not matches:
        return ()
    # A copy that runs into the end is a loop, and is guessed to go round again.
    return tuple(np.resize(history[matches[-1][-1] :][:length], length).tolist())


class _Drafter:
    """The draft model decodes in a job of its own, with the real job's stages and noise, on a copy of its path."""

    def __init__(self, branch: Branch, most: int) -> None:
        real = branch.job
        assert isinstance(real, Job)
        stages = [stage for stage in real.stages if stage.sampling or not isinstance(stage, Method)]
        self._job = Job(replace(real.rules, alternatives=0), stages, real.sample)
        self._job.reach = most + 1
        self._samples = real.is_drawn
        [self._context] = real.rules.aside
        self._copies = {real.root: self._job.root}
        self.latest: list[Edge] = []

    def draft(self, branch: Branch, length: int, held: Sequence[Edge]) -> Guess:
        window = self._context.origin.runner.shape.window
        if window is not None:
            length = min(length, window - len(self._context.tokens) - branch.length)
        guessed = self._copy_of(branch)
        draft: list[int] = []
        while len(draft) < length and not guessed.finish_reason:
            self.latest = [self._edge_to(guessed)]
            prediction, *_ = yield [*self.latest, *held]
            logits = Logits(resized(prediction.logits.values, self._job.rules.vocabulary.size))
            guessed.nodes = (prediction.node,)
            guessed.predictions = (replace(prediction, logits=logits),)
            options = self._job.options(guessed, may_be_empty=True)
            if not options.kept:
                break
            draft.append(self._job.draws.choose(options, guessed.length) if self._samples else options.best())
            child = self._job.extend(guessed, draft[-1], options)
            guessed.predictions = ()
            guessed = child
        return tuple(draft)

    def _copy_of(self, branch: Branch) -> Branch:
        uncopied = []
        while branch not in self._copies and branch.parent is not None:
            uncopied.append(branch)
            branch = branch.parent
        copy = self._copies[branch]
        for branch in reversed(uncopied):
            copy = Branch(self._job, copy, branch.length, branch.last, scan=branch.scan)
            self._copies[branch] = copy
        return copy

    def _edge_to(self, branch: Branch) -> Edge:
        """From the nearest place that the draft model has read."""
        start = branch.parent
        while start is not None and not start.nodes:
            start = start.parent
        if start is None:
            return replace(self._context, tokens=(*self._context.tokens, *branch.tokens()))
        return Edge(start.nodes[0], tuple(branch.tokens(branch.length - start.length)))
