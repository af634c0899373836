"""A workbench whose `score` also hands over the distribution at each token, as that token is scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.trace import Staged, Trace
from decodecli.models.arrays import Floats
from decodecli.models.model import Model
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import DEFAULT_ALTERNATIVES, Output
from decodecli.workbench.call import Call, Submission
from decodecli.workbench.scoring import ScoreRequest
from decodecli.workbench.workbench import Workbench


class Row(NamedTuple):
    """One model's prediction at one token."""

    logits: Floats  # [vocabulary]. This is the prefix cache's own array, so holding it takes no further memory.
    log_total: float
    sampled: Options  # The tokens that the profile's stages left.

    @property
    def logprobs(self) -> Floats:
        return self.logits - self.log_total


Receive = Callable[[int, int, Row], None]  # The first arguments are the prompt's and the token's index.


class Scorer(Workbench):
    @property
    def model(self) -> Model:
        return self._model

    def score_rows(self, prompts: Sequence[Prompt], profile: Mapping[str, Any], receive: Receive) -> list[Output]:
        """Like `score`, for prompts that have `reference_ids`."""
        [plan] = self._plans(profile, {}, DEFAULT_ALTERNATIVES)

        def on_step(index: int, chosen: Branch, trail: list[Staged]) -> None:
            raw, last = trail[0].options, trail[-1].options
            sampled = last.present() if plan.profile.strategy.samples else Options.only(last.best())
            receive(index, chosen.length - 1, Row(raw.values, raw.log_total, sampled))

        def groups() -> Iterator[list[Submission[Output]]]:
            for index, prompt in enumerate(prompts):
                submission = ScoreRequest(plan, prompt, None, False, None).submission(self._engine.budget, judge=False)
                for job in submission.jobs:
                    job.trace = Trace(job.rules.given, range(1, len(job.rules.given) + 1), partial(on_step, index))
                yield [submission]

        return list(Call(self._engine, groups(), lambda: True))

    def tokenized(self, prompt: Prompt, profile: Mapping[str, Any]) -> tuple[Sequence[int], Rules]:
        """The ids of a prompt, and rules whose `given` tokens are its reference. The model does not run."""
        [plan] = self._plans(profile, {}, 0)
        request = ScoreRequest(plan, prompt, None, False, None)
        rules = request.prepare(self._engine.budget)
        assert request.encoded is not None
        return request.encoded.ids, rules

    def clear_cache(self) -> None:
        self._engine.cache.evict(0, ())
