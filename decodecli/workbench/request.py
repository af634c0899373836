"""One profile on one prompt: the jobs whose records go out together, and those records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.driver import ticket_for
from decodecli.decoding.job import Job
from decodecli.decoding.spelling import pieces
from decodecli.decoding.text import label, spelled_out
from decodecli.engine.ticket import Ticket
from decodecli.models.vocabulary import Codec
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Alternative, DeadEnd, Output, Timing, Token
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.plan import Plan


@dataclass
class Request:
    prompt: Prompt
    plan: Plan
    seed: int | None
    encoded: Encoded | None = None
    tickets: dict[Job, Ticket] = field(default_factory=dict)
    error: str | None = None  # Why there are no jobs.
    notes: tuple[str, ...] = ()
    conclude: Callable[[list[Output]], list[Output]] = list  # It may choose among the records, or add to them.

    @property
    def prefix(self) -> str | None:
        return self.plan.profile.common.prefix_for(self.prompt, self.encoded.continued if self.encoded else None)

    @property
    def ended(self) -> bool:
        # The last job is the likeliest to be still running.
        return all(ticket.ended for ticket in reversed(self.tickets.values()))

    def search(self, job: Job, course: tuple[int, ...] = ()) -> None:
        """Add a job that runs the profile's strategy. It is expected to go through `course`, else the prefix."""
        strategy = self.plan.profile.strategy
        job.follows_one_path = strategy.follows_one_path
        job.is_drawn = strategy.samples
        course = course or job.rules.given or job.rules.prefix
        self.tickets[job] = ticket_for(
            job, strategy.search, rows=self.plan.rows, layers=strategy.hidden_layers, course=course
        )

    def outputs(self) -> list[Output]:
        """Once it has ended."""
        if not self.tickets:
            return self.conclude([self._record(index=0, error=self.error)])
        outputs = []
        for job in self.tickets:
            first = 0 if self.plan.profile.strategy.ranks_outputs else job.sample
            for index, branch in enumerate(job.results or [job.leader], first):
                outputs.append(self.output(job, branch, index))
        return self.conclude(outputs)

    def output(self, job: Job, branch: Branch, index: int) -> Output:
        blank = self._record(index, job.error)
        unmet = [] if job.error else [note for stage in job.stages if (note := stage.unmet(branch))]
        extra = {"given_tokens": len(job.rules.given), "cut_short": bool(unmet)}
        dead_ends = job.trace.dead_ends(job.results) if job.trace and branch in job.results[:1] else []
        return replace(
            blank,
            sample=self._sample(job),
            finish_reason="error" if job.error else branch.finish_reason or "error",
            score=branch.score,
            tokens=tokens_of(branch),
            timing=self._timing(job, branch),
            notes=[*blank.notes, *self._notes(job, branch), *unmet],
            extra=blank.extra | {name: value for name, value in extra.items() if value} | _summaries(job, branch),
            dead_ends=[DeadEnd(tokens_of(dead), dead.score) for dead in dead_ends],
        )

    def unfinished(self, job: Job, branch: Branch, index: int) -> Output:
        blank = self._record(index, f"it was stopped after {branch.length} tokens, before its end")
        given = {"given_tokens": min(len(job.rules.given), branch.length)} if job.rules.given else {}
        return replace(
            blank,
            sample=self._sample(job),
            tokens=tokens_of(branch),
            extra=blank.extra | given | _summaries(job, branch),
        )

    def _sample(self, job: Job) -> int | None:
        is_drawn = self.plan.profile.strategy.samples and self.seed is not None
        return job.sample if is_drawn else None

    def _record(self, index: int, error: str | None) -> Output:
        """All that is known without decoding."""
        profile = self.plan.profile
        chat = self.encoded.chat if self.encoded else profile.common.chat
        own = {"chat": chat, "prefix": self.prefix, "seed": self.seed, **profile.common.chat_settings(self.prompt)}
        inputs = {"template": profile.about.template, "fields": self.prompt.fields, "rendered_prompt": self._rendered}
        return Output(
            id=self.prompt.id,
            profile=profile.name,
            index=index,
            sample=None,
            prompt=self.prompt.as_given,
            prompt_ids=list(self.encoded.ids) if self.encoded else [],
            reference=self.prompt.reference,
            finish_reason="error",
            score=None,
            tokens=[],
            seed=self.seed,
            settings=profile.settings | own,
            runtime=self.plan.model.runtime,
            timing=Timing(cached_tokens=0),
            notes=[*(self.encoded.notes if self.encoded else ()), *self.notes],
            error=error and f"prompt {self.prompt.id}: {error}",
            extra={name: value for name, value in inputs.items() if value},
            row=self.prompt.row,
        )

    @cached_property
    def _rendered(self) -> str | None:
        """The prompt as the model saw it, where that is not as it was given."""
        rendered = spelled_out(self.plan.model.tokenizer, self.encoded.ids) if self.encoded else None
        return None if rendered == self.prompt.as_given else rendered

    def _timing(self, job: Job, branch: Branch) -> Timing:
        clock = self.tickets[job].clock
        prefill = clock.prefill or 0.0
        if clock.prefill is None or clock.source_read:
            cached = 0
        else:
            cached = len(job.rules.source) or len(job.rules.start) - clock.tokens_read
        return Timing(
            prefill_seconds=prefill,
            first_token_seconds=clock.first_token,
            decode_seconds=max(clock.total - prefill, 0.0),
            tokens_per_second=branch.length / clock.total if clock.total else None,
            rows=clock.rows / max(len(job.results), 1),
            cached_tokens=cached,
        )

    def _notes(self, job: Job, branch: Branch) -> Iterator[str]:
        rules = job.rules
        profile = self.plan.profile
        for stage in job.stages:
            yield from stage.notes(branch)
        if profile.strategy.ranks_outputs and 0 < len(job.results) < rules.outputs:
            yield f"only {len(job.results)} of the {rules.outputs} outputs asked for exist"
        if self.plan.model.unknown in (*rules.prefix, *rules.given):
            yield "the tokenizer cannot spell part of the given text, which became its unknown token"
        if branch.finish_reason == "context":
            window = min(filter(None, (context.origin.runner.shape.window for context in rules.contexts)))
            yield f"the model's window of {window} tokens is full"
        if branch.finish_reason == "length" and len(rules.start) + branch.length < (profile.common.max_length or 0):
            yield f"max_new_tokens ({branch.length}) ended the output before max_length did"


def _summaries(job: Job, branch: Branch) -> dict[str, Any]:
    return {name: value for method in job.methods for name, value in method.summary(branch).items()}


def tokens_of(branch: Branch) -> list[Token]:
    return as_tokens(branch.choices(), pieces(branch), branch.job.rules.cursor.codec)


def as_tokens(choices: Sequence[Choice], texts: Sequence[str], codec: Codec) -> list[Token]:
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
        for choice, piece in zip(choices, texts, strict=True)
    ]
