"""Pieces that the terminal views share. Cells are always `Text`, never `str`, which rich would read as markup."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.records import Output, Token
from decodecli.render.safe import inline, visible
from decodecli.render.sinks import Sink

FOLD_TOKENS = 160
FOLD_PROMPT = 400

# Blue to orange, which colour-blind readers can tell apart; the underline survives NO_COLOR.
_BANDS = (
    (0.5, "color(33)"),
    (0.2, "color(37)"),
    (0.05, "color(178)"),
    (0.01, "color(208)"),
    (0.0, "underline color(197)"),
)


def probability_style(logprob: float) -> str:
    return next((style for floor, style in _BANDS if math.exp(logprob) >= floor), _BANDS[-1][1])


def legend() -> Text:
    bands = (Text(f"≥{floor:.0%}" if floor else "<1%", style) for floor, style in _BANDS)
    return Text.assemble(("probability ", "dim"), Text(" ").join(bands))


def percent(logprob: float) -> str:
    value = 100 * math.exp(logprob)
    return f"{value:.1f}%" if value >= 0.095 else f"{value:.2f}%" if value >= 0.0095 else "<0.01%"


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:z.{digits}{'f' if abs(value) < 1e6 else 'e'}}"


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def mean_logprob(output: Output) -> float | None:
    return output.logprob / len(output.tokens) if output.tokens else None


def table(*columns: str) -> Table:
    """A column whose title starts with > is right-aligned. Long words fold; nothing is cut."""
    built = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for title in columns:
        built.add_column(
            Text(title.removeprefix(">")), justify="right" if title[:1] == ">" else "left", overflow="fold"
        )
    return built


def add_row(target: Table, *cells: str | Text) -> None:
    target.add_row(*(cell if isinstance(cell, Text) else Text(inline(cell)) for cell in cells))


def facts(*items: str | None) -> Text:
    return Text(inline(" · ".join(filter(None, items))), "dim")


def output_text(output: Output, *, full: bool, shared: int | None = None) -> Text:
    """Tokens coloured by probability. The first `shared` are dimmed, and the one after them is marked."""
    tokens, text = output.tokens, Text(overflow="fold")
    shown = _unfolded(len(tokens), shared) if not full else range(len(tokens))
    last = -1
    for at in shown:
        if at > last + 1:
            text.append(f" [… {at - last - 1} tokens; --full shows them …] ", "dim italic")
        piece, style, last = visible(tokens[at].text), probability_style(tokens[at].logprob), at
        if at == shared:
            word = piece.lstrip() or inline(tokens[at].label)
            text.append(piece[: len(piece) - len(piece.lstrip())] if piece.strip() else "")
            text.append(f"▸{word}", f"bold reverse {style}")
            text.append("\n" * piece.count("\n") if not piece.strip() else "")
        else:
            text.append(piece, "dim" if at < (shared or 0) else style + " italic" * tokens[at].forced)
    if output.error:
        text.append(("\n" if text else "") + visible(output.error), "red")
    return text or Text("(no text)", "dim italic")


def _unfolded(length: int, marked: int | None) -> Sequence[int]:
    if length <= FOLD_TOKENS:
        return range(length)
    around = range(max(marked - 8, 0), min(marked + 24, length)) if marked else range(0)
    return sorted({*range(FOLD_TOKENS * 5 // 8), *around, *range(length - FOLD_TOKENS // 4, length)})


def prompt_text(output: Output, *, full: bool, with_id: bool = False) -> Text:
    prompt: Any = output.prompt
    if not isinstance(prompt, str):
        turns = [f"{turn['role']}: {turn.get('content')}" for turn in prompt or ()]
        prompt = "\n".join(turns) or " ".join(map(str, output.prompt_ids))
    if len(prompt) > FOLD_PROMPT and not full:
        prompt = f"{prompt[: FOLD_PROMPT // 2]} […] {prompt[-FOLD_PROMPT // 2 :]}"
    title = f"prompt {inline(output.id)}  " if with_id else "prompt  "
    return Text.assemble((title, "dim"), (visible(prompt), "bold"), overflow="fold")


def runtime_line(output: Output) -> Text:
    runtime = output.runtime
    reason = f" ({runtime['runner_reason']})" if runtime.get("runner_reason") else ""
    return facts(runtime["model"], runtime["device"], runtime["dtype"], f"{runtime['runner']} runner{reason}")


def seed_fact(outputs: Iterable[Output]) -> str | None:
    seeds = dict.fromkeys(str(output.seed) for output in outputs if output.sample is not None)
    return f"seed {', '.join(seeds)}" if seeds else None


def shared_start(tokens: Sequence[Token], others: Sequence[Token]) -> int:
    pairs = enumerate(zip(tokens, others, strict=False))
    return next((at for at, (one, other) in pairs if one.id != other.id), min(len(tokens), len(others)))


class View(Sink):
    """A terminal view. It is handed each prompt's outputs together."""

    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        self.console = console
        self.many = many  # more than one prompt may come
        self.full = full
        self.prompts = 0
        self._expected = expected
        self._group: list[Output] = []

    def add(self, output: Output) -> None:
        if self._group and self._group[0]._row != output._row:
            self._flush()
        self._group.append(output)
        if len(self._group) == self._expected:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self.prompts:
            self.summarise()

    def show(self, outputs: list[Output]) -> None:
        raise NotImplementedError

    def summarise(self) -> None:
        """Called once, after the last prompt."""

    def _flush(self) -> None:
        group, self._group = self._group, []
        if not group or (not self.many and all(output.error and not output.tokens for output in group)):
            return  # a lone failure needs no table: its message is on standard error
        if not self.prompts:
            self.console.print(runtime_line(group[0]))
        self.prompts += 1
        self.console.print(prompt_text(group[0], full=self.full, with_id=self.many))
        self.show(group)
