"""The base class of strategies. A strategy chooses tokens from what the stages leave, and decides what to extend."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Search
from decodecli.decoding.keys import Keys
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Continuation, Rules
from decodecli.decoding.stage import Stage
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary

MAX_BEAMS = 4096


class Strategy(Keys):
    key: ClassVar[str]  # The value of the profile key `strategy` that selects it.
    required: ClassVar[tuple[str, ...]] = ()  # The keys of stages that the profile must set.
    ranks_outputs: ClassVar[bool] = False  # True if one search returns all of a prompt's outputs, as beam search does.
    on_logprobs: ClassVar[bool] = False  # True if stages should be given log-probabilities rather than logits.

    @property
    def samples(self) -> bool:
        """Whether the strategy is random. Only such a strategy gets a seed, and takes the sampling filters."""
        return False

    @property
    def hidden_layers(self) -> frozenset[int]:
        """The layers that `branch.prediction.hidden` must hold."""
        return frozenset()

    @property
    def follows_one_path(self) -> bool:
        """Whether the search has one hypothesis, and always continues from the branch that `job.extend` returns."""
        return not self.ranks_outputs and not self.hidden_layers and self.rows(1) == 1

    @property
    def keeps_its_choices(self) -> bool:
        """Whether a token that the search has continued from is sure to be in the output, and so can be streamed."""
        return self.follows_one_path

    def rows(self, outputs: int) -> int:
        """The most branches in one `yield`, when `num_return_sequences` is `outputs`."""
        return 1

    def top_tokens_needed(self, rules: Rules) -> float:
        """How many of the likeliest tokens the search reads, of those that the stages leave. Infinity means all."""
        return math.inf

    def own_stages(self) -> list[Stage]:
        """Stages that the strategy's own keys configure. They are sorted together with the profile's stages."""
        return []

    def takes(self, stage: type[Stage]) -> bool:
        """Whether a profile with this strategy may set the stage's keys."""
        if issubclass(stage, Method):
            if stage.needs_one_path and not self.follows_one_path:
                return False
            if stage.only_for and self.key not in stage.only_for:
                return False
        return self.samples or not stage.sampling

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        """Raise `DecodeError` or `ValueError` if the profile's other keys do not suit this strategy."""

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        """The stages to run, given the profile's. Raise `DecodeError` if the settings do not suit this model."""
        return list(stages)

    def can_choose(self, options: Options, token: int) -> bool:
        """Whether the strategy could ever take `token` from what the stages left. `decode score` asks this."""
        return options.holds(token)

    def explain_candidate(self, candidate: Branch) -> dict[str, Any]:
        """Further terms for `explain` to show with a candidate that was passed to `job.judge`."""
        return {}

    def search(self, job: Job, root: Branch) -> Search:
        """Yield the branches whose logits are needed next, starting with the root. Return the outputs, best first."""
        raise NotImplementedError


class OutputStart(NamedTuple):
    """What a `Ranker` needs to know of the place that its texts follow, which is the end of the prompt or prefix."""

    tokenize: Callable[[str], tuple[int, ...]]  # Tokenizes text that starts there, as `score` does a reference.
    space: str  # The space that a word needs there, if any.
    is_whole_turn: bool  # The output is a chat's reply or an encoder-decoder's target, which the model ends with `eos`.
    eos: int | None  # In a chat, this is the token that ends a turn.


class Ranker(Strategy):
    """A strategy that scores whole texts, which are known in advance, and outputs one of them. This is internal."""

    replaceable: ClassVar[bool] = True  # As `Stage.replaceable`: a plug-in may use the strategy's name and its keys.
    # A ranker neither stops early nor runs stages, so it refuses these keys unless they are off.
    refused_keys: ClassVar[tuple[str, ...]] = (
        *("stop_strings", "stop_token_ids", "max_length", "forced_eos_token_id", "order", "think_first"),
    )

    def continuations(self, start: OutputStart) -> tuple[Continuation, ...]:
        """The texts to score, which become `rules.continuations`. Raise `DecodeError` if they do not suit the model."""
        raise NotImplementedError

    def summary(self, output: Branch) -> dict[str, Any]:
        """Further fields for the record of an output that the search returned."""
        return {}

    def notes(self, output: Branch) -> Iterable[str]:
        return ()
