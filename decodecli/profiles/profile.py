"""A checked profile, and how flat settings become one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import ValidationError

from decodecli.decoding.keys import Keys
from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy
from decodecli.errors import DecodeError, suggest
from decodecli.profiles import catalog
from decodecli.profiles.common import About, Common
from decodecli.profiles.files import Settings
from decodecli.prompts.layout import STAGE_FIELDS
from decodecli.prompts.prompt import Prompt

K = TypeVar("K", bound=Keys)


@dataclass(frozen=True)
class Profile:
    name: str
    about: About
    common: Common
    selection: Selection
    strategy: Strategy
    stages: tuple[Stage, ...]  # all that the strategy takes, active or not
    given: Settings

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every key that bears on the output, defaults included. It is itself a valid profile."""
        found = {"strategy": self.strategy.key}
        for part in (self.strategy, *self.stages, self.common, self.selection):
            found |= part.model_dump()
        return found

    @property
    def changed(self) -> dict[str, Any]:
        """The settings that do something. A search's main keys count even at their defaults, which are not neutral."""
        found = {"strategy": self.strategy.key}
        found |= self.strategy.model_dump(include={"num_beams", "top_k", "penalty_alpha", "mirostat_tau"})
        active = [stage for stage in self.stages if stage.active]
        for part in (self.strategy, *active, self.common, self.selection):
            found |= part.model_dump(exclude_defaults=True)
        return found

    @property
    def active_stages(self) -> list[Stage]:
        """In the order that they run: unlisted penalties, then what `order` lists, then unlisted filters."""
        listed = stage_keys(self.common.order)

        def place(stage: Stage) -> tuple[int, int]:
            if stage.key in listed:
                return 1, listed.index(stage.key)
            if stage.sampling:
                return 2, stage.order
            return 0, stage.order

        stages = (*self.stages, *self.strategy.own_stages())
        return sorted((stage for stage in stages if stage.active), key=place)

    def for_prompt(self, prompt: Prompt) -> "Profile":
        """With the prompt's own keys in the active stages that take them. It is itself if there are none."""
        stages = []
        for stage in self.stages:
            keys = [key for key in STAGE_FIELDS if key in prompt.fields and key in type(stage).model_fields]
            own = {key: prompt.fields[key] for key in keys}
            stages.append(stage.model_copy(update=own) if own and stage.active else stage)
        return self if tuple(stages) == self.stages else replace(self, stages=tuple(stages))

    def own_settings(self, prompt: Prompt) -> dict[str, Any]:
        """The keys, other than the prefix, that a prompt may set for itself, as they stand for this one."""
        settings = self.for_prompt(prompt).settings
        return self.common.chat_settings(prompt) | {key: settings.get(key) for key in STAGE_FIELDS}

    @property
    def outputs(self) -> int:
        """How many outputs each prompt gets."""
        return self.selection.keep if self.selection.select else self.common.num_return_sequences

    @property
    def outputs_can_differ(self) -> bool:
        stage_draws = any(stage.by_chance and stage.active for stage in self.stages)
        greedy = any(stage.leaves_one_token for stage in self.stages) and not stage_draws
        return self.strategy.ranks_outputs or (self.strategy.samples and not greedy)


def build(name: str, settings: Settings) -> Profile:
    """`settings` holds known keys only, and no nulls."""
    strategy = build_strategy(name, settings)
    taken = catalog.keys_taken(strategy)
    for key, setting in settings.items():
        if key not in taken:
            raise DecodeError(f"{setting.origin}: strategy {strategy.key} would ignore {key}", _cure(strategy, key))
    for key in strategy.required:
        if key not in settings:
            raise DecodeError(f"{settings['strategy'].origin}: strategy {strategy.key} needs the key {key}", "set it")

    stages = tuple(validate(stage, settings) for stage in catalog.all_stages() if strategy.takes(stage))
    profile = Profile(
        name=name,
        about=validate(About, settings),
        common=validate(Common, settings),
        selection=validate(Selection, settings),
        strategy=strategy,
        stages=stages,
        given=settings,
    )
    try:
        _check_together(profile)
    except ValueError as error:
        key = next((key for key in settings if str(error).startswith(key)), "strategy")
        raise DecodeError(f"{settings[key].origin}: {error}") from None
    return profile


def build_strategy(name: str, settings: Settings) -> Strategy:
    known = catalog.all_strategies()
    if "strategy" not in settings:
        raise DecodeError(f"{name}: the key strategy is required", f"choose from {', '.join(known)}")
    setting = settings["strategy"]
    spelled = str(setting.value).replace("-", "_")
    if spelled not in known:
        advice = suggest(spelled, known) or f"choose from {', '.join(known)}"
        raise DecodeError(f"{setting.origin}: strategy: unknown strategy {setting.value!r}", advice)
    return validate(known[spelled], settings)


def validate(declaration: type[K], settings: Settings) -> K:
    own = {key: settings[key] for key in declaration.model_fields if key in settings}
    try:
        return declaration.model_validate({key: setting.value for key, setting in own.items()})
    except ValidationError as failure:
        raise DecodeError(_describe(failure, own)) from None


def _describe(failure: ValidationError, given: Settings) -> str:
    """pydantic's first complaint as one line, with the place where its key was set."""
    errors = failure.errors()
    first = errors[0]
    # A key that takes several types has an error for each.
    expected = dict.fromkeys(error["msg"] for error in errors if error["loc"][:1] == first["loc"][:1])
    message = " or ".join(expected).removeprefix("Value error, ")
    message = message.replace(" or Input should be ", " or ").replace("Input should", "should")

    if first["loc"]:
        key = str(first["loc"][0])
    else:  # A check across keys starts its message with the key at fault.
        named = [key for key in given if message.startswith(key)]
        key = (named or list(given))[0]
    if not message.startswith(key):
        message = f"{key}: {message}"
    if first["type"] != "value_error":
        message += f", got {first['input']!r:.60}"
    return f"{given[key].origin}: {message}"


def _check_together(profile: Profile) -> None:
    """Each message starts with the key at fault."""
    common = profile.common
    minimum = profile.settings["min_new_tokens"]
    if minimum > common.max_new_tokens:
        raise ValueError(f"min_new_tokens is {minimum}, above max_new_tokens, {common.max_new_tokens}; raise that")
    if common.chat_keys and common.chat is False:
        raise ValueError(f"{common.chat_keys[0]} needs the chat template, but chat is false; remove one of them")
    if common.num_return_sequences > 1 and not profile.outputs_can_differ:
        raise ValueError("num_return_sequences is above 1, but every output would be the same; sample, or use beam")
    profile.strategy.check(common.num_return_sequences, profile.active_stages)
    profile.selection.check(common.num_return_sequences)
    _check_none_is_ignored(profile)


def _check_none_is_ignored(profile: Profile) -> None:
    """A stage's further keys need its main one, even if that is set to off. Stages may share such a key."""
    wanted = [stage for stage in profile.stages if stage.active or stage.key in profile.given]
    heeded = {key for stage in wanted for key in type(stage).model_fields}
    for stage in profile.stages:
        for key in stage.model_dump(exclude_defaults=True).keys() - heeded:
            raise ValueError(f"{key} would be ignored without {stage.name}; set that too")


def stage_keys(names: Sequence[str]) -> list[str]:
    """The profile key `order`, with aliases spelled out."""
    movable = [stage for stage in catalog.all_stages() if stage.movable]
    known = {name: stage.key for stage in movable for name in (stage.key, stage.alias) if name}
    keys: list[str] = []
    for name in names:
        if name not in known:
            advice = suggest(name, known) or f"choose from {', '.join(stage.key for stage in movable)}"
            raise ValueError(f"order names {name!r}, which is not a stage that can be moved; {advice}")
        if known[name] in keys:
            raise ValueError(f"order names {name} twice; remove one")
        keys.append(known[name])
    return keys


def _cure(strategy: Strategy, key: str) -> str:
    cure = f"remove it, or use a strategy that takes it: {', '.join(catalog.strategies_taking(key))}"
    if "do_sample" in type(strategy).model_fields and _is_sampling_key(key):
        return f"set do_sample: true, {cure}"
    return cure


def _is_sampling_key(key: str) -> bool:
    return any(stage.sampling and key in stage.model_fields for stage in catalog.all_stages())
