"""`generate`: prompts and plans to requests."""

import secrets
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from decodecli.decoding.footprint import check_fits
from decodecli.decoding.job import Job
from decodecli.decoding.trace import Trace
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records.output import Output
from decodecli.workbench.encoding import encode, fit, healed
from decodecli.workbench.joins import join_notes
from decodecli.workbench.plan import Plan
from decodecli.workbench.request import Request


@dataclass(frozen=True)
class Generating:
    plans: Sequence[Plan]
    budget: Budget
    truncate: Truncation | None
    isolate: bool  # Each profile reads everything afresh, so that its time is its own.
    traced: bool  # The hypotheses that searches drop are kept.

    def groups(self, prompts: Iterable[Prompt]) -> Iterator[Iterator[Request]]:
        """Requests that may start together. They are made as the engine has room, however many samples there are."""
        for prompt in prompts:
            # All profiles get the same one, so that they part only where their settings do.
            fresh_seed = secrets.randbits(32) if prompt.seed is None else prompt.seed
            plans = [plan for plan in self.plans if not _is_done(prompt, plan)]
            if self.isolate:
                yield from (self._group(prompt, [plan], fresh_seed, scope=object()) for plan in plans)
            else:
                yield self._group(prompt, plans, fresh_seed, scope=None)

    def _group(self, given: Prompt, plans: Sequence[Plan], fresh_seed: int, scope: Hashable) -> Iterator[Request]:
        layers = frozenset[int]().union(*(plan.profile.strategy.hidden_layers | plan.layers for plan in plans))
        for plan in plans:
            prompt = given.under(plan.profile.about.template)
            common = plan.profile.common
            seed = fresh_seed if common.seed is None and plan.profile.strategy.samples else common.seed
            blank = Request(prompt, plan, seed, conclude=partial(_wanted, prompt, plan))
            try:
                encoded = encode(plan.model, prompt, common, heals=plan.heals)
                blank.encoded = fit(plan.model, encoded, common, self.truncate)
                if plan.heals and not blank.prefix:
                    blank.encoded = healed(plan.model, blank.encoded)
                blank.plan = plan.for_prompt(prompt, blank.encoded)
                rules = blank.plan.rules(blank.encoded, blank.prefix, seed, layers, scope)
                check_fits(rules, plan.rows, self.budget)
            except DecodeError as error:
                yield replace(blank, error=str(error))
                continue
            blank.notes = join_notes("the prefix", blank.prefix, rules.cursor)
            for samples in _samples(prompt, plan):
                request = replace(blank, tickets={})
                for sample in samples:
                    request.search(Job(rules, blank.plan.stages, sample, Trace() if self.traced else None))
                yield request


def _samples(prompt: Prompt, plan: Plan) -> Iterator[Sequence[int]]:
    """The sample numbers of each request. Only those that `select` ranks need wait for each other."""
    profile = plan.profile
    count = profile.common.num_return_sequences
    if profile.strategy.ranks_outputs:
        yield [0]
    elif profile.selection.select:
        yield range(count)
    else:
        yield from ([sample] for sample in range(count) if (profile.name, sample) not in prompt.done)


def _is_done(prompt: Prompt, plan: Plan) -> bool:
    return all((plan.profile.name, index) in prompt.done for index in range(plan.profile.outputs))


def _wanted(prompt: Prompt, plan: Plan, outputs: list[Output]) -> list[Output]:
    selection = plan.profile.selection
    if selection.select:
        outputs = selection.best_of(outputs)
    return [output for output in outputs if (output.profile, output.index) not in prompt.done]
