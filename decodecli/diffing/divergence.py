"""Measures how far a candidate's predictions are from the reference's, when both are given the same token ids."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np

from decodecli.decoding.method import Method
from decodecli.diffing.loading import LoadedModels, Source
from decodecli.diffing.scorer import Row
from decodecli.diffing.texts import Part, Text, Texts
from decodecli.errors import RunError, log
from decodecli.jobs.kl import AddedTokens, kl, with_kl_fields
from decodecli.models.arrays import Floats, moments
from decodecli.models.vocabulary import Codec, token_bytes
from decodecli.profiles.common import NEUTRAL
from decodecli.profiles.profile import Profile
from decodecli.records.output import Alternative, Output
from decodecli.study import intervals

REFERENCE = "reference"  # The profile's name in the reference's records.

_WORST = 10
_CONTEXT = 48  # The characters that are kept of the text before a worst token.

Place = tuple[int, int]  # The indices of a text in its round, and of a token in that text.


class CandidateFailed(RunError):
    """The candidate's forward pass failed, or gave NaN. That is a finding, and does not end the comparison."""


@dataclass(frozen=True)
class Divergence:
    """KL(reference ‖ candidate) in nats per token. The 95% interval is over prompts, and is None for one prompt."""

    kl: float
    kl_low: float | None
    kl_high: float | None
    median: float
    p90: float
    p99: float
    largest: float
    same_top: float
    tokens: int
    prompts: int


@dataclass(frozen=True)
class WorstToken:
    id: str  # The id of its records.
    step: int
    kl: float
    part: Part
    before: str
    reference: list[tuple[str, float]]  # Each model's likeliest tokens at this step, with their probabilities.
    candidate: list[tuple[str, float]]


class _Series:
    """One KL for each token. Those 8 bytes are all that is kept of the two distributions."""

    def __init__(self) -> None:
        self._kls: dict[str, array[float]] = defaultdict(lambda: array("d"))  # By prompt.
        self._same_top = 0

    def add(self, prompt_id: str, value: float, same_top: bool) -> None:
        self._kls[prompt_id].append(value)
        self._same_top += same_top

    def summary(self, seed: int) -> Divergence | None:
        if not self._kls:
            return None
        table = np.array([(math.fsum(own), len(own)) for own in self._kls.values()])  # [prompt, (KL, tokens)]
        values = np.concatenate([np.asarray(own) for own in self._kls.values()])
        mean = float(values.mean())
        low = high = None
        if len(table) > 1 and math.isfinite(mean):
            sums = intervals.resampled_sums(table, seed)
            if estimate := intervals.percentiles(sums[:, 0] / sums[:, 1]):
                estimate = intervals.stretched(estimate, len(table), (0, math.inf))
                mean, low, high = estimate.value, estimate.low, estimate.high
        median, p90, p99, largest = np.quantile(values, [0.5, 0.9, 0.99, 1], method="higher").tolist()
        return Divergence(
            mean, low, high, median, p90, p99, largest, self._same_top / len(values), len(values), len(table)
        )


@dataclass(frozen=True)
class Measurement:
    total: Divergence
    weights: Divergence | None  # These two are None if the candidate's weights cannot run under float arithmetic.
    arithmetic: Divergence | None
    parts: dict[str, Divergence]
    after_sampler: Divergence | None
    changed_draws: float  # The mean total variation distance after the sampler.
    worst: list[WorstToken]
    worst_by_cause: dict[str, WorstToken]
    records: list[Output] = field(repr=False)


def sampler_of(profile: Profile) -> dict[str, Any]:
    """The profile's penalties and filters alone. A search counts as greedy."""
    settings = {"strategy": "sample" if profile.strategy.samples else "greedy", "seed": 0}
    for stage in profile.stages:
        if stage.active and not (stage.constrains or stage.keys_only or isinstance(stage, Method)):
            settings |= stage.model_dump(exclude_defaults=True)
    return settings | {"order": profile.common.order}


class Meter:
    """Scores the texts one round at a time, and holds only that round's distributions."""

    def __init__(
        self,
        models: LoadedModels,
        candidate: Source,
        floats: Source | None,
        profile: Profile,
        added: AddedTokens,
        codec: Codec,
    ) -> None:
        """`floats` is the candidate's weights under float arithmetic, which may be the candidate itself."""
        self._models = models
        self._candidate = candidate
        self._floats = floats
        self._sampler = sampler_of(profile)
        self._temperature = float(self._sampler.get("temperature") or 1)
        self._added = added
        self._codec = codec
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._changed = 0.0
        self._worst: dict[str, list[tuple[WorstToken, list[Output]]]] = defaultdict(list)  # By cause.

    def measure(
        self, texts: Texts, rows: int, name: str, seed: int, advance: Callable[[int], None]
    ) -> Measurement | None:
        """None if the candidate can score none of the texts. `name` becomes the profile of its records."""
        for group in texts.rounds(partial(self._models.get, self._models.reference), rows):
            self._measure_round(group, name)
            advance(sum(len(text.parts) for text in group))
        found = {key: series.summary(seed) for key, series in self._series.items()}
        if not (total := found.get("total")):
            return None
        records = {(one.id, one.profile): one for _, pair in self._worst["total"] for one in pair}
        return Measurement(
            total,
            total if self._floats == self._candidate else found.get("weights"),
            found.get("arithmetic"),
            {part: summary for part in get_args(Part) if (summary := found.get(part))},
            found.get("after_sampler"),
            self._changed / total.tokens,
            [token for token, _ in self._worst["total"]],
            {cause: worst[0][0] for cause, worst in self._worst.items() if worst},
            list(records.values()),
        )

    def _measure_round(self, texts: Sequence[Text], name: str) -> None:
        held: dict[str, dict[Place, Row]] = {"reference": {}, "floats": {}}
        terms: dict[Place, dict[str, tuple[float, bool]]] = defaultdict(dict)  # Each series' KL and equal top.
        changed: dict[Place, float] = {}

        def of_reference(text: int, token: int, row: Row) -> None:
            held["reference"][text, token] = row

        def of_floats(text: int, token: int, row: Row) -> None:
            held["floats"][text, token] = row
            terms[text, token]["weights"] = self._compare(held["reference"][text, token], row)

        def of_candidate(text: int, token: int, row: Row) -> None:
            first, own = held["reference"][text, token], terms[text, token]
            own["total"] = self._compare(first, row)
            own["after_sampler"], changed[text, token] = self._compare_sampled(first, row)
            if floats := held["floats"].get((text, token)):
                own["arithmetic"] = self._compare(floats, row)

        def score(source: Source, profile: Mapping[str, Any], receive: Callable[[int, int, Row], None]) -> list[Output]:
            scorer = self._models.get(source)
            outputs = scorer.score_rows([text.prompt for text in texts], profile, receive)
            scorer.clear_cache()
            return outputs

        firsts = score(self._models.reference, self._sampler | {"name": REFERENCE}, of_reference)
        if failure := next((one.failure for one in firsts if one.failure), None):
            raise failure.at("the reference")
        middles = firsts
        if self._floats and self._floats != self._candidate:
            middles = score(self._floats, NEUTRAL, of_floats)
        others = score(self._candidate, self._sampler | {"name": name}, of_candidate)
        held.clear()  # Ended jobs refer to this until the garbage collector runs, which may be rounds later.

        for index, (text, first, middle, other) in enumerate(zip(texts, firsts, middles, others, strict=True)):
            if failure := other.failure or middle.failure:
                if failure.kind == "memory":
                    raise RunError(failure.cause, *failure.fixes, kind="memory")
                if failure.kind == "model":
                    raise CandidateFailed(failure.cause)
                log.warning("%s cannot score some texts, which are left out: %s", name, failure.cause)
                continue
            own = [terms[index, token] for token in range(len(text.parts))]
            compared = with_kl_fields(other, (one["total"] for one in own))
            pairs = {"total": [first, compared], "weights": [first, middle], "arithmetic": [middle, other]}
            for token, part in enumerate(text.parts):
                if part is None:
                    continue
                self._changed += changed[index, token]
                for key, (value, same_top) in (own[token] | {part: own[token]["total"]}).items():
                    self._series[key].add(text.prompt_id, value, same_top)
                    if key in pairs:
                        self._note_worst(key, value, token, part, pairs[key])

    def _compare(self, first: Row, other: Row) -> tuple[float, bool]:
        ours, theirs = first.logprobs, other.logprobs
        if self._added.ids:
            (ours, _), (theirs, _) = self._added.without(ours), self._added.without(theirs)
        return kl(ours, theirs), bool(first.logits.argmax() == other.logits.argmax())

    def _compare_sampled(self, first: Row, other: Row) -> tuple[tuple[float, bool], float]:
        """The KL and the equal top among the tokens that the sampler keeps, and the share of draws that change.

        A token that only one model keeps would make the KL infinite. So both models are renormalised over the tokens
        that either keeps, at the sampler's temperature. The share of draws is exact, and includes every stage.
        """
        size = max(len(first.logits), len(other.logits))
        gaps, is_kept = np.zeros(size, np.float32), np.zeros(size, np.bool_)
        for sign, row in ((1, first), (-1, other)):
            gaps[row.sampled.ids] += sign * np.exp(row.sampled.logprobs())
            is_kept[row.sampled.ids] = True
        changed = float(np.abs(gaps).sum()) / 2
        same_top = first.sampled.best() == other.sampled.best()
        ids = np.flatnonzero(is_kept[: min(len(first.logits), len(other.logits))])
        if not len(ids):
            return (0.0, same_top), changed
        ours, theirs = (_normalised(row.logits[ids] / self._temperature) for row in (first, other))
        return (kl(ours, theirs), same_top), changed

    def _note_worst(self, cause: str, value: float, token: int, part: Part, records: list[Output]) -> None:
        worst = self._worst[cause]
        if value <= (worst[-1][0].kl if len(worst) == _WORST else 0):
            return
        first = records[0]
        before = str(first.extra.get("rendered_prompt") or first.prompt or "")
        before += "".join(one.text or one.label * ("\ufffd" not in one.label) for one in first.tokens[:token])
        likeliest = (list(map(self._chance, own.tokens[token].alternatives)) for own in records)
        worst.append((WorstToken(first.id, token + 1, value, part, before[-_CONTEXT:], *likeliest), records))
        worst.sort(key=lambda entry: -entry[0].kl)
        del worst[_WORST:]

    def _chance(self, token: Alternative) -> tuple[str, float]:
        """A part of a character is written as its bytes, so that two such tokens can be told apart."""
        return token_bytes(self._codec, token.id, token.text).decode(errors="backslashreplace"), math.exp(token.logprob)


def _normalised(logits: Floats) -> Floats:
    peak, log_sum, _ = moments(logits)
    return logits - peak - log_sum
