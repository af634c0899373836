"""What `decode score` shows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import ascii_uppercase

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from decodecli.records.identity import model_key, model_label
from decodecli.records.output import Output, Token, perplexity
from decodecli.render import parts
from decodecli.render.departure_table import departure_table
from decodecli.render.safe import inline
from decodecli.render.token_table import token_table

BOUNDARY = (
    "The text is tokenised apart from the prompt, so no token spans the two; a leading space belongs in the text."
)
DEPARTURE = "KL is KL(first ‖ this) of the whole distributions, in nats. `prefers` is a likeliest token that differs."


@dataclass
class ScoreTally:
    """One profile's verdicts over all the texts."""

    tokens: int = 0
    logprob: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    possible: int | None = None
    removers: Counter[str] = field(default_factory=Counter)
    compared: int = 0  # The tokens that were compared with another model's.
    kl: float = 0.0
    same_top: int = 0

    def add(self, output: Output) -> None:
        if output.error:
            return
        self.tokens += len(output.tokens)
        self.logprob += output.logprob
        self.top_k = max(self.top_k, output.extra["smallest_top_k"])
        self.top_p = max(self.top_p, output.extra["smallest_top_p"])
        if "possible_share" in output.extra:
            self.possible = (self.possible or 0) + sum(token.terms["possible"] for token in output.tokens)
            self.removers.update(filter(None, (token.terms["removed_by"] for token in output.tokens)))
        if "mean_kl" in output.extra:
            self.compared += len(output.tokens)
            self.kl += sum(token.terms["kl"] for token in output.tokens)
            self.same_top += sum(token.terms["same_top"] for token in output.tokens)

    def cells(self) -> dict[str, str]:
        cells = {
            ">tokens": str(self.tokens),
            ">logprob": parts.number(self.logprob),
            ">perplexity": parts.number(perplexity(self.logprob, self.tokens)),
        }
        if self.compared:
            cells[">mean KL"] = parts.number(self.kl / self.compared, 3)
            cells[">same top"] = f"{self.same_top / self.compared:.1%}"
        if self.possible is not None:
            cells[">could produce"] = f"{self.possible / self.tokens:.1%}"
            cells["removed by"] = ", ".join(f"{name} {count}" for name, count in self.removers.most_common())
        return cells

    def admission(self) -> str:
        return f"All of it needs top_k ≥ {self.top_k}, or top_p ≥ {self.top_p:g}, at temperature 1 with no penalties."


def admissions(tallies: Mapping[str, ScoreTally]) -> list[str]:
    """One line, unless the profiles have different models or built the prompt in different ways."""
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
        by_model: dict[object, list[Output]] = {}
        for output in outputs:
            if output.tokens:
                by_model.setdefault(model_key(output.runtime), []).append(output)
        firsts = [own[0] for own in by_model.values()] or outputs[:1]
        self.console.print(Padding(parts.output_text(firsts[0], full=self.full), (not self.many, 2), expand=False))
        if self.many and by_model:
            perplexities = ", ".join(parts.number(first.extra["perplexity"]) for first in firsts)
            self.console.print(parts.facts(f"perplexity {perplexities}"))
        if by_model and (self.full or not self.many):
            self._show_tokens(list(by_model.values()))
        else:
            self.console.print()

    def summarise(self) -> None:
        tallies = {name: tally for name, tally in self._tallies.items() if tally.tokens}
        if not tallies:
            return
        rows = {name: tally.cells() for name, tally in tallies.items()}
        self.console.print(parts.table_of("profile", rows))
        self.console.print()
        for line in admissions(tallies):
            self.console.print(Text(line))
        if any(tally.compared for tally in tallies.values()):
            self.console.print(parts.facts(DEPARTURE))
        self.console.print(parts.facts(BOUNDARY))

    def _show_tokens(self, by_model: list[list[Output]]) -> None:
        """Models that can be compared share a table. A model has one of its own otherwise, or for verdicts."""
        first = by_model[0][0]
        later = [own[0] for own in by_model[1:] if _is_compared(own[0], first)]
        if later:
            letters = ascii_uppercase[: 1 + len(later)]
            named = zip(letters, [first, *later], strict=True)
            self.console.print(parts.facts(*(f"{letter}: {model_label(one.runtime)}" for letter, one in named)))
            self.console.print(departure_table(first, later, letters, full=self.full))
            self.console.print()
        for own in by_model:
            is_shown = bool(later) and own[0] in (first, *later)
            if is_shown and "possible_share" not in own[0].extra:
                continue
            if len(by_model) > 1:
                self.console.print(parts.facts(model_label(own[0].runtime)))
            self.console.print(
                token_table(own[0].tokens, self.console.width, full=self.full, verdicts=verdicts_of(own))
            )
            self.console.print()


def _is_compared(output: Output, first: Output) -> bool:
    return "mean_kl" in output.extra and "mean_kl" not in first.extra and len(output.tokens) == len(first.tokens)


def verdicts_of(outputs: list[Output]) -> dict[str, list[str]]:
    """A column for each profile that read what the first did."""
    first = outputs[0]
    columns = {}
    for output in outputs:
        is_alike = output.prompt_ids == first.prompt_ids and output.token_ids == first.token_ids
        if is_alike and "possible_share" in output.extra:
            title = "removed by" if len(outputs) == 1 else inline(output.profile.partition(",model=")[0])
            columns[title] = [_verdict(token) for token in output.tokens]
    return columns


def _verdict(token: Token) -> str:
    if token.terms["possible"]:
        return ""
    return f"✗ {token.terms['removed_by'] or 'not the best'}"
