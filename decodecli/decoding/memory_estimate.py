"""Estimates a job's memory, so that the job can wait or be refused before the system has to kill the process."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from decodecli.decoding.rules import Rules
from decodecli.engine.budget import Allocation, Budget
from decodecli.engine.task import LogitsRequest
from decodecli.errors import DecodeError, Option
from decodecli.models.runners.contract import Runner

_GIVEN_CHUNK = 128  # Given tokens run this many at a time, because each one produces a row of logits.

_COPIES_OF_LOGITS = 4  # Stages work on copies of a row.
_COPIES_OF_STATE = 3  # During a pass, a recurrent state exists as it was, in the batch, and as it has become.
_GROWTH_SLACK = 1.5  # A KV cache without a limit grows by half at a time.
_PLANNED_TOKENS = 1024  # Outputs are assumed to be no longer than this, since a higher limit is seldom reached.


def given_chunk(exits: int) -> int:
    """How many given tokens run at a time, if each also has this many early exits."""
    return max(_GIVEN_CHUNK // (1 + exits), 2)


def estimate_memory(job: Hashable, rules: Rules, rows: int, exits: int) -> dict[Allocation, float]:
    """The bytes that a job may come to hold. A prompt's KV cache is keyed by the prompt, so that jobs can share it."""
    sizes: dict[Allocation, float] = defaultdict(float)
    sizes[Allocation(job)] = _logit_bytes(rules, rows, exits)
    for prefill in (rules.prefill, *rules.contexts.values()):
        prompt = hash((prefill.root, prefill.tokens))
        pool = _fixed_pool(prefill)
        sizes[Allocation(prompt, pool)] = _prompt_kv_bytes(prefill)
        sizes[Allocation((prompt, "attention"))] = _attention_bytes(prefill)
        sizes[Allocation(job, pool)] += _recurrent_bytes(prefill, rows)
        if pool is None:
            sizes[Allocation(job)] += _GROWTH_SLACK * _output_kv_bytes(rules, prefill, rows, _PLANNED_TOKENS)
        else:  # The whole limit is reserved, because jobs that outgrew a fixed pool together would all fail.
            sizes[Allocation(job, pool)] += _output_kv_bytes(rules, prefill, rows, rules.limit)
    return sizes


class _Part(NamedTuple):
    fix: str  # The way to make this part smaller.
    pool: Runner | None
    size: float


def check_fits(rules: Rules, rows: int, budget: Budget) -> None:
    """Raise `DecodeError` if a job could not run even with the engine to itself."""
    parts = [_Part("lower num_beams, top_k or num_return_sequences", None, _logit_bytes(rules, rows))]
    for prefill in rules.prefills.values():
        parts.append(_Part("shorten the prompt", _fixed_pool(prefill), _prompt_kv_bytes(prefill)))
        parts.append(_Part("shorten the prompt", None, _attention_bytes(prefill)))
        parts.append(_Part("lower num_beams or top_k", _fixed_pool(prefill), _recurrent_bytes(prefill, rows)))
    if rows > 1:  # A single sequence grows slowly and usually ends early, so only wide searches count their outputs.
        for prefill in (rules.prefill, *rules.contexts.values()):
            size = _output_kv_bytes(rules, prefill, rows, _PLANNED_TOKENS) / 2  # Beams share about half their tokens.
            parts.append(_Part("lower num_beams, top_k or max_new_tokens", _fixed_pool(prefill), size))
    for pool in dict.fromkeys(part.pool for part in parts):
        own = [part for part in parts if part.pool is pool]
        total = sum(part.size for part in own)
        capacity = budget.capacity(pool)
        if total <= capacity:
            continue
        fix = max(own, key=lambda part: part.size).fix
        if pool is None:
            amounts = f"{total / 1e9:,.1f} GB of memory, and {capacity / 1e9:.1f} GB is free"
            raise DecodeError(f"this needs about {amounts}", fix, kind="memory")
        amounts = f"{total / 1e6:,.1f} MB of KV cache, and the pool has {capacity / 1e6:,.1f} MB"
        raise DecodeError(f"this needs about {amounts}", Option("raise {}", "pool_size"), fix, kind="memory")


def _fixed_pool(prefill: LogitsRequest) -> Runner | None:
    runner = prefill.root.runner
    return None if runner.shape.pool_bytes is None else runner


def _length(prefill: LogitsRequest) -> int:
    return len(prefill.tokens) + len(prefill.root.source)


def _prompt_kv_bytes(prefill: LogitsRequest) -> float:
    slack = _GROWTH_SLACK if _fixed_pool(prefill) is None else 1
    return slack * _length(prefill) * prefill.root.runner.shape.token_bytes


def _attention_bytes(prefill: LogitsRequest) -> float:
    """The prompt's attention matrix, for a runner that builds all of it at once."""
    return _length(prefill) ** 2 * prefill.root.runner.shape.pair_bytes


def _recurrent_bytes(prefill: LogitsRequest, rows: int) -> float:
    return rows * _COPIES_OF_STATE * prefill.root.runner.shape.state_bytes


def _logit_bytes(rules: Rules, rows: int, exits: int = 0) -> float:
    known = len(rules.given) + sum(len(one.tokens) for one in rules.continuations)
    at_once = max(rows, min(known, given_chunk(exits)))
    return (len(rules.prefills) + exits) * at_once * rules.vocabulary.size * 4 * _COPIES_OF_LOGITS


def _output_kv_bytes(rules: Rules, prefill: LogitsRequest, rows: int, most_tokens: int) -> float:
    """The KV cache of the generated tokens, if the rows share none of them."""
    length = max(min(rules.limit, most_tokens), min(len(rules.given), len(rules.window_at(0))))
    return rows * length * prefill.root.runner.shape.token_bytes
