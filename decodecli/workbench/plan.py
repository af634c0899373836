"""A plan is a profile that has been checked against a model. One plan serves every prompt of a call."""

from dataclasses import dataclass, replace
from functools import cached_property

from decodecli.decoding.method import Method, Retokenizer
from decodecli.decoding.rules import Context
from decodecli.decoding.stage import Stage
from decodecli.decoding.string_index import MatchState, as_string
from decodecli.errors import DecodeError
from decodecli.models.model import Model
from decodecli.models.runners.contract import Runner
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import model_version
from decodecli.workbench.auxiliary_models import AuxiliaryModels
from decodecli.workbench.encoding import check_prompt_keys


@dataclass(frozen=True)
class Plan:
    model: Model
    profile: Profile
    alternatives: int
    auxiliary: AuxiliaryModels
    stages: list[Stage]  # The active stages, in the order in which they run.
    layers: frozenset[int]  # The layers whose hidden states the methods need.
    contexts: dict[Context, Model]  # The methods' contexts, each with the model that runs it.

    @staticmethod
    def make(model: Model, profile: Profile, alternatives: int, auxiliary: AuxiliaryModels) -> "Plan":
        """Raises `DecodeError` for any setting that this model or its runner cannot support."""
        if model.check_unchanged:
            model.check_unchanged()
        common = profile.common
        vocabulary = model.vocabulary
        layers = frozenset[int]()
        contexts = {}
        key = None  # The key that is being checked, for errors that do not name their own.
        try:
            check_prompt_keys(model, common)
            model = model.with_target_language(common.tgt_lang)
            key = "select"
            profile.selection.check_installed()
            key = "stop_token_ids"
            vocabulary.check(key, (token for ids in common.stop_sequences for token in ids))
            key = "forced_eos_token_id"
            vocabulary.check(key, filter(None, [common.forced_eos_token_id]))
            for stage in profile.active_stages:
                key = stage.name
                stage.check(vocabulary)
                if isinstance(stage, Method):
                    own_layers = stage.hidden_layers(model.runner.shape)
                    exits = stage.exit_layers(model.runner.shape)
                    _check_capabilities(model.runner, key, own_layers | exits, needs_lm_head=bool(exits))
                    layers |= own_layers
                    for context in stage.contexts:
                        other = auxiliary.get(context.model, context.model_key or key) if context.model else model
                        contexts[context] = other.with_target_language(common.tgt_lang)
            key = "strategy"
            stages = profile.strategy.pipeline(profile.active_stages, vocabulary, model.runner.shape)
            _check_capabilities(model.runner, f"strategy {profile.strategy.key}", profile.strategy.hidden_layers)
        except DecodeError as error:
            raise error.at(f"profile {profile.name}", key=key) from None
        if versions := {one.model: model_version(other.runtime) for one, other in contexts.items() if one.model}:
            model = replace(model, runtime=model.runtime | {"other_models": versions})
        return Plan(model, profile, alternatives, auxiliary, stages, layers, contexts)

    def with_keys_of(self, prompt: Prompt) -> "Plan":
        """The plan with the profile keys that a prompt sets for itself."""
        profile = self.profile.for_prompt(prompt)
        return self if profile is self.profile else Plan.make(self.model, profile, self.alternatives, self.auxiliary)

    @cached_property
    def in_chat(self) -> "Plan":
        """The plan for a chat prompt, where the token that ends a turn also counts as an EOS."""
        if not self.model.turn_ends:
            return self
        return Plan.make(self.model.in_chat, self.profile, self.alternatives, self.auxiliary)

    @cached_property
    def stop_strings(self) -> MatchState | None:
        strings = self.profile.common.stop_strings
        return MatchState.start(strings) if strings else None

    @cached_property
    def stop_sequences(self) -> MatchState | None:
        sequences = self.profile.common.stop_sequences
        return MatchState.start(map(as_string, sequences)) if sequences else None

    @property
    def retokenizer(self) -> Retokenizer | None:
        return next((stage for stage in self.stages if isinstance(stage, Retokenizer)), None)

    def rolls_back(self, token: int) -> bool:
        """Whether a method wants this token removed when it ends some given text."""
        return self.retokenizer is not None and self.retokenizer.can_roll_back(token, self.model.vocabulary)


def _check_capabilities(runner: Runner, setting: str, layers: frozenset[int], *, needs_lm_head: bool = False) -> None:
    can = runner.capabilities
    if layers and can.hidden_states == "none":
        need = "hidden states"
    elif layers - {-1, runner.shape.layers} and can.hidden_states == "last":
        need = "the hidden states of earlier layers"
    elif needs_lm_head and not can.lm_head:
        need = "to apply the LM head to earlier layers"
    else:
        return
    raise DecodeError(
        f"{setting} needs {need}, which the {runner.name} runner does not support for this model",
        "use another setting or model",
    )
