"""Running a saved record again: as it was, or with another token at one step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Task
from decodecli.decoding.text import Cursor, label
from decodecli.decoding.trace import Trace
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError, RunError
from decodecli.models.model import Model
from decodecli.profiles.files import Settings
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.workbench import scoring
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.order import Order
from decodecli.workbench.plan import Plan

TOLERANCE = 1e-3  # of a log-probability


def profile_of(record: Output, flags: Settings | None = None) -> Profile:
    return resolve({**record.settings, "name": record.profile}, flags)[0]


@dataclass(frozen=True)
class Replay:
    record: Output
    order: Order
    task: Task
    engine: Engine

    @staticmethod
    def of(record: Output, profile: Profile, model: Model, engine: Engine, alternatives: int = 0) -> "Replay":
        model.vocabulary.check("the record", [*record.prompt_ids, *record.token_ids])
        if any(label(model.tokenizer, token.id) != token.label for token in record.tokens):
            raise DecodeError(f"this model spells the record's tokens otherwise; use {record.runtime['model']}")
        text, messages = (record.prompt, None) if isinstance(record.prompt, str) else (None, record.prompt)
        prompt = Prompt(record.id, text, messages, reference=record.reference, row=1)
        encoded = Encoded(tuple(record.prompt_ids), chat=record.settings.get("chat") is True)
        order = Order(prompt, Plan.fit(model, profile), profile.common.seed, encoded)
        task = order.plan.task(encoded, order.prefix, order.seed or 0, alternatives)
        if len(record.tokens) > task.room:
            raise DecodeError(f"the record is longer than this model's window of {model.runner.shape.window} tokens")
        replay = Replay(record, order, task, engine)
        return replace(replay, task=replay._keeping(record.extra.get("given_tokens", 0)))

    def again(self, trace: Trace | None = None) -> tuple[Job, Branch]:
        """The same search, or for scored text the same pass."""
        if "perplexity" in self.record.extra:
            return self.followed(trace)
        job = self._search(self.task, trace)
        found = job.results or [job.leader]
        placed = found[min(self.record.index, len(found) - 1)]
        # `select` may have ranked them anew.
        return job, next((one for one in (placed, *found) if one.tokens() == self.record.token_ids), placed)

    def followed(self, trace: Trace | None = None) -> tuple[Job, Branch]:
        """The record's own tokens, whatever the strategy would choose now."""
        job = Job(self._keeping(len(self.record.tokens)), self.record.sample or 0, trace)
        scoring.follow(self.engine, [job])
        if not job.results:
            raise RunError(f"the replay failed: {job.error}")
        return job, job.results[0]

    def fork(self, step: int, text: str) -> Output:
        """The record's tokens before `step`, then `text`, then whatever the profile goes on to choose."""
        saved = self.record.token_ids
        given = (*saved[: step - 1], *self.spell(step, text))
        if len(given) > self.task.limit:
            raise DecodeError(f"that makes {len(given)} tokens, above {self.task.limit}; raise --max-new-tokens")
        kept = next((at for at, token in enumerate(given) if saved[at : at + 1] != [token]), len(given))
        if kept == len(given) and self.task.strategy.ranks_outputs and "perplexity" not in self.record.extra:
            # A search from part of its winner would be a new search. Nothing was changed, so it is the old one.
            job, branch = self.again()
            if tuple(branch.tokens()[:kept]) == given:
                return self._output(job, branch, self.record.index, step)
        task = self._keeping(kept)
        imposed = task.imposed | set(range(kept, len(given)))
        job = self._search(replace(task, given=given, imposed=imposed), None)
        index = 0 if task.strategy.ranks_outputs else self.record.index
        return self._output(job, job.results[0] if job.results else job.leader, index, step)

    def spell(self, step: int, text: str) -> tuple[int, ...]:
        """`text` as tokens at that step. What the record itself shows there names exactly that token."""
        token = self.record.tokens[step - 1]
        shown = {other.text: other.id for other in reversed(token.alternatives)} | {token.label: token.id}
        if text == token.text or text in shown:
            return (token.id if text == token.text else shown[text],)
        before = [*self.task.cursor.context, *self.record.token_ids[: step - 1]]
        if ids := self.order.plan.spell(text, Cursor.after(self.task.cursor.codec, before)):
            return ids
        raise DecodeError(f"{text!r} has no tokens; give some text")

    def mismatch(self, branch: Branch) -> str | None:
        """Where a replayed output first parts from the record."""
        choices = branch.choices()
        for step, (saved, now) in enumerate(zip(self.record.tokens, choices, strict=False), 1):
            if saved.id != now.token:
                return f"step {step} chose token {now.token}, where the record has {saved.id}"
            if abs(saved.logprob - now.logprob) > TOLERANCE:
                return f"step {step} has log-probability {now.logprob:.4f}, where the record has {saved.logprob:.4f}"
        if len(choices) != len(self.record.tokens):
            return f"it has {len(choices)} tokens, where the record has {len(self.record.tokens)}"
        return None

    def _keeping(self, count: int) -> Task:
        tokens = self.record.tokens[:count]
        imposed = frozenset(at for at, token in enumerate(tokens) if token.forced)
        return replace(self.task, given=tuple(token.id for token in tokens), imposed=imposed)

    def _search(self, task: Task, trace: Trace | None) -> Job:
        job = Job(task, self.record.sample or 0, trace)
        self.engine.submit([job])
        while not job.ended:
            self.engine.step()
        return job

    def _output(self, job: Job, branch: Branch, index: int, step: int) -> Output:
        return replace(self.order.record(index, job, branch), profile=f"{self.record.profile}@{step}")


def runtime_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before, after = ({**runtime, **(runtime.get("versions") or {})} for runtime in (saved, now))
    changed = [key for key in after if key not in ("versions", "runner_reason") and before.get(key) != after[key]]
    return [f"{key} was {before.get(key)}, now {after[key]}" for key in changed]
