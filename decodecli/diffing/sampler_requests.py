"""What the check `sampler` sends to a server, and which sampler that asks for."""

import hashlib
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from decodecli.diffing.sampler_model import (
    HEAD,
    LAST_64,
    MIN_P_FIRST,
    OFF,
    PENALTIES,
    TEMPERATURE_FIRST,
    TEMPERATURE_LAST,
    WHOLE_TEXT,
    Order,
    Sampler,
    Window,
)
from decodecli.errors import DecodeError, InputError
from decodecli.profiles.common import NEUTRAL
from decodecli.profiles.dialects.shared import NO_LIMIT
from decodecli.profiles.resolve import ProfileSpec, resolve
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.remote.api import Json
from decodecli.remote.ollama import Ollama, OllamaAsOpenAI
from decodecli.remote.plan import Plan
from decodecli.remote.server import Server

OUTPUT_TOKENS = 48  # A longer text would more often tokenise differently from the ids that made it.

_ORDERS = {"llama.cpp": TEMPERATURE_LAST, "ollama": TEMPERATURE_LAST, "vllm": MIN_P_FIRST, "openai": TEMPERATURE_FIRST}
# Each filter removes tokens that the others keep, so a dropped one shows. All are looser than engines' defaults, so an
# added one shows too. OpenAI's API has no top-k, and without one a high temperature would derail the text.
_PROBE = {"temperature": 1.2, "top_k": 64, "top_p": 0.97, "min_p": 0.005}
_OPENAI_PROBE = {"temperature": 0.9, "top_p": 0.97}

_CHAT_KEYS = ("template", "chat", "system", "chat_template_kwargs")
_OLLAMA_FIELDS = {"options", "think", "keep_alive", "format"}  # Only Ollama's own routes have these.
_LENGTHS = ("max_tokens", "max_completion_tokens", "n_predict", "num_predict")
# The check sets these fields of a request itself.
_REPLACED = {
    *("model", "messages", "prompt", "system", "raw", "suffix", "images", "echo", "stream", "stream_options", "seed"),
    *("n", "n_cmpl", "best_of", *_LENGTHS, "stop"),
    *("logprobs", "top_logprobs", "n_probs", "post_sampling_probs"),
}
# These fields change the distribution in ways that no candidate does. Each is sent only with a value that is off.
_NOT_FITTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "tool_choice", "functions", "function_call", "logit_bias", "bad_words", "grammar"), ()),
    **dict.fromkeys(("response_format", "json_schema", "format", "structured_outputs", "allowed_token_ids"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "use_beam_search"), ()),
    **dict.fromkeys(
        ("dry_multiplier", "xtc_probability", "dynatemp_range", "mirostat", "ignore_eos", "min_tokens"), ()
    ),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "thinking_budget_tokens"), (-1,)),
    "typical_p": (1,),
}
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
}
_RANGES |= {"repetition_penalty": (1e-3, 100), "repeat_penalty": (1e-3, 100), "repeat_last_n": (-1, math.inf)}
_RANGES |= {"frequency_penalty": (-100, 100), "presence_penalty": (-100, 100)}
_LLAMA_CPP_LETTERS = {"t": "temperature", "k": "top_k", "p": "top_p", "m": "min_p", "e": "penalties"}


@dataclass(frozen=True)
class Requests:
    server: Server
    plan: Plan
    asked: Sampler
    stated: frozenset[str]  # The fields of `asked` that the requests set.
    left_out: list[str]  # Settings that were given but are not sent.

    @staticmethod
    def make(server: Server, profile: ProfileSpec | None, request: Mapping[str, Any] | None) -> "Requests":
        api = server.api
        if profile is not None and request is not None:
            raise DecodeError("a request's fields are sent in place of a profile's", "give only one of them")
        if request is not None:
            if isinstance(api, Ollama) and not request.keys() & _OLLAMA_FIELDS:
                api = OllamaAsOpenAI(api)
            fields, left_out = _fields_of_request(request, has_options=isinstance(api, Ollama))
            [neutral] = resolve(NEUTRAL | {"max_new_tokens": OUTPUT_TOKENS})
            plan = Plan(api, neutral, lossy=True, fields=fields, lost=[], notes=[])
        else:
            order = _ORDERS[api.engine]
            probe = {"strategy": "sample", **(_OPENAI_PROBE if api.engine == "openai" else _PROBE), "order": [*order]}
            settings, left_out = _fitted_settings(probe if profile is None else profile)
            [plan] = server.plans(resolve(settings))
            left_out += [loss.key for loss in plan.lost]
            plan = replace(plan, lossy=True)  # A prompt's own template variables must not cost its samples.
        asked, stated = _asked_for(plan.fields, api.engine)
        if request is None:
            stated |= {"order", "window"}
        return Requests(server, plan, asked, frozenset(stated), left_out)

    def with_settings(self, **settings: float) -> "Requests":
        fields = self.plan.fields
        own = {"options": fields["options"] | settings} if "options" in fields else settings
        return replace(self, plan=replace(self.plan, fields=fields | own))

    def for_one_token(self) -> "Requests":
        fields = self.plan.fields.get("options", self.plan.fields)
        return self.with_settings(**{key: 1 for key in _LENGTHS if key in fields})

    def send(self, prompts: Iterable[Prompt], seed: int, first: int = 0) -> Generator[Output]:
        """One output for each prompt. Requests are numbered from `first`, and each number has its own seed."""
        seeded = (replace(prompt, id=str(at), seed=_seed_of(seed, at)) for at, prompt in enumerate(prompts, first))
        listed = min(HEAD, self.plan.api.max_alternatives)
        return self.server.generate(
            seeded, lambda: True, [self.plan], alternatives=listed, isolate=False, truncate=False, watch=lambda: None
        )


def check_request(request: Mapping[str, Any]) -> None:
    options = request.get("options") or {}
    if not isinstance(options, Mapping):
        raise InputError(f'options should hold settings by name, such as {{"top_k": 40}}, got {options!r:.40}')
    for key, value in (*request.items(), *options.items()):
        if key in _RANGES and value is not None:
            low, high = _RANGES[key]
            if type(value) not in (int, float) or not low <= value <= high:
                bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{key} should be a number {bounds}, got {value!r:.40}")


def _seed_of(seed: int, request: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {request}".encode()).digest()[:4])


def _fitted_settings(spec: ProfileSpec) -> tuple[Json, list[str]]:
    """The profile with only the stages that candidates have, and the keys of its other stages."""
    [profile] = resolve(spec)
    if profile.strategy.key not in ("greedy", "sample", "top_k", "top_p"):
        cause = f"the sampler check needs a profile that samples or is greedy, not strategy {profile.strategy.key}"
        raise DecodeError(cause, "choose another profile", key="strategy").at(f"profile {profile.name}")
    stages = [stage for stage in profile.active_stages if stage.key in OFF]
    given = profile.changed | {"template": profile.about.template}
    settings = {key: given[key] for key in _CHAT_KEYS if given.get(key) is not None}
    for stage in stages:
        settings |= stage.model_dump()
    strategy = "sample" if profile.strategy.samples else "greedy"
    settings |= {"name": profile.name, "strategy": strategy, "max_new_tokens": OUTPUT_TOKENS}
    if profile.strategy.samples:
        settings["order"] = [stage.key for stage in stages]
    left_out = [stage.key for stage in profile.active_stages if stage.key not in OFF]
    return settings, left_out + ["while_thinking"] * bool(profile.while_thinking)


def _fields_of_request(request: Mapping[str, Any], *, has_options: bool) -> tuple[Json, list[str]]:
    check_request(request)
    left_out = []

    def sent(fields: Mapping[str, Any]) -> Json:
        unfitted = [key for key, value in fields.items() if value and value not in _NOT_FITTED.get(key, [value])]
        left_out.extend(unfitted)
        return {key: value for key, value in fields.items() if key not in (*_REPLACED, *unfitted)}

    fields = sent(request)
    if has_options:
        return fields | {"options": sent(request.get("options") or {}) | {"num_predict": OUTPUT_TOKENS}}, left_out
    if "options" in fields:
        raise InputError("the request has Ollama's field options, but the server is not Ollama", "use its own fields")
    return fields | {"max_tokens": OUTPUT_TOKENS}, left_out


def _asked_for(fields: Mapping[str, Any], engine: str) -> tuple[Sampler, set[str]]:
    """The sampler that a request's fields describe, in which whatever they do not set is off."""
    given = {key: value for key, value in {**fields, **fields.get("options", {})}.items() if value is not None}
    if "repeat_penalty" in given:
        given["repetition_penalty"] = given["repeat_penalty"]
    values = {key: given[key] for key in OFF if key in given}
    if given.get("repeat_last_n") == 0:  # An empty window turns the penalties off.
        values |= PENALTIES
    stated = set(values)
    values["top_k"] = max(int(values.get("top_k", 0)), 0)
    window = LAST_64 if engine in ("llama.cpp", "ollama") else WHOLE_TEXT
    if size := int(given.get("repeat_last_n", 0)):
        window = Window(size if 0 < size < NO_LIMIT else 0, count_prompt=True)
    order = _ORDERS[engine]
    if isinstance(names := given.get("samplers"), list | str):
        order = _order_of(names, order)
        stated.add("order")
    asked = Sampler(**values, order=order, window=window)
    if asked.top_k == 1 or asked.top_p == 0 or asked.min_p == 1 or asked.temperature == 0:  # Each of these is greedy.
        asked = asked._replace(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
    return asked, stated


def _order_of(samplers: Sequence[Any], usual: Order) -> Order:
    """llama.cpp's field `samplers` as an order. The stages that it lacks go where the server would put its own."""
    names = [_LLAMA_CPP_LETTERS.get(str(name), name) for name in samplers]
    listed = [name for name in dict.fromkeys(map(str, names)) if name in usual]
    own = iter(listed)
    return tuple(next(own) if key in listed else key for key in usual)
