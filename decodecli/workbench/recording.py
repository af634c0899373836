"""Turns a request and its job's branches into `Output` records."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.detokenize import label, spelled_out
from decodecli.decoding.job import Job
from decodecli.decoding.strategy import Ranker
from decodecli.decoding.thinking import split_output, thinking_notes
from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Codec
from decodecli.records.output import OWN_FIELDS, Alternative, DeadEnd, Output, Timing, Token, with_failure
from decodecli.workbench.request import Request

# A plug-in may be older than the field `final_entropy`, so a term of that name replaces the field.
_RESERVED_TERMS = Token.__dataclass_fields__.keys() - {"final_entropy"}


def job_records(request: Request, jobs: Sequence[Job]) -> list[Output]:
    """The records of jobs that have ended. A job that failed has one record, of the tokens that it had reached."""
    outputs = []
    for job in jobs:
        first_index = 0 if request.plan.profile.strategy.ranks_outputs else job.sample
        for index, branch in enumerate(job.results or [job.leader], first_index):
            outputs.append(finished_record(request, job, branch, index))
    return outputs


def refused_record(request: Request, error: DecodeError) -> Output:
    """The record of a request that could not be prepared."""
    return with_failure(empty_record(request, 0), error)


def unfinished_record(request: Request, job: Job, branch: Branch, index: int) -> Output:
    stopped = DecodeError(f"it was stopped after {branch.length} tokens, before its end", kind="run")
    return with_failure(_record(request, job, branch, index, min(len(job.rules.given), branch.length)), stopped)


def finished_record(request: Request, job: Job, branch: Branch, index: int) -> Output:
    record = _record(request, job, branch, index, len(job.rules.given))
    unmet = [] if job.error else [note for stage in job.stages if (note := stage.unmet(branch))]
    dead_ends = job.trace.dead_ends(job.results) if job.trace and branch in job.results[:1] else []
    record = replace(
        record,
        finish_reason=branch.finish_reason or "error",
        score=None if branch.score is None else float(branch.score),
        timing=_timing(job, branch),
        notes=[*record.notes, *dict.fromkeys(_notes(request, job, branch, record.extra)), *unmet],
        extra=record.extra | ({"cut_short": True} if unmet else {}),
        dead_ends=[DeadEnd(tokens_of(dead), dead.score) for dead in dead_ends],
    )
    return with_failure(record, job.error) if isinstance(job.error, DecodeError) else record


def _record(request: Request, job: Job, branch: Branch, index: int, given_tokens: int) -> Output:
    """The fields that a finished and an unfinished record share."""
    record = empty_record(request, index)
    extra = record.extra | ({"given_tokens": given_tokens} if job.rules.given else {})
    tokens = tokens_of(branch)
    extra |= split_output(branch, [token.text for token in tokens])
    for method in job.methods:
        extra |= as_record_data(method.summary(branch), OWN_FIELDS | extra.keys(), f"the summary of {method.name}")
    if isinstance(job.strategy, Ranker) and branch in job.results and branch.length:
        extra |= job.strategy.summary(branch)
    is_sampled = request.plan.profile.strategy.samples and request.seed is not None
    sample = job.sample if is_sampled else None
    return replace(record, sample=sample, tokens=tokens, extra=extra, first_scan=job.rules.first_scan)


def empty_record(request: Request, index: int) -> Output:
    """The fields that are known without decoding."""
    prompt, encoded, profile = request.prompt, request.encoded, request.plan.profile
    chat = encoded.chat if encoded else profile.common.chat
    own_settings = {
        "chat": chat,
        "prefix": request.prefix,
        "seed": request.seed,
        **profile.common.chat_settings(prompt),
    }
    rendered = spelled_out(request.plan.model.tokenizer, encoded.ids) if encoded else None
    inputs = {
        "template": profile.about.template,
        "fields": prompt.fields,
        "rendered_prompt": None if rendered == prompt.as_given else rendered,
    }
    return Output(
        id=prompt.id,
        profile=profile.name,
        index=index,
        sample=None,
        prompt=prompt.as_given,
        prompt_ids=list(encoded.ids) if encoded else [],
        reference=prompt.reference,
        finish_reason="error",
        score=None,
        tokens=[],
        seed=request.seed,
        settings=profile.settings | own_settings,
        runtime=request.plan.model.runtime,
        timing=Timing(cached_tokens=0),
        notes=[*(encoded.notes if encoded else ()), *request.notes],
        extra={name: value for name, value in inputs.items() if value},
        row=prompt.row,
    )


def _timing(job: Job, branch: Branch) -> Timing:
    stats = job.stats
    if not stats.is_prefilled or stats.ran_encoder:
        cached = 0
    else:
        cached = len(job.rules.source) or len(job.rules.start) - stats.prefilled_tokens
    return Timing(
        prefill_seconds=stats.prefill,
        first_token_seconds=stats.first_token,
        decode_seconds=max(stats.total - stats.prefill, 0.0),
        tokens_per_second=branch.length / stats.total if stats.total else None,
        rows=stats.rows / max(len(job.results), 1),
        cached_tokens=cached,
    )


def _notes(request: Request, job: Job, branch: Branch, extra: Mapping[str, Any]) -> Iterator[str]:
    rules = job.rules
    profile = request.plan.profile
    for stage in job.stages:
        yield from stage.notes(branch)
    yield from thinking_notes(branch, extra)
    if isinstance(job.strategy, Ranker) and job.results:
        yield from job.strategy.notes(branch)
        if branch.length > profile.common.max_new_tokens:
            yield f"the output has more than max_new_tokens, since {job.strategy.key} never cuts a choice"
        if _would_think(branch):
            fix = "close an empty one with prefix, or set chat_template_kwargs such as {enable_thinking: false}"
            yield f"the model would start with a thought, so the choices are scored where it expects none; {fix}"
    if profile.strategy.ranks_outputs and 0 < len(job.results) < rules.outputs:
        yield f"only {len(job.results)} of the {rules.outputs} outputs asked for exist"
    if request.plan.model.unknown in (
        *rules.prefix,
        *rules.given,
        *(token for one in rules.continuations for token in one.tokens),
    ):
        yield "the tokenizer cannot spell part of the given text, which became its unknown token"
    if branch.finish_reason == "context":
        window = min(filter(None, (prefill.root.runner.shape.window for prefill in job.prefills)))
        yield f"the model's window of {window} tokens is full"
    if branch.finish_reason == "length" and len(rules.start) + branch.length < (profile.common.max_length or 0):
        yield f"max_new_tokens ({branch.length}) ended the output before max_length did"


def _would_think(output: Branch) -> bool:
    """Whether the model's likeliest first token is the tag that opens a thought."""
    rules = output.job.rules
    if rules.prefix or not rules.prompt_scan.may_open or not output.length:
        return False
    likeliest = output.ancestor(1).choice.alternatives[:1]
    return any(label(output.tokenizer, token) == rules.prompt_scan.tags[0] for token, _ in likeliest)


def tokens_of(branch: Branch) -> list[Token]:
    return as_tokens(branch.choices(), branch.pieces(), branch.tokenizer)


def as_tokens(choices: Sequence[Choice], texts: Sequence[str], codec: Codec) -> list[Token]:
    return [
        Token(
            id=choice.token,
            text=text,
            label=label(codec, choice.token),
            logprob=choice.logprob,
            final_logprob=choice.final_logprob,
            rank=choice.rank,
            entropy=choice.entropy,
            kept=choice.kept,
            forced=choice.forced,
            alternatives=[Alternative(token, label(codec, token), logprob) for token, logprob in choice.alternatives],
            terms=choice.terms and as_record_data(choice.terms, _RESERVED_TERMS, "a token's terms"),
            final_entropy=choice.final_entropy,
        )
        for choice, text in zip(choices, texts, strict=True)
    ]


def as_record_data(values: Mapping[str, Any], taken: Container[str], what: str) -> dict[str, Any]:
    """A plug-in's values as plain JSON data. Raises `DecodeError` if one would overwrite a field, or is not data."""
    for name in values:
        if name in taken:
            raise DecodeError(f"{what} cannot use the name {name}, which the record has already", "rename it")
    try:
        return dict(to_jsonable_python(values, fallback=lambda value: value.tolist()))  # NumPy values have `tolist`.
    except (AttributeError, PydanticSerializationError):
        raise DecodeError(f"{what} must hold only numbers, text, lists and mappings, not {values!r:.80}") from None
