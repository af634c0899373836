"""Running a saved record again: as it was, or with other text at one step."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from decodecli.decoding.branch import Branch
from decodecli.decoding.driver import ticket_for
from decodecli.decoding.following import follow, predict
from decodecli.decoding.footprint import check_fits
from decodecli.decoding.job import Job
from decodecli.decoding.rules import Healed, Rules
from decodecli.decoding.stages.token_healing import can_heal
from decodecli.decoding.text import Cursor, label
from decodecli.decoding.trace import Trace
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError, RunError
from decodecli.models.arrays import Floats
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import model_changes
from decodecli.records.output import Output
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.joins import join_notes
from decodecli.workbench.partial import Watcher
from decodecli.workbench.plan import Plan
from decodecli.workbench.request import Request
from decodecli.workbench.scoring import scoring_rules
from decodecli.workbench.stream import Stream

TOLERANCE = 1e-3  # Of a log-probability.

Force = str | Sequence[int] | None


class Replay:
    """Whatever the tree still holds of the record's run is not read again."""

    def __init__(self, engine: Engine, plan: Plan, record: Output, watch: Watcher | None = None) -> None:
        _check_tokens(plan, record)
        self._watch = watch
        self.record = record
        self._engine = engine
        healed = _healed_in(record, plan)
        taken_back = next((one.token for one in healed if one.of == "prompt"), None)
        self._encoded = Encoded(tuple(record.prompt_ids), record.settings.get("chat") is True, taken_back=taken_back)
        plan = plan.for_prompt(Prompt(record.id), self._encoded)  # Its own keys are among the record's settings.
        self.plan = plan
        self._request = Request(_prompt_of(record), plan, plan.profile.common.seed, self._encoded)
        heals_prefix = any(one.of == "prefix" for one in healed)
        rules = plan.rules(self._encoded, self._request.prefix, self._request.seed, heals_prefix=heals_prefix)
        self._rules = replace(rules, healed=healed)
        self._is_scored = "perplexity" in record.extra
        # A scored text's record leaves out its prefix, which was read all the same.
        self.lead = self._rules.prefix if self._is_scored and self._request.prefix else ()
        self.tokens = (*self.lead, *record.token_ids)
        if len(self.tokens) > self._rules.room and "stride" not in record.extra:
            window = plan.model.runner.shape.window
            raise DecodeError(f"the record is longer than this model's window of {window} tokens")
        check_fits(self._rules, plan.rows, engine.budget)

    def again(self, trace: Trace | None = None) -> Branch:
        """The same search, or for scored text the same tokens."""
        if self._is_scored:
            return self.followed(trace)
        job = self._job(self._keeping(self.record.extra.get("given_tokens", 0)), trace)
        self._request.search(job, self._expected())
        self._run()
        found = job.results or [job.leader]
        placed = found[min(self.record.index, len(found) - 1)]
        # `select` may have ranked them anew.
        return next((one for one in (placed, *found) if one.tokens() == self.record.token_ids), placed)

    def followed(self, trace: Trace | None = None) -> Branch:
        """The record's own tokens, whatever the strategy would choose now."""
        job = self._job(self._dictated(), trace)
        self._request.tickets[job] = ticket_for(job, follow, course=self.tokens[:-1])
        self._run()
        if job.error:
            raise RunError(f"the replay failed: {job.error}")
        return job.results[0]

    def distributions(self) -> Iterator[Floats]:
        rows: deque[Floats] = deque()
        job = self._job(self._dictated())
        ticket = ticket_for(job, partial(predict, len(self.lead), rows.append), course=self.tokens[:-1])
        try:
            self._engine.submit(ticket)
            while rows or not ticket.ended:
                if rows:
                    yield rows.popleft()
                else:
                    self._engine.step()
        finally:
            self._engine.cancel([ticket])
        if job.error or ticket.crash:
            raise ticket.crash or RunError(f"the replay failed: {job.error}")

    def fork(self, step: int, force: Force) -> Output:
        """The record's tokens before `step`, then `force`, then whatever the profile goes on to choose."""
        before = self.tokens[: len(self.lead) + step - 1]
        given = before + self._forced_tokens(step, force)
        needed = len(given) + (force is None)
        if needed > self._rules.limit:
            cure = "raise --max-new-tokens" if needed <= self._rules.room else "the model's window is full"
            raise DecodeError(f"that makes {needed} tokens, above {self._rules.limit}", cure)

        kept = _common_length(given, self.tokens)
        ranks_outputs = self.plan.profile.strategy.ranks_outputs
        if force is not None and kept == len(given) and ranks_outputs and not self._is_scored:
            # A search from part of its winner would be a new search. Nothing was changed, so it is the old one.
            branch = self.again()
            if tuple(branch.tokens()[:kept]) == given:
                return self._output(branch, self.record.index, step)

        rules = self._keeping(kept - len(self.lead))
        if kept < len(given):
            healed = [one for one in rules.healed if one.of != "force" or one.position < kept]
            if isinstance(force, str) and self.plan.heals and can_heal(rules.vocabulary, given[-1]):
                healed.append(Healed("force", len(given) - 1, given[-1]))
                given = given[:-1]
            rules = replace(rules, healed=tuple(healed))
        job = self._job(replace(rules, given=given, imposed=rules.imposed | set(range(kept, len(given)))))
        self._request.search(job)
        self._run()
        branch = job.results[0] if job.results else job.leader
        return self._output(branch, 0 if ranks_outputs else self.record.index, step)

    def spell(self, step: int, text: str) -> tuple[int, ...]:
        """`text` as tokens at that step."""
        if (token := self._shown_token(step, text)) is not None:
            return (token,)
        before = self.tokens[: len(self.lead) + step - 1]
        cursor = self._rules.cursor
        for token in before if cursor.owed else ():
            _, cursor = cursor.advance(token)
        if text and (ids := self.plan.spell(cursor.owed + text, self._encoded, before)):
            return ids
        raise DecodeError(f"{text!r} has no tokens", "give some text")

    def mismatch(self, branch: Branch) -> str | None:
        """Where a replayed output first parts from the record."""
        choices = branch.choices()[len(self.lead) :]
        for step, (saved, now) in enumerate(zip(self.record.tokens, choices, strict=False), 1):
            if saved.id != now.token:
                return f"step {step} chose token {now.token}, where the record has {saved.id}"
            if abs(saved.logprob - now.logprob) > TOLERANCE:
                return f"step {step} has log-probability {now.logprob:.4f}, where the record has {saved.logprob:.4f}"
        if len(choices) != len(self.record.tokens):
            return f"it has {len(choices)} tokens, where the record has {len(self.record.tokens)}"
        return None

    def _forced_tokens(self, step: int, force: Force) -> tuple[int, ...]:
        if not isinstance(force, str):
            self.plan.model.vocabulary.check("force", force or ())
            return tuple(force or ())
        if self._shown_token(step, force) is None and not self.plan.heals:
            before = self._rules.cursor.context + self.tokens[: len(self.lead) + step - 1]
            self._request.notes = join_notes("the forced text", force, Cursor.after(self._rules.cursor.codec, before))
        return self.spell(step, force)

    def _shown_token(self, step: int, text: str) -> int | None:
        """What the record itself shows at a step names exactly that token."""
        if step > len(self.record.tokens):
            return None
        token = self.record.token_at(step)
        if text in (token.text, token.label):
            return token.id
        return next((other.id for other in token.alternatives if other.text == text), None)

    def _expected(self) -> tuple[int, ...]:
        """The record's tokens, where reading them in chunks both saves passes and rounds as the run did.

        A search leaves their path at every step, and narrow arithmetic would differ by more than the tolerance.
        """
        is_worthwhile = self.plan.rows == 1 and self.plan.model.runner.dtype == "float32"
        return self.tokens[:-1] if is_worthwhile else ()

    def _dictated(self) -> Rules:
        return scoring_rules(self._keeping(len(self.record.tokens)), self.tokens, self.record.extra.get("stride"))

    def _keeping(self, count: int) -> Rules:
        """The rules, with the record's first `count` tokens given."""
        kept = self.record.tokens[:count]
        imposed = frozenset(position for position, token in enumerate(kept, len(self.lead)) if token.forced)
        recalled = [*({} for _ in self.lead), *(token.terms for token in kept)]
        return replace(self._rules, given=self.tokens[: len(self.lead) + count], imposed=imposed, recalled=recalled)

    def _job(self, rules: Rules, trace: Trace | None = None) -> Job:
        self._request.tickets.clear()
        return Job(rules, self.plan.stages, self.record.sample or 0, trace)

    def _run(self) -> None:
        Stream(self._engine, [[self._request]], watch=self._watch).finish()

    def _output(self, branch: Branch, index: int, step: int) -> Output:
        [job] = self._request.tickets
        return replace(self._request.output(job, branch, index), profile=f"{self.record.profile}@{step}")


def runtime_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before = {**saved, **(saved.get("versions") or {})}
    after = {**now, **(now.get("versions") or {})}
    keys = ["device", "dtype", "runner", "backend", *(now.get("versions") or {})]
    changed = [key for key in keys if key in after and before.get(key) != after[key]]
    return model_changes(saved, now) + [f"{key} was {before.get(key)}, now {after[key]}" for key in changed]


def _check_tokens(plan: Plan, record: Output) -> None:
    plan.model.vocabulary.check("the record", [*record.prompt_ids, *record.token_ids])
    if any(label(plan.model.tokenizer, token.id) != token.label for token in record.tokens):
        raise DecodeError("this model spells the record's tokens otherwise", f"use {record.runtime['model']}")


def _healed_in(record: Output, plan: Plan) -> tuple[Healed, ...]:
    try:
        healed = tuple(
            Healed(one["of"], int(one["step"]) - 1, int(one["id"])) for one in record.extra.get("healed", ())
        )
    except (KeyError, TypeError, ValueError):
        raise DecodeError("damaged record: healed is not as decode writes it") from None
    plan.model.vocabulary.check("the record", [one.token for one in healed])
    if healed and not plan.heals:
        raise DecodeError("token_healing cannot be turned off in a branch of an output that was healed")
    return healed


def _prompt_of(record: Output) -> Prompt:
    prompt = Prompt(record.id, reference=record.reference, fields=record.fields, row=record.row)
    if isinstance(record.prompt, list):
        return replace(prompt, messages=record.prompt)
    return replace(prompt, text=record.prompt)


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (position for position, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
