"""What `decode compare` shows."""

import math
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter

from rich.console import Console, Group
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.render import parts, settings
from decodecli.render.safe import inline
from decodecli.render.tally import Tally
from decodecli.render.tree_view import tree

_NARROWEST_COLUMN = 30
_GAP = 3
_MOST_OUTPUTS = 4  # Of each profile, unless nothing is folded.


class BranchView(parts.View):
    """Outputs side by side or as a tree, and a line of figures for each profile."""

    def __init__(self, console: Console, expected: int, *, many: bool, full: bool, tree: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._tree = tree
        self._tallies: dict[str, Tally] = {}

    def show(self, outputs: list[Output]) -> None:
        shown = []
        for name, own in parts.by_profile(outputs).items():
            self._tallies.setdefault(name, Tally()).add(own)
            shown += own if self.full or self._tree else own[:_MOST_OUTPUTS]
        # The settings and the key are the same for every prompt, so only the first has them.
        is_first = self.prompts == 1
        summary = settings.summarise(outputs, full=self.full) if is_first else settings.Summary("", {})
        self.console.print()
        if self._tree:
            self._show_tree(shown, summary.own)
        else:
            for band in side_by_side(shown, self.console.width, summary.own, full=self.full):
                self.console.print(band)
                self.console.print()

        remarks = [summary.shared, parts.seed_fact(outputs)]
        if is_first:
            self._show_key()
        if hidden := len(outputs) - len(shown):
            remarks.append(f"{hidden} more outputs; --full shows them")
        if any(remarks):
            self.console.print(parts.facts(*remarks))
        if is_first or any(remarks):
            self.console.print()

    def _show_tree(self, outputs: list[Output], about: Mapping[str, list[str]]) -> None:
        self.console.print(Group(*tree(outputs, self.console, full=self.full)))
        self.console.print()
        for name, lines in about.items():
            if lines:
                self.console.print(Text.assemble((inline(name), "bold"), "  ", parts.facts(*lines)))

    def _show_key(self) -> None:
        dimmed = "shared with another output"
        mark = "▸ where an output parts from all the others"
        if self._tree:
            dimmed = "led to no output"
            mark = "% is the model's for the token after a fork"
        if parts.has_colour(self.console):
            self.console.print(Text.assemble(parts.legend(), (f" · dim: {dimmed}", "dim")))
        self.console.print(parts.facts(mark))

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
        rows_a_pass = usage.rows / (usage.passes or 1)
        remarks = [
            f"total {parts.seconds(seconds)}",
            f"load {parts.seconds(usage.load_seconds)}",
            f"{parts.counted(usage.passes, 'pass')} of {rows_a_pass:.1f} rows",
        ]
        if self._isolated:
            remarks.append("each profile ran alone")
        elif len(self._tallies) > 1:
            remarks.append("--isolate times each")
        self.console.print()
        self.console.print(parts.facts(*remarks))

    def _cost(self, tally: Tally) -> dict[str, str]:
        if not self._isolated:
            all_rows = sum(one.rows for one in self._tallies.values())
            return {">share of rows": f"{tally.rows / (all_rows or 1):.0%}"}
        speed = tally.tokens / tally.seconds if tally.seconds else None
        return {">time": parts.seconds(tally.seconds), ">tokens/s": parts.number(speed, 1)}


def side_by_side(outputs: list[Output], width: int, about: Mapping[str, list[str]], *, full: bool) -> Iterator[Table]:
    """Bands of equal columns: as few bands as fit, filled evenly. `about` has lines for each profile's title."""
    room = width + _GAP  # The last column needs no gap after it.
    most_columns = max(room // (_NARROWEST_COLUMN + _GAP), 1)
    bands = math.ceil(len(outputs) / most_columns)
    columns = math.ceil(len(outputs) / bands)
    titles = list(_titles(outputs, about))
    texts = [parts.output_text(output, full=full, shared=parts.parting(output, outputs)) for output in outputs]
    for start in range(0, len(outputs), columns):
        band = Table.grid(padding=(0, _GAP, 0, 0))
        for _ in range(columns):
            band.add_column(width=max(room // columns - _GAP, 1), overflow="fold")
        own = slice(start, start + columns)
        band.add_row(*titles[own])
        band.add_row(*(Rule(style="dim") for _ in titles[own]))
        band.add_row(*texts[own])
        yield band


def _titles(outputs: list[Output], about: Mapping[str, list[str]]) -> Iterator[Text]:
    """An output that repeats an earlier one names it."""
    first_with: dict[tuple[int, ...], str] = {}
    unsaid = dict(about)
    for output, name in zip(outputs, parts.output_names(outputs), strict=True):
        title = Text.assemble((inline(name), "bold"))
        twin = first_with.setdefault(tuple(output.token_ids), name)
        if twin != name and output.tokens:
            title.append(f" = {inline(twin)}", "dim")
        for line in unsaid.pop(output.profile, ()):
            title.append(f"\n{inline(line)}", "dim")
        yield title
