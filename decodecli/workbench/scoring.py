"""Teacher forcing: given text goes through the model in one pass, and then through a profile's own stages."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.trace import Staged, removed_by
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError, StepError
from decodecli.models.runners.contract import Feed, Node
from decodecli.prompts.prompt import Prompt, numbered
from decodecli.records.output import Output, perplexity
from decodecli.workbench import encoding
from decodecli.workbench.order import Order
from decodecli.workbench.plan import Plan

_TOKENS_AT_ONCE = 256  # each has a row of logits

# The text is given whole, so nothing may start or end it.
UNBOUND: dict[str, Any] = {
    **dict.fromkeys(("prefix", "max_length", "forced_eos_token_id")),
    **{"stop_strings": [], "stop_token_ids": []},
}


@dataclass(frozen=True)
class Scoring:
    plans: Sequence[Plan]
    alternatives: int
    truncate: encoding.Truncation | None
    eos: bool  # score an EOS after the text
    judged: bool  # say what the profiles would have removed

    def run(self, engine: Engine, specs: Iterator[object]) -> Generator[Output]:
        ready = getattr(specs, "ready", lambda: True)
        waiting: list[Order] = []
        for prompt in numbered(specs):
            waiting += (self._order(prompt, plan) for plan in self.plans)
            tokens = sum(len(job.task.given) for order in waiting for job in order.jobs) / len(self.plans)
            if tokens >= _TOKENS_AT_ONCE or not tokens or not ready():
                yield from self._score(engine, waiting)
                waiting = []
        yield from self._score(engine, waiting)

    def _score(self, engine: Engine, orders: Sequence[Order]) -> Iterator[Output]:
        follow(engine, [job for order in orders for job in order.jobs], judged=self.judged)
        for order in orders:
            for output in order.records(order.jobs):
                yield output if output.error else replace(output, extra=output.extra | _summary(output))

    def _order(self, prompt: Prompt, plan: Plan) -> Order:
        profile = plan.profile
        order = Order(replace(prompt, prefix=None), plan, profile.common.seed)
        try:
            whole = encoding.encode(plan.model, prompt, profile.common)
            ids = self._text_ids(prompt, plan, whole)
            order.encoded = encoding.fit(plan.model, whole, profile.common, self.truncate, reserve=len(ids))
            length = max(len(ids), profile.common.max_new_tokens)
            common = profile.common.model_copy(update=UNBOUND | {"max_new_tokens": length})
            order.plan = replace(plan, profile=replace(profile, common=common), stop_sequences=[])
            task = order.plan.task(order.encoded, None, order.seed or 0, self.alternatives, ids)
            order.jobs = [Job(task)]
        except DecodeError as error:
            order.error = str(error)
        return order

    def _text_ids(self, prompt: Prompt, plan: Plan, encoded: encoding.Encoded) -> tuple[int, ...]:
        vocabulary, opening = plan.model.vocabulary, encoding.opening(plan.model, encoded, plan.profile.common)
        if prompt.reference_ids is not None:
            vocabulary.check("reference_ids", prompt.reference_ids)
            ids = tuple(prompt.reference_ids)
        elif prompt.reference is not None:
            ids = plan.spell(_only_reference(prompt.reference), encoding.output_cursor(plan.model, encoded))
        else:
            raise DecodeError("there is no text to score; give the prompt a reference")
        if self.eos and not set(ids[-1:]) & set(vocabulary.eos_ids):
            ids += vocabulary.eos_ids[:1]
        if not ids:
            raise DecodeError("the text to score is empty")
        return ids if ids[: len(opening)] == opening else opening + ids


def _only_reference(reference: str | list[str]) -> str:
    if isinstance(reference, str):
        return reference
    if len(reference) != 1:
        cure = "choose it, as with --field 'reference=reference[0]'"
        raise DecodeError(f"it has {len(reference)} references, and only one can be scored; {cure}")
    return reference[0]


def follow(engine: Engine, jobs: Sequence[Job], *, judged: bool = False) -> None:
    """End each job with its `given` tokens. Jobs that read the same tokens share a row."""
    keys = [(job.task.start + job.task.given[:-1], job.task.source, len(job.task.given)) for job in jobs]
    feeds = {key: Feed(key[0], source=key[1], keep=key[2]) for key in keys}
    started = perf_counter()
    nodes = dict(zip(feeds, engine.forward(list(feeds.values())), strict=True))
    seconds = perf_counter() - started
    for job, key in zip(jobs, keys, strict=True):
        job.clock.prefill = job.clock.total = seconds
        node = nodes[key]
        try:
            if isinstance(node, StepError):
                raise node
            job.results = [_walk(job, node, judged)]
        except StepError as error:
            job.results, job.error = None, str(error)


def _walk(job: Job, node: Node, judged: bool) -> Branch:
    branch = job.root
    for at, token in enumerate(job.task.given):
        branch.prediction = Node(None, node.logits[at : at + 1], {})
        trail = job.trail(branch)
        child = job.extend(branch, token, trail[-1].options)
        child.choice.terms["mass_before"] = _mass_before(trail[0], token)
        if judged:
            child.choice.terms.update(removed_by=removed_by(trail, token), possible=_possible(job, trail, token))
        branch.prediction, branch = None, child
    branch.finish_reason = "eos" if branch.choice.token in job.task.vocabulary.eos_ids else "length"
    return branch


def _mass_before(raw: Staged, token: int) -> float:
    """The probability of the tokens that rank above it. Top-p keeps a token when p is more than this."""
    options, value = raw.options, raw.options.value(token)
    above = options.values[(options.values > value) | ((options.values == value) & (options.ids < token))]
    return min(float(np.exp(above.astype(np.float64) - options.log_total).sum()), 1.0)


def _possible(job: Job, trail: Sequence[Staged], token: int) -> bool:
    by_chance = {stage.name for stage in job.task.stages if stage.by_chance}
    return job.task.strategy.can_choose(trail[-1].options, token) or removed_by(trail, token) in by_chance


def _summary(output: Output) -> dict[str, Any]:
    free = [token for token in output.tokens if not token.forced] or output.tokens
    mass = max(token.terms["mass_before"] for token in free)
    summary = {
        "perplexity": perplexity(output.logprob, len(output.tokens)),
        "smallest_top_k": max(token.rank for token in free),
        "smallest_top_p": min((math.floor(mass * 1e6) + 1) / 1e6, 1.0),
    }
    verdicts = [token.terms["possible"] for token in output.tokens if "possible" in token.terms]
    return summary | ({"possible_share": sum(verdicts) / len(verdicts)} if verdicts else {})
