"""One profile on one prompt: its jobs, and the records that they leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from decodecli.decoding import spelling
from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Clock, Job
from decodecli.decoding.text import label
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Alternative, DeadEnd, Output, Timing, Token
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.plan import Plan


@dataclass
class Order:
    prompt: Prompt
    plan: Plan
    seed: int | None
    encoded: Encoded | None = None
    jobs: list[Job] = field(default_factory=list)
    error: str | None = None  # why there are no jobs

    @property
    def prefix(self) -> str | None:
        return self.plan.profile.common.prefix if self.prompt.prefix is None else self.prompt.prefix

    def hand_over(self) -> list[list[Job]]:
        """Its jobs, in parcels whose records can go out on their own. It keeps none, so each is freed when it has."""
        jobs, self.jobs = self.jobs, []
        return [jobs] if self.plan.profile.selection.select or not jobs else [[job] for job in jobs]

    def outputs(self, jobs: Sequence[Job]) -> list[Output]:
        """The records of a parcel whose jobs have ended."""
        found, selection = list(self.records(jobs)), self.plan.profile.selection
        found = selection.best_of(found) if selection.select else found
        return [output for output in found if (output.profile, output.index) not in self.prompt.done]

    def records(self, jobs: Sequence[Job]) -> Iterator[Output]:
        if not jobs:
            yield self.record(0, None, None)
        for job in jobs:
            first = 0 if self.plan.profile.strategy.ranks_outputs else job.sample
            for place, branch in enumerate(job.results or [job.leader]):
                yield self.record(first + place, job, branch)

    def record(self, index: int, job: Job | None, branch: Branch | None) -> Output:
        profile, tokens = self.plan.profile, tokens_of(branch) if branch else []
        error, results = (job.error, job.results or []) if job else (self.error, [])
        dead_ends = job.trace.dead_ends(results) if job and job.trace and branch in results[:1] else []
        unmet = [note for stage in self.plan.stages if branch and not error and (note := stage.unmet(branch))]
        given = len(job.task.given) if job else 0
        chat = self.encoded.chat if self.encoded else profile.common.chat
        extra = {"fields": self.prompt.fields, "given_tokens": given, "cut_short": bool(unmet)}
        return Output(
            id=self.prompt.id,
            profile=profile.name,
            index=index,
            sample=job.sample if job and profile.strategy.samples and self.seed is not None else None,
            prompt=self.prompt.as_given,
            prompt_ids=list(self.encoded.ids) if self.encoded else [],
            reference=self.prompt.reference,
            finish_reason="error" if error or not branch else branch.finish_reason or "error",
            score=branch.score if branch else None,
            tokens=tokens,
            seed=self.seed,
            settings={**profile.settings, "chat": chat, "prefix": self.prefix, "seed": self.seed},
            runtime=self.plan.model.runtime,
            timing=_timing(job.clock, len(tokens), len(job.results or [branch])) if job else Timing(),
            notes=[
                *(self.encoded.notes if self.encoded else ()),
                *(self._notes(job, branch) if job and branch else ()),
                *unmet,
            ],
            error=error and f"prompt {self.prompt.id}: {error}",
            extra={name: value for name, value in extra.items() if value},
            _dead_ends=[DeadEnd(tokens_of(dead), dead.score) for dead in dead_ends],
            _row=self.prompt.row,
        )

    def _notes(self, job: Job, branch: Branch) -> Iterator[str]:
        profile, found = self.plan.profile, len(job.results or ())
        if profile.strategy.ranks_outputs and 0 < found < job.task.outputs:
            yield f"only {found} of the {job.task.outputs} outputs asked for exist"
        if self.plan.model.unknown in (*job.task.prefix, *job.task.given):
            yield "the tokenizer cannot spell part of the given text, which became its unknown token"
        if branch.finish_reason == "context":
            yield f"the model's window of {self.plan.model.runner.shape.window} tokens is full"
        max_length = profile.common.max_length or 0
        if branch.finish_reason == "length" and len(job.task.start) + branch.length < max_length:
            yield f"max_new_tokens ({branch.length}) ended the output before max_length did"


def tokens_of(branch: Branch) -> list[Token]:
    codec = branch.job.task.cursor.codec
    return [
        Token(
            id=choice.token,
            text=piece,
            label=label(codec, choice.token),
            logprob=choice.logprob,
            final_logprob=choice.final_logprob,
            rank=choice.rank,
            entropy=choice.entropy,
            kept=choice.kept,
            forced=choice.forced,
            alternatives=[Alternative(token, label(codec, token), logprob) for token, logprob in choice.alternatives],
            terms=choice.terms,
        )
        for choice, piece in zip(branch.choices(), spelling.pieces(branch), strict=True)
    ]


def _timing(clock: Clock, tokens: int, outputs: int) -> Timing:
    return Timing(
        prefill_seconds=clock.prefill,
        first_token_seconds=clock.first_token,
        decode_seconds=max(clock.total - clock.prefill, 0.0),
        tokens_per_second=tokens / clock.total if clock.total else None,
        rows=clock.rows / outputs,
    )
