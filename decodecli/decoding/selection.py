"""Choosing among a prompt's outputs once they are all there: best-of-n, minimum Bayes risk, and votes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, field_validator

from decodecli.decoding.agreement import mean_chrf
from decodecli.decoding.answers import read_rule
from decodecli.decoding.keys import Keys
from decodecli.errors import DecodeError, needs_extra
from decodecli.records.output import Output

MAX_CANDIDATES = 4096  # All are held until the last has ended.
MAX_MBR = 1024  # It compares every pair.


class Selection(Keys):
    select: Literal["logprob", "mean_logprob", "mbr", "vote"] | None = Field(
        None,
        description="Ranks the outputs by log-probability, its mean, their mean chrF against each other, "
        "or how many give the same answer.",
    )
    keep: int = Field(1, ge=1, description="How many of the best `select` returns.")
    answer: str | None = Field(
        None,
        description="How `select: vote` takes an output's answer: exact (if unset), number, choice, boxed, json "
        "or regex:PATTERN.",
    )

    @field_validator("answer")
    @classmethod
    def _is_a_rule(cls, answer: str | None) -> str | None:
        try:
            return answer if answer is None else read_rule(answer).name
        except DecodeError as error:
            raise ValueError(str(error)) from None

    def check(self, outputs: int) -> None:
        if self.keep > 1 and not self.select:
            raise ValueError("keep needs select: logprob, mean_logprob, mbr or vote")
        if self.answer and self.select != "vote":
            raise ValueError("answer would be ignored without select: vote; set that too")
        if self.keep > outputs:
            raise ValueError(f"keep is {self.keep}, above num_return_sequences, {outputs}; raise that")
        limit = MAX_MBR if self.select == "mbr" else MAX_CANDIDATES
        if self.select and outputs > limit:
            raise ValueError(f"num_return_sequences is above the limit of {limit:,} for select: {self.select}")

    def check_installed(self) -> None:
        if self.select == "mbr":
            needs_extra("sacrebleu", "metrics")

    def best_of(self, outputs: Sequence[Output]) -> list[Output]:
        failed = [output for output in outputs if output.error]
        try:
            ranked = self._ranked([output for output in outputs if not output.error])
        except DecodeError as error:
            ranked = []
            failed = [replace(one, finish_reason="error", error=f"prompt {one.id}: {error}") for one in outputs]
        if failed:
            ranked = _noted(ranked, f"{len(failed)} of {len(outputs)} candidates failed: {failed[0].error}")
        best = [*ranked, *failed][: self.keep]

        # The losers were paid for too, so those that are kept share the whole cost.
        rows = sum(output.timing.rows for output in outputs) / len(best)
        spent = {"spent_tokens": sum(len(output.tokens) for output in outputs) / len(best)}
        return [
            replace(output, index=index, timing=replace(output.timing, rows=rows), extra=output.extra | spent)
            for index, output in enumerate(best)
        ]

    def _ranked(self, outputs: Sequence[Output]) -> list[Output]:
        """Best first. Among equals, the earlier sample stays first."""
        scores = self._scores(outputs)
        scored = [replace(output, score=score) for output, score in zip(outputs, scores, strict=True)]
        if self.select == "vote" and not any(scores):
            scored = _noted(scored, f"the rule {self.answer or 'exact'} found no answer to vote on in any candidate")
        return sorted(scored, key=lambda output: ("cut_short" in output.extra, -(output.score or 0)))

    def _scores(self, outputs: Sequence[Output]) -> list[float]:
        if self.select == "mbr":
            return mean_chrf([output.text for output in outputs])
        if self.select == "vote":
            return _vote_shares([output.answer for output in outputs], self.answer or "exact")
        if self.select == "mean_logprob":
            return [output.logprob / max(len(output.tokens), 1) for output in outputs]
        return [output.logprob for output in outputs]


def _vote_shares(texts: Sequence[str], rule: str) -> list[float]:
    """For each text, the share of all that give its answer. A text with no answer has no vote."""
    answers = list(map(read_rule(rule).find, texts))
    votes = Counter(answer for answer in answers if answer is not None)
    return [0.0 if answer is None else votes[answer] / len(texts) for answer in answers]


def _noted(outputs: Sequence[Output], note: str) -> list[Output]:
    return [replace(output, notes=[*output.notes, note]) for output in outputs]
