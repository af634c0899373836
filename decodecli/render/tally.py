"""A profile's line in the summary of a comparison."""

from collections import Counter
from dataclasses import dataclass, field

from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.study.repetition import repeats


@dataclass
class Tally:
    finishes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    logprob: float = 0.0
    repeated: int = 0
    trigrams: int = 0
    rows: float = 0.0
    seconds: float = 0.0
    drafts: int = 0
    drafts_stood: int = 0

    def add(self, outputs: list[Output]) -> None:
        """One prompt's outputs, which ran at the same time."""
        self.seconds += max(output.timing.prefill_seconds + output.timing.decode_seconds for output in outputs)
        for output in outputs:
            repeated, trigrams = repeats(output.text, 3)
            self.finishes[output.finish_reason] += 1
            self.tokens += len(output.tokens)
            self.logprob += output.logprob
            self.repeated += repeated
            self.trigrams += trigrams
            self.drafts += output.extra.get("drafts", 0)
            self.drafts_stood += output.extra.get("drafts_stood", 0)
            self.rows += output.timing.rows

    def cells(self) -> dict[str, str]:
        outputs = self.finishes.total()
        length = str(self.tokens)
        finishes = ", ".join(self.finishes)
        if outputs > 1:
            length = parts.number(self.tokens / outputs, 1)
            finishes = ", ".join(f"{reason} {count}" for reason, count in self.finishes.most_common())
        return {
            ">tokens": length,
            "finish": finishes,
            ">mean logprob": parts.number(self.logprob / self.tokens) if self.tokens else "",
            ">rep-3": f"{self.repeated / self.trigrams:.0%}" if self.trigrams else "",
        } | ({">drafts stood": f"{self.drafts_stood / self.drafts:.0%}"} if self.drafts else {})
