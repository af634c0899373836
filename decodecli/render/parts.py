"""Pieces that the terminal views share. Cells are always `Text`, never `str`, which rich would read as markup."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.records.identity import model_key, model_label
from decodecli.records.output import Output, Token
from decodecli.render.safe import inline, visible
from decodecli.render.sinks import GroupSink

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


BAND_NAMES = [f"≥{floor:.0%}" if floor else "<1%" for floor, _ in _BANDS]


def band(logprob: float) -> int:
    return sum(math.exp(logprob) < floor for floor, _ in _BANDS)


def probability_style(logprob: float) -> str:
    return _BANDS[band(logprob)][1]


def legend() -> Text:
    bands = (Text(name, style) for name, (_, style) in zip(BAND_NAMES, _BANDS, strict=True))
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


def table_of(first: str, rows: Mapping[str, Mapping[str, str]]) -> Table:
    """A row for each name, from its cells by title."""
    built = table(first, *next(iter(rows.values())))
    for name, cells in rows.items():
        add_row(built, name, *cells.values())
    return built


def by_profile(outputs: Iterable[Output]) -> dict[str, list[Output]]:
    groups: dict[str, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.profile, []).append(output)
    return groups


def output_names(outputs: Sequence[Output]) -> list[str]:
    several = {output.profile for output in outputs if output.index}
    return [output.profile + f" [{output.index}]" * (output.profile in several) for output in outputs]


def output_facts(output: Output) -> list[str | None]:
    score = f"score {number(output.score, 3)}" if output.score is not None else None
    length, finish = counted(len(output.tokens), "token"), f"finish: {output.finish_reason}"
    return [length, finish, f"logprob {number(output.logprob)}", score]


def facts(*items: str | None) -> Text:
    return Text(inline(" · ".join(filter(None, items))), "dim")


def in_running_text(token: Token) -> str:
    """Its label, unless it holds part of a character: the token that completes one has all of it as its text."""
    return token.text if "\ufffd" in token.label else token.label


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
            word = piece.lstrip() or inline(in_running_text(tokens[at]))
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


def prompt_as_text(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "" if prompt is None else str(prompt)
    return "\n".join(
        f"{turn.get('role')}: {turn.get('content')}" if isinstance(turn, dict) else str(turn) for turn in prompt
    )


def prompt_of(output: Output) -> str:
    return " ".join(map(str, output.prompt_ids)) if output.prompt is None else prompt_as_text(output.prompt)


def prompt_text(output: Output, *, full: bool, with_id: bool = False) -> Text:
    prompt = prompt_of(output)
    if len(prompt) > FOLD_PROMPT and not full:
        prompt = f"{prompt[: FOLD_PROMPT // 2]} […] {prompt[-FOLD_PROMPT // 2 :]}"
    title = f"prompt {inline(output.id)}  " if with_id else "prompt  "
    return Text.assemble((title, "dim"), (visible(prompt), "bold"), overflow="fold")


def runtime_line(output: Output) -> Text:
    runtime = output.runtime
    reason = f" ({runtime['runner_reason']})" if runtime.get("runner_reason") else ""
    how = f"{runtime.get('device')} · {runtime.get('dtype')} · {runtime.get('runner')} runner{reason}"
    return facts(model_label(runtime), how)


def seed_fact(outputs: Iterable[Output]) -> str | None:
    seeds = dict.fromkeys(str(output.seed) for output in outputs if output.sample is not None)
    return f"seed {', '.join(seeds)}" if seeds else None


def parting(output: Output, outputs: Sequence[Output]) -> int | None:
    """Where it parts from all the others. Its twins are left out, or they would hide that."""
    ids = output.token_ids
    rivals = [other.token_ids for other in outputs if other.tokens and other.token_ids != ids]
    return max((sum(takewhile(bool, map(operator.eq, ids, other))) for other in rivals), default=None)


class View(GroupSink):
    """A terminal view."""

    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        super().__init__(expected)
        self.console = console
        self.many = many  # more than one prompt may come
        self.full = full

    def take(self, outputs: list[Output]) -> None:
        if not self.many and all(output.error and not output.tokens for output in outputs):
            self.prompts = 0  # a lone failure needs no table: its message is on standard error
            return
        if self.prompts == 1:
            for output in {model_key(output.runtime): output for output in outputs}.values():
                self.console.print(runtime_line(output))
        for output in {prompt_of(output): output for output in outputs}.values():
            self.console.print(prompt_text(output, full=self.full, with_id=self.many))
        self.show(outputs)

    def show(self, outputs: list[Output]) -> None:
        raise NotImplementedError
