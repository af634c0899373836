"""Rebuilds a saved record's request, so that its job can run again for `explain`, `branch` and `distributions`."""

from collections.abc import Generator, Hashable
from dataclasses import replace
from itertools import takewhile

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import label
from decodecli.decoding.job import RETRIES, Job
from decodecli.decoding.method import Retokenizer
from decodecli.decoding.rules import Rules
from decodecli.decoding.teacher_forcing import TeacherForcing
from decodecli.decoding.trace import Trace
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError, InputError, RunError
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.plan import Plan
from decodecli.workbench.request import Request
from decodecli.workbench.scoring import with_given_tokens

TOLERANCE = 1e-3  # Under float arithmetic, a replayed log-probability may differ from the record's by this much.


class Replay(Request):
    """The plan comes from the record's settings, and the prompt's ids from the record itself."""

    encoded: Encoded

    def __init__(self, plan: Plan, record: Output, budget: Budget) -> None:
        super().__init__(plan, _prompt_of(record), plan.profile.common.seed)
        self.record = record
        retokenizers = [stage for stage in plan.profile.stages if isinstance(stage, Retokenizer)]
        self._rollbacks = tuple(one for method in retokenizers for one in method.recorded_rollbacks(record.extra))
        self.rolls_back_prefix = any(one.of == "prefix" for one in self._rollbacks)
        self.rules = self.prepare(budget)

        self.is_scored = "perplexity" in record.extra
        # A scored text's record leaves out the tokens of its prefix, so the job's positions are ahead of the record's.
        self.offset = len(self.rules.prefix) if self.is_scored and self.prefix else 0
        self.tokens = (*self.rules.prefix[: self.offset], *record.token_ids)
        if len(self.tokens) > self.rules.room and "stride" not in record.extra:
            window = plan.model.runner.shape.window
            raise DecodeError(
                f"the record is longer than this model's window of {window} tokens", kind="context_length"
            )

    def encode_prompt(self) -> Encoded:
        record, model = self.record, self.plan.model
        rolled_back_ids = [one.token for one in self._rollbacks]
        model.vocabulary.check("the record", [*record.prompt_ids, *record.token_ids, *rolled_back_ids], InputError)
        if any(label(model.tokenizer, token.id) != token.label for token in record.tokens):
            cause = "this model spells the record's tokens otherwise"
            raise DecodeError(cause, f"use {record.runtime['model']}", kind="model")
        rolled_back = next((one.token for one in self._rollbacks if one.of == "prompt"), None)
        return Encoded(tuple(record.prompt_ids), record.settings.get("chat") is True, rolled_back=rolled_back)

    def fit_prompt(self, encoded: Encoded) -> Encoded:
        return encoded  # The record holds the ids as they were after any truncation or rollback.

    def build_rules(self, encoded: Encoded, layers: frozenset[int], scope: Hashable) -> Rules:
        return replace(super().build_rules(encoded, layers, scope), rollbacks=self._rollbacks)

    def rules_keeping(self, count: int) -> Rules:
        """The rules, with the record's first `count` tokens given."""
        kept = self.record.tokens[:count]
        return replace(
            self.rules,
            given=self.tokens[: self.offset + count],
            forced_positions=frozenset(position for position, token in enumerate(kept, self.offset) if token.forced),
            recorded_terms=[{}] * self.offset + [token.terms for token in kept],
        )

    def search_job(self, rules: Rules, trace: Trace | None = None, expected: tuple[int, ...] | None = None) -> Job:
        return Job(rules, self.plan.profile.strategy, self.plan.stages, self.record.sample or 0, trace, expected)

    def search_again(self, trace: Trace | None = None) -> Generator[Job, None, tuple[Job, Branch]]:
        """Repeat the record's search. Returns the job, and the one of its results that the record was made from."""
        # Running the record's tokens in chunks saves passes. But a search with several rows leaves their path at
        # once, and 16-bit arithmetic would round a chunk differently from the original steps.
        in_chunks = self.rows == 1 and self.plan.model.runner.dtype == "float32"
        rules = self.rules_keeping(self.record.extra.get("given_tokens", 0))
        rules = replace(rules, redraws=any(RETRIES in token.terms for token in self.record.tokens))
        job = self.search_job(rules, trace, self.tokens[:-1] if in_chunks else None)
        yield job
        results = job.results or [job.leader]
        at_index = results[min(self.record.index, len(results) - 1)]
        # `select` may have reordered the results, so the index is only the first guess.
        return job, next((one for one in (at_index, *results) if one.tokens() == self.record.token_ids), at_index)

    def teacher_force(self, strategy: TeacherForcing, trace: Trace | None = None) -> Generator[Job, None, list[Branch]]:
        """Run the record's own tokens, whatever its strategy would choose now. Returns the one finished branch."""
        rules = with_given_tokens(
            self.rules_keeping(len(self.record.tokens)), self.tokens, self.record.extra.get("stride")
        )
        job = Job(rules, strategy, self.plan.stages, self.record.sample or 0, trace, self.tokens[:-1])
        yield job
        if isinstance(job.error, DecodeError):
            raise RunError(f"the replay failed: {job.error}", kind=job.error.kind)
        return job.results

    @property
    def tolerance(self) -> float:
        """How far a replayed log-probability may be from the record's, if the record is to count as reproduced."""
        return max(TOLERANCE, self.plan.model.batch_tolerance)

    def batch_rounding(self, replayed: Branch, count: int, *, chose_otherwise: bool) -> str | None:
        """Say how the runner's rounding shows in the first `count` tokens of a replay, if it depends on the batch."""
        model = self.plan.model
        pairs = zip(self.record.tokens[:count], replayed.choices()[self.offset :], strict=False)
        shared = takewhile(lambda pair: pair[0].id == pair[1].token, pairs)
        moved = max((abs(saved.logprob - now.logprob) for saved, now in shared), default=0.0)
        if not model.batch_tolerance or moved > self.tolerance or (moved <= TOLERANCE and not chose_otherwise):
            return None
        effects = [f"moved log-probabilities by up to {moved:.3f} from the record's"] if moved > TOLERANCE else []
        effects += ["can change a close choice"] if chose_otherwise else []
        return f"{model.runner.name}'s rounding depends on the batch, which {' and '.join(effects)}"

    def tokens_before(self, step: int) -> tuple[int, ...]:
        """The job's tokens before a step of the record. Steps count from 1."""
        return self.tokens[: self.offset + step - 1]

    def shown_token(self, step: int, text: str) -> int | None:
        """The id of the token or alternative that the record shows as `text` at this step, if there is one."""
        if step > len(self.record.tokens):
            return None
        token = self.record.token_at(step)
        if text in (token.text, token.label):
            return token.id
        return next((other.id for other in token.alternatives if other.text == text), None)

    def tokenize_at(self, step: int, text: str) -> tuple[int, ...]:
        """The ids of `text` if it were to start at this step."""
        if (token := self.shown_token(step, text)) is not None:
            return (token,)
        before = self.tokens_before(step)
        detokenizer = self.rules.detokenizer
        for token in before if detokenizer.prompt_tail else ():
            _, detokenizer = detokenizer.advance(token)
        if text and (ids := self.tokenize_output(detokenizer.prompt_tail + text, self.encoded, before)):
            return ids
        raise DecodeError(f"{text!r} has no tokens", "give some text")


def _prompt_of(record: Output) -> Prompt:
    prompt = Prompt(record.id, reference=record.reference, fields=record.fields, row=record.row)
    if isinstance(record.prompt, list):
        return replace(prompt, messages=record.prompt)
    return replace(prompt, text=record.prompt)
