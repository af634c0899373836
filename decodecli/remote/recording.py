"""Turns a server's reply into an `Output`. Whatever the server does not report stays None."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from decodecli.errors import RunError
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output, Timing, Token, unlisted_token, with_failure
from decodecli.records.thinking import DEFAULT_TAGS, ThoughtScan, thinking_fields
from decodecli.remote.api import Json, Rendered, Reply
from decodecli.remote.plan import Plan, Request
from decodecli.remote.tokens import aligned, pieces_of


def empty_record(plan: Plan, prompt: Prompt, seed: int | None, sample: int, runtime: Json) -> Output:
    """The fields that are known before the request is made."""
    profile = plan.profile
    inputs = {"template": profile.about.template, "fields": prompt.fields}
    own_settings = {"prefix": profile.common.prefix_for(prompt), "seed": seed, **profile.common.chat_settings(prompt)}
    return Output(
        id=prompt.id,
        profile=profile.name,
        index=sample,
        sample=sample if profile.strategy.samples else None,
        prompt=prompt.as_given,
        prompt_ids=prompt.token_ids,
        reference=prompt.reference,
        finish_reason="error",
        score=None,
        tokens=[],
        seed=seed,
        settings=profile.for_prompt(prompt).settings | own_settings,
        runtime=runtime,
        timing=Timing(prefill_seconds=None, decode_seconds=None, rows=None),
        extra={name: value for name, value in inputs.items() if value},
        row=prompt.row,
    )


def with_request(record: Output, plan: Plan, request: Request) -> Output:
    """The record with what is sent, and what had to be left out of that."""
    query = request.query
    notes = [*plan.notes, *request.notes, *(f"left out for {plan.api.title}: {loss}" for loss in request.lost)]
    if query.is_chat and not plan.api.has_chat_template:
        notes.append("the model has no chat template, so the server lays out the messages in its own way")
    elif query.is_chat and plan.profile.common.chat == "auto" and isinstance(record.prompt, str):
        notes.append("using the server's chat template; chat=false (--no-chat) turns it off")
    if query.prefix:
        notes.append("a server does not score the prefix, or count it in max_new_tokens")
    return replace(
        record,
        settings=record.settings | {"chat": query.is_chat} | ({"prefix": query.prefix} if query.prefix else {}),
        runtime=record.runtime | ({"left_out": [loss.key for loss in request.lost]} if request.lost else {}),
        notes=notes,
        extra=record.extra | {"request": request.fields},
    )


def with_reply(
    record: Output, plan: Plan, request: Request, rendered: Rendered, reply: Reply, seconds: float, alternatives: int
) -> Output:
    tags = plan.profile.thinking_tags
    text = reply.text
    if reply.tool_calls:  # The server has taken the calls out of the text, where decode leaves them.
        text += json.dumps(reply.tool_calls, ensure_ascii=False)
        text = text if reply.thought else "".join(pieces_of(reply.tokens)) or text
    prefix = [replace(unlisted_token(request.query.prefix), forced=True)] if request.query.prefix else []
    if reply.thought is not None:
        tokens, thinking = _with_thought(reply, reply.thought, text, tags or DEFAULT_TAGS, alternatives)
        tokens = prefix + tokens
    else:
        tokens = prefix + aligned(text, reply.tokens, alternatives)
        thinking = {} if plan.is_constrained else _split_by_tags(tokens, tags, rendered, request)

    count = reply.completion_tokens
    extra = record.extra | {"usage": {"prompt_tokens": reply.prompt_tokens, "completion_tokens": count}} | thinking
    if rendered.text not in (None, record.prompt):
        extra["rendered_prompt"] = rendered.text
    if reply.tool_calls:
        extra["tool_calls"] = reply.tool_calls
    notes = list(record.notes)
    finish_reason = reply.finish_reason
    if finish_reason == "length" and plan.is_constrained:
        extra["cut_short"] = True
    if finish_reason == "length" and count is not None and count < plan.profile.common.max_new_tokens:
        finish_reason = "context"
        notes.append("the server's context window, or a length limit of its own, ended an output early")
    timing = Timing(
        prefill_seconds=reply.prefill_seconds,
        decode_seconds=reply.decode_seconds,
        rows=None,
        cached_tokens=reply.cached_tokens,
        request_seconds=seconds,
    )
    if count is not None and timing.seconds:
        timing = replace(timing, tokens_per_second=count / timing.seconds)
    prompt_ids = record.prompt_ids or reply.prompt_ids or rendered.ids
    return replace(
        record,
        prompt_ids=prompt_ids,
        finish_reason=finish_reason,
        tokens=tokens,
        timing=timing,
        notes=notes,
        extra=extra,
    )


def _with_thought(
    reply: Reply, thought: str, answer: str, tags: Sequence[str], alternatives: int
) -> tuple[list[Token], dict[str, Any]]:
    """The tokens and thinking fields of an output whose thought the server has split off. Its text holds both."""
    pieces = pieces_of(reply.tokens)
    before, found, after = "".join(pieces).partition(thought.strip() or thought)
    is_finished = bool(answer) or tags[1] in after
    start = after.rfind(answer.strip()) if found else -1
    count = reply.thinking_tokens
    if start >= 0:  # The listed tokens cover the thought too, with the model's own tags.
        answer = answer.strip()
        tokens = aligned(before + found + after[:start] + answer, reply.tokens, alternatives)
        if count is None:
            spans = pairwise(accumulate(map(len, pieces), initial=0))
            count = sum(end > len(before) and begin < len(before + found) for begin, end in spans)
    else:
        tagged = tags[0] + thought + (tags[1] if is_finished else "")
        tokens = [unlisted_token(tagged), *aligned(answer, [] if found else reply.tokens, alternatives)]
    fields = {"thinking": thought, "thinking_tokens": count, "after_thinking": answer, "thinking_finished": is_finished}
    return tokens, fields


def _split_by_tags(tokens: Sequence[Token], tags: Sequence[str], rendered: Rendered, request: Request) -> Json:
    """The thinking fields of an output that holds its own tags. They are empty if it has no thought."""
    if not tags:
        return {}
    query = request.query
    prompt = (rendered.text or str(query.raw) + query.prefix).removesuffix(query.prefix)
    text = "".join(token.text for token in tokens)
    # If the server does not show its template, a closing tag that nothing opened shows that the template opened it.
    is_open = prompt.rstrip().endswith(tags[0]) or (rendered.text is None and tags[1] in text.partition(tags[0])[0])
    fields = thinking_fields(ThoughtScan(tuple(tags), is_open), ((token.text, token.label) for token in tokens))
    if fields and not all(token.is_listed for token in tokens):
        fields["thinking_tokens"] = None
    return fields


def selected(plan: Plan, outputs: list[Output]) -> list[Output]:
    """Apply `select`. The kept outputs share the cost of all the candidates, if the server has counted that."""
    selection = plan.profile.selection
    if selection.select in ("logprob", "mean_logprob"):
        error = RunError(f"select: {selection.select} needs log-probabilities that the server did not give")
        outputs = [one if one.error or one.logprob is not None else with_failure(one, error) for one in outputs]
    best = selection.best_of([replace(output, timing=replace(output.timing, rows=0.0)) for output in outputs])
    lengths = [output.length for output in outputs if not output.error]
    spent = None if None in lengths else sum(filter(None, lengths)) / len(best)
    return [
        replace(output, timing=replace(output.timing, rows=None), extra=output.extra | {"spent_tokens": spent})
        for output in best
    ]
