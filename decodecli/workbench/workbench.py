"""`Workbench`, the class through which programs and our own commands use a model."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast, get_args

from decodecli.decoding.detokenize import Piece, label, split
from decodecli.decoding.teacher_forcing import Distributions
from decodecli.engine.budget import Budget
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError, InputError, Option, log, refuse_unused
from decodecli.models.arrays import Floats
from decodecli.models.devices import available_on_device, available_on_host
from decodecli.models.loading import LoadOptions, load_model
from decodecli.models.model import Model
from decodecli.models.vocabulary import token_bytes
from decodecli.profiles import catalog
from decodecli.profiles.common import DEFAULT_MODEL, FIXED_IN_A_BRANCH, NEUTRAL, PROMPT_KEYS, Common
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import ProfileSpec, from_mapping, resolve
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import (
    LastMessage,
    Prompt,
    PromptSpec,
    Truncation,
    iter_specs,
    read_specs,
    to_prompt,
    with_last_message,
)
from decodecli.records.explanation import Explanation
from decodecli.records.identity import is_remote, is_url, needs_local_model
from decodecli.records.outcomes import DEFAULT_BUDGET, DEFAULT_TOP, Outcomes, as_judge
from decodecli.records.output import DEFAULT_ALTERNATIVES, EXPLAINED_ALTERNATIVES, MAX_ALTERNATIVES, Output, Usage
from decodecli.workbench.auxiliary_models import AuxiliaryModels
from decodecli.workbench.branching import Force, branch_start, branch_submissions, run_branch
from decodecli.workbench.call import Call as Call
from decodecli.workbench.call import call_in_sequence
from decodecli.workbench.chat import render_chat
from decodecli.workbench.encoding import encode
from decodecli.workbench.explaining import run_explain, runtime_differences
from decodecli.workbench.generating import generation_groups
from decodecli.workbench.outcomes import (
    Question,
    as_sampled,
    check_defined,
    checked_reference,
    ending_submission,
    prompt_submission,
    record_submission,
)
from decodecli.workbench.partial import Watcher
from decodecli.workbench.plan import Plan
from decodecli.workbench.replay import Replay
from decodecli.workbench.scoring import ScoreRequest, check_stride

if TYPE_CHECKING:
    import torch

    from decodecli.remote.server import Server


Prompts = PromptSpec | Iterable[PromptSpec]
Profiles = ProfileSpec | Iterable[ProfileSpec]

_COUNTED_CHARACTERS = 8192  # Tokenizing a piece of text this long takes milliseconds.


class Workbench:
    """A loaded model with its prefix cache, or a model on a server. Use it from one thread at a time."""

    _server: "Server | None" = None  # With a server there is no model or engine, and only generating is possible.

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
        engine: str | None = None,
        concurrency: int | None = None,
        lossy: bool = False,
        request_timeout: float | None = None,
        api_key: str | None = None,
    ) -> None:
        """`model` is whatever `--model` takes, or a transformers or peft model, which needs its `tokenizer`.

        A name or folder may be a PEFT adapter's, or may be given an `adapter`. A model in memory is never modified.
        `cache_size` is the prefix cache's limit in bytes. The default is 1 GiB, or less if memory is short.
        `pool_size` limits the size in bytes of the whole KV cache. On a GPU it is always limited, by default to at most
        half of the free memory.
        The arguments from `engine` on are for a server's URL, and the earlier ones for any other model.
        """
        of_server: dict[str, Any] = {"engine": engine, "concurrency": concurrency, "lossy": lossy}
        of_server |= {"request_timeout": request_timeout, "api_key": api_key}
        if is_url(model):
            of_local = {"adapter": adapter, "tokenizer": tokenizer, "device": device, "dtype": dtype, "runner": runner}
            of_local |= {"batch_size": batch_size, "cache_size": cache_size, "pool_size": pool_size}
            refuse_unused(of_local | {"revision": revision, "trust_remote_code": trust_remote_code}, "a local model")
            if concurrency is not None:
                _check_count("concurrency", concurrency, 1)
            from decodecli.remote.server import Server  # A local model should not wait for asyncio to be imported.

            self._server = Server(str(model), **of_server)
            return
        refuse_unused(of_server, "a server")
        if batch_size is not None:
            _check_count("batch_size", batch_size, 1)
        if cache_size is not None:
            _check_count("cache_size", cache_size, 0)
        if pool_size is not None:
            _check_count("pool_size", pool_size, 1)
        if not isinstance(model, Model):
            model = load_model(
                model,
                LoadOptions(
                    adapter=adapter,
                    tokenizer=tokenizer,
                    device=str(device),
                    dtype=str(dtype).removeprefix("torch."),
                    runner=runner,
                    revision=revision,
                    trust_remote_code=trust_remote_code,
                    pool_size=pool_size,
                ),
            )
        self._model = model
        self._auxiliary = AuxiliaryModels(model, runner, trust_remote_code, pool_size)
        budget = Budget(cache_size, available_on_host, model.runner.shape.pool_bytes)
        self._engine = Engine(batch_size or model.runner.capabilities.batch_size, budget)

    @property
    def runtime(self) -> dict[str, Any]:
        """The model, device, runner and versions, as its records give them."""
        return (self._server or self._model).runtime

    @property
    def is_encoder_decoder(self) -> bool:
        return not self._server and self._model.runner.shape.encoder_decoder

    @property
    def usage(self) -> Usage:
        """The work done since the workbench was created, and the size of its prefix cache now."""
        if self._server:
            return Usage(self._server.connect_seconds)
        executor = self._engine.executor
        seconds = sum(model.load_seconds for model in (self._model, *self._auxiliary.loaded.values()))
        return Usage(seconds, executor.passes, executor.rows, self._engine.cache.size)

    @property
    def free_memory(self) -> float:
        """The bytes that could still be allocated, on the host or on the model's device, whichever has less."""
        if self._server:
            return available_on_host()
        return min(available_on_host(), available_on_device(self._model.runner.device))

    @property
    def vocabulary(self) -> tuple[str | None, ...]:
        """Each token's entry in the tokenizer's table, by id. Models with equal tables can be compared by token."""
        self._require_local("vocabulary")
        return self._model.spellings

    def check(self, profiles: Profiles, **overrides: Any) -> None:
        """Raise `DecodeError` unless the profiles suit this model. This loads any other model that they name."""
        if self._server:
            self._server.plans(resolve(profiles, _as_flags(overrides)))
        else:
            self._plans(profiles, overrides, DEFAULT_ALTERNATIVES)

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
    ) -> Call[Output]:
        """Yield outputs by prompt, then profile, then index. Prompts are read lazily, and `close()` cancels the rest.

        A prompt is text, token ids, chat messages, or a record as in a prompt file. A profile is a name, a path or
        a mapping, and `overrides` act as flags do. Bad settings raise `DecodeError` here; a prompt that fails
        yields an output whose `error` says why. `isolate` runs each profile alone and reuses nothing, for timing.
        `watch` is called with the unfinished outputs at the start and after each step. If it raises, the call ends.
        `dead_ends` keeps the hypotheses that searches drop.
        For a server the result is a plain generator, which cannot be polled, and `watch` gets no unfinished outputs.
        """
        _check_choice("truncate", truncate, Truncation)
        if server := self._server:
            _check_count("alternatives", alternatives, 0, MAX_ALTERNATIVES)
            resolved = resolve(profiles, _as_flags(overrides))
            parsed, has_next = _read_prompts(prompts, resolved, last_message, scoring=False)
            options: dict[str, Any] = {"alternatives": alternatives, "isolate": isolate, "truncate": bool(truncate)}
            options["watch"] = lambda: watch(iter(())) if watch else None
            return cast(Call[Output], server.generate(parsed, has_next, server.plans(resolved), **options))
        plans = self._plans(profiles, overrides, alternatives)
        parsed, has_next = _read_prompts(prompts, [plan.profile for plan in plans], last_message, scoring=False)
        groups = generation_groups(parsed, plans, self._engine.budget, truncate, isolate=isolate, dead_ends=dead_ends)
        return Call(self._engine, groups, (lambda: False) if isolate else has_next, watch)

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
    ) -> Call[Output]:
        """Teacher-force each prompt's `reference`, as in `{"prompt": "A", "reference": " cat"}`.

        With profiles, each token also says which stage would have removed it, unless `judge` is false.
        `eos` scores an EOS after the text.
        With a `stride`, a text may be longer than the model's window, which moves on by that many tokens at a time.
        """
        self._require_local("score")
        _check_choice("truncate", truncate, Truncation)
        if stride is not None:
            _check_count("stride", stride, 1)
            check_stride(stride, self._model.runner.shape)
        plans = self._plans(NEUTRAL if profiles is None else profiles, overrides, alternatives)
        if judge is None:
            judge = profiles is not None or bool(overrides.keys() - PROMPT_KEYS)
        parsed, has_next = _read_prompts(prompts, [plan.profile for plan in plans], last_message, scoring=True)
        budget = self._engine.budget
        groups = (
            [ScoreRequest(plan, prompt, truncate, eos, stride).submission(budget, judge=judge) for plan in plans]
            for prompt in parsed
        )
        return Call(self._engine, groups, has_next)

    def outcomes(
        self,
        prompts: Prompts | Output | Sequence[Output],
        profile: ProfileSpec | None = None,
        *,
        top: int = DEFAULT_TOP,
        budget: int = DEFAULT_BUDGET,
        grade: str | Callable[..., Any] | None = None,
        reference: str | Sequence[str] | None = None,
        grade_timeout: float | None = None,
        truncate: Truncation | None = None,
        last_message: LastMessage | None = None,
        watch: Watcher | None = None,
        **overrides: Any,
    ) -> Call[Outcomes]:
        """Yield each prompt's `top` likeliest outputs under a sampling profile, which is `sample` by default.

        `budget` bounds the tokens that run for each prompt, of which the prompt itself counts as one. `grade` is a rule
        as in `report`, and adds the chance of each answer and of a right one. `reference` replaces the prompts' own.
        Given an `Output` or a list of them instead of prompts, this finds the step at which each went wrong.
        """
        self._require_local("outcomes")
        _check_count("top", top, 1)
        _check_count("budget", budget, 1)
        _check_choice("truncate", truncate, Truncation)
        question = Question(top, budget, None if grade is None else as_judge(grade, grade_timeout))
        given: dict[str, Any] = {} if reference is None else {"reference": checked_reference(reference, question)}
        if "num_return_sequences" in overrides:
            cause = "the search covers all outputs, so num_return_sequences would be ignored"
            raise DecodeError(cause, Option("use {}", "top"), key="num_return_sequences")

        records = [prompts] if isinstance(prompts, Output) else prompts
        if isinstance(records, Sequence) and any(isinstance(one, Output) for one in records):
            if grade is None:
                raise DecodeError("finding where an output went wrong needs a rule", Option("give {}", "grade"))
            for_prompts = {"profile": profile, "truncate": truncate, "last_message": last_message}
            refuse_unused(for_prompts, "prompts")
            _refuse_fixed_keys(overrides)
            replays = (
                self._replay(replace(as_sampled(_checked(one)), **given), overrides, DEFAULT_ALTERNATIVES)
                for one in records
            )
            return Call(self._engine, ([record_submission(one, question)] for one in replays), lambda: True, watch)

        [resolved] = resolve([profile or "sample"], _as_flags(overrides))
        check_defined(resolved)
        plan = Plan.make(self._model, resolved, DEFAULT_ALTERNATIVES, self._auxiliary)
        parsed, has_next = _read_prompts(cast(Prompts, prompts), [resolved], last_message, scoring=False)
        each = (prompt.with_each_variant(lambda one: replace(one, **given)) for prompt in parsed)
        groups = ([prompt_submission(plan, prompt, truncate, question, self._engine.budget)] for prompt in each)
        return Call(self._engine, groups, has_next, watch)

    def endings(
        self, output: Output, step: int, *, top: int = DEFAULT_TOP, budget: int = DEFAULT_BUDGET, **overrides: Any
    ) -> Call[Outcomes]:
        """Yield one `Outcomes`, with the likeliest outputs that keep this one's tokens before `step`.

        Their probabilities are conditional on those tokens, which do not count against `budget`. If the output's
        strategy does not sample, they are those of sampling with its other settings.
        """
        _check_count("top", top, 1)
        _check_count("budget", budget, 1)
        _checked(output).token_at(step)
        _refuse_fixed_keys(overrides)
        replay = self._replay(as_sampled(output), overrides)
        return Call(self._engine, [[ending_submission(replay, step, Question(top, budget, None))]], lambda: False)

    def step(self) -> None:
        """Run one step of the engine for all open calls. This is for a program that polls its calls.

        A step prefills only a chunk of a long prompt, so that a new call does not wait for all of it.
        """
        self._require_local("step")
        self._engine.step(expects_more=True)

    def tokenize(self, prompt: str | Sequence[int]) -> list[Piece]:
        """The tokens of a plain prompt, as they would go into the model."""
        self._require_local("tokenize")
        encoded = encode(self._model, to_prompt(prompt, 1), Common.model_validate({"chat": False}))
        return split(self._model.tokenizer, encoded.ids)

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be only part of a UTF-8 character. A special token is written out."""
        self._require_local("token_bytes")
        return token_bytes(self._model.tokenizer, token, label(self._model.tokenizer, token))

    @property
    def window(self) -> int | None:
        """The most tokens that a prompt may have, or None for no limit. A causal model's output counts too."""
        self._require_local("window")
        shape = self._model.runner.shape
        return shape.source_window if shape.encoder_decoder else shape.window

    def estimate_tokens(self, prompt: PromptSpec, **overrides: Any) -> Iterator[int]:
        """Yield a running count of a prompt's tokens, so that a caller can give up early on a huge prompt.

        The text is tokenized in pieces, and each piece may add a few tokens too many. `overrides` are the keys that
        build the prompt, such as `chat` and `system`.
        """
        self._require_local("estimate_tokens")
        [profile] = resolve(NEUTRAL, _as_flags(overrides))
        parsed = to_prompt(prompt, 1, profile.about.template)
        parsed.check()
        if parsed.token_ids is not None:
            yield len(parsed.token_ids)
            return
        tokenizer = self._model.tokenizer
        template = None if profile.common.chat is False else tokenizer.chat_template
        text = render_chat(template, parsed, profile.common).text if template else parsed.text or ""
        count = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            count += len(tokenizer.encode_prompt(text[start : start + _COUNTED_CHARACTERS]))
            yield count

    def explain(
        self, output: Output, step: int, *, alternatives: int = EXPLAINED_ALTERNATIVES, tokens: Iterable[str] = ()
    ) -> Explanation:
        """Replay an output, and show what each stage did at one step, counted from 1. `tokens` are shown too."""
        _checked(output).token_at(step)
        return next(self.start_explain(output, step, alternatives=alternatives, tokens=tokens))

    def explain_all(
        self, output: Output, *, alternatives: int = EXPLAINED_ALTERNATIVES, watch: Watcher | None = None
    ) -> list[Explanation]:
        """An explanation of every step, from one replay."""
        _check_count("alternatives", alternatives, 1, MAX_ALTERNATIVES)
        return (
            list(self.start_explain(output, alternatives=alternatives, watch=watch)) if _checked(output).tokens else []
        )

    def start_explain(
        self,
        output: Output,
        step: int | None = None,
        *,
        alternatives: int = EXPLAINED_ALTERNATIVES,
        tokens: Iterable[str] = (),
        watch: Watcher | None = None,
        search: bool = True,
    ) -> Call[Explanation]:
        """`explain`, or with no `step` `explain_all`, as a call that can be polled and cancelled.

        With `search=False`, only the stages run, along the output's own tokens. That suits an unfinished output, and
        gives no candidates.
        """
        _check_count("alternatives", alternatives, 1, MAX_ALTERNATIVES)
        steps = range(1, len(_checked(output).tokens) + 1)
        if step is not None:
            output.token_at(step)
            steps = range(step, step + 1)
        replay = self._replay(output)
        followed = []
        for text in [tokens] if isinstance(tokens, str) else tokens:
            ids = replay.tokenize_at(steps.start, text)
            if len(ids) > 1:
                log.warning("%r is %d tokens; following the first", text, len(ids))
            followed.append(ids[0])
        procedure = run_explain(replay, steps, alternatives, followed, search=search)
        return call_in_sequence(self._engine, replay, procedure, watch)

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
        """A new output: this one's tokens before `step`, then `force`, then decoding with the same random numbers.

        `force` is text, a list of token ids, or None to force nothing. With None, `step` may be one past the end.
        `overrides` change the settings from there on. `alternatives` defaults to as many as the output has.
        """
        if overrides.get("num_return_sequences", 1) != 1:
            cause = "num_return_sequences cannot change a branch, which is one output"
            raise DecodeError(cause, "for several, use start_branch", key="num_return_sequences")
        return next(self.start_branch(output, step, force, alternatives=alternatives, watch=watch, **overrides))

    def start_branch(
        self,
        output: Output,
        step: int,
        force: Force,
        *,
        alternatives: int | None = None,
        watch: Watcher | None = None,
        **overrides: Any,
    ) -> Call[Output]:
        """`branch` as a call that can be polled and cancelled. It yields one output, or `num_return_sequences`."""
        is_ids = isinstance(force, list | tuple) and {type(token) for token in force} == {int}
        if not is_ids and not isinstance(force, str | None):
            raise DecodeError(f"force should be text, a list of token ids or None, got {force!r:.40}")
        is_past_the_end = force is None and type(step) is int and step == len(_checked(output).tokens) + 1
        if not is_past_the_end or not output.prompt_ids:
            _checked(output).token_at(step)
        _refuse_fixed_keys(overrides)
        replay = self._replay(output, overrides, alternatives)
        if changes := runtime_differences(output.runtime, replay.plan.model.runtime):
            log.warning("the branch may differ for other reasons too: %s", "; ".join(changes))
        start = branch_start(replay, step, force)
        if "num_return_sequences" in overrides and replay.rules.outputs > 1:
            return Call(self._engine, [branch_submissions(replay, step, force, start)], lambda: False, watch)
        return call_in_sequence(self._engine, replay, run_branch(replay, step, force, start), watch)

    def distributions(self, output: Output, *, logits: bool = False) -> Iterator[Floats]:
        """For each of the output's tokens, the model's log-probability of every token at that step: [vocabulary].

        The rows are computed as they are asked for, so an output of any length takes little memory.
        With `logits`, the rows are not normalised.
        """
        if not _checked(output).tokens:
            return iter(())
        return self._distributions(self._replay(output, alternatives=0), logits)

    def _distributions(self, replay: Replay, logits: bool) -> Iterator[Floats]:
        rows: deque[Floats] = deque()
        strategy = Distributions(receive=rows.append, skip=replay.offset, logits=logits)
        with closing(call_in_sequence(self._engine, replay, replay.teacher_force(strategy))) as call:
            while not call.ended:
                if not call.poll():
                    self._engine.step()
                while rows:
                    yield rows.popleft()

    def _require_local(self, method: str) -> None:
        if self._server:
            raise needs_local_model(f"Workbench.{method}")

    def _replay(
        self, output: Output, overrides: Mapping[str, Any] | None = None, alternatives: int | None = None
    ) -> Replay:
        if self._server:
            raise needs_local_model("replaying an output")
        if alternatives is None:
            alternatives = max((len(token.alternatives) for token in output.tokens), default=DEFAULT_ALTERNATIVES)
        if unknown := sorted(output.settings.keys() - catalog.known_keys()):
            cause = f"the record has the key {unknown[0]}, which comes from a plug-in or a later release"
            raise DecodeError(cause, "load that plug-in with --plugin or decodecli.register", key=unknown[0])
        settings = {**output.settings, "name": output.profile}
        if settings.get("thinking_budget") is not None and "thinking" in output.extra:
            settings.setdefault("think_first", False)  # A record without this key was decoded without it.
        [plan] = self._plans(settings, overrides or {}, alternatives)
        return Replay(plan, output, self._engine.budget)

    def _plans(self, profiles: Profiles, overrides: Mapping[str, Any], alternatives: int) -> list[Plan]:
        _check_count("alternatives", alternatives, 0, MAX_ALTERNATIVES)
        resolved = resolve(profiles, _as_flags(overrides))
        return [Plan.make(self._model, profile, alternatives, self._auxiliary) for profile in resolved]


def _read_prompts(
    prompts: Prompts, profiles: Sequence[Profile], last_message: LastMessage | None, *, scoring: bool
) -> tuple[Iterator[Prompt], Callable[[], bool]]:
    """The prompts, parsed lazily, and a function that says whether the next one is available without blocking."""
    _check_choice("last_message", last_message, LastMessage)
    source = iter_specs(prompts)
    key_fields = catalog.per_prompt_keys(*(profile.strategy.key for profile in profiles))
    layouts = Layout.for_each((profile.about.template for profile in profiles), key_fields=key_fields)
    parsed = (with_last_message(prompt, last_message, scoring=scoring) for prompt in read_specs(source, layouts))
    return parsed, getattr(source, "ready", lambda: True)


def _checked(output: object) -> Output:
    if not isinstance(output, Output):
        raise InputError(f"expected an Output, from generate, score or decodecli.load, not {output!r:.40}")
    if is_remote(output.runtime):
        raise needs_local_model("replaying a server's record")
    return output


def _refuse_fixed_keys(overrides: Mapping[str, Any]) -> None:
    for key, flag in _as_flags(overrides).items():
        if key in FIXED_IN_A_BRANCH and key != "num_return_sequences":
            name = key if flag.origin == "overrides" else flag.origin
            raise DecodeError(f"{name} cannot change a branch, which is one output that has begun", key=key)


def _as_flags(overrides: Mapping[str, Any]) -> Settings:
    """A value that is already a `Setting` keeps its origin, so that an error can name the flag that gave it."""
    flags = {key: value for key, value in overrides.items() if isinstance(value, Setting)}
    plain = {key: value for key, value in overrides.items() if key not in flags}
    return flags | from_mapping(plain, "overrides")


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise DecodeError(f"{name} should be a whole number {bounds}, got {value!r}")


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in (None, *get_args(choices)):
        raise DecodeError(f"{name} should be {' or '.join(get_args(choices))}, got {value!r}")
