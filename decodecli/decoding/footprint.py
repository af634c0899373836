"""What a job will need, so that it waits its turn or is refused before the system has to kill the process."""

from collections.abc import Hashable

from decodecli.decoding.job import Job
from decodecli.decoding.rules import Rules
from decodecli.engine.edges import Edge
from decodecli.errors import DecodeError

CHUNK = 128  # Given tokens are read this many at a time, since each has a row of logits.

_COPIES_OF_LOGITS = 4  # The stages work on copies.
_CACHE_SLACK = 1.5  # A cache grows by half at a time.
_HORIZON = 1024  # The new tokens to plan for. A higher limit is seldom reached.


def sizes(job: Job, rows: int) -> dict[Hashable, float]:
    """Bytes by owner, so that a prompt counts once for all the jobs that share it."""
    prompts: dict[Hashable, float] = {
        hash((prompt.origin, prompt.tokens)): _prompt_bytes(prompt)
        for prompt in (*job.rules.contexts, *job.rules.aside)
    }
    return prompts | {job: _logit_bytes(job.rules, rows) + _CACHE_SLACK * _output_bytes(job.rules, rows)}


def check_fits(rules: Rules, rows: int, free: float) -> None:
    """Raises `DecodeError` if a job could not run even alone."""
    needs = {
        "shorten the prompt": sum(map(_prompt_bytes, rules.contexts)),
        "lower num_beams, top_k or num_return_sequences": _logit_bytes(rules, rows),
    }
    if rows > 1:  # One row takes its memory slowly and usually ends early. A wide search does neither.
        needs["lower num_beams, top_k or max_new_tokens"] = _output_bytes(rules, rows) / 2
    total = sum(needs.values())
    if total > free:
        cure = max(needs, key=lambda name: needs[name])
        raise DecodeError(f"this needs about {total / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free; {cure}")


def _prompt_bytes(prompt: Edge) -> float:
    shape = prompt.origin.runner.shape
    length = len(prompt.tokens) + len(prompt.origin.source)
    return _CACHE_SLACK * length * shape.token_bytes + length**2 * shape.pair_bytes


def _logit_bytes(rules: Rules, rows: int) -> float:
    at_once = max(rows, min(len(rules.given), CHUNK))
    return len(rules.contexts) * at_once * rules.vocabulary.size * 4 * _COPIES_OF_LOGITS


def _output_bytes(rules: Rules, rows: int) -> float:
    """If every row goes its own way to the limit."""
    token_bytes = sum(prompt.origin.runner.shape.token_bytes for prompt in (*rules.contexts, *rules.aside))
    length = max(min(rules.limit, _HORIZON), min(len(rules.given), len(rules.view_at(0))))
    return rows * length * token_bytes
