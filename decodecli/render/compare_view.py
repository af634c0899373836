"""What `decode compare` shows."""

import math
from collections.abc import Callable, Iterator
from time import perf_counter

from rich.console import Console, Group
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.tally import Tally
from decodecli.render.tree_view import tree

_NARROWEST_COLUMN = 30
_GAP = 3
FOLD_OUTPUTS = 4  # of each profile


class BranchView(parts.View):
    """Outputs side by side or as a tree, and a line of figures for each profile."""

    def __init__(self, console: Console, expected: int, *, many: bool, full: bool, tree: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._tree = tree
        self._tallies: dict[str, Tally] = {}

    def show(self, outputs: list[Output]) -> None:
        for name, own in parts.by_profile(outputs).items():
            self._tallies.setdefault(name, Tally()).add(own)
        firsts = [own if self.full or self._tree else own[:FOLD_OUTPUTS] for own in parts.by_profile(outputs).values()]
        shown = [output for own in firsts for output in own]
        self.console.print()
        if self._tree:
            self.console.print(Group(*tree(shown, self.console, full=self.full)))
            self.console.print()
        for band in () if self._tree else side_by_side(shown, self.console.width, full=self.full):
            self.console.print(band)
            self.console.print()
        hidden = f"{len(outputs) - len(shown)} more outputs; --full shows them" if len(shown) < len(outputs) else None
        if self.prompts == 1 and self.console.color_system and not self.console.no_color:
            dimmed = "led to no output" if self._tree else "shared with another output"
            self.console.print(Text.assemble(parts.legend(), (f" · dim: {dimmed}", "dim")))
        key = (
            "% is the model's for the token after a fork"
            if self._tree
            else "▸ where an output parts from all the others"
        )
        if line := parts.facts(key if self.prompts == 1 else None, parts.seed_fact(outputs), hidden):
            self.console.print(line)
            self.console.print()

    def summarise(self) -> None:
        rows = {name: tally.cells() | self._cost(tally) for name, tally in self._tallies.items()}
        self.console.print(parts.table_of("profile", rows))

    def _cost(self, tally: Tally) -> dict[str, str]:
        return {}


class CompareView(BranchView):
    """The same, and what it cost."""

    def __init__(
        self, console: Console, expected: int, usage: Callable[[], Usage], *, isolated: bool, **layout: bool
    ) -> None:
        super().__init__(console, expected, **layout)
        self._usage = usage
        self._started = perf_counter()
        self._isolated = isolated

    def summarise(self) -> None:
        seconds = perf_counter() - self._started
        usage = self._usage()
        super().summarise()
        passes = f"{parts.counted(usage.passes, 'pass')} of {usage.rows / (usage.passes or 1):.1f} rows"
        advice = "each profile ran alone" if self._isolated else "--isolate times each" * (len(self._tallies) > 1)
        times = f"total {parts.seconds(seconds)}", f"load {parts.seconds(usage.load_seconds)}"
        self.console.print()
        self.console.print(parts.facts(*times, passes, advice))

    def _cost(self, tally: Tally) -> dict[str, str]:
        if not self._isolated:
            return {">share of rows": f"{tally.rows / (sum(one.rows for one in self._tallies.values()) or 1):.0%}"}
        speed = tally.tokens / tally.seconds if tally.seconds else None
        return {">time": parts.seconds(tally.seconds), ">tokens/s": parts.number(speed, 1)}


def side_by_side(outputs: list[Output], width: int, *, full: bool) -> Iterator[Table]:
    """Bands of equal columns: as few bands as fit, filled evenly."""
    bands = math.ceil(len(outputs) / max((width + _GAP) // (_NARROWEST_COLUMN + _GAP), 1))
    columns = math.ceil(len(outputs) / bands)
    names = parts.output_names(outputs)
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
    output = outputs[at]
    title = Text(inline(names[at]), "bold")
    twin = next(
        (name for name, other in zip(names[:at], outputs, strict=False) if other.token_ids == output.token_ids), None
    )
    if twin and output.tokens:
        title.append(f" = {inline(twin)}", "not bold dim")
    return title, parts.output_text(output, full=full, shared=parts.parting(output, outputs))
