"""What `decode score` shows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from decodecli.records.output import Output, perplexity
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.token_table import token_table

BOUNDARY = (
    "The text is tokenised apart from the prompt, so no token spans the two; a leading space belongs in the text."
)


@dataclass
class ScoreTally:
    """One profile's verdicts over all the texts."""

    tokens: int = 0
    logprob: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    possible: int | None = None
    removers: Counter[str] = field(default_factory=Counter)

    def add(self, output: Output) -> None:
        if output.error:
            return
        self.tokens, self.logprob = self.tokens + len(output.tokens), self.logprob + output.logprob
        self.top_k = max(self.top_k, output.extra["smallest_top_k"])
        self.top_p = max(self.top_p, output.extra["smallest_top_p"])
        if "possible_share" in output.extra:
            self.possible = (self.possible or 0) + sum(token.terms["possible"] for token in output.tokens)
            self.removers.update(filter(None, (token.terms["removed_by"] for token in output.tokens)))

    def cells(self) -> dict[str, str]:
        cells = {">tokens": str(self.tokens), ">perplexity": parts.number(perplexity(self.logprob, self.tokens))}
        if self.possible is not None:
            cells[">could produce"] = f"{self.possible / self.tokens:.1%}"
            cells["removed by"] = ", ".join(f"{name} {count}" for name, count in self.removers.most_common())
        return cells

    def admission(self) -> str:
        return f"All of it needs top_k ≥ {self.top_k}, or top_p ≥ {self.top_p:g}, at temperature 1 with no penalties."


def admissions(tallies: Mapping[str, ScoreTally]) -> list[str]:
    """One line, unless the profiles built the prompt in different ways."""
    lines = {name: tally.admission() for name, tally in tallies.items()}
    distinct = list(set(lines.values()))
    return distinct if len(distinct) < 2 else [f"{inline(name)}: {line}" for name, line in lines.items()]


class ScoreView(parts.View):
    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._tallies: dict[str, ScoreTally] = {}

    def show(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._tallies.setdefault(output.profile, ScoreTally()).add(output)
        first = outputs[0]
        self.console.print(Padding(parts.output_text(first, full=self.full), (not self.many, 2), expand=False))
        if self.many and not first.error:
            self.console.print(parts.facts(f"perplexity {parts.number(first.extra['perplexity'])}"))
        if first.tokens and (self.full or not self.many):
            alike = [
                output
                for output in outputs
                if (output.prompt_ids, output.token_ids) == (first.prompt_ids, first.token_ids)
            ]
            verdicts = {
                "removed by" if len(outputs) == 1 else inline(output.profile): _verdicts(output)
                for output in alike
                if "possible_share" in output.extra
            }
            self.console.print(token_table(first.tokens, self.console.width, full=self.full, verdicts=verdicts))
        self.console.print()

    def summarise(self) -> None:
        tallies = {name: tally for name, tally in self._tallies.items() if tally.tokens}
        if not tallies:
            return
        self.console.print(parts.table_of("profile", {name: tally.cells() for name, tally in tallies.items()}))
        self.console.print()
        for line in admissions(tallies):
            self.console.print(Text(line))
        self.console.print(parts.facts(BOUNDARY))


def _verdicts(output: Output) -> list[str]:
    return [
        "" if token.terms["possible"] else f"✗ {token.terms['removed_by'] or 'not the best'}" for token in output.tokens
    ]
