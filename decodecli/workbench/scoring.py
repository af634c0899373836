"""`score`: given text goes through the model in chunks, and then through a profile's own stages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from decodecli.decoding.driver import ticket_for
from decodecli.decoding.following import follow
from decodecli.decoding.footprint import check_fits
from decodecli.decoding.job import Job
from decodecli.decoding.options import ROUNDING
from decodecli.decoding.rules import Rules
from decodecli.decoding.text import Cursor
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError
from decodecli.models.runners.contract import ModelShape
from decodecli.profiles.common import UNBOUND
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records.output import Output, perplexity
from decodecli.workbench.encoding import Encoded, encode, fit, healed, output_cursor
from decodecli.workbench.joins import join_notes
from decodecli.workbench.plan import Plan
from decodecli.workbench.request import Request


@dataclass(frozen=True)
class Scoring:
    plans: Sequence[Plan]
    budget: Budget
    truncate: Truncation | None
    eos: bool  # An EOS is scored after the text.
    stride: int | None
    judged: bool  # Each token says what the profile would have done with it.

    def groups(self, prompts: Iterable[Prompt]) -> Iterator[list[Request]]:
        for prompt in prompts:
            yield [self._request(prompt.under(plan.profile.about.template), plan) for plan in self.plans]

    def _request(self, prompt: Prompt, plan: Plan) -> Request:
        request = Request(prompt, _unbound(plan, 0), plan.profile.common.seed)
        if self.stride and prompt.text and prompt.reference is None and prompt.reference_ids is None:
            request.prompt = replace(prompt, text="", token_ids=None, reference=prompt.text)
            request.notes = ("the input has no reference, so it is itself scored, after the model's first token",)
        try:
            self._prepare(request)
        except DecodeError as error:
            request.error = str(error)
        return request

    def _prepare(self, request: Request) -> None:
        model = request.plan.model
        common = request.plan.profile.common
        encoded = encode(model, request.prompt, common, heals=request.plan.heals)
        request.encoded = encoded
        if request.plan.heals and not request.prefix and request.prompt.reference_ids is None:
            encoded = request.encoded = healed(model, encoded)
        request.plan = request.plan.for_prompt(request.prompt, encoded)
        lead = request.plan.forced_start(encoded, request.prefix)
        given = lead + self._text_ids(request, encoded, lead)
        if not self.stride:
            request.encoded = self._fitted(request.plan, encoded, len(given))
        request.plan = _unbound(request.plan, len(given))
        rules = request.plan.rules(request.encoded, request.prefix, request.seed, heals_prefix=False)
        if len(rules.contexts) > 1 and len(given) > rules.room:
            cure = "shorten it, since guidance cannot slide its windows"
            raise DecodeError(f"the text has {len(given)} tokens, but there is room for {rules.room}", cure)
        rules = scoring_rules(rules, given, self.stride)
        check_fits(rules, 1, self.budget)

        job = Job(rules, request.plan.stages)
        search = partial(follow, judge=request.plan.profile.strategy if self.judged else None)
        request.tickets[job] = ticket_for(job, search, course=given[:-1])
        request.conclude = partial(_summarised, len(lead) if request.prefix else 0, rules.stride)

    def _fitted(self, plan: Plan, encoded: Encoded, length: int) -> Encoded:
        window = plan.model.runner.shape.window
        if window is not None and length >= window:
            cure = f"shorten it, or score it in overlapping windows with --stride {window // 2}"
            raise DecodeError(f"the text has {length} tokens, but the model's window holds {window}", cure)
        return fit(plan.model, encoded, plan.profile.common, self.truncate, reserve=length)

    def _text_ids(self, request: Request, encoded: Encoded, lead: tuple[int, ...]) -> tuple[int, ...]:
        prompt = request.prompt
        model = request.plan.model
        if prompt.reference_ids is not None:
            model.vocabulary.check("reference_ids", prompt.reference_ids)
            ids = tuple(prompt.reference_ids)
        else:
            text = _text_of(prompt)
            if encoded.taken_back is None:
                before = Cursor.after(model.tokenizer, output_cursor(model, encoded).context + lead)
                request.notes += join_notes("the text", text, before)
            else:
                text = output_cursor(model, encoded).advance(encoded.taken_back)[0] + text
            ids = request.plan.spell(text, encoded, lead)
        eos_ids = model.vocabulary.eos_ids
        if self.eos and not set(ids[-1:]) & set(eos_ids):
            ids += eos_ids[:1]
        if not ids:
            raise DecodeError("the text to score is empty")
        # Ids from a record start with the model's forced tokens already.
        repeats_lead = not request.prefix and ids[: len(lead)] == lead
        return ids[len(lead) :] if repeats_lead else ids


def check_stride(stride: object, shape: ModelShape) -> None:
    if stride is None:
        return
    if type(stride) is not int or stride < 1:
        raise DecodeError(f"stride should be a whole number of at least 1, got {stride!r}")
    if shape.encoder_decoder:
        raise DecodeError("--stride slides a causal model's window, but this is an encoder-decoder", "remove it")
    if shape.window is not None and stride >= shape.window:
        raise DecodeError(
            f"--stride is {stride}, which leaves no overlap in the model's window of {shape.window} tokens",
            f"try {shape.window // 2}",
        )


def scoring_rules(rules: Rules, given: tuple[int, ...], stride: int | None) -> Rules:
    """A model with no window reads any text whole, whatever the stride."""
    if stride is None or rules.room == math.inf or len(rules.contexts) > 1:
        return replace(rules, given=given)
    return replace(rules, given=given, stride=stride, room=math.inf)


def _text_of(prompt: Prompt) -> str:
    if prompt.reference is None:
        raise DecodeError("there is no text to score", "give the prompt a reference")
    texts = [prompt.reference] if isinstance(prompt.reference, str) else prompt.reference
    if len(texts) != 1:
        raise DecodeError(
            f"it has {len(texts)} references, and only one can be scored", "give each a record of its own"
        )
    return texts[0]


def _unbound(plan: Plan, length: int) -> Plan:
    common = plan.profile.common
    common = common.model_copy(update=UNBOUND | {"max_new_tokens": max(length, common.max_new_tokens)})
    return replace(plan, profile=replace(plan.profile, common=common))


def _summarised(lead: int, stride: int | None, outputs: list[Output]) -> list[Output]:
    """The record holds the text alone, so the `lead` tokens of a prefix are left out of it."""
    [output] = outputs
    output = replace(output, tokens=output.tokens[lead:])
    if output.error:
        return [output]
    free = [token for token in output.tokens if not token.forced] or output.tokens
    mass = max(token.terms["mass_before"] for token in free) * (1 + ROUNDING)
    summary: dict[str, Any] = {
        "given_tokens": len(output.tokens),
        "perplexity": perplexity(output.logprob, len(output.tokens)),
        "smallest_top_k": max(token.rank for token in free),
        "smallest_top_p": min((math.floor(mass * 1e6) + 1) / 1e6, 1.0),
    }
    if verdicts := [token.terms["possible"] for token in output.tokens if "possible" in token.terms]:
        summary["possible_share"] = sum(verdicts) / len(verdicts)
    if stride:
        summary["stride"] = stride
    return [replace(output, extra=output.extra | summary)]
