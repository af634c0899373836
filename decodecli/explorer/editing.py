"""The edits that make new branches from the current one. An edit that raises `DecodeError` has changed nothing."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from decodecli import DecodeError, Output
from decodecli.explorer.branch import Branch, Force, ForkRequest, GenerateRequest, PromptInput, Request
from decodecli.explorer.inspecting import up_to
from decodecli.explorer.session import Session
from decodecli.explorer.settings import (
    Settings,
    format_value,
    needs_sampling,
    new_seed,
    to_profile,
    with_flags,
    with_seed,
    with_strategy,
)
from decodecli.profiles.common import FIXED_IN_A_BRANCH
from decodecli.profiles.resolve import from_mapping
from decodecli.records.identity import is_named
from decodecli.records.output import common_prefix_length
from decodecli.study.names import split_name

_MORE_TOKENS = 64
_STOP_SECONDS = 1.0  # A stopped branch gets this long to be decoded again from the prefix cache.


async def force(session: Session, forced: Force, step: int | None = None) -> None:
    """Fork with these tokens or this text, by default at the cursor."""
    branch = session.current
    step = step or branch.step
    branch.output.token_at(step)
    fork = ForkRequest(f"{branch.output.profile}@{step}", branch.settings, branch.output, step, forced)
    try:
        await session.add([fork], fork.step)
    except DecodeError as error:
        if not isinstance(forced, str) or error.key != "max_new_tokens":
            raise
        limit = max(fork.settings["max_new_tokens"], fork.step + len(forced.encode()))  # A token is a byte or more.
        await session.add([replace(fork, settings=fork.settings | {"max_new_tokens": limit})], fork.step)


async def resample(session: Session) -> None:
    """Fork at the cursor with a new seed."""
    branch = session.current
    if not to_profile(branch.settings).strategy.samples:
        cause = f"{branch.settings['strategy']} does not sample, so a new seed would change nothing"
        raise DecodeError(cause, "press t to change the strategy")
    branch.output.token_at(branch.step)
    seed = branch.settings.get("seed")
    while seed == branch.settings.get("seed"):
        seed = new_seed()
    name = _with_override(branch.output.profile + (f"@{branch.step}" if branch.step > 1 else ""), "seed", seed)
    await session.add([ForkRequest(name, branch.settings | {"seed": seed}, branch.output, branch.step)], branch.step)


async def extend(session: Session) -> None:
    """Continue the output past its token limit."""
    branch = session.current
    length = len(branch.output.tokens)
    if not branch.request and branch.output.finish_reason not in ("length", "error"):
        cause = f"this output ended with {branch.output.finish_reason}, not at a limit"
        raise DecodeError(cause, "branch on another token at its end")
    limit = (branch.settings["max_new_tokens"] if branch.request else length) + _MORE_TOKENS
    settings = branch.settings | {"max_new_tokens": limit, "max_length": None}
    name = _with_override(branch.output.profile, "max_new_tokens", limit)
    profile = to_profile(settings)
    request = _rerun(branch, name, settings)
    if not branch.request and (profile.strategy.ranks_outputs or profile.selection.select):
        request = ForkRequest(name, settings, branch.output, length + 1)  # A longer search could choose another start.
    await session.add([request], length + 1)


async def stop(session: Session) -> None:
    """End each generating branch by making its present length its limit, so that its record can still be replayed."""
    shown = {branch: (request, branch.output) for branch, request in session.generating.items()}
    stopped = await session.engine.call(lambda: [_stopped(session, *both) for both in shown.values()])
    for branch, (request, _) in zip(shown, stopped, strict=True):
        if branch.request:  # The branch may have finished in the meantime.
            branch.request = request
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(session.finish(shown), _STOP_SECONDS)
    # If the prefix cache has lost a branch's logits, decoding it again would take as long as it did the first time.
    for (branch, (_, output)), (_, preview) in zip(shown.items(), stopped, strict=True):
        if branch.request:
            branch.was_stopped = True
            branch.finish(replace(output, settings=preview.settings))
    session.reschedule()


def _stopped(session: Session, request: Request, output: Output) -> tuple[Request, Output]:
    """The request with the lowest limit that fits the output, its prefix and its forced tokens, and its preview."""
    minimum = request.settings.get("min_new_tokens", 0)
    limit = max(len(output.tokens), 1)
    while True:
        limits = {"max_new_tokens": limit, "min_new_tokens": min(minimum, limit)}
        stopped = replace(request, settings=request.settings | limits)
        try:
            return stopped, session.preview(stopped)
        except DecodeError as error:
            if error.key != "max_new_tokens" or limit >= request.settings["max_new_tokens"]:
                raise
        limit += 1


async def follow(session: Session, token_ids: Sequence[int]) -> None:
    """Fork where these tokens leave the current output, and force the rest of them."""
    branch = session.current
    shared = common_prefix_length(token_ids, branch.output.token_ids)
    if shared == len(token_ids):
        raise DecodeError("this branch has those tokens already", "select another row with ↑ and ↓")
    await force(session, list(token_ids[shared:]), shared + 1)


async def change_setting(session: Session, key: str, value: Any, *, is_notch: bool = False) -> str | None:
    """Generate the branch again with one setting changed. Returns a note about any surprising effect."""
    branch = session.current
    note = None
    if key == "strategy":
        earlier = (one.settings for one in reversed(session.branches) if one.output.settings.get(key) == value)
        settings = with_strategy(branch.settings, str(value), next(earlier, None))
        name = settings["strategy"] + _fork_suffix(branch.output.profile)
    elif needs_sampling(key, to_profile(branch.settings)) and value is not None:
        settings = branch.settings | {"strategy": "sample", key: value}
        name = _with_override(re.sub(r"^greedy\b", "sample", branch.output.profile), key, value)
        note = f"{key} has no effect on greedy decoding, so this branch samples"
    else:
        settings = branch.settings | {key: value}
        name = _with_override(branch.output.profile, key, value)
    settings = with_seed(settings, session.seed)
    request = _rerun(branch, name, settings)
    fixed = [one for one in FIXED_IN_A_BRANCH if settings.get(one) != branch.settings.get(one)]
    if fixed and isinstance(request, ForkRequest):
        request = GenerateRequest(without_forks(name), settings, PromptInput.of(branch.output))
        note = f"{fixed[0]} cannot change within a branch, so this starts from the prompt"
    elif dropped := [one for one in branch.settings if one not in settings and one != key]:
        note = f"dropped {', '.join(dropped)}"
        note += f" until you switch back to {branch.settings[key]}" if key == "strategy" else ""
    elif isinstance(request, ForkRequest) and request.step > 1 and not note:
        note = f"a branch keeps the tokens up to its fork, so only those from step {request.step} on can change"
    held = session.held or (up_to(branch.output, branch.step) if branch.step else None)
    await session.add([request], len(held.tokens) if held else branch.cursor, is_notch=is_notch)
    session.held = None if fixed else held
    return note


async def open_profile(session: Session, spec: str) -> str | None:
    """Run another profile on the current prompt, and pin the current branch beside it. Returns any note."""
    branch = session.current
    shared = {key: branch.settings[key] for key in ("seed", "chat", "system") if key in branch.settings}
    flags = session.flags | from_mapping({key: shared[key] for key in shared.keys() & session.flags}, "this branch")
    profile, unused = with_flags(spec, flags)
    if profile.about.model and not is_named(session.bench.runtime, profile.about.model):
        cause = f"this profile is for the model {profile.about.model}"
        raise DecodeError(cause, "add ,model=null to run it on the loaded one", key="model")
    settings = with_seed(shared | profile.effective_settings, session.seed)
    [added] = await session.add([GenerateRequest(profile.name, settings, PromptInput.of(branch.output))], 1)
    session.pinned = list(dict.fromkeys([*session.pinned, added.parent or added]))
    session.reschedule()
    return f"{profile.name} does not take the command line's {', '.join(unused)}" if unused else None


def _rerun(branch: Branch, name: str, settings: Settings) -> Request:
    """A request for the same branch under other settings. A fork keeps the tokens that it was given."""
    if branch.request:
        return replace(branch.request, name=name, settings=settings)
    if given := branch.output.extra.get("given_tokens"):
        return ForkRequest(name, settings, branch.output, given + 1)
    return GenerateRequest(name, settings, PromptInput.of(branch.output))


def _with_override(name: str, key: str, value: Any) -> str:
    """Add an override to a branch's name, in front of its forks, as in `top_p,temperature=0.7@12`."""
    profile, overrides = split_name(without_forks(name))
    typed = format_value(value) or "null"
    overrides[key] = typed if re.fullmatch(r"[\w.+-]{1,20}", typed) else "…"
    return ",".join([profile, *(f"{one}={text}" for one, text in overrides.items())]) + _fork_suffix(name)


def _fork_suffix(name: str) -> str:
    return "".join(re.findall(r"@\d+", name))


def without_forks(name: str) -> str:
    return re.sub(r"@\d+(-\d+)?", "", name)
