"""Choosing among a prompt's outputs once they are all there: best-of-n and minimum Bayes risk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from decodecli.decoding.keys import Keys
from decodecli.errors import needs_extra
from decodecli.records.output import Output

MAX_CANDIDATES = 4096  # all are held until the last has ended
MAX_MBR = 1024  # it compares every pair


class Selection(Keys):
    select: Literal["logprob", "mean_logprob", "mbr"] | None = Field(
        None, description="Ranks the outputs by log-probability, its mean, or their mean chrF against each other."
    )
    keep: int = Field(1, ge=1, description="How many of the best `select` returns.")

    def check(self, outputs: int) -> None:
        if self.keep > 1 and not self.select:
            raise ValueError("keep needs select: logprob, mean_logprob or mbr")
        if self.keep > outputs:
            raise ValueError(f"keep is {self.keep}, above num_return_sequences, {outputs}; raise that")
        if self.select and outputs > (limit := MAX_MBR if self.select == "mbr" else MAX_CANDIDATES):
            raise ValueError(f"num_return_sequences is above the limit of {limit:,} for select: {self.select}")

    def check_installed(self) -> None:
        if self.select == "mbr":
            needs_extra("sacrebleu", "metrics")

    def best_of(self, outputs: Sequence[Output]) -> list[Output]:
        sound = [output for output in outputs if not output.error]
        failed = [output for output in outputs if output.error]
        notes = [f"{len(failed)} of {len(outputs)} candidates failed: {failed[0].error}"] if failed else []
        scored = [
            replace(one, score=score, notes=one.notes + notes)
            for one, score in zip(sound, self._scores(sound), strict=True)
        ]
        best = [*sorted(scored, key=lambda one: ("cut_short" in one.extra, -(one.score or 0))), *failed][: self.keep]
        rows = sum(output.timing.rows for output in outputs) / len(best)  # the losers were paid for too
        return [replace(one, index=index, timing=replace(one.timing, rows=rows)) for index, one in enumerate(best)]

    def _scores(self, outputs: Sequence[Output]) -> list[float]:
        if self.select == "mbr":
            return _agreement([output.text for output in outputs])
        return [one.logprob / (max(len(one.tokens), 1) if self.select == "mean_logprob" else 1) for one in outputs]


def _agreement(texts: Sequence[str]) -> list[float]:
    """Each text's mean chrF, with every other sample as the reference."""
    chrf, counts = needs_extra("sacrebleu", "metrics").CHRF(), Counter(texts)
    totals = {
        text: sum(
            (count - (other == text)) * chrf.sentence_score(text, [other]).score for other, count in counts.items()
        )
        for text in counts
    }
    return [totals[text] / max(len(texts) - 1, 1) for text in texts]
