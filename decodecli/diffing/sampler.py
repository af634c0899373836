"""The check `sampler`: finds the settings that a server really sampled with, and compares them with those asked for."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from decodecli.diffing.check import Check
from decodecli.diffing.sampler_fit import FILTERS, fit, noise_of_greedy
from decodecli.diffing.sampler_follow_up import steps_to_redraw
from decodecli.diffing.sampler_model import (
    ARITHMETIC_NOISE,
    HEAD,
    LAST_64,
    SHORT_LIST_NOISE,
    WHOLE_HEAD_NOISE,
    WHOLE_TEXT,
    Likelihood,
    Step,
)
from decodecli.diffing.sampler_report import report
from decodecli.diffing.sampler_requests import OUTPUT_TOKENS, Requests, check_request
from decodecli.diffing.sampler_steps import StepReader, Unusable
from decodecli.errors import DecodeError
from decodecli.files.rows import parse_json
from decodecli.models.chat import continued_text
from decodecli.profiles import files
from decodecli.profiles.resolve import ProfileSpec
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import Prompt, PromptSpec, iter_specs, read_specs
from decodecli.records.output import Output
from decodecli.workbench.workbench import Workbench

_MOST_NOISE = 0.6
_FEWEST_TOKENS = 100
_GREEDY_TOKENS = 1000  # At most this many tokens measure the noise.
_FOLLOW_UP_SHARE = 0.4  # At most this share of the tokens is drawn at chosen steps.
_FOLLOW_UP_ROUNDS = 4


def read_request(path: str | Path) -> dict[str, Any]:
    """An application's request to a server, in the engine's own fields. Any prompt or model in it is not used."""
    try:
        request = parse_json(files.read_text(Path(path)))
    except ValueError as error:
        raise DecodeError(f"{path} is not valid: {error}") from None
    if not isinstance(request, dict):
        raise DecodeError(f'{path} should hold one request, such as {{"temperature": 0.7}}')
    try:
        check_request(request)
    except DecodeError as error:
        raise error.at(str(path)) from None
    return request


def check_sampler(
    server: Workbench,
    scorer: Workbench,
    prompts: Sequence[PromptSpec],
    *,
    profile: ProfileSpec | None = None,
    request: Mapping[str, Any] | None = None,
    tokens: int = 2000,
    seed: int = 0,
    scorer_is_the_servers_model: bool = False,
) -> Check:
    """Draw about `tokens` tokens from `server`, and find the sampler under which they are likeliest.

    `scorer` is a local model: the server's own file if `scorer_is_the_servers_model`, and otherwise the reference.
    `prompts` are anything that `Workbench.generate` takes, and are used as often as needed.
    The server gets the fields of `request` as they are, or else those of `profile`. With neither, it gets a profile
    that can reveal both a dropped and an added filter.

    The result's figures are `asked`, `found` and `intervals`, each by setting, and `tokens`. The status is `skipped`
    if the samples cannot tell. Raises `DecodeError` for a profile that the server cannot honour, or if it is gone.
    """
    if server._server is None:
        return Check("skipped", "only a server has a sampler of its own")
    requests = Requests.make(server._server, profile, request)
    free = _unconstrained(prompts, requests.plan.profile.about.template)
    check = _check(requests, scorer, free, tokens, seed, scorer_is_the_servers_model)
    detail = check.detail
    if requests.left_out:
        detail += f". The check does not cover {', '.join(requests.left_out)}, so the requests left that out"
    figures = {"asked": requests.asked.to_settings(), "found": None, **check.figures, "request": requests.plan.fields}
    return replace(check, detail=detail, figures=figures)


def _check(requests: Requests, scorer: Workbench, prompts: list[Prompt], tokens: int, seed: int, is_own: bool) -> Check:
    if not prompts:
        return Check("skipped", "every prompt has tools or a prefix, which may constrain the server's tokens")
    listed = _raw_alternatives(requests, prompts, seed)
    reader = StepReader(scorer, dict.fromkeys([requests.asked.window, LAST_64, WHOLE_TEXT]), reported=bool(listed))
    sample = _Sample(requests, reader, prompts, seed)
    samples = requests.asked.temperature > 0  # A greedy server would only repeat itself on a prompt's second turn.
    sample.draw(round(tokens * (1 - _FOLLOW_UP_SHARE)), repeat=samples)
    # Repeated draws would multiply any error in a step's logits, so they need the server's own for the whole head.
    has_whole_head = listed >= min(HEAD, reader.vocabulary_size)
    if samples and has_whole_head and not sample.why_unusable():
        sample.follow_up(tokens)
    sample.draw(tokens, repeat=samples)
    figures: dict[str, Any] = {"tokens": len(sample.steps), "logits_from": "server" if listed else "scorer"}
    if reason := sample.why_unusable():
        return Check("skipped", reason, figures=figures)

    if listed:
        noise = WHOLE_HEAD_NOISE if has_whole_head else SHORT_LIST_NOISE
    elif is_own and not reader.guessed_a_prompt:
        noise = ARITHMETIC_NOISE
    else:
        greedy = _Sample(requests.with_settings(temperature=0), reader, prompts, seed)
        greedy.draw(_GREEDY_TOKENS, repeat=False)
        if reason := greedy.why_unusable():
            detail = f"the server gives no raw log-probabilities, and its greedy outputs cannot stand in: {reason}"
            return Check("skipped", detail, fix="give more prompts", figures=figures)
        noise = noise_of_greedy(Likelihood(greedy.steps, reader.vocabulary_size, ARITHMETIC_NOISE))
    figures["noise"] = noise
    if noise > _MOST_NOISE:
        detail = "the server gives no raw log-probabilities, and its greedy tokens do not confirm the scorer's logits"
        fix = "give the server's own file too, and check its template and that it honours the temperature"
        return Check("skipped", detail, fix=fix, figures=figures)

    likelihood = Likelihood(sample.steps, reader.vocabulary_size, noise)
    result = fit(likelihood, requests.asked, requests.stated)
    check = report(likelihood, result, requests.asked, requests.stated, reported=bool(listed))
    return replace(check, figures={**check.figures, **figures})


def _unconstrained(specs: Sequence[PromptSpec], template: str | None) -> list[Prompt]:
    """The prompts without tools, for which a server may apply a grammar, and without a prefix."""
    return [
        replace(prompt, reference=None, reference_ids=None, done=frozenset())
        for prompt in read_specs(iter_specs(specs), [Layout(template)])
        if not (prompt.error or prompt.tools or prompt.prefix) and continued_text(prompt.messages) is None
    ]


def _raw_alternatives(requests: Requests, prompts: Sequence[Prompt], seed: int) -> int:
    """How many log-probabilities the server lists at each step, or 0 if they are missing or from after its sampler.

    Raw ones do not change with the temperature, and no filter shortens their list.
    """
    for prompt in prompts[:3]:
        warm, cold = (
            _listed(requests.with_settings(temperature=temperature).send([prompt], seed)) for temperature in (1.0, 0.5)
        )
        if not warm or not cold:
            continue
        count = len(warm[0])
        is_filtered = count < 2 or any(len(step) != count for step in warm + cold)
        holds_everything = all(math.fsum(map(math.exp, step)) > 1 - 1e-5 for step in warm)
        if is_filtered or holds_everything:
            return 0
        # Half the temperature would double the distance from the first to the last of the first step's tokens.
        return count if cold[0][0] - cold[0][-1] <= 1.4 * (warm[0][0] - warm[0][-1]) else 0
    return 0


def _listed(outputs: Iterable[Output]) -> list[list[float]]:
    tokens = [token for output in outputs for token in output.tokens if token.alternatives]
    return [[other.logprob for other in token.alternatives] for token in tokens]


@dataclass
class _Sample:
    requests: Requests
    reader: StepReader
    prompts: list[Prompt]
    seed: int
    steps: list[Step] = field(default_factory=list)
    outputs: int = 0
    unused: Counter[str] = field(default_factory=Counter)  # The number of outputs that were left out, by reason.
    redraws: int = 0  # The number of requests for one token.

    def draw(self, tokens: int, *, repeat: bool) -> None:
        """Read further outputs until there are `tokens` steps. Without `repeat`, each prompt is used at most once."""
        if self._is_done(tokens):
            return
        prompts = islice(cycle(self.prompts) if repeat else self.prompts, self.outputs, None)
        with closing(self.requests.send(prompts, self.seed, self.outputs)) as outputs:
            for output in outputs:
                self.outputs += 1
                try:
                    self.steps += self.reader.read(output)
                except Unusable as reason:
                    self.unused[str(reason)] += 1
                if self._is_done(tokens):
                    break

    def _is_done(self, tokens: int) -> bool:
        # Outputs may be so short, or so often unusable, that the count would never be reached.
        is_futile = self.outputs >= 16 + 8 * tokens / OUTPUT_TOKENS or (self.outputs >= 16 and self.is_mostly_unused)
        return len(self.steps) >= tokens or is_futile

    def follow_up(self, tokens: int) -> None:
        """If the server adds a filter, draw again at the steps that would show another. This stops at `tokens`."""
        asked, stated = self.requests.asked, self.requests.stated
        allowed = set(range(len(self.steps)))
        for _ in range(2 * _FOLLOW_UP_ROUNDS):  # A round is lost if the server cannot continue its prefixes.
            if (left := tokens - len(self.steps)) <= 0:
                return
            likelihood = Likelihood(self.steps, self.reader.vocabulary_size, WHOLE_HEAD_NOISE)
            result = fit(likelihood, asked, stated)
            if result.misfit or not any(key in FILTERS and result.found.is_on(key) for key in result.differences):
                return
            most = min(left, math.ceil(tokens * _FOLLOW_UP_SHARE / _FOLLOW_UP_ROUNDS))
            if not (chosen := steps_to_redraw(likelihood, result, allowed, most, left)):
                return
            for at, count in Counter(chosen).items():
                try:
                    self._redraw(self.steps[at], count)
                except Unusable:
                    allowed.remove(at)

    def _redraw(self, step: Step, count: int) -> None:
        assert step.context is not None
        prompt = replace(self.prompts[step.context.request % len(self.prompts)], prefix=step.context.prefix or None)
        self.redraws += count  # These requests have negative numbers, so that no other has their seeds.
        with closing(self.requests.for_one_token().send([prompt] * count, self.seed, -self.redraws)) as outputs:
            for output in outputs:
                self.steps.append(self.reader.read_redrawn(step, output))

    @property
    def is_mostly_unused(self) -> bool:
        """The outputs that are left would then be an unfair sample."""
        return self.unused.total() > 0.6 * self.outputs

    def why_unusable(self) -> str | None:
        if self.is_mostly_unused:
            [(reason, _)] = self.unused.most_common(1)
            return f"{self.unused.total()} of the server's {self.outputs} outputs could not be used, because {reason}"
        return f"{len(self.steps)} tokens are too few to tell" if len(self.steps) < _FEWEST_TOKENS else None
