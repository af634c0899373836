"""What a job will need, so that it waits its turn or is refused before the system has to kill the process."""

from collections import defaultdict
from collections.abc import Hashable

from decodecli.decoding.job import Job
from decodecli.decoding.rules import Rules
from decodecli.engine.budget import Budget, Need
from decodecli.engine.edges import Edge
from decodecli.errors import DecodeError

CHUNK = 128  # Given tokens are read this many at a time, since each has a row of logits.

_COPIES_OF_LOGITS = 4  # The stages work on copies.
_CACHE_SLACK = 1.5  # Unless its pool is fixed, a cache grows by half at a time.
_HORIZON = 1024  # The new tokens to plan for. A higher limit is seldom reached.


def sizes(job: Job, rows: int) -> dict[Need, float]:
    """A prompt is its own owner, so that it counts once for all the jobs that share it."""
    needs: dict[Need, float] = defaultdict(float)
    needs[Need(job)] = _logit_bytes(job.rules, rows)
    for prompt in (*job.rules.contexts, *job.rules.aside):
        needs[_in_cache(prompt, hash((prompt.origin, prompt.tokens)))] = _prompt_bytes(prompt)
        needs[_in_cache(prompt, job)] += _slack(prompt) * _output_bytes(job.rules, prompt, rows)
    return needs


def check_fits(rules: Rules, rows: int, budget: Budget) -> None:
    """Raises `DecodeError` if a job could not run even alone."""
    needs: dict[Need, float] = defaultdict(float)  # Each is owned by its cure.
    for prompt in rules.contexts:
        needs[_in_cache(prompt, "shorten the prompt")] += _prompt_bytes(prompt)
    needs[Need("lower num_beams, top_k or num_return_sequences")] = _logit_bytes(rules, rows)
    if rows > 1:  # One row takes its memory slowly and usually ends early. A wide search does neither.
        for prompt in (*rules.contexts, *rules.aside):
            need = _in_cache(prompt, "lower num_beams, top_k or max_new_tokens")
            needs[need] += _output_bytes(rules, prompt, rows) / 2

    for pool, total in budget.overdrawn(needs).items():
        cure = max((need for need in needs if need.pool is pool), key=lambda need: needs[need]).owner
        room = budget.room_in(pool)
        if pool is None:
            raise DecodeError(
                f"this needs about {total / 1e9:,.1f} GB of memory, and {room / 1e9:.1f} GB is free; {cure}"
            )
        raise DecodeError(
            f"this needs about {total / 1e6:,.1f} MB of cache, and the pool has {room / 1e6:,.1f} MB; "
            f"raise --pool-size, or {cure}"
        )


def _in_cache(prompt: Edge, owner: Hashable) -> Need:
    runner = prompt.origin.runner
    return Need(owner, None if runner.shape.pool_bytes is None else runner)


def _slack(prompt: Edge) -> float:
    return _CACHE_SLACK if prompt.origin.runner.shape.pool_bytes is None else 1


def _prompt_bytes(prompt: Edge) -> float:
    shape = prompt.origin.runner.shape
    length = len(prompt.tokens) + len(prompt.origin.source)
    return _slack(prompt) * length * shape.token_bytes + length**2 * shape.pair_bytes


def _logit_bytes(rules: Rules, rows: int) -> float:
    at_once = max(rows, min(len(rules.given), CHUNK))
    return len(rules.contexts) * at_once * rules.vocabulary.size * 4 * _COPIES_OF_LOGITS


def _output_bytes(rules: Rules, prompt: Edge, rows: int) -> float:
    """After that prompt, if every row goes its own way to the limit."""
    length = max(min(rules.limit, _HORIZON), min(len(rules.given), len(rules.view_at(0))))
    return rows * length * prompt.origin.runner.shape.token_bytes
