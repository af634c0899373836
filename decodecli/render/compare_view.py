"""What `decode compare` shows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter

from rich.console import Console, Group
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from decodecli.records.identity import is_remote
from decodecli.records.output import Output, Usage
from decodecli.render import parts
from decodecli.render.choice_table import choices_line
from decodecli.render.safe import inline
from decodecli.render.summary import Summary
from decodecli.render.tables import TableColumn, non_empty
from decodecli.render.thought import thought_of
from decodecli.render.tree_view import tree
from decodecli.render.view import View

_NARROWEST_COLUMN = 30
_GAP = 3
_MAX_OUTPUTS = 4  # The limit is for each profile, and `--full` lifts it.


class BranchView(View):
    """Outputs side by side or as a tree, and a summary table."""

    def __init__(self, console: Console, expected: int, *, many: bool, full: bool, tree: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._tree = tree
        self.summary = Summary()

    def show(self, outputs: list[Output]) -> None:
        self.summary.add(outputs)
        limit = None if self.full or self._tree else _MAX_OUTPUTS
        counted = [one for own in parts.by_profile(outputs).values() for one in parts.without_repeats(own)[:limit]]
        shown = outputs if self._tree else [output for output, _ in counted]
        counts = [1] * len(shown) if self._tree else [count for _, count in counted]
        is_first = self.prompts == 1
        described = self.new_description(outputs)
        self.console.print()
        if self._tree:
            self.console.print(Group(*tree(shown, self.console, full=self.full)))
            self.console.print()
            self.show_description(described._replace(shared=""))
        else:
            for grid in side_by_side(shown, self.console.width, described.own, full=self.full, counts=counts):
                self.console.print(grid)
                self.console.print()

        remarks = [described.shared, parts.seed_fact(outputs)]
        if is_first:
            self._show_key(has_thought=any(map(thought_of, shown)))
        if hidden := len(outputs) - sum(counts):
            remarks.append(f"{hidden} more outputs; --full shows them")
        if any(remarks):
            self.console.print(parts.facts(*remarks))
        if is_first or any(remarks):
            self.console.print()

    def _show_key(self, *, has_thought: bool) -> None:
        dimmed = "shared with another output"
        mark = "▸ where an output diverges from all the others"
        if self._tree:
            dimmed = "led to no output"
            mark = "% is the probability of the first token after a fork"
        if has_thought and (self._tree or self.full):
            dimmed += ", or a thought"
        elif has_thought:
            mark += " · --full shows the thoughts"
        if parts.has_colour(self.console):
            self.console.print(Text.assemble(parts.colour_key(), (f" · dim: {dimmed}", "dim")))
        self.console.print(parts.facts(mark))

    def summarise(self) -> None:
        self.tables.print(self.summary.columns())


class CompareView(BranchView):
    """A `BranchView` that also shows the time taken."""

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
        self.tables.print(self.summary.columns() + self._cost_columns())
        if self.prompts > 1:  # The settings under the first prompt are far above by now.
            self.show_differences()
        remarks = [f"total {parts.seconds(seconds)}", f"load {parts.seconds(usage.load_seconds)}"]
        if self.full and usage.passes:
            batch_size = usage.rows / usage.passes
            remarks.append(f"{parts.counted(usage.passes, 'forward pass')} with a mean batch of {batch_size:.1f} rows")
        if self._isolated:
            remarks.append("each profile ran alone")
        elif len(self.summary.totals) > 1:
            remarks.append("--isolate times each profile")
        self.console.print()
        self.console.print(parts.facts(*remarks))

    def _cost_columns(self) -> list[TableColumn]:
        totals = self.summary.totals.values()
        if self._isolated:
            speeds = [
                parts.number(one.tokens / one.seconds, 1) if one.seconds and one.tokens is not None else ""
                for one in totals
            ]
            return [
                TableColumn("time", [parts.seconds(one.seconds) for one in totals]),
                TableColumn("tokens/s", speeds),
            ]
        all_rows = sum(one.rows or 0 for one in totals) or 1
        shares = ["" if one.rows is None else f"{one.rows / all_rows:.0%}" for one in totals]
        return non_empty([TableColumn("share of rows", shares, "its part of the batches")]) if self.full else []


def side_by_side(
    outputs: list[Output], width: int, about: Mapping[str, list[str]], *, full: bool, counts: Sequence[int] = ()
) -> Iterator[Table]:
    """Spread the outputs evenly over as few rows of columns as fit.

    `about` holds lines for each profile's title, and `counts` says how many equal samples each output stands for.
    """
    room = width + _GAP  # The last column needs no gap after it.
    most_columns = max(room // (_NARROWEST_COLUMN + _GAP), 1)
    grids = math.ceil(len(outputs) / most_columns)
    columns = math.ceil(len(outputs) / grids)
    titles = list(_titles(outputs, about, counts or [1] * len(outputs)))
    texts = [
        parts.output_text(one, full=full, shared=parts.divergence(one, outputs), fold_thought=True) for one in outputs
    ]
    for text, output in zip(texts, outputs, strict=True):
        if line := choices_line(output):
            text.append(f"\n{inline(line)}", "dim")
    for start in range(0, len(outputs), columns):
        grid = Table.grid(padding=(0, _GAP, 0, 0))
        for _ in range(columns):
            grid.add_column(width=max(room // columns - _GAP, 1), overflow="fold")
        own = slice(start, start + columns)
        grid.add_row(*titles[own])
        grid.add_row(*(Rule(style="dim") for _ in titles[own]))
        grid.add_row(*texts[own])
        yield grid


def _titles(outputs: list[Output], about: Mapping[str, list[str]], counts: Sequence[int]) -> Iterator[Text]:
    """The title of each output, which names any earlier output that has the same tokens."""
    first_with: dict[object, str] = {}
    by_text = any(is_remote(output.runtime) for output in outputs)
    remaining = dict(about)
    for output, name, count in zip(outputs, parts.output_names(outputs), counts, strict=True):
        title = Text.assemble((inline(name) + parts.times(count), "bold"))
        first = first_with.setdefault(output.text if by_text else tuple(output.token_ids), name)
        if first != name and output.tokens:
            title.append(f" = {inline(first)}", "dim")
        for line in remaining.pop(output.profile, ()):
            title.append(f"\n{inline(line)}", "dim")
        yield title
