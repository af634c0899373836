"""What `decode run` shows on a terminal."""

import math
from collections.abc import Callable
from time import perf_counter

from rich.console import Console
from rich.padding import Padding

from decodecli.records.choices import choice_scores
from decodecli.records.identity import is_remote
from decodecli.records.output import Output, Timing, Usage
from decodecli.render import parts
from decodecli.render.choice_table import choices_line, print_choices
from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.render.token_table import print_tokens
from decodecli.render.view import View
from decodecli.study.metrics.catalog import describe

_MAX_OUTPUTS = 12  # `--full` lifts this limit.


class RunView(View):
    def __init__(self, console: Console, expected: int, usage: Callable[[], Usage], *, many: bool, full: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._usage = usage
        self._started = perf_counter()
        self._tokens: int | None = 0
        self._first_timing = Timing()

    def show(self, outputs: list[Output]) -> None:
        if self.prompts == 1:
            self._first_timing = outputs[0].timing
        for output in outputs:
            self._tokens = parts.add_known(self._tokens, parts.length_of(output))
        ranked = sorted(outputs, key=_sort_key, reverse=True)
        best = ranked[0]
        if len(ranked) == 1:
            blank_lines = 0 if self.many else 1
            self.console.print(Padding(parts.output_text(best, full=self.full), (blank_lines, 2), expand=False))
        else:
            self._show_ranking(ranked)
        details = parts.output_facts(best) if len(outputs) == 1 else [parts.counted(len(outputs), "output")]
        self.console.print(parts.named_facts(best.profile, *details, parts.seed_fact(outputs)))
        if settings := self.new_description(outputs).shared:
            self.console.print(parts.facts(settings))
        if choice_scores(best.extra) and self.many and not self.full:
            self.console.print(parts.facts(choices_line(best)))
        elif choice_scores(best.extra):
            self.console.print()
            print_choices(self.tables, best, full=self.full)
            self.console.print()
        if parts.has_scores(best) and (self.full or not self.many):
            if len(ranked) > 1:
                self.console.print(parts.facts(f"tokens of output {best.index}, ranked first"))
            if parts.has_colour(self.console):
                self.console.print(parts.colour_key())
            self.console.print()
            print_tokens(self.tables, best, self.console.width, full=self.full)
        self.console.print()

    def summarise(self) -> None:
        seconds = perf_counter() - self._started
        timing = self._first_timing
        tokens = self._tokens
        is_local = timing.rows is not None  # A server has loaded its model already, and does not time its first token.
        columns = [
            TableColumn("load", [parts.seconds(self._usage().load_seconds) if is_local else ""], "loading the model"),
            TableColumn("prefill", [parts.seconds(timing.prefill_seconds)], "processing the prompt"),
            TableColumn("first token", [parts.seconds(timing.first_token_seconds or 0) if is_local else ""]),
            TableColumn("total", [parts.seconds(seconds)], "all but load"),
            TableColumn("tokens", ["" if tokens is None else f"{tokens:,}"]),
            TableColumn("tokens/s", [parts.number(None if tokens is None else tokens / seconds, 1)]),
        ]
        self.tables.print(non_empty(columns))

    def _show_ranking(self, ranked: list[Output]) -> None:
        distinct = parts.without_repeats(ranked)
        shown, counts = zip(*(distinct if self.full else distinct[:_MAX_OUTPUTS]), strict=True)
        repeats = [f"{count:,}" for count in counts] if len(distinct) < len(ranked) else []
        if ranked[0].score is None:
            title, meaning = describe("mean_logprob")
            values = list(map(_mean_logprob, shown))
        else:
            title, meaning = "score", "what the search or selection ranks by"
            values = [output.score for output in shown]
        columns = [
            TableColumn("rank", [str(rank) for rank in range(1, len(shown) + 1)]),
            TableColumn("index", [str(output.index) for output in shown], "its number in the records"),
            *non_empty([TableColumn("count", repeats, "outputs with this text, of which the row is the first")]),
            TableColumn(title, [parts.number(value, 3) for value in values], meaning),
            *parts.method_columns([parts.MethodTotals([output]) for output in shown]),
            TableColumn("tokens", [parts.number(output.length) for output in shown]),
            text_column("finish", [output.finish_reason for output in shown], "why it ended"),
            text_column("output", [parts.output_text(one, full=self.full, fold_thought=True) for one in shown]),
        ]
        if all(value is None for value in values) and is_remote(ranked[0].runtime):  # Nothing ranks these outputs.
            columns = non_empty(columns[1:])
        hidden = len(ranked) - sum(counts)
        self.console.print()
        self.tables.print(columns, f"{hidden} more outputs; --full shows them" if hidden else "")
        self.console.print()


def _mean_logprob(output: Output) -> float | None:
    return output.logprob / len(output.tokens) if output.tokens and output.logprob is not None else None


def _sort_key(output: Output) -> float:
    value = _mean_logprob(output) if output.score is None else output.score
    return -math.inf if output.error or value is None else value
