"""Splitting a stream of prompts into chunks, which are sent to each model or Ray worker in turn."""

from collections.abc import Callable, Iterator, Sequence

from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt


def is_ready(prompts: Iterator[Prompt]) -> bool:
    """Whether the next prompt is available without waiting. Only a pipe may have to wait."""
    return bool(getattr(prompts, "ready", lambda: True)())


def next_chunk(prompts: Iterator[Prompt], limit: float, weight: Callable[[Prompt], int] = lambda _: 1) -> list[Prompt]:
    """Take prompts until their weights add up to `limit`. Only the first prompt is waited for."""
    chunk = []
    total = 0
    for prompt in prompts:
        chunk.append(prompt)
        total += weight(prompt)
        if total >= limit or not is_ready(prompts):
            break
    return chunk


def sequences_per_prompt(profiles: Sequence[Profile]) -> int:
    """About how many sequences one prompt adds to a batch."""
    return sum(max(one.strategy.rows(1), one.common.num_return_sequences) for one in profiles)
