"""A request in terms of token ids: the prompt, the tokens that are forced, and the limits at which an output ends."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from decodecli.decoding.detokenize import Detokenizer
from decodecli.decoding.string_index import MatchState
from decodecli.engine.task import LogitsRequest
from decodecli.models.runners.contract import Runner
from decodecli.models.vocabulary import Vocabulary
from decodecli.records.output import FinishReason
from decodecli.records.thinking import ThoughtScan


class Context(NamedTuple):
    """Another prompt or model, under which a method wants the next token predicted too."""

    prompt: str | None = None  # None means the request's own prompt.
    model: str | None = None  # A Hub name or a folder. None means the main model.
    last_token_only: bool = False  # Keep only the last token of the prompt, which makes it nearly unconditional.
    prompt_key: str | None = None  # The profile keys that gave `prompt` and `model`, for error messages.
    model_key: str | None = None
    on_demand: bool = False  # The context is not run at every step. A `Drafter` runs it when it chooses to.


class Rollback(NamedTuple):
    """A token that a `Retokenizer` removed from the end of the input text. The output must spell its text again."""

    of: Literal["prompt", "prefix", "force"]
    position: int  # The length of the output at which the spelling starts.
    token: int


class Continuation(NamedTuple):
    """One of the texts that a `Ranker` scores."""

    choice: str  # The text as it was given.
    text: str  # The same, with any leading space that it needs.
    end: str  # The text that is scored after it, or `eos`.
    tokens: tuple[int, ...]  # The tokens of `text` and `end`, which follow the prefix.


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a job must follow, whatever its strategy. `workbench/request.py` builds these."""

    prefill: LogitsRequest  # The prompt on the main model. A token's recorded scores come from here.
    contexts: Mapping[Context, LogitsRequest] = field(default_factory=dict)  # The prefill of each method's contexts.
    layers: frozenset[int] = frozenset()  # The main model's layers whose hidden states the job needs at every step.
    vocabulary: Vocabulary
    detokenizer: Detokenizer  # Its state at the start of the output.
    chat: bool = False  # Whether the prompt went through the chat template.
    seed: int = 0
    outputs: int = 1  # The profile's `num_return_sequences`.
    alternatives: int = 0  # How many of the likeliest tokens to record at each step.
    on_logprobs: bool = False  # Whether stages are given log-probabilities rather than logits.

    # How the output starts.
    prefix: tuple[int, ...] = ()
    given: tuple[int, ...] = ()  # Tokens fixed in advance by `score` or by a saved record. They include the prefix.
    forced_positions: frozenset[int] = frozenset()  # The given tokens that skip the stages. The rest go through them.
    recorded_terms: Sequence[Mapping[str, Any]] = ()  # The terms of the given tokens that came from a record.
    rollbacks: tuple[Rollback, ...] = ()
    continuations: tuple[Continuation, ...] = ()  # For a `Ranker`, the output is the prefix and then one of these.
    redraws: bool = True  # False repeats a record that reused its random numbers after backtracking, as 0.1 did.

    # How the output ends.
    max_new_tokens: int
    min_new_tokens: int = 0
    room: float = math.inf  # How many new tokens fit in the context window after the prompt.
    stride: int | None = None  # If set, a full window slides on by this many tokens instead of ending the output.
    forced_eos: int | None = None
    stop_strings: MatchState | None = None  # Each of these two is the start of an automaton that finds the stops.
    stop_sequences: MatchState | None = None

    # The thought.
    prompt_scan: ThoughtScan  # The thinking tags, and whether the prompt has opened a thought.
    think_first: bool = False  # Whether constraints and stops wait for the answer.
    is_constrained: bool = False
    has_thinking_budget: bool = False

    @property
    def runner(self) -> Runner:
        return self.prefill.root.runner

    @property
    def start(self) -> tuple[int, ...]:
        """The decoder's first input: the prompt, or the start token of an encoder-decoder."""
        return self.prefill.tokens

    @property
    def source(self) -> tuple[int, ...]:
        """The encoder's input, which is empty for a causal model."""
        return self.prefill.root.source

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.source or self.start

    @property
    def limit(self) -> int:
        """The most tokens that the output can have."""
        return int(min(self.max_new_tokens, self.room))

    @cached_property
    def prefills(self) -> dict[Context | None, LogitsRequest]:
        """The prefills of everything that runs at each step. The main prompt comes first, under the key None."""
        return {None: self.prefill} | {context: one for context, one in self.contexts.items() if not context.on_demand}

    @cached_property
    def first_scan(self) -> ThoughtScan:
        """The state of the search for thinking tags at the start of the output."""
        if not self.is_constrained:
            return self.prompt_scan
        if self.think_first:
            return self.prompt_scan._replace(only_at_start=True)
        return ThoughtScan(tags=(), closed=self.prompt_scan.is_open)  # The whole constrained text is the answer.

    def forced_after(self, length: int) -> int | None:
        """The token that must follow an output of this length, if there is one. No stage can remove it."""
        if length < len(self.given):
            is_forced = length in self.forced_positions or length < len(self.prefix)
            return self.given[length] if is_forced else None
        if length < len(self.prefix):
            return self.prefix[length]
        return self.forced_eos if length + 1 == self.max_new_tokens else None

    def window_at(self, length: int) -> range:
        """The positions, counted from the prompt's start, that the model sees after an output of this length."""
        window = self.runner.shape.window
        if self.stride is None or window is None:
            return range(sys.maxsize)
        overflow = len(self.start) + length - window
        first = 0 if overflow < 0 else (overflow // self.stride + 1) * self.stride
        return range(first, first + window)

    def may_stop_at(self, length: int) -> bool:
        return length >= max(self.min_new_tokens, len(self.given))

    def limit_at(self, length: int) -> FinishReason | None:
        """The limit that ends an output of this length, if one does."""
        if length >= self.max_new_tokens:
            return "length"
        return "context" if length >= self.room else None
