"""Speculative decoding, with drafts from a smaller model or from prompt lookup.

A draft only puts logits in the prefix cache ahead of time. The strategy then chooses each token as it always does, and
a draft token is accepted if it is the one chosen. So the output is exactly the same as without speculation.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from decodecli.decoding.history import followers
from decodecli.decoding.method import Draft, Drafter
from decodecli.engine.task import LogitsRequest
from decodecli.errors import DecodeError, StepError
from decodecli.models.arrays import resized
from decodecli.models.logits import WHOLE_ROW, Logits
from decodecli.plugin import Branch, Column, Context, Job, Method, Stage

_MOST_DRAFTS = 64
_LONGEST_NGRAM = 8
_PATIENCE = 3  # After this many drafts in a row with no accepted token, drafting pauses between tries.
_LONGEST_PAUSE = 32  # In steps.


@dataclass
class _DraftState:
    """One job's open draft, and the counts that adapt the draft length to the acceptance rate."""

    length: int  # The length of the next draft.
    tip: Branch | None = None  # The end of the open draft's accepted part. None if there is no open draft.
    waiting: deque[int] = field(default_factory=deque)  # The open draft's tokens that are not yet verified.
    accepted: int = 0  # The number of accepted tokens in the open draft.
    misses: int = 0  # Drafts in a row with no accepted token.
    pause: int = 0  # Steps to wait before the next draft.
    proposed: int = 0
    draft_model: "_DraftModel | None" = None
    failure: str | None = None

    def close(self) -> None:
        if self.tip is None:
            return
        self.misses = 0 if self.accepted else self.misses + 1
        self.length = 2 * self.accepted + 2
        if self.misses >= _PATIENCE:
            self.length = 1
            self.pause = min(2 ** (self.misses - _PATIENCE + 1), _LONGEST_PAUSE)
        self.tip = None

    def open(self, branch: Branch, draft: tuple[int, ...]) -> None:
        if draft:
            self.tip = branch
            self.waiting = deque(draft)
            self.accepted = 0
            self.proposed += len(draft)


class Speculation(Drafter):
    key = "speculation"
    order = 2
    replaceable = True
    record_columns: ClassVar = {
        "drafted": Column("drafted", "an accepted draft token", bold=True, varies=True),
        "drafts": Column("draft tokens", "tokens that were proposed"),
        "drafts_stood": Column("acceptance rate", "share of draft tokens accepted", "higher", percent_of="drafts"),
    }

    draft_model: str | None = Field(
        None,
        min_length=1,
        description="A smaller model of the same family that drafts tokens. Outputs do not change.",
        json_schema_extra={"model": True},
    )
    num_draft_tokens: int = Field(3, ge=1, le=_MOST_DRAFTS, description="The longest draft of the draft model.")
    prompt_lookup_num_tokens: int = Field(
        0, ge=0, le=_MOST_DRAFTS, description="Drafts up to this many tokens by copying earlier text; 0 is off."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.draft_model and self.prompt_lookup_num_tokens:
            cause = "draft_model and prompt_lookup_num_tokens are both set"
            raise DecodeError(cause, "keep one source of drafts", key="draft_model")
        return self

    @property
    def name(self) -> str:
        return "draft_model" if self.draft_model or not self.active else "prompt_lookup_num_tokens"

    @property
    def active(self) -> bool:
        return bool(self.draft_model or self.prompt_lookup_num_tokens)

    @property
    def contexts(self) -> list[Context]:
        return [Context(model=self.draft_model, model_key="draft_model", on_demand=True)] if self.draft_model else []

    def propose_draft(self, branch: Branch, previous: Sequence[LogitsRequest], spare_rows: int) -> Draft:
        state = self._state(branch)
        if branch is state.tip and state.accepted:
            return ()  # The branch is an accepted draft token, so its logits are already cached.
        state.close()
        if state.pause:
            state.pause -= 1
            return ()
        most = self.prompt_lookup_num_tokens or self.num_draft_tokens
        length = min(most, state.length, spare_rows, branch.job.rules.limit - branch.length - 1)
        if length < 1 or state.failure or _cannot_roll_back(branch):
            return ()
        draft: tuple[int, ...] = ()
        if not self.draft_model:
            draft = _looked_up(branch, length)
        elif previous:  # The main model prefills first, so that its prefill time does not include drafting.
            state.draft_model = state.draft_model or _DraftModel(branch, self.contexts[0], most)
            try:
                draft = yield from state.draft_model.draft(branch, length, previous)
            except StepError as error:
                state.failure = str(error)
                state.draft_model = None
        state.open(branch, draft)
        return draft

    def pinned(self, branch: Branch) -> Sequence[LogitsRequest]:
        draft_model = self._state(branch).draft_model
        return draft_model.latest if draft_model else ()

    def after_token(self, child: Branch) -> Branch:
        if not child.job.follows_one_path:
            return child
        state = self._state(child)
        is_accepted = child.parent is state.tip and child.choice.token in islice(state.waiting, 1)
        child.choice.terms["drafted"] = is_accepted
        if is_accepted:
            state.waiting.popleft()
            state.tip = child
            state.accepted += 1
        return child

    def summary(self, output: Branch) -> dict[str, Any]:
        if not output.job.follows_one_path:
            return {}
        accepted = sum(choice.terms["drafted"] for choice in output.choices())
        return {"drafts": self._state(output).proposed, "drafts_stood": accepted}

    def notes(self, output: Branch) -> Iterator[str]:
        if _cannot_roll_back(output):
            yield "this model's recurrent state cannot be rolled back after a rejected draft, so nothing was drafted"
        if failure := self._state(output).failure:
            yield f"drafting was given up, which changes no token: {failure}"

    def _state(self, branch: Branch) -> _DraftState:
        if self.key not in branch.job.memo:
            branch.job.memo[self.key] = _DraftState(length=4)
        state: _DraftState = branch.job.memo[self.key]
        return state


def _cannot_roll_back(branch: Branch) -> bool:
    return any(one.root.runner.capabilities.resumes != "anywhere" for one in branch.job.rules.prefills.values())


def _looked_up(branch: Branch, length: int) -> tuple[int, ...]:
    """Prompt lookup: find the longest repeated n-gram at the text's end, and copy what followed it the last time."""
    history = np.concatenate([np.array(branch.job.rules.source, np.int64), branch.history()])
    matches = list(islice(followers(history), _LONGEST_NGRAM))
    if not matches:
        return ()
    # If the copy reaches the end of the text, the text is looping, so the draft repeats the loop.
    return tuple(np.resize(history[matches[-1][-1] :][:length], length).tolist())


def _suits_drafts(stage: Stage) -> bool:
    """A draft has only the draft model's logits, so the only methods that it runs are filters that need no more."""
    if not isinstance(stage, Method):
        return True
    return stage.sampling and not stage.contexts and type(stage).hidden_layers is Method.hidden_layers


class _DraftModel:
    """Drafts in a job of its own, with the real job's stages and random numbers, so that it tends to choose alike."""

    def __init__(self, branch: Branch, context: Context, most: int) -> None:
        real = branch.job
        assert isinstance(real, Job)
        stages = list(filter(_suits_drafts, real.stages))
        self._job = Job(replace(real.rules, alternatives=0), real.strategy, stages, real.sample)
        self._job.follows_one_path = False  # No method may backtrack within a draft.
        self._job.draws = real.draws
        self._job.fold_depth = most + 1
        self._prefill = real.rules.contexts[context]
        self._copies = {real.root: self._job.root}
        self.latest: list[LogitsRequest] = []

    def draft(self, branch: Branch, length: int, previous: Sequence[LogitsRequest]) -> Draft:
        window = self._prefill.root.runner.shape.window
        if window is not None:
            length = min(length, window - len(self._prefill.tokens) - branch.length)
        tip = self._copy_of(branch)
        draft: list[int] = []
        while len(draft) < length and not tip.finish_reason:
            self.latest = [self._request_for(tip)]
            prediction, *_ = yield [*self.latest, *previous]
            logits = Logits(resized(prediction.logits.values, self._job.rules.vocabulary.size))
            tip.nodes = (prediction.node,)
            tip.predictions = {None: replace(prediction, logits=logits)}
            options = self._job.options(tip, may_be_empty=True)
            if not options.kept:
                break
            draft.append(self._job.draws.choose(options, tip.length) if self._job.strategy.samples else options.best())
            child = self._job.extend(tip, draft[-1], options)
            tip.predictions = None
            tip = child
        return tuple(draft)

    def _copy_of(self, branch: Branch) -> Branch:
        """The branch of the drafting job that has the same tokens as a branch of the real job."""
        uncopied = []
        while branch not in self._copies and branch.parent is not None:
            uncopied.append(branch)
            branch = branch.parent
        copy = self._copies[branch]
        for branch in reversed(uncopied):
            copy = Branch(self._job, copy, branch.length, branch.last, branch.logprob, scan=branch.scan)
            self._copies[branch] = copy
        return copy

    def _request_for(self, branch: Branch) -> LogitsRequest:
        """Ask for the draft model's logits after `branch`, continuing from the nearest ancestor that it has run."""
        start = branch.parent
        while start is not None and not start.nodes:
            start = start.parent
        if start is None:
            return replace(self._prefill, tokens=(*self._prefill.tokens, *branch.tokens()), spec=WHOLE_ROW)
        return LogitsRequest(start.nodes[0], tuple(branch.tokens(branch.length - start.length)), spec=WHOLE_ROW)
