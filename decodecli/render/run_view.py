"""What `decode run` shows on a terminal."""

import math
from collections.abc import Callable
from time import perf_counter

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.token_table import token_table

_MOST_OUTPUTS = 12  # Unless nothing is folded.


class RunView(parts.View):
    def __init__(self, console: Console, expected: int, usage: Callable[[], Usage], *, many: bool, full: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._usage = usage
        self._started = perf_counter()
        self._tokens = 0
        self._first: Output | None = None

    def show(self, outputs: list[Output]) -> None:
        self._first = self._first or outputs[0]
        self._tokens += sum(len(output.tokens) for output in outputs)
        ranked = sorted(outputs, key=_merit, reverse=True)
        best = ranked[0]
        if len(ranked) == 1:
            blank_lines = 0 if self.many else 1
            self.console.print(Padding(parts.output_text(best, full=self.full), (blank_lines, 2), expand=False))
        else:
            self.console.print(Padding(self._ranking(ranked), (1, 0), expand=False))
        self.console.print(_summary(best, outputs))
        if best.tokens and (self.full or not self.many):
            if len(ranked) > 1:
                self.console.print(parts.facts(f"tokens of output {best.index}, ranked first"))
            if parts.has_colour(self.console):
                self.console.print(parts.legend())
            self.console.print()
            self.console.print(token_table(best.tokens, self.console.width, full=self.full))
        self.console.print()

    def summarise(self) -> None:
        assert self._first is not None
        seconds = perf_counter() - self._started
        usage = self._usage()
        timing = self._first.timing
        cells = {
            "load": parts.seconds(usage.load_seconds),
            "prefill": parts.seconds(timing.prefill_seconds),
            "first token": parts.seconds(timing.first_token_seconds or 0),
            "total": parts.seconds(seconds),
            "tokens": f"{self._tokens:,}",
            "tokens/s": parts.number(self._tokens / seconds, 1),
        }
        table = parts.table(*(f">{title}" for title in cells))
        parts.add_row(table, *cells.values())
        self.console.print(table)

    def _ranking(self, ranked: list[Output]) -> Table:
        scored = ranked[0].score is not None
        merit_title = ">score" if scored else ">mean\nlogprob"
        table = parts.table(">rank", ">index", merit_title, ">tokens", "finish", "output")
        shown = ranked if self.full else ranked[:_MOST_OUTPUTS]
        for rank, output in enumerate(shown, 1):
            merit = parts.number(output.score if scored else parts.mean_logprob(output), 3)
            text = parts.output_text(output, full=self.full)
            parts.add_row(
                table, str(rank), str(output.index), merit, str(len(output.tokens)), output.finish_reason, text
            )
        if len(shown) < len(ranked):
            table.caption = Text(f"{len(ranked) - len(shown)} more outputs; --full shows them", "dim italic")
        return table


def _merit(output: Output) -> float:
    if output.error:
        return -math.inf
    if output.score is not None:
        return output.score
    mean = parts.mean_logprob(output)
    return -math.inf if mean is None else mean


def _summary(best: Output, outputs: list[Output]) -> Text:
    details = parts.output_facts(best)
    if len(outputs) > 1:
        details = [parts.counted(len(outputs), "output")]
    return Text.assemble((inline(best.profile), "bold"), "  ", parts.facts(*details, parts.seed_fact(outputs)))
