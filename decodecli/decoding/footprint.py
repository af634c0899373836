"""What a job will need, so that it waits its turn or is refused before the system has to kill the process."""

from collections import defaultdict
from typing import NamedTuple

from decodecli.decoding.job import Job
from decodecli.decoding.rules import Rules
from decodecli.engine.budget import Budget, Need
from decodecli.engine.edges import Edge
from decodecli.errors import DecodeError
from decodecli.models.runners.contract import Runner

CHUNK = 128  # Given tokens are read this many at a time, since each has a row of logits.

_COPIES_OF_LOGITS = 4  # The stages work on copies.
_CACHE_SLACK = 1.5  # Unless its pool is fixed, a cache grows by half at a time.
_HORIZON = 1024  # The new tokens to plan for. A higher limit is seldom reached.


def sizes(job: Job, rows: int) -> dict[Need, float]:
    """A prompt is its own owner, so that it counts once for all the jobs that share it."""
    needs: dict[Need, float] = defaultdict(float)
    needs[Need(job)] = _logit_bytes(job.rules, rows)
    for prompt in (*job.rules.contexts, *job.rules.aside):
        owner = hash((prompt.origin, prompt.tokens))
        pool = _pool_of(prompt)
        needs[Need(owner, pool)] = _prompt_bytes(prompt)
        needs[Need((owner, "pairs"))] = _pair_bytes(prompt)
        if pool is None:
            needs[Need(job)] += _CACHE_SLACK * _output_bytes(job.rules, prompt, rows, _HORIZON)
        else:  # Jobs that outgrew a fixed pool together would all fail.
            needs[Need(job, pool)] += _output_bytes(job.rules, prompt, rows, job.rules.limit)
    return needs


def check_fits(rules: Rules, rows: int, budget: Budget) -> None:
    """Raises `DecodeError` if a job could not run even alone."""
    parts = [_Part("lower num_beams, top_k or num_return_sequences", None, _logit_bytes(rules, rows))]
    for prompt in rules.contexts:
        parts.append(_Part("shorten the prompt", _pool_of(prompt), _prompt_bytes(prompt)))
        parts.append(_Part("shorten the prompt", None, _pair_bytes(prompt)))
    if rows > 1:  # One row takes its memory slowly and usually ends early. A wide search does neither.
        for prompt in (*rules.contexts, *rules.aside):
            size = _output_bytes(rules, prompt, rows, _HORIZON) / 2
            parts.append(_Part("lower num_beams, top_k or max_new_tokens", _pool_of(prompt), size))

    for pool in dict.fromkeys(part.pool for part in parts):
        own = [part for part in parts if part.pool is pool]
        total = sum(part.size for part in own)
        room = budget.room_in(pool)
        if total <= room:
            continue
        cure = max(own, key=lambda part: part.size).cure
        if pool is None:
            amounts = f"{total / 1e9:,.1f} GB of memory, and {room / 1e9:.1f} GB is free"
            raise DecodeError(f"this needs about {amounts}", cure)
        amounts = f"{total / 1e6:,.1f} MB of cache, and the pool has {room / 1e6:,.1f} MB"
        raise DecodeError(f"this needs about {amounts}", f"raise --pool-size, or {cure}")


class _Part(NamedTuple):
    cure: str
    pool: Runner | None
    size: float


def _pool_of(prompt: Edge) -> Runner | None:
    runner = prompt.origin.runner
    return None if runner.shape.pool_bytes is None else runner


def _length(prompt: Edge) -> int:
    return len(prompt.tokens) + len(prompt.origin.source)


def _prompt_bytes(prompt: Edge) -> float:
    slack = _CACHE_SLACK if _pool_of(prompt) is None else 1
    return slack * _length(prompt) * prompt.origin.runner.shape.token_bytes


def _pair_bytes(prompt: Edge) -> float:
    return _length(prompt) ** 2 * prompt.origin.runner.shape.pair_bytes


def _logit_bytes(rules: Rules, rows: int) -> float:
    at_once = max(rows, min(len(rules.given), CHUNK))
    return len(rules.contexts) * at_once * rules.vocabulary.size * 4 * _COPIES_OF_LOGITS


def _output_bytes(rules: Rules, prompt: Edge, rows: int, horizon: int) -> float:
    """After that prompt, if every row goes its own way to the limit or the horizon."""
    length = max(min(rules.limit, horizon), min(len(rules.given), len(rules.view_at(0))))
    return rows * length * prompt.origin.runner.shape.token_bytes
