"""The KL divergence between two models' predictions, at each token of a scored text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from decodecli.files.spool import Spool
from decodecli.models.arrays import NEGLIGIBLE, Floats, moments
from decodecli.models.shared_tokens import Spellings, added_tokens, conflict
from decodecli.records.identity import model_label
from decodecli.records.output import Output, with_note
from decodecli.workbench.workbench import Workbench

_NO_KL = "so there is no kl; compare their logprob, not their perplexity"


class AddedTokens:
    """The tokens that only one of two models has."""

    def __init__(self, owner: str, spellings: Spellings, ids: list[int]) -> None:
        self.ids = ids
        self._indices = np.array(ids, np.intp)
        self._owner = owner
        self._spellings = {token: spellings[token] for token in ids}

    @staticmethod
    def between(first_name: str, first: Spellings, other_name: str, other: Spellings) -> "AddedTokens":
        if ids := added_tokens(first, other):
            return AddedTokens(first_name, first, ids)
        return AddedTokens(other_name, other, added_tokens(other, first))

    def without(self, logprobs: Floats) -> tuple[Floats, float]:
        """The distribution over the other tokens alone, and the probability that the added tokens had."""
        rest = logprobs.astype(np.float64)
        rest[self._indices[self._indices < len(rest)]] = -np.inf
        peak, log_sum, _ = moments(rest)
        return rest - peak - log_sum, -math.expm1(peak + log_sum)

    def unspellable(self, tokens: Iterable[int]) -> str | None:
        """A note, if one of the models lacks one of the tokens."""
        spelling = next((self._spellings[token] for token in tokens if token in self._spellings), None)
        return spelling and f"the text holds {spelling!r}, which is a token only for {self._owner}, {_NO_KL}"

    def note(self, share: float) -> str:
        """The share is given as a rough bound, so that a long job does not print a new note for each text."""
        bounds = (f"under {bound:g}% at every step" for bound in (0.1, 1, 10) if share < bound / 100)
        return (
            f"kl covers only the tokens that both models have, and leaves out {len(self.ids):,} that {self._owner} "
            f"adds, whose probability was {next(bounds, 'over 10% at some step')}"
        )


class Baseline:
    """The first model's scored texts and next-token distributions, which are spooled if that model will be unloaded."""

    def __init__(self, bench: Workbench, outputs: Sequence[Output], *, stays_loaded: bool) -> None:
        self._name = model_label(bench.runtime)
        self._vocabulary = bench.vocabulary
        self._by_row: dict[int, list[tuple[Output, Callable[[], Iterator[Floats]]]]] = {}
        spool = Spool[Floats]("the first model's distributions")
        for output in outputs:
            if output.error:
                continue
            read: Callable[[], Iterator[Floats]] = partial(bench.distributions, output)
            if not stays_loaded:
                start = spool.end
                for logprobs in read():
                    spool.add(logprobs)
                read = partial(spool.between, start, spool.end)
            self._by_row.setdefault(output.row, []).append((output, read))

    def compare(self, bench: Workbench, outputs: Iterable[Output]) -> Iterator[Output]:
        """Add `kl` and `same_top` to each token of another model's records, or a note that says why they are absent."""
        name = model_label(bench.runtime)
        is_comparable = not conflict(self._vocabulary, bench.vocabulary)
        added = AddedTokens.between(self._name, self._vocabulary, name, bench.vocabulary)
        for output in outputs:
            if output.error:
                yield output
            elif is_comparable:
                yield self._compared(bench, output, added)
            else:
                yield with_note(output, f"{name} and {self._name} have different vocabularies, {_NO_KL}")

    def _compared(self, bench: Workbench, output: Output, added: AddedTokens) -> Output:
        of_row = self._by_row.get(output.row, [])
        # The last token is predicted but is never an input, so two models may end a text with different EOS tokens.
        alike = [pair for pair in of_row if pair[0].token_ids[:-1] == output.token_ids[:-1]]
        if not alike:
            records = (output, *(first for first, _ in of_row))
            cause = added.unspellable(token for record in records for token in record.token_ids)
            return with_note(output, cause or f"{self._name} did not score the same tokens, so there is no kl")
        first, read = max(alike, key=lambda pair: _similarity(pair[0], output))
        same_prompt = first.prompt_ids == output.prompt_ids
        # A model with spare rows in its embeddings accepts an id that it lacks, but has learned nothing about it.
        if cause := added.unspellable((*(output.prompt_ids if same_prompt else ()), *output.token_ids[:-1])):
            return with_note(output, cause)
        output = _with_kl(output, read(), bench.distributions(output), added)
        if same_prompt:
            return output
        cause = f"{model_label(bench.runtime)} and {self._name} were fed different prompts, which kl includes"
        return with_note(output, f"{cause}; if their chat templates differ, chat=false (--no-chat) feeds both the same")


def _with_kl(output: Output, firsts: Iterable[Floats], others: Iterable[Floats], added: AddedTokens) -> Output:
    """If one model adds tokens, both distributions are conditioned on the next token being one that both have.

    The KL from a model that adds tokens would otherwise be infinite.
    """
    steps = []
    left_out = 0.0
    for first, other in zip(firsts, others, strict=True):
        same_top = bool(first.argmax() == other.argmax())
        if added.ids:
            (first, first_share), (other, other_share) = added.without(first), added.without(other)
            left_out = max(left_out, first_share, other_share)
        steps.append((kl(first, other), same_top))
    output = with_kl_fields(output, steps)
    return with_note(output, added.note(left_out)) if added.ids else output


def with_kl_fields(output: Output, steps: Iterable[tuple[float, bool]]) -> Output:
    """Add to the record each token's KL and whether the models' top tokens were equal there, and the means of both."""
    tokens = [
        replace(token, terms=token.terms | {"kl": divergence, "same_top": same_top})
        for token, (divergence, same_top) in zip(output.tokens, steps, strict=True)
    ]
    summary = {
        "mean_kl": fmean(token.terms["kl"] for token in tokens),
        "same_top_share": fmean(token.terms["same_top"] for token in tokens),
    }
    return replace(output, tokens=tokens, extra=output.extra | summary)


def kl(first: Floats, other: Floats) -> float:
    """KL(first ‖ other) in nats, from log-probabilities [vocabulary]. Ids that only one model has are padding."""
    size = min(len(first), len(other))
    first, other = first[:size], other[:size]
    if first.min() == -np.inf:
        possible = first > -np.inf
        first, other = first[possible], other[possible]
    # Rounding can take the sum a little below zero.
    return max(float(np.sum(np.exp(np.maximum(first, NEGLIGIBLE)) * (first - other))), 0.0)


def _similarity(first: Output, other: Output) -> tuple[bool, ...]:
    """A sort key that finds the closest record, when the first model scored a text under several profiles."""
    same_profile = first.profile.partition(",model=")[0] == other.profile.partition(",model=")[0]
    return first.prompt_ids == other.prompt_ids, first.prompt == other.prompt, same_profile
