"""What `decode show` draws: saved records, with the step numbers that `explain` and branching take."""

from rich.console import Console
from rich.text import Text

from decodecli.records.choices import choice_scores
from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.choice_table import print_choices
from decodecli.render.rows import rows_of
from decodecli.render.safe import inline
from decodecli.render.score_view import removal_columns
from decodecli.render.summary import Summary
from decodecli.render.thought import thought_of
from decodecli.render.token_table import print_tokens
from decodecli.render.tree_view import tree
from decodecli.render.view import View


class SavedView(View):
    def __init__(self, console: Console, *, many: bool, full: bool, tree: bool) -> None:
        super().__init__(console, expected=0, many=many, full=full)
        self._tree = tree
        self._summary = Summary()

    def show(self, outputs: list[Output]) -> None:
        self._summary.add(outputs)
        described = self.new_description(outputs)
        self.console.print()
        if self._tree:
            self.console.print(*tree(outputs, self.console, full=self.full, numbered=True), sep="\n", end="\n\n")
            if described.own:
                self.show_description(described)
                self.console.print()
            return
        own = dict(described.own)
        if len(own) == 1:
            own[outputs[0].profile] = [described.shared]
        elif described.shared:
            self.console.print(parts.facts(f"all have {described.shared}"), end="\n\n")
        names = dict(zip(map(id, outputs), parts.output_names(outputs), strict=True))
        for output, count in parts.without_repeats(outputs):
            name = names[id(output)] + parts.times(count)
            self._show_text(output, name, parts.divergence(output, outputs), own.pop(output.profile, []))
            has_room = len(outputs) == 1 and not self.many
            if choice_scores(output.extra):
                print_choices(self.tables, output, full=self.full)
                self.console.print()
            if parts.has_scores(output) and (self.full or has_room):
                removals = removal_columns([output])
                print_tokens(self.tables, output, self.console.width, full=self.full, removals=removals)
                self.console.print()

    def summarise(self) -> None:
        if self.many or len(self._summary.totals) > 1:
            self.tables.print(self._summary.columns())
            if self.prompts > 1:
                self.show_differences()
            self.console.print()
        if parts.has_colour(self.console):
            self.console.print(parts.colour_key())
        key = "@ gives the step of a fork" if self._tree else "each line starts with its first step"
        self.console.print(parts.facts(key, None if self.full else "--full gives every token"))

    def _show_text(self, output: Output, name: str, divergence: int | None, about: list[str]) -> None:
        thought = thought_of(output)
        details = [*parts.output_facts(output), thought.label if thought else None, parts.seed_fact([output])]
        if "perplexity" in output.extra:
            details.append(f"perplexity {parts.number(output.extra['perplexity'])}")
        marked = None
        if divergence is not None and divergence < len(output.tokens):
            marked = divergence + 1
            details.append(f"▸ diverges from the others at step {marked}")
        self.console.print(parts.named_facts(name, *details))
        if about:
            self.console.print(parts.facts(*about))

        has_steps = parts.has_scores(output)
        margin = len(str(len(output.tokens))) + 2
        for row in filter(None, rows_of(output.tokens, self.console.width - margin - 1, marked, thought.steps)):
            line = Text.assemble((f"{row[0].step if has_steps else '':>{margin}} ", "dim"), no_wrap=True)
            for step, text, is_text in row:
                style = parts.token_style(output.tokens[step - 1], in_thought=step <= thought.steps)
                line.append(text, style if is_text else "dim")
            self.console.print(line)
        if output.error:
            self.console.print(Text(inline(output.error), "red"))
        self.console.print()
