"""The probability of a server's tokens under a candidate sampler.

The penalties, the temperature and the filters follow the stages of the same names, but run on all steps at once, and on
a summary of each row of logits. Their cut-offs are soft, because the server's logits are known only roughly.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from decodecli.models.arrays import Floats, Ints, Mask

HEAD = 64  # The likeliest tokens of a step each have a column.
_TAIL_BINS = 32  # The other tokens share this many columns, whose widths grow geometrically.
_BIN_SOFTNESS = 0.1  # A cut-off inside a bin, or among estimated logits, is at least this soft.
_LOWEST_LOGIT = -1e4  # This stands for -inf, which would make NaNs in a difference.
_TINY = np.float32(1e-30)

# The noise, in nats, in a difference of two logits. Each is the least that its source of logits is taken to have.
WHOLE_HEAD_NOISE = 0.02  # The server lists the whole head.
SHORT_LIST_NOISE = 0.05  # The server lists fewer tokens, so more of the tail is estimated.
ARITHMETIC_NOISE = 0.1  # The scorer has the server's weights, but not its arithmetic.

OFF: dict[str, float] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
PENALTIES: dict[str, float] = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
OFF |= PENALTIES

Order = tuple[str, ...]
TEMPERATURE_FIRST: Order = ("temperature", "top_k", "top_p", "min_p")  # As in decode and transformers.
TEMPERATURE_LAST: Order = ("top_k", "top_p", "min_p", "temperature")  # As in llama.cpp and Ollama.
MIN_P_FIRST: Order = ("temperature", "min_p", "top_k", "top_p")  # As in vLLM.


class Window(NamedTuple):
    """The tokens that the penalties count. The repetition penalty always counts the prompt's too."""

    size: int  # 0 is the whole text.
    count_prompt: bool


LAST_64 = Window(64, count_prompt=True)  # As in llama.cpp and Ollama.
WHOLE_TEXT = Window(0, count_prompt=False)  # As in decode, vLLM and OpenAI's API.


class Sampler(NamedTuple):
    """A candidate. Its penalties run first, and then the stages of `order`."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    order: Order = TEMPERATURE_FIRST
    window: Window = WHOLE_TEXT

    def is_on(self, key: str) -> bool:
        return bool(getattr(self, key) != OFF[key])

    @property
    def penalises(self) -> bool:
        return any(map(self.is_on, PENALTIES))

    @property
    def running_order(self) -> Order:
        return tuple(filter(self.is_on, self.order))

    def changed(self, key: str, value: object) -> "Sampler":
        return self._replace(**{key: value})  # type: ignore[arg-type]

    def to_settings(self) -> dict[str, object]:
        """The sampler as profile keys."""
        settings: dict[str, object] = {key: getattr(self, key) for key in OFF} | {"order": list(self.running_order)}
        if self.is_on("repetition_penalty"):
            settings["repetition_window"] = self.window.size
        if self.is_on("frequency_penalty") or self.is_on("presence_penalty"):
            settings |= {"count_window": self.window.size, "count_prompt": self.window.count_prompt}
        return settings


@cache
def column_edges(size: int) -> Ints:
    """The 0-based rank at which each column starts, and then `size`, which is that of the vocabulary."""
    head = min(HEAD, size)
    tail = np.geomspace(head, size, _TAIL_BINS + 1).round().astype(np.int64)
    return np.unique(np.concatenate([np.arange(head), tail]))


def summarise(descending: Floats) -> Floats:
    """Sorted logits [vocabulary] as columns. A bin has the logit that gives its tokens their mean probability."""
    edges = column_edges(len(descending))
    logits = np.maximum(descending, _LOWEST_LOGIT)
    peaks, sizes = logits[edges[:-1]], np.diff(edges)
    sums = np.add.reduceat(np.exp(logits - np.repeat(peaks, sizes)), edges[:-1])
    summary: Floats = (peaks + np.log(sums / sizes)).astype(np.float32)
    return summary


class Context(NamedTuple):
    """What is needed to draw a step's token again, without running the scorer."""

    request: int  # The number of the request that the step came from.
    prefix: str  # The output before the step.
    ids: Sequence[int]  # The whole prompt and output, which the steps of one output share.
    start: int  # The output's position in `ids`.
    position: int  # The step's position in `ids`.
    head: Ints  # The ids of the step's first columns.
    log_total: float  # The log of the sum of the exponentials of the step's logits.


class Step(NamedTuple):
    """One token that the server drew, and the distribution that it drew from."""

    logits: Floats  # [columns], descending
    chosen: int  # The drawn token's column.
    exact: int = HEAD  # The logits after this many columns are estimates.
    # For each window: whether the repetition penalty applies to each column's token, and its count [2, columns].
    repeats: Mapping[Window, Ints] = {}
    continues: Mask | None = None  # Whether each column's token would repeat a run of three tokens: [columns].
    text: str = ""  # The drawn token.
    after: str = ""  # The end of the output before it.
    context: Context | None = None


class _Penalised(NamedTuple):
    """Each array but the last is [steps, columns], with the likeliest tokens first."""

    logits: Floats  # The largest is 0.
    sizes: Floats
    log_ranks: Floats
    sharpness: Floats  # The inverse of the softness.
    columns: Ints | None  # The column that each place had before the penalties, if they moved any.
    chosen: Ints  # [steps]


@dataclass
class Likelihood:
    """`noise` is the scale, in nats, of the error in a difference of two logits."""

    steps: Sequence[Step]
    vocabulary_size: int
    noise: float
    _scores: dict[Sampler, float] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.logits = np.array([step.logits for step in self.steps], np.float32)  # [steps, columns]
        self.chosen = np.array([step.chosen for step in self.steps])
        self.rows = np.arange(len(self.steps))
        self.sizes = np.diff(column_edges(self.vocabulary_size)).astype(np.float32)  # [columns]
        self.repeats = {
            window: np.array([step.repeats[window] for step in self.steps], np.float32).swapaxes(0, 1)
            for window in self.steps[0].repeats
        }
        is_exact = np.arange(len(self.sizes)) < np.array([step.exact for step in self.steps])[:, None]
        self._sharpness = 1 / np.where(is_exact, self.noise, max(self.noise, _BIN_SOFTNESS)).astype(np.float32)
        self._latest: tuple[Sampler, _Penalised] | None = None
        self._unpenalised = self._arrange(self.logits, None)
        self.raw = _normalised(np.exp(self._unpenalised.logits) * self.sizes)
        # This share of tokens is taken to come from the raw distribution, so that no one token decides the result.
        self.stray_share = 0.002 + 0.05 * self.noise

    def __call__(self, sampler: Sampler) -> float:
        """The log-likelihood of all the drawn tokens."""
        if sampler not in self._scores:
            weights, row = self._weights(sampler)
            drawn = weights[self.rows, row.chosen] / weights.sum(axis=1)
            mixed = (1 - self.stray_share) * drawn + self.stray_share * self.raw[self.rows, self.chosen]
            self._scores[sampler] = float(np.log(mixed + _TINY).sum(dtype=np.float64))
        return self._scores[sampler]

    @property
    def tried(self) -> Mapping[Sampler, float]:
        return self._scores

    def probabilities(self, sampler: Sampler) -> Floats:
        """The chance that the sampler draws from each column: [steps, columns]."""
        weights, row = self._weights(sampler)
        if row.columns is not None:
            np.put_along_axis(weights, row.columns, weights.copy(), axis=1)
        return _normalised(weights)

    def _weights(self, sampler: Sampler) -> tuple[Floats, _Penalised]:
        row = self._penalised(sampler)
        kept = row.sizes  # The expected number of each column's tokens that the filters so far have kept.
        temperature = 1.0
        for key in sampler.running_order if sampler.temperature else ():
            if key == "temperature":
                temperature = sampler.temperature
                continue
            # The margin is in nats, and is above 0 for a token that the filter keeps.
            if key == "top_k":
                margin = math.log(sampler.top_k + 0.5) - row.log_ranks
            elif key == "min_p":
                margin = row.logits - temperature * math.log(sampler.min_p)
            else:
                mass = _exp(row.logits / temperature) * kept
                through = mass.cumsum(axis=1)
                before = through - mass * (0.5 + 0.5 / row.sizes)  # In a bin, this is at the middle token.
                odds = np.maximum(before, 1e-12) / np.maximum(through[:, -1:] - before, 1e-12)
                margin = math.log(max(sampler.top_p, 1e-9) / (1 - sampler.top_p)) - np.log(odds)
            passes = 0.5 + 0.5 * np.tanh(0.5 * margin * row.sharpness)  # The logistic function, which cannot overflow.
            passes[:, 0] = 1
            kept = kept * passes
        # Noise in the logits acts as a temperature of its own, which matters only if the sampler's is near 0.
        return _exp(row.logits / max(sampler.temperature, self.noise)) * kept, row

    def _penalised(self, sampler: Sampler) -> _Penalised:
        if not sampler.penalises:
            return self._unpenalised
        penalties = sampler._replace(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, order=())
        if self._latest is None or self._latest[0] != penalties:
            is_repeat, counts = self.repeats[sampler.window]
            factor = 1 + (sampler.repetition_penalty - 1) * is_repeat
            logits = np.where(self.logits > 0, self.logits / factor, self.logits * factor)
            logits -= sampler.frequency_penalty * counts + sampler.presence_penalty * np.minimum(counts, 1)
            self._latest = penalties, self._arrange(logits, np.argsort(-logits, axis=1, kind="stable"))
        return self._latest[1]

    def _arrange(self, logits: Floats, columns: Ints | None) -> _Penalised:
        sizes, sharpness, chosen = self.sizes[None], self._sharpness, self.chosen
        if columns is not None:
            flat = columns + self.rows[:, None] * len(self.sizes)
            logits, sharpness, sizes = logits.take(flat), sharpness.take(flat), self.sizes.take(columns)
            chosen = (columns == self.chosen[:, None]).argmax(axis=1)
        log_ranks = np.log(sizes.cumsum(axis=1) - (sizes - 1) / 2)
        return _Penalised(logits - logits[:, :1], sizes, log_ranks, sharpness, columns, chosen)


def _exp(values: Floats) -> Floats:
    """The floor avoids subnormal numbers, which are many times slower."""
    return np.exp(np.maximum(values, -50))


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(axis=1, keepdims=True)
    return shares
