"""The Python API."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from decodecli.decoding.text import Piece as Piece
from decodecli.decoding.text import split
from decodecli.engine.budget import Budget, available_on_host
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats
from decodecli.models.devices import available_on_device
from decodecli.models.model import Model, load_model
from decodecli.profiles.common import Common
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.resolve import ProfileSpec, from_mapping, resolve
from decodecli.prompts.last_message import LastMessage, with_last_message
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import PromptSpec, Truncation, each, numbered, to_prompt
from decodecli.records.explanation import Explanation
from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.workbench import explaining
from decodecli.workbench.call import Call
from decodecli.workbench.companions import Companions
from decodecli.workbench.encoding import encode
from decodecli.workbench.generating import Generating
from decodecli.workbench.partial import Watcher as Watcher
from decodecli.workbench.plan import Plan
from decodecli.workbench.replay import Force as Force
from decodecli.workbench.replay import Replay, runtime_differences
from decodecli.workbench.scoring import Scoring, check_stride
from decodecli.workbench.stream import Stream

if TYPE_CHECKING:
    import torch

log = logging.getLogger("decodecli")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ALTERNATIVES = 3
EXPLAINED_ALTERNATIVES = 8
MAX_ALTERNATIVES = 1000
NEUTRAL = {"name": "score", "strategy": "sample"}

# These keys build the prompt or choose among outputs. They judge no token, and cannot change an output that has begun.
PROMPT_KEYS = {"template", "chat", "system", "tools", "chat_template_kwargs", "src_lang", "tgt_lang"}
FIXED_IN_A_BRANCH = {*PROMPT_KEYS, "prefix", "num_return_sequences", "select", "keep"}

Prompts = PromptSpec | Iterable[PromptSpec]
Profiles = ProfileSpec | Iterable[ProfileSpec]


class Workbench:
    """A loaded model, and all that it has read. Use it from one thread at a time."""

    def __init__(
        self,
        model: "str | os.PathLike[str] | torch.nn.Module | Model" = DEFAULT_MODEL,
        *,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        device: str = "auto",
        dtype: str = "auto",
        runner: str = "auto",
        batch_size: int | None = None,
        cache_size: int | None = None,
        pool_size: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`model` is a Hub name, a folder, or a transformers or peft model, which needs its `tokenizer`.

        A name or folder may be a PEFT adapter's, or may be given an `adapter`. A model in memory is never modified.
        `cache_size` bounds, in bytes, what is kept for reuse: by default 1 GiB, or less where memory is short.
        `pool_size` fixes, in bytes, a model's whole cache, in use or kept. A GPU's is always fixed, by default at up
        to half of its free memory.
        """
        if batch_size is not None:
            _check_count("batch_size", batch_size, 1)
        if cache_size is not None:
            _check_count("cache_size", cache_size, 0)
        if pool_size is not None:
            _check_count("pool_size", pool_size, 1)
        if not isinstance(model, Model):
            model = load_model(
                model,
                adapter=adapter,
                tokenizer=tokenizer,
                device=str(device),
                dtype=str(dtype).removeprefix("torch."),
                runner=runner,
                revision=revision,
                trust_remote_code=trust_remote_code,
                pool_size=pool_size,
            )
        self._model = model
        self._companions = Companions(model, runner, trust_remote_code, pool_size)
        budget = Budget(cache_size, available_on_host, model.runner.shape.pool_bytes)
        self._engine = Engine(batch_size or model.runner.capabilities.batch_size, budget)

    @property
    def runtime(self) -> dict[str, Any]:
        """The model, device, runner and versions, as its records give them."""
        return self._model.runtime

    @property
    def is_encoder_decoder(self) -> bool:
        return self._model.runner.shape.encoder_decoder

    @property
    def usage(self) -> Usage:
        """What it has done since it was made, and what it holds now."""
        reader = self._engine.reader
        seconds = sum(model.load_seconds for model in (self._model, *self._companions.loaded.values()))
        return Usage(seconds, reader.passes, reader.rows, self._engine.tree.size)

    @property
    def free_memory(self) -> float:
        """The bytes that could still be allocated, on the host and on its device alike."""
        return min(available_on_host(), available_on_device(self._model.runner.device))

    @property
    def vocabulary(self) -> tuple[str | None, ...]:
        """Each token's entry in the tokenizer's table, by id. Models that have the same can be compared by token."""
        return self._model.spellings

    def generate(
        self,
        prompts: Prompts,
        profiles: Profiles = "greedy",
        *,
        alternatives: int = DEFAULT_ALTERNATIVES,
        truncate: Truncation | None = None,
        last_message: LastMessage | None = None,
        isolate: bool = False,
        watch: Watcher | None = None,
        dead_ends: bool = False,
        **overrides: Any,
    ) -> Call:
        """Yield outputs by prompt, then profile, then index. Prompts are read lazily, and `close()` cancels the rest.

        A prompt is text, token ids, chat messages, or a record as in a prompt file. A profile is a name, a path or
        a mapping, and `overrides` act as flags do. Bad settings raise `DecodeError` here; a prompt that fails
        yields an output whose `error` says why. `isolate` runs each profile alone and reuses nothing, for timing.
        `watch` is shown the unfinished outputs at the start and after each step, and cancels the call if it raises.
        `dead_ends` keeps the hypotheses that searches drop.
        """
        _check_choice("truncate", truncate, Truncation)
        _check_choice("last_message", last_message, LastMessage)
        plans = self._plans(profiles, overrides, alternatives)
        specs = each(prompts)
        read = (with_last_message(prompt, last_message) for prompt in numbered(specs, _layouts(plans)))
        groups = Generating(plans, self._engine.budget, truncate, isolate, dead_ends).groups(read)
        ready = (lambda: False) if isolate else _readiness(specs)
        return Call(Stream(self._engine, groups, ready, watch))

    def score(
        self,
        prompts: Prompts,
        profiles: Profiles | None = None,
        *,
        alternatives: int = DEFAULT_ALTERNATIVES,
        truncate: Truncation | None = None,
        last_message: LastMessage | None = None,
        eos: bool = False,
        stride: int | None = None,
        judge: bool | None = None,
        **overrides: Any,
    ) -> Call:
        """Teacher-force each prompt's `reference`, as in `{"prompt": "A", "reference": " cat"}`.

        With profiles, each token also says which stage would have removed it, unless `judge` is false.
        `eos` scores an EOS after the text.
        With a `stride`, a text may be longer than the model's window, which moves on by that many tokens at a time.
        """
        _check_choice("truncate", truncate, Truncation)
        _check_choice("last_message", last_message, LastMessage)
        check_stride(stride, self._model.runner.shape)
        plans = self._plans(NEUTRAL if profiles is None else profiles, overrides, alternatives)
        if judge is None:
            judge = profiles is not None or bool(overrides.keys() - PROMPT_KEYS)
        specs = each(prompts)
        read = (with_last_message(prompt, last_message, scoring=True) for prompt in numbered(specs, _layouts(plans)))
        groups = Scoring(plans, self._engine.budget, truncate, eos, stride, judge).groups(read)
        return Call(Stream(self._engine, groups, _readiness(specs)))

    def step(self) -> None:
        """Run the model once for all calls, for a program that polls them."""
        self._engine.step()

    def tokenize(self, prompt: str | Sequence[int]) -> list[Piece]:
        """A plain prompt's tokens, as the model is fed them."""
        encoded = encode(self._model, to_prompt(prompt, 1), Common.model_validate({"chat": False}))
        return split(self._model.tokenizer, encoded.ids)

    def explain(
        self, output: Output, step: int, *, alternatives: int = EXPLAINED_ALTERNATIVES, tokens: Iterable[str] = ()
    ) -> Explanation:
        """Replay an output, and give one step, counted from 1, stage by stage. `tokens` are followed too, by text."""
        _check_count("alternatives", alternatives, 1, MAX_ALTERNATIVES)
        _checked(output).token_at(step)
        replay = self._replay(output, {}, None)
        followed = []
        for text in [tokens] if isinstance(tokens, str) else tokens:
            ids = replay.spell(step, text)
            if len(ids) > 1:
                log.warning("%r is %d tokens; following the first", text, len(ids))
            followed.append(ids[0])
        return explaining.explain(replay, range(step, step + 1), alternatives, followed)[0]

    def explain_all(
        self, output: Output, *, alternatives: int = EXPLAINED_ALTERNATIVES, watch: Watcher | None = None
    ) -> list[Explanation]:
        """An explanation of every step, from one replay."""
        _check_count("alternatives", alternatives, 1, MAX_ALTERNATIVES)
        steps = range(1, len(_checked(output).tokens) + 1)
        return explaining.explain(self._replay(output, {}, None, watch), steps, alternatives) if steps else []

    def branch(
        self,
        output: Output,
        step: int,
        force: Force,
        *,
        alternatives: int | None = None,
        watch: Watcher | None = None,
        **overrides: Any,
    ) -> Output:
        """The output's tokens before `step`, then `force`, then what follows under the same noise.

        `force` is text, a list of token ids, or None for nothing; then `step` may be the one after the last.
        `overrides` change how it goes on. By default it has as many alternatives as the output.
        """
        is_ids = isinstance(force, list | tuple) and {type(token) for token in force} == {int}
        if not is_ids and not isinstance(force, str | None):
            raise DecodeError(f"force should be text, a list of token ids or None, got {force!r:.40}")
        writes_on = force is None and type(step) is int and step == len(_checked(output).tokens) + 1
        if not writes_on or not output.prompt_ids:
            _checked(output).token_at(step)
        for key, flag in _as_flags(overrides).items():
            if key in FIXED_IN_A_BRANCH:
                name = key if flag.origin == "overrides" else flag.origin
                raise DecodeError(f"{name} cannot change a branch, which is one output that has begun")
        replay = self._replay(output, overrides, alternatives, watch)
        if changes := runtime_differences(output.runtime, replay.plan.model.runtime):
            log.warning("the branch may differ for other reasons too: %s", "; ".join(changes))
        return replay.fork(step, force)

    def distributions(self, output: Output) -> Iterator[Floats]:
        """For each of the output's tokens, the model's log-probability of every token at that step: [vocabulary].

        They are read as they are asked for, so an output of any length takes little memory.
        """
        if not _checked(output).tokens:
            return iter(())
        return self._replay(output, {}, 0).distributions()

    def _replay(
        self, output: Output, overrides: Mapping[str, Any], alternatives: int | None, watch: Watcher | None = None
    ) -> Replay:
        if alternatives is None:
            alternatives = max((len(token.alternatives) for token in output.tokens), default=DEFAULT_ALTERNATIVES)
        [plan] = self._plans({**output.settings, "name": output.profile}, overrides, alternatives)
        return Replay(self._engine, plan, output, watch)

    def _plans(self, profiles: Profiles, overrides: Mapping[str, Any], alternatives: int) -> list[Plan]:
        _check_count("alternatives", alternatives, 0, MAX_ALTERNATIVES)
        resolved = resolve(profiles, _as_flags(overrides))
        return [Plan.fit(self._model, profile, alternatives, self._companions) for profile in resolved]


def _checked(output: object) -> Output:
    if not isinstance(output, Output):
        raise DecodeError(f"expected an Output, from generate, score or decodecli.load, not {output!r:.40}")
    return output


def _as_flags(overrides: Mapping[str, Any]) -> Settings:
    """A value that is a `Setting` already keeps its origin, so that a message can name the flag that gave it."""
    flags = {key: value for key, value in overrides.items() if isinstance(value, Setting)}
    plain = {key: value for key, value in overrides.items() if key not in flags}
    return flags | from_mapping(plain, "overrides")


def _layouts(plans: Sequence[Plan]) -> list[Layout]:
    return Layout.for_each(plan.profile.about.template for plan in plans)


def _readiness(prompts: Iterator[object]) -> Callable[[], bool]:
    """A source that can say when it would block is read only when that stalls no job."""
    return getattr(prompts, "ready", lambda: True)


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise DecodeError(f"{name} should be a whole number {bounds}, got {value!r}")


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in (None, *get_args(choices)):
        raise DecodeError(f"{name} should be {' or '.join(get_args(choices))}, got {value!r}")
