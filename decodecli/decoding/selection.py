"""Reranking a prompt's finished outputs: best-of-n, minimum Bayes risk, and majority voting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from time import thread_time
from typing import Literal

from pydantic import Field, field_validator

from decodecli.decoding.answers import read_rule
from decodecli.decoding.keys import Keys
from decodecli.decoding.mbr import mean_chrf
from decodecli.errors import DecodeError, needs_extra
from decodecli.records.output import Output, with_failure, with_note

MAX_CANDIDATES = 4096  # All candidates stay in memory until the last one has finished.
MAX_MBR = 1024  # MBR compares every pair of candidates.
# A pattern's timeout does not cover the search tables for its literals, which take cubic time to build.
MAX_RULE_CHARACTERS = 500
CANDIDATE_SECONDS = 0.005  # A vote runs between two steps of the engine, so its pattern holds up every other job.
SPARE_SECONDS = 0.25  # This covers a pause that is not the pattern's fault, such as a garbage collection.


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
            if answer == "math":
                cause = "math cannot be used in a vote, because one comparison may hold up decoding for seconds"
                raise DecodeError(cause, "use boxed or number", "save all the outputs and report with --grade math")
            if len(answer or "") > MAX_RULE_CHARACTERS:
                raise DecodeError(f"the rule is longer than {MAX_RULE_CHARACTERS} characters", "shorten it")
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

    @cached_property
    def _ballot(self) -> "_Ballot":
        return _Ballot(self.answer or "exact")

    def _ranked(self, outputs: Sequence[Output]) -> list[Output]:
        """The outputs with their scores, best first. Among equal ranks, the earlier sample comes first."""
        scores = self._scores(outputs)
        scored = [replace(output, score=score) for output, score in zip(outputs, scores, strict=True)]
        if self.select == "vote" and not any(scores):
            note = f"the rule {self.answer or 'exact'} found no answer to vote on in any candidate"
            scored = [with_note(output, note) for output in scored]
        return sorted(scored, key=_rank)

    def _scores(self, outputs: Sequence[Output]) -> list[float]:
        if self.select == "mbr":
            return mean_chrf([output.answer for output in outputs])
        if self.select == "vote":
            return self._ballot.shares([output.answer for output in outputs])
        if self.select == "mean_logprob":
            return [output.logprob / max(len(output.tokens), 1) for output in outputs]
        return [output.logprob for output in outputs]


def _rank(output: Output) -> tuple[bool, bool, float]:
    """A thought without an answer ranks below every answer. It is short, so its log-probability would often win."""
    has_thought = bool(output.extra.get("thinking")) or output.extra.get("thinking_finished") is False
    return "cut_short" in output.extra, has_thought and not output.answer.strip(), -(output.score or 0)


class _Ballot:
    """Counts the votes of one profile. They share one spare time, so small votes get no more than a large one."""

    def __init__(self, rule: str) -> None:
        self._rule = rule
        self._spare_seconds = SPARE_SECONDS

    def shares(self, texts: Sequence[str]) -> list[float]:
        """For each text, the share of all the texts that give the same answer. A text with no answer has no vote."""
        deadline = thread_time() + self._spare_seconds + CANDIDATE_SECONDS * len(texts)
        try:
            find = read_rule(self._rule, deadline).find
            found = {text: find(text) for text in dict.fromkeys(texts)}
        finally:
            self._spare_seconds = min(max(deadline - thread_time(), 0.0), SPARE_SECONDS)
        votes = Counter(found[text] for text in texts)
        return [0.0 if found[text] is None else votes[found[text]] / len(texts) for text in texts]
