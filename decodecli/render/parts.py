"""Pieces of text that the views share: numbers, coloured tokens, and the facts about an output.

Untrusted text is always printed as `Text`, since rich reads a `str` as markup.
"""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.text import Text

from decodecli.records.identity import is_remote
from decodecli.records.output import Output, Token, common_prefix_length
from decodecli.records.thinking import THINKING_FIELDS
from decodecli.render.safe import inline, visible
from decodecli.render.tables import TableColumn, non_empty
from decodecli.render.thought import Thought, thought_of
from decodecli.study.fields import method_metrics
from decodecli.study.metrics.catalog import declared_column, format_fixed, format_unknown_scale
from decodecli.study.names import short_names

N = TypeVar("N", int, float)

REMOVED = "color(202)"
# The colours run from blue to orange, which colour-blind readers can tell apart. The underline survives NO_COLOR.
BAND_STYLES = ("color(33)", "color(37)", "color(172)", "color(202)", "underline color(197)")

_PROBABILITIES = (0.5, 0.2, 0.05, 0.01)  # The floor of each band but the last.
_RANKS = (1, 3, 10, 100)  # The ceiling of each band but the last.
_ENTROPIES = (0.5, 1.5, 3.0, 4.5)

_BAR_WIDTH = 8
_EIGHTHS = " ▏▎▍▌▋▊▉█"

# A text of more tokens than this keeps its start, its end, and what is around a marked token.
_FOLD_ABOVE = 160
_KEPT_AT_START = 100
_KEPT_AT_END = 40
_KEPT_BEFORE_MARK = 8
_KEPT_FROM_MARK = 24


def percent(logprob: float | None) -> str:
    """The probability as a percentage, which never reads as zero. It is empty if a server did not report it."""
    if logprob is None:
        return ""
    value = 100 * math.exp(logprob)
    if value >= 0.095:
        return f"{value:.1f}%"
    if value >= 0.0095:
        return f"{value:.2f}%"
    return "<0.01%"


def blocks(probability: float, width: int) -> str:
    """A bar that is `width` characters long at a probability of 1, drawn to an eighth of a character."""
    whole, part = divmod(round(probability * width * 8), 8)
    return ("█" * whole + _EIGHTHS[part]).rstrip()


def bar(probability: float) -> Text:
    share = percent(math.log(probability) if probability else -math.inf)
    return Text.assemble(f"{share:>6} ", (blocks(probability, _BAR_WIDTH), "color(33)"))


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return format_fixed(value, digits)


def add_known(total: N | None, value: N | None) -> N | None:
    """A running total, which is unknown once any of its values is."""
    return None if total is None or value is None else total + value


def length_of(output: Output) -> int | None:
    """An output's number of tokens, for a total. A request that failed counts as none."""
    return 0 if output.error and not output.tokens else output.length


def seconds(value: float | None) -> str:
    if value is None:
        return ""
    if value < 1:
        return f"{value * 1000:.0f} ms"
    return f"{value:.2f} s"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def facts(*items: str | None) -> Text:
    """A dim line of the items that are not empty."""
    return Text(inline(" · ".join(filter(None, items))), "dim")


def named_facts(name: str, *items: str | None) -> Text:
    return Text.assemble((inline(name), "bold"), "  ", facts(*items))


class Scale(NamedTuple):
    band_names: list[str]
    field: str  # The field of `Token` that is coloured.
    band_of_value: Callable[[float], int]  # Band 0 is the least surprising.

    def band_of(self, token: Token) -> int | None:
        value = getattr(token, self.field)
        return None if value is None else self.band_of_value(value)


def band(logprob: float) -> int:
    probability = math.exp(logprob)
    return len([floor for floor in _PROBABILITIES if probability < floor])


SCALES = {
    "probability": Scale(
        [*(f"≥{floor:.0%}" for floor in _PROBABILITIES), f"<{_PROBABILITIES[-1]:.0%}"],
        "logprob",
        band,
    ),
    "rank": Scale(
        [*(f"≤{ceiling}" for ceiling in _RANKS), f">{_RANKS[-1]}"],
        "rank",
        partial(bisect_left, _RANKS),
    ),
    "entropy": Scale(
        [*(f"≤{ceiling:g}" for ceiling in _ENTROPIES), f">{_ENTROPIES[-1]:g} nats"],
        "entropy",
        partial(bisect_left, _ENTROPIES),
    ),
}


def probability_style(logprob: float | None) -> str:
    return "default" if logprob is None else BAND_STYLES[band(logprob)]


def token_style(token: Token, scale: str = "probability", *, in_thought: bool = False) -> str:
    own_band = SCALES[scale].band_of(token)
    style = ("default" if own_band is None else BAND_STYLES[own_band]) + (" dim" if in_thought else "")
    if token.forced:
        return f"{style} italic"
    return f"{style} bold" if bold_terms(token) else style


def bold_terms(token: Token) -> list[str]:
    return [name for name, value in token.terms.items() if value and declared_column(name).bold]


def has_colour(console: Console) -> bool:
    return console.color_system is not None and not console.no_color


def colour_key(scale: str = "probability") -> Text:
    names = map(Text, SCALES[scale].band_names, BAND_STYLES)
    return Text.assemble((f"{scale} ", "dim"), Text(" ").join(names))


def display_text(token: Token) -> str:
    """The token's label, or its text if the label is part of a character, since the text holds whole characters."""
    return token.text if "\ufffd" in token.label else token.label


def output_text(output: Output, *, full: bool, shared: int | None = None, fold_thought: bool = False) -> Text:
    """The first `shared` tokens are dimmed, and the one after them is marked. An answer starts on a new line."""
    text = Text(overflow="fold")
    thought = thought_of(output)
    if thought and fold_thought and not full:
        if shared is not None and shared < thought.steps:
            text.append("▸", "bold reverse")
        text.append(f"[{thought.label}]", "dim italic")
    elif thought:
        text += _stripped(_tokens_text(output.tokens[: thought.steps], shared, full=full) + visible(thought.spill))
        text.append(f"{' ' if text else ''}[{thought.label}]", "italic")
        text.stylize("dim")
    shared = None if shared is None or shared < thought.steps else shared - thought.steps
    answer = _tokens_text(answer_tokens(output, thought), shared, full=full)
    if not thought:
        text += answer
    elif answer.plain.strip():
        text += Text("\n") + _stripped(answer)
    if output.error:
        if text:
            text.append("\n")
        text.append(visible(output.error), "red")
    return text or Text("(no text)", "dim italic")


def answer_tokens(output: Output, thought: Thought) -> list[Token]:
    """The tokens after the thought, with any end of the closing tag taken off the first one's text."""
    tokens = output.tokens[thought.steps :]
    if thought.spill:
        tokens[0] = replace(tokens[0], text=tokens[0].text.removeprefix(thought.spill))
    return tokens


def _tokens_text(tokens: Sequence[Token], shared: int | None, *, full: bool) -> Text:
    text = Text()
    expected = 0
    for at in _shown_positions(len(tokens), shared, full=full):
        if at > expected:
            text.append(f" [… {at - expected} tokens; --full shows them …] ", "dim italic")
        expected = at + 1
        token = tokens[at]
        if shared is None or at > shared:
            text.append(visible(token.text), token_style(token))
        elif at < shared:
            text.append(visible(token.text), "dim")
        else:
            text.append(marked_token(token, probability_style(token.logprob)))
    return text


def _stripped(text: Text) -> Text:
    return text[len(text) - len(text.plain.lstrip()) : len(text.plain.rstrip())] if text.plain.strip() else Text()


def marked_token(token: Token, colour: str) -> Text:
    """The mark goes after a word's leading space. A token with no word is spelled out, and keeps its line breaks."""
    style = f"bold reverse {colour}"
    piece = visible(token.text)
    if word := piece.lstrip():
        return Text.assemble(piece.removesuffix(word), (f"▸{word}", style))
    return Text.assemble((f"▸{inline(display_text(token))}", style), "\n" * piece.count("\n"))


def _shown_positions(length: int, marked: int | None, *, full: bool) -> Sequence[int]:
    if full or length <= _FOLD_ABOVE:
        return range(length)
    shown = {*range(_KEPT_AT_START), *range(length - _KEPT_AT_END, length)}
    if marked:
        shown.update(range(max(marked - _KEPT_BEFORE_MARK, 0), min(marked + _KEPT_FROM_MARK, length)))
    return sorted(shown)


def prompt_as_text(prompt: object) -> str:
    if isinstance(prompt, list):
        return "\n".join(map(_message_as_text, prompt))
    return "" if prompt is None else str(prompt)


def _message_as_text(message: object) -> str:
    if isinstance(message, dict):
        return f"{message.get('role')}: {message.get('content') or ''}"
    return str(message)


def has_scores(output: Output) -> bool:
    """Whether there is anything to put in a table of tokens. A server may give the text alone."""
    return any(token.is_listed for token in output.tokens)


def prompt_of(output: Output) -> str:
    return " ".join(map(str, output.prompt_ids or ())) if output.prompt is None else prompt_as_text(output.prompt)


def by_profile(outputs: Iterable[Output]) -> dict[str, list[Output]]:
    groups: dict[str, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.profile, []).append(output)
    return groups


def without_repeats(outputs: Iterable[Output]) -> list[tuple[Output, int]]:
    """The first of each profile's outputs that have one text and ending, with the number of them."""
    groups: dict[object, list[Output]] = {}
    for output in outputs:
        key = output.profile, output.text, output.finish_reason, output.error
        groups.setdefault(key, []).append(output)
    return [(own[0], len(own)) for own in groups.values()]


def times(count: int) -> str:
    """How often an output was repeated, for its title. It is empty for one that was not."""
    return f" \N{MULTIPLICATION SIGN}{count:,}" if count > 1 else ""


def output_names(outputs: Sequence[Output]) -> list[str]:
    """Each output's profile, followed by its index if that profile has several outputs."""
    numbered = {output.profile for output in outputs if output.index}
    names = shown_names(output.profile for output in outputs)
    return [names[one.profile] + (f" [{one.index}]" if one.profile in numbered else "") for one in outputs]


def shown_names(profiles: Iterable[str]) -> dict[str, str]:
    """The profiles' names in titles and tables. If any holds a path or a URL, each model is shortened."""
    names = {name: name for name in profiles}
    has_location = any(re.search(r",model=[^,]*(/[^,]*/|\.gguf)", name) for name in names)
    return short_names(names) if has_location else names


class MethodTotals:
    """Running totals of the numbers that methods added to some outputs' records."""

    def __init__(self, outputs: Iterable[Output] = ()) -> None:
        self.sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self.add(outputs)

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            for name, value in method_metrics(output.extra).items():
                if name not in THINKING_FIELDS:  # Views show a thought in their own way.
                    self.sums[name] = self.sums.get(name, 0) + value
                    self._counts[name] += 1

    def cell(self, name: str) -> str:
        """A number's mean per output, or its pooled percentage. The cell is empty if tables should omit it."""
        column = declared_column(name)
        if name not in self.sums or column.title is None:
            return ""
        total = self.sums[name]
        if column.percent_of:
            return f"{total / whole:.0%}" if (whole := self.sums.get(column.percent_of)) else ""
        if self._counts[name] == 1 and isinstance(total, int):
            return str(total)
        return format_unknown_scale(total / self._counts[name])


def method_columns(rows: Sequence[MethodTotals]) -> list[TableColumn]:
    """A column for each number, except for the denominator of a percentage."""
    declared = {name: declared_column(name) for row in rows for name in row.sums}
    denominators = {column.percent_of for column in declared.values()}
    return non_empty(
        TableColumn(column.title or name, [row.cell(name) for row in rows], column.meaning)
        for name, column in declared.items()
        if name not in denominators
    )


def output_facts(output: Output) -> list[str]:
    found = [] if output.length is None else [counted(output.length, "token")]
    found.append(f"finish: {output.finish_reason}")
    if output.logprob is not None:
        found.append(f"logprob {number(output.logprob)}")
    if output.score is not None:
        found.append(f"score {number(output.score, 3)}")
    totals = MethodTotals([output])
    found += [f"{declared_column(name).title} {cell}" for name in totals.sums if (cell := totals.cell(name))]
    bold = dict.fromkeys(name for token in output.tokens for name in bold_terms(token))
    return found + [f"bold: {declared_column(name).meaning or name}" for name in bold]


def seed_fact(outputs: Iterable[Output]) -> str | None:
    seeds = dict.fromkeys(str(output.seed) for output in outputs if output.sample is not None)
    return f"seed {', '.join(seeds)}" if seeds else None


def divergence(output: Output, outputs: Sequence[Output]) -> int | None:
    """The first position at which an output has diverged from all the others. Identical outputs are ignored."""
    listed = [other for other in outputs if other.tokens and other.tokens[0].is_listed]
    if output.tokens and not output.tokens[0].is_listed:
        return None
    keys = token_keys(outputs)
    own = keys(output)
    return max((common_prefix_length(own, theirs) for theirs in map(keys, listed) if theirs != own), default=None)


def token_keys(outputs: Sequence[Output]) -> Callable[[Output], tuple[int | str, ...]]:
    """A function that gives an output's tokens in a form in which these outputs can be compared.

    A server may give no ids, and may leave out the EOS. Its outputs are compared by their tokens' texts.
    """

    def texts(output: Output) -> tuple[str, ...]:
        backwards = dropwhile(lambda token: not token.text, reversed(output.tokens))
        return tuple(token.text for token in backwards)[::-1]

    return texts if any(is_remote(output.runtime) for output in outputs) else lambda output: tuple(output.token_ids)
