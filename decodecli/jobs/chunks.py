"""Prompts a few at a time, for work that is handed from one model or worker to the next."""

from collections.abc import Callable, Iterator, Sequence

from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt


def is_ready(prompts: Iterator[Prompt]) -> bool:
    """Whether the next prompt would come at once. A pipe can say that it would not."""
    return bool(getattr(prompts, "ready", lambda: True)())


def take(prompts: Iterator[Prompt], most: float, weight: Callable[[Prompt], int] = lambda prompt: 1) -> list[Prompt]:
    """Prompts until their weights reach `most`. It waits for the first only."""
    parcel = []
    total = 0
    for prompt in prompts:
        parcel.append(prompt)
        total += weight(prompt)
        if total >= most or not is_ready(prompts):
            break
    return parcel


def rows_of(profiles: Sequence[Profile]) -> int:
    """About how many rows of a pass one prompt takes."""
    return sum(max(one.strategy.rows(1), one.common.num_return_sequences) for one in profiles)
