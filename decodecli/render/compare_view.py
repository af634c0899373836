"""What `decode compare` shows."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from decodecli.records import Output, Totals
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.repetition import repeats

_NARROWEST_COLUMN = 30
_GAP = 3
FOLD_OUTPUTS = 4  # of each profile


@dataclass
class _Tally:
    finishes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    logprob: float = 0.0
    repeated: int = 0
    trigrams: int = 0
    rows: float = 0.0
    seconds: float = 0.0

    def add(self, outputs: list[Output]) -> None:
        """One prompt's outputs, which ran at the same time."""
        self.seconds += max(output.timing.prefill_seconds + output.timing.decode_seconds for output in outputs)
        for output in outputs:
            repeated, trigrams = repeats(output.text, 3)
            self.finishes[output.finish_reason] += 1
            self.tokens, self.logprob = self.tokens + len(output.tokens), self.logprob + output.logprob
            self.repeated, self.trigrams = self.repeated + repeated, self.trigrams + trigrams
            self.rows += output.timing.rows

    def cells(self) -> list[str]:
        outputs = self.finishes.total()
        return [
            str(self.tokens) if outputs == 1 else parts.number(self.tokens / outputs, 1),
            ", ".join(reason + f" {count}" * (outputs > 1) for reason, count in self.finishes.most_common()),
            parts.number(self.logprob / self.tokens) if self.tokens else "",
            f"{self.repeated / self.trigrams:.0%}" if self.trigrams else "",
        ]


class CompareView(parts.View):
    def __init__(
        self, console: Console, expected: int, totals: Callable[[], Totals], *, many: bool, full: bool, isolated: bool
    ) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._totals = totals
        self._isolated = isolated
        self._tallies: dict[str, _Tally] = {}

    def show(self, outputs: list[Output]) -> None:
        for name in dict.fromkeys(output.profile for output in outputs):
            self._tallies.setdefault(name, _Tally()).add([output for output in outputs if output.profile == name])
        shown = [output for output in outputs if self.full or output.index < FOLD_OUTPUTS]
        self.console.print()
        for band in side_by_side(shown, self.console.width, full=self.full):
            self.console.print(band)
            self.console.print()
        hidden = f"{len(outputs) - len(shown)} more outputs; --full shows them" if len(shown) < len(outputs) else None
        if self.prompts == 1 and self.console.color_system and not self.console.no_color:
            self.console.print(Text.assemble(parts.legend(), (" · dim: shared with another output", "dim")))
        key = "▸ where an output parts from all the others" if self.prompts == 1 else None
        if line := parts.facts(key, parts.seed_fact(outputs), hidden):
            self.console.print(line)
            self.console.print()

    def summarise(self) -> None:
        totals, all_rows = self._totals(), sum(tally.rows for tally in self._tallies.values())
        cost = [">time", ">tokens/s"] if self._isolated else [">share of rows"]
        table = parts.table("profile", ">tokens", "finish", ">mean logprob", ">rep-3", *cost)
        for name, tally in self._tallies.items():
            own = [
                parts.seconds(tally.seconds),
                parts.number(tally.tokens / tally.seconds if tally.seconds else None, 1),
            ]
            parts.add_row(
                table, name, *tally.cells(), *(own if self._isolated else [f"{tally.rows / (all_rows or 1):.0%}"])
            )
        self.console.print(table)
        passes = f"{parts.counted(totals.passes, 'pass')} of {totals.rows / (totals.passes or 1):.1f} rows"
        advice = "each profile ran alone" if self._isolated else "--isolate times each"
        times = f"total {parts.seconds(totals.seconds)}", f"load {parts.seconds(totals.load_seconds)}"
        self.console.print()
        self.console.print(parts.facts(*times, passes, advice))


def side_by_side(outputs: list[Output], width: int, *, full: bool) -> Iterator[Table]:
    """Bands of equal columns: as few bands as fit, filled evenly."""
    bands = math.ceil(len(outputs) / max((width + _GAP) // (_NARROWEST_COLUMN + _GAP), 1))
    columns = math.ceil(len(outputs) / bands)
    several = {output.profile for output in outputs if output.index}
    names = [output.profile + f" [{output.index}]" * (output.profile in several) for output in outputs]
    cells = [_cell(at, outputs, names, full) for at in range(len(outputs))]
    for start in range(0, len(cells), columns):
        band = Table.grid(padding=(0, _GAP, 0, 0))
        for _ in range(columns):
            band.add_column(width=max((width + _GAP) // columns - _GAP, 1), overflow="fold")
        titles, texts = zip(*cells[start : start + columns], strict=True)
        band.add_row(*titles)
        band.add_row(*(Rule(style="dim") for _ in titles))
        band.add_row(*texts)
        yield band


def _cell(at: int, outputs: list[Output], names: list[str], full: bool) -> tuple[Text, Text]:
    output, others = outputs[at], outputs[:at] + outputs[at + 1 :]
    title = Text(inline(names[at]), "bold")
    twin = next(
        (name for name, other in zip(names[:at], outputs, strict=False) if other.token_ids == output.token_ids), None
    )
    if twin and output.tokens:
        title.append(f" = {inline(twin)}", "not bold dim")
    # Twins would hide where the pair of them parts from the rest.
    rivals = [other for other in others if other.tokens and other.token_ids != output.token_ids]
    shared = max((parts.shared_start(output.tokens, other.tokens) for other in rivals), default=None)
    return title, parts.output_text(output, full=full, shared=shared)
