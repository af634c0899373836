"""A validated profile, and the function that builds one from flat settings."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import ValidationError

from decodecli.decoding.keys import Keys
from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Ranker, Strategy
from decodecli.decoding.thinking import by_phase
from decodecli.errors import DecodeError, suggest
from decodecli.profiles import catalog
from decodecli.profiles.common import About, Common
from decodecli.profiles.files import Setting, Settings, is_example
from decodecli.profiles.values import about_key, from_python
from decodecli.prompts.prompt import Prompt
from decodecli.records.thinking import DEFAULT_TAGS

K = TypeVar("K", bound=Keys)


@dataclass(frozen=True)
class Profile:
    name: str
    about: About
    common: Common
    selection: Selection
    strategy: Strategy
    stages: tuple[Stage, ...]  # Every stage that the strategy takes, whether or not it is active.
    given: Settings  # The keys that were set, each with the place where it was set.

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every key that affects the output, including defaults. The result is itself a valid profile."""
        found = {"strategy": self.strategy.key}
        for part in (self.strategy, *self.stages, self.common, self.selection):
            found |= part.model_dump()
        return found

    @property
    def changed(self) -> dict[str, Any]:
        """The settings that have an effect. A strategy's main keys are included even at their defaults."""
        found = {"strategy": self.strategy.key}
        found |= self.strategy.model_dump(include={"num_beams", "top_k", "penalty_alpha", "mirostat_tau"})
        active = [stage for stage in self.stages if stage.active]
        for part in (self.strategy, *active, self.common, self.selection):
            found |= part.model_dump(exclude_defaults=True)
        return found

    @property
    def effective_settings(self) -> dict[str, Any]:
        """The settings to show or to save: those that have an effect, the length limit, and any required key."""
        required = {key: self.settings[key] for key in self.strategy.required}
        return self.changed | required | {"max_new_tokens": self.common.max_new_tokens}

    @property
    def active_stages(self) -> list[Stage]:
        """The stages in running order: unlisted penalties, then what `order` lists, then unlisted filters."""
        listed = stage_keys(self.common.order)

        def place(stage: Stage) -> tuple[int, int]:
            if stage.key in listed:
                return 1, listed.index(stage.key)
            if stage.sampling:
                return 2, stage.order
            return 0, stage.order

        stages = (*map(self._by_phase, self.stages), *self.strategy.own_stages())
        return sorted((stage for stage in stages if stage.active and not stage.keys_only), key=place)

    def _by_phase(self, stage: Stage) -> Stage:
        """The stage, together with its setting inside a thought if `while_thinking` changes that."""
        fields = type(stage).model_fields
        own = {key: from_python(key, value) for key, value in self.while_thinking.items() if key in fields}
        if not own:
            return stage
        inside = {key: Setting(value, "while_thinking") for key, value in (stage.model_dump() | own).items()}
        without_nulls = {key: setting for key, setting in inside.items() if setting.value is not None}
        return by_phase(type(stage))(outside=stage, inside=validate(type(stage), without_nulls))

    def _built_in(self, key: str, default: Any = None) -> Any:
        """The value of a key, unless a plug-in has taken that key over for a purpose of its own."""
        owners = (stage for stage in self.stages if stage.replaceable and key in type(stage).model_fields)
        return next((getattr(stage, key) for stage in owners), default)

    @cached_property
    def thinking_tags(self) -> tuple[str, ...]:
        return tuple(self._built_in("thinking_tags", DEFAULT_TAGS))

    @cached_property
    def has_thinking_budget(self) -> bool:
        return self._built_in("thinking_budget") is not None

    @cached_property
    def think_first(self) -> bool:
        return self.has_thinking_budget if (chosen := self._built_in("think_first")) is None else bool(chosen)

    @cached_property
    def while_thinking(self) -> dict[str, Any]:
        return dict(self._built_in("while_thinking", {}))

    def for_prompt(self, prompt: Prompt) -> "Profile":
        """The profile with a prompt's own keys applied to its strategy and active stages. Without any, `self`."""
        own = {key: prompt.fields[key] for key in self.per_prompt_keys if key in prompt.fields}
        if prompt.text != self.about.prompt:
            own = dict.fromkeys(self._example_keys) | own

        def updated(part: K) -> K:
            update = {key: value for key, value in own.items() if key in type(part).model_fields}
            return part.model_copy(update=update) if update else part

        strategy = updated(self.strategy)
        stages = tuple(updated(stage) if stage.active else stage for stage in self.stages)
        is_same = (strategy, stages) == (self.strategy, self.stages)
        return self if is_same else replace(self, strategy=strategy, stages=stages)

    @property
    def per_prompt_keys(self) -> list[str]:
        return catalog.per_prompt_keys(self.strategy.key)

    @cached_property
    def _example_keys(self) -> list[str]:
        """The strategy's keys whose values belong to the example prompt of its shipped profile, and to no other."""
        keys = self.given.keys() & self.per_prompt_keys & type(self.strategy).model_fields.keys()
        return [key for key in keys if is_example(self.strategy.key, key, self.given[key])]

    def own_settings(self, prompt: Prompt) -> dict[str, Any]:
        """The keys, other than the prefix, that a prompt may set for itself, with their values for this prompt."""
        settings = self.for_prompt(prompt).settings
        return self.common.chat_settings(prompt) | {key: settings.get(key) for key in self.per_prompt_keys}

    @property
    def outputs(self) -> int:
        """How many outputs each prompt gets."""
        return self.selection.keep if self.selection.select else self.common.num_return_sequences

    @property
    def outputs_can_differ(self) -> bool:
        stages = list(map(self._by_phase, self.stages))
        stage_draws = any(stage.by_chance and stage.active for stage in stages)
        greedy = any(stage.leaves_one_token for stage in stages) and not stage_draws
        return self.strategy.ranks_outputs or (self.strategy.samples and not greedy)


def build(name: str, settings: Settings) -> Profile:
    """Validate settings that hold only known keys and no nulls. Each error names the place where its key was set."""
    strategy = build_strategy(name, settings)
    try:
        taken = catalog.keys_taken(strategy)
        for key in settings:
            if key not in taken:
                raise DecodeError(f"strategy {strategy.key} would ignore {key}", *_ways_to_use(key, strategy), key=key)
        for key in strategy.required:
            if key not in settings:
                raise DecodeError(f"strategy {strategy.key} needs the key {key}", "set it", key=key)
    except DecodeError as error:
        raise _placed(error, settings) from None
    stages = tuple(validate(stage, settings) for stage in catalog.all_stages() if strategy.takes(stage))
    parts = validate(About, settings), validate(Common, settings), validate(Selection, settings)
    profile = Profile(name, *parts, strategy, stages, settings)
    try:
        _check_together(profile)
    except DecodeError as error:
        raise _placed(error, settings) from None
    except ValueError as error:  # A plug-in's strategy may raise this.
        raise _placed(DecodeError(str(error), key="strategy"), settings) from None
    return profile


def _placed(error: DecodeError, settings: Settings) -> DecodeError:
    """The error, with the place where its key was set. If that key was left at its default, the strategy's place."""
    return error.at(settings.get(error.key or "", settings["strategy"]).origin)


def build_strategy(name: str, settings: Settings) -> Strategy:
    known = catalog.all_strategies()
    if "strategy" not in settings:
        raise DecodeError("the key strategy is required", f"choose from {', '.join(known)}", key="strategy").at(name)
    setting = settings["strategy"]
    spelled = str(setting.value).replace("-", "_")
    if spelled not in known:
        advice = suggest(spelled, known) or f"choose from {', '.join(known)}"
        raise DecodeError(f"unknown strategy {setting.value!r}", advice, key="strategy").at(setting.origin)
    return validate(known[spelled], settings)


def validate(declaration: type[K], settings: Settings) -> K:
    """Build one group of keys from those of the settings that it declares."""
    own = {key: settings[key] for key in declaration.model_fields if key in settings}
    try:
        return declaration.model_validate({key: setting.value for key, setting in own.items()})
    except ValidationError as failure:
        error = _from_pydantic(failure, next(iter(own)))
    except DecodeError as raised:  # Our own validators raise this, and pydantic lets it through.
        error = raised
    key = error.key or next(iter(own))
    raise error.at(own[key].origin, key=key)


def _from_pydantic(failure: ValidationError, default_key: str) -> DecodeError:
    """pydantic's first error as one line. A validator of several keys names none, and is put down to `default_key`."""
    errors = failure.errors()
    first = errors[0]
    # A key that takes several types has one error for each type.
    expected = dict.fromkeys(error["msg"] for error in errors if error["loc"][:1] == first["loc"][:1])
    message = " or ".join(expected).removeprefix("Value error, ")
    message = message.replace(" or Input should be ", " or ").replace("Input should", "should")
    if first["type"] != "value_error":
        message += f", got {first['input']!r:.60}"
    key = str(first["loc"][0]) if first["loc"] else default_key
    return DecodeError(f"{key}: {message}", key=key)


def _check_together(profile: Profile) -> None:
    """Check the rules that involve keys of different groups."""
    common = profile.common
    _check_while_thinking(profile)
    for key in profile.strategy.refused_keys if isinstance(profile.strategy, Ranker) else ():
        if profile.settings.get(key) not in (None, []) and profile.settings[key] is not False:
            raise DecodeError(f"strategy {profile.strategy.key} would ignore {key}", "remove it", key=key)
    minimum = profile.settings.get("min_new_tokens", 0)
    if minimum > common.max_new_tokens:
        cause = f"min_new_tokens is {minimum}, above max_new_tokens, {common.max_new_tokens}"
        raise DecodeError(cause, "raise that", key="min_new_tokens")
    if common.chat_keys and common.chat is False:
        key = common.chat_keys[0]
        raise DecodeError(f"{key} needs the chat template, but chat is false", "remove one of them", key=key)
    if common.num_return_sequences > 1 and not profile.outputs_can_differ:
        cause = "num_return_sequences is above 1, but every output would be the same"
        raise DecodeError(cause, "sample", "use beam", key="num_return_sequences")
    profile.strategy.check(common.num_return_sequences, profile.active_stages)
    profile.selection.check(common.num_return_sequences)
    _check_secondary_keys(profile.stages, {*profile.given, *profile.while_thinking})


def _check_secondary_keys(stages: Sequence[Stage], given: Container[str]) -> None:
    """A stage's secondary keys need its main key to be set, even if only to off. Stages may share a secondary key."""
    wanted = [stage for stage in stages if stage.active or stage.key in given]
    used_keys = {key for stage in wanted for key in type(stage).model_fields}
    for stage in stages:
        for key in stage.model_dump(exclude_defaults=True).keys() - used_keys:
            raise DecodeError(f"{key} would be ignored without {stage.name}", "set that too", key=key)


def _check_while_thinking(profile: Profile) -> None:
    """Only filters and penalties may differ inside a thought. Methods and length limits act on the whole output."""
    if not profile.while_thinking:
        return
    movable = [type(stage) for stage in profile.stages if stage.movable]
    allowed = [key for stage in movable for key in stage.model_fields if key not in ("min_length", "min_new_tokens")]
    try:
        for key in profile.while_thinking:
            if key not in allowed:
                fix = suggest(key, allowed) or "name filters or penalties, such as temperature"
                raise DecodeError(f"strategy {profile.strategy.key} cannot change {key!r:.40} inside a thought", fix)
        inside = [getattr(profile._by_phase(stage), "inside", stage) for stage in profile.stages]
        _check_secondary_keys(inside, {*profile.given, *profile.while_thinking})
    except DecodeError as error:
        raise about_key("while_thinking", error) from None


def stage_keys(names: Sequence[str]) -> list[str]:
    """The value of the profile key `order`, with each alias replaced by its stage's key."""
    movable = [stage for stage in catalog.all_stages() if stage.movable]
    known = {name: stage.key for stage in movable for name in (stage.key, stage.alias) if name}
    keys: list[str] = []
    for name in names:
        if name not in known:
            fix = suggest(name, known) or f"choose from {', '.join(stage.key for stage in movable)}"
            raise DecodeError(f"order names {name!r}, which is not a stage that can be moved", fix, key="order")
        if known[name] in keys:
            raise DecodeError(f"order names {name} twice", "remove one", key="order")
        keys.append(known[name])
    return keys


def _ways_to_use(key: str, strategy: Strategy) -> list[str]:
    fixes = ["remove it", f"use a strategy that takes it: {', '.join(catalog.strategies_taking(key))}"]
    if isinstance(strategy, Ranker):
        return [f"remove it, since {strategy.key} scores with the model's own probabilities"]
    is_filter = any(stage.sampling and key in stage.model_fields for stage in catalog.all_stages())
    if is_filter and "do_sample" in type(strategy).model_fields:
        return ["set do_sample: true", *fixes]
    return (
        ["use a profile that samples, such as sample or top_p", "remove it"]
        if is_filter and not strategy.samples
        else fixes
    )
