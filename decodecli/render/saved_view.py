"""What `decode show` draws: saved records, with the step numbers that `explain` and branching take."""

from rich.console import Console
from rich.text import Text

from decodecli.records.output import Output
from decodecli.render import parts, settings
from decodecli.render.rows import rows_of
from decodecli.render.safe import inline
from decodecli.render.score_view import verdicts_of
from decodecli.render.tally import Tally
from decodecli.render.token_table import token_table
from decodecli.render.tree_view import tree


class SavedView(parts.View):
    def __init__(self, console: Console, *, many: bool, full: bool, tree: bool) -> None:
        super().__init__(console, expected=0, many=many, full=full)
        self._tree = tree
        self._tallies: dict[str, Tally] = {}

    def show(self, outputs: list[Output]) -> None:
        for name, own in parts.by_profile(outputs).items():
            self._tallies.setdefault(name, Tally()).add(own)
        self.console.print()
        if self._tree:
            self.console.print(*tree(outputs, self.console, full=self.full, numbered=True), sep="\n", end="\n\n")
            return
        for output, name in zip(outputs, parts.output_names(outputs), strict=True):
            self._show_text(output, name, parts.parting(output, outputs))
            has_room = len(outputs) == 1 and not self.many
            if output.tokens and (self.full or has_room):
                verdicts = verdicts_of([output])
                self.console.print(token_table(output.tokens, self.console.width, full=self.full, verdicts=verdicts))
                self.console.print()

    def summarise(self) -> None:
        if self.many or len(self._tallies) > 1:
            self.console.print(parts.table_of("profile", {name: one.cells() for name, one in self._tallies.items()}))
            self.console.print()
        if parts.has_colour(self.console):
            self.console.print(parts.legend())
        key = "@ gives the step of a fork" if self._tree else "each line starts with its first step"
        self.console.print(parts.facts(key, None if self.full else "--full gives every token"))

    def _show_text(self, output: Output, name: str, parting: int | None) -> None:
        details = [*parts.output_facts(output), parts.seed_fact([output])]
        if "perplexity" in output.extra:
            details.append(f"perplexity {parts.number(output.extra['perplexity'])}")
        marked = None
        if parting is not None and parting < len(output.tokens):
            marked = parting + 1
            details.append(f"▸ parts from the others at step {marked}")
        self.console.print(Text.assemble((inline(name), "bold"), "  ", parts.facts(*details)))
        if self.prompts == 1:
            self.console.print(parts.facts(settings.in_a_line(output, full=self.full)))

        margin = len(str(len(output.tokens))) + 2
        for row in filter(None, rows_of(output.tokens, self.console.width - margin - 1, marked)):
            line = Text.assemble((f"{row[0].step:>{margin}} ", "dim"), no_wrap=True)
            for step, text, is_text in row:
                line.append(text, parts.token_style(output.tokens[step - 1]) if is_text else "dim")
            self.console.print(line)
        if output.error:
            self.console.print(Text(inline(output.error), "red"))
        self.console.print()
