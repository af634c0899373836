"""Reranking a prompt's finished outputs: best-of-n, minimum Bayes risk, and majority voting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, field_validator

from decodecli.decoding.answers import read_rule
from decodecli.decoding.keys import Keys
from decodecli.decoding.mbr import mean_chrf
from decodecli.errors import DecodeError, needs_extra
from decodecli.records.output import Output, with_failure, with_note

MAX_CANDIDATES = 4096  # All candidates stay in memory until the last one has finished.
MAX_MBR = 1024  # MBR compares every pair of candidates.


class Selection(Keys):
    select: Literal["logprob", "mean_logprob", "mbr", "vote"] | None = Field(
        None,
        description="Ranks a prompt's outputs: by log-probability (logprob), log-probability per token (mean_logprob), "
        "mean chrF against the others (mbr), or how many give the same answer (vote).",
    )
    keep: int = Field(1, ge=1, description="How many of the best outputs `select` returns.")
    answer: str | None = Field(
        None,
        description="How `select: vote` extracts an output's answer: exact (if unset), number, choice, boxed, json "
        "or regex:PATTERN.",
    )

    @field_validator("answer")
    @classmethod
    def _is_a_rule(cls, answer: str | None) -> str | None:
        try:
            return answer if answer is None else read_rule(answer).name
        except DecodeError as error:
            raise error.at("answer", key="answer") from None

    def check(self, outputs: int) -> None:
        if self.keep > 1 and not self.select:
            raise DecodeError("keep needs select", "set it to logprob, mean_logprob, mbr or vote", key="keep")
        if self.answer and self.select != "vote":
            raise DecodeError("answer would be ignored without select: vote", "set that too", key="answer")
        if self.keep > outputs:
            raise DecodeError(f"keep is {self.keep}, above num_return_sequences, {outputs}", "raise that", key="keep")
        limit = MAX_MBR if self.select == "mbr" else MAX_CANDIDATES
        if self.select and outputs > limit:
            cause = f"num_return_sequences is above the limit of {limit:,} for select: {self.select}"
            raise DecodeError(cause, key="num_return_sequences")

    def check_installed(self) -> None:
        if self.select == "mbr":
            needs_extra("sacrebleu", "metrics")

    def best_of(self, outputs: Sequence[Output]) -> list[Output]:
        failed = [output for output in outputs if output.error]
        try:
            ranked = self._ranked([output for output in outputs if not output.error])
        except DecodeError as error:
            ranked = []
            failed = [with_failure(output, error) for output in outputs]
        if failed:
            note = f"{len(failed)} of {len(outputs)} candidates failed: {failed[0].error}"
            ranked = [with_note(output, note) for output in ranked]
        best = [*ranked, *failed][: self.keep]

        # The discarded candidates were computed too, so the kept outputs share the cost of all of them.
        rows = sum(output.timing.rows for output in outputs) / len(best)
        spent = {"spent_tokens": sum(len(output.tokens) for output in outputs) / len(best)}
        return [
            replace(output, index=index, timing=replace(output.timing, rows=rows), extra=output.extra | spent)
            for index, output in enumerate(best)
        ]

    def _ranked(self, outputs: Sequence[Output]) -> list[Output]:
        """The outputs with their scores, best first. Among equal scores, the earlier sample comes first."""
        scores = self._scores(outputs)
        scored = [replace(output, score=score) for output, score in zip(outputs, scores, strict=True)]
        if self.select == "vote" and not any(scores):
            note = f"the rule {self.answer or 'exact'} found no answer to vote on in any candidate"
            scored = [with_note(output, note) for output in scored]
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
    """For each text, the share of all the texts that give the same answer. A text with no answer has no vote."""
    answers = list(map(read_rule(rule).find, texts))
    votes = Counter(answer for answer in answers if answer is not None)
    return [0.0 if answer is None else votes[answer] / len(texts) for answer in answers]
