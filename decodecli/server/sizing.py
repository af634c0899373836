"""Measures a request before it runs, and refuses one whose prompts or reply would be too large."""

from collections.abc import Generator, Sequence
from typing import Any

from decodecli import Workbench
from decodecli.profiles.common import PROMPT_KEYS
from decodecli.server import protocol
from decodecli.server.protocol import APIError
from decodecli.server.settings import RequestSettings

Prompt = str | list[int] | list[dict[str, Any]]


def check_counts(prompts: Sequence[Prompt], settings: RequestSettings) -> None:
    outputs = settings.profile.common.num_return_sequences * settings.copies
    if len(prompts) > 1 and len(prompts) * outputs > protocol.MAX_OUTPUTS:
        field = settings.fields["num_return_sequences"]
        raise APIError(
            f"prompts times {field} is above the limit of {protocol.MAX_OUTPUTS}", field, code="limit_exceeded"
        )


def measure(
    bench: Workbench, prompts: Sequence[Prompt], settings: RequestSettings, *, echo: bool, alternatives: int
) -> Generator[None, None, int]:
    """Return the largest size that the reply can have. This yields between pieces of the work, to let others run."""
    profile = settings.profile
    size = 0
    for prompt in prompts:
        length = yield from _estimate_length(bench, prompt, settings, echo=echo)
        if settings.generates:  # The candidates that `select` discards are in memory too.
            candidates = profile.common.num_return_sequences * settings.copies
            size += candidates * _most_new_tokens(bench, profile.common.max_new_tokens, length)
        if echo:
            size += profile.outputs * settings.copies * length
    size *= 1 + alternatives
    served = settings.base.common
    if size > max(protocol.MAX_REPLY_SIZE, served.num_return_sequences * served.max_new_tokens):
        raise APIError(
            f"the reply could hold {size:,} tokens and alternatives, above the limit of {protocol.MAX_REPLY_SIZE:,}; "
            f"ask for fewer prompts, outputs, new tokens or logprobs{', or leave out echo' if echo else ''}",
            code="limit_exceeded",
        )
    return size


def check_length(bench: Workbench, length: int, field: str, *, echo: bool, is_exact: bool = True) -> None:
    """An estimated length may be too high, so it must be far above a limit to be refused."""
    least = length if is_exact else 0.8 * length - 64
    if bench.window is not None and least > bench.window:
        count = length if is_exact else f"more than {bench.window}"
        message = f"the prompt has {count} tokens, but the model's window holds {bench.window}; shorten it"
        raise APIError(message, field, code="context_length_exceeded")
    if echo and least > protocol.MAX_ECHO_TOKENS:
        message = f"with echo, a prompt may have {protocol.MAX_ECHO_TOKENS:,} tokens; shorten it, or leave out echo"
        raise APIError(message, field, code="limit_exceeded")


def _estimate_length(
    bench: Workbench, prompt: Prompt, settings: RequestSettings, *, echo: bool
) -> Generator[None, None, int]:
    field = settings.fields["prompt"]
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        check_length(bench, len(prompt), field, echo=echo)
        return len(prompt)
    keys = {key: setting for key, setting in settings.profile.given.items() if key in PROMPT_KEYS}
    length = 0
    for length in bench.estimate_tokens(prompt, **keys):
        check_length(bench, length, field, echo=echo, is_exact=False)
        yield
    return length


def _most_new_tokens(bench: Workbench, limit: int, prompt_length: int) -> int:
    if bench.window is None or bench.is_encoder_decoder:
        return limit
    # A long prompt's estimate may be too high, which must not hide the room that is left.
    return min(limit, max(bench.window - int(0.8 * prompt_length), 1))
