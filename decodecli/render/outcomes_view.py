"""The terminal's view of `decode outcomes`: bars or a tree, and a saved output coloured by its chance."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import Console, Group
from rich.padding import Padding
from rich.text import Text

from decodecli.records.outcomes import Chance, Outcome, Outcomes, StepChance
from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.safe import inline, token_label, visible
from decodecli.render.settings import settings_line
from decodecli.render.tables import TableColumn, TablePrinter, non_empty, text_column
from decodecli.render.tree_view import tree
from decodecli.render.view import prompt_text, runtime_line

_BAR_WIDTH = 12
_MOST_ANSWERS = 10
_LONGEST_TEXT = 300  # In characters.
_CONTEXT_TOKENS = 6  # A step's row shows this many tokens, which end with its own.

_CHANCES = (0.8, 0.6, 0.4, 0.2)  # The floor of each band of colour but the last.
CHANCE_BANDS = [*(f"≥{floor:.0%}" for floor in _CHANCES), f"<{_CHANCES[-1]:.0%}"]


def share(probability: float) -> str:
    """A percentage that reads as 0% or 100% only if that is exact."""
    if probability <= 0:
        return "0%"
    if probability >= 0.9995:
        return "100%" if probability > 1 - 1e-9 else ">99.9%"
    return parts.percent(math.log(probability))


def _bar(probability: float) -> Text:
    return Text(parts.blocks(probability, _BAR_WIDTH) or "▏" * (probability > 0), parts.BAND_STYLES[0])


def _interval(chance: Chance) -> str:
    return "exact" if chance.at_least == chance.at_most else f"{share(chance.low)} to {share(chance.high)}"


def _chance_columns(title: str, chances: Sequence[Chance], meaning: str = "") -> list[TableColumn]:
    return [
        TableColumn(title, [share(one.probability) for one in chances], meaning),
        text_column("", [_bar(one.probability) for one in chances]),
        TableColumn("95% interval", list(map(_interval, chances)), dim=True),
    ]


def _verdict(outcome: Outcome) -> str:
    if outcome.grade is None:
        return ""
    return {0.0: "wrong", 1.0: "right"}.get(outcome.grade) or f"{outcome.grade:.2f}"


def _cut(text: str, full: bool) -> str:
    return text if full else parts.shorten(text, _LONGEST_TEXT)


def _shown_text(outcome: Outcome, *, full: bool) -> Text:
    if not outcome.text:
        return Text("(no text)", "dim italic")
    if "thinking" in outcome.output.extra and not full:
        return parts.output_text(outcome.output, full=False, fold_thought=True)
    text = inline(_cut(outcome.text, full))
    core = text.strip(" ")  # Spaces at either end are marked, since two outcomes may differ only in those.
    start = len(text) - len(text.lstrip(" "))
    return Text.assemble(("·" * start, "dim"), core, ("·" * (len(text) - start - len(core)), "dim"))


def outcome_columns(result: Outcomes, *, full: bool) -> list[TableColumn]:
    """The bars are relative to the likeliest output, since that one may itself be very unlikely."""
    found = result.outcomes
    spellings = [str(one.sequences) if one.sequences > 1 else "" for one in found]
    columns = [
        TableColumn("probability", [share(one.probability) for one in found]),
        text_column("", [_bar(one.probability / found[0].probability) for one in found]),
        text_column("output", [_shown_text(one, full=full) for one in found]),
        text_column("finish", [one.finish_reason for one in found]),
        TableColumn("ways", spellings, "token sequences that spell the text"),
        text_column("grade", list(map(_verdict, found))),
    ]
    return non_empty(columns)


def answer_columns(result: Outcomes, *, full: bool) -> list[TableColumn]:
    answers = (result.answers or [])[: None if full else _MOST_ANSWERS]
    names = [Text("(no answer)", "dim italic") if one.answer is None else _cut(one.answer, full) for one in answers]
    return non_empty([*_chance_columns("probability", answers), text_column("answer", names)])


def step_columns(result: Outcomes, *, full: bool) -> list[TableColumn]:
    """Unless `full`, an exact step is left out if its chance reads the same as that of the step before it."""
    every = result.steps or []
    around = () if result.turning_point is None else (result.turning_point - 1, result.turning_point)
    steps = [
        one
        for before, one in zip([None, *every], every, strict=False)
        if full
        or one.samples
        or not before
        or one.step in around
        or share(one.probability) != share(before.probability)
    ]
    contexts = []
    for one in steps:
        start = max(one.step - _CONTEXT_TOKENS, 0)
        *earlier, last = [inline(parts.display_text(token)) for token in result.record.tokens[start : one.step]] or [""]
        text = Text.assemble(("…" * bool(start) + "".join(earlier), "dim"), (last, "bold"))
        contexts.append(text or Text("(the prompt)", "dim italic"))
    return non_empty(
        [
            TableColumn("step", [f"{'▸ ' * (one.step == result.turning_point)}{one.step}" for one in steps]),
            *_chance_columns("chance", steps, "of ending right, given the output up to here"),
            TableColumn("samples", [str(one.samples or "") for one in steps], dim=True),
            text_column("output so far", contexts),
        ]
    )


def alternative_columns(result: Outcomes) -> list[TableColumn]:
    found = result.alternatives or []
    return non_empty(
        [
            text_column("instead", [token_label(one.text) for one in found]),
            TableColumn("probability", [share(one.token_probability) for one in found]),
            *_chance_columns("chance", found),
        ]
    )


def coverage_sentence(result: Outcomes) -> str:
    listed = math.fsum(one.probability for one in result.outcomes)
    if not result.outcomes:
        return "No output was finished."
    if not result.unexplored_best:
        return f"The search found every output. Those shown hold {share(listed)} of the probability."
    found = "" if share(listed) == share(result.covered) else f", and all that were found {share(result.covered)}"
    missed = f"No token sequence that was missed has more than {share(max(result.unexplored_best, 1e-4))}."
    return f"The outputs shown hold {share(listed)} of the probability{found}. {missed}"


def correct_sentence(result: Outcomes) -> str:
    if (chance := result.correct) is None:
        return ""
    if chance.at_least == chance.at_most:
        return f"The chance of a right answer is exactly {share(chance.probability)}."
    bounds = f"It is certainly between {share(chance.at_least)} and {share(chance.at_most)}."
    if not chance.samples:
        return f"The chance of a right answer could not be estimated. {bounds}"
    return f"The chance of a right answer is {share(chance.probability)} (95% interval {_interval(chance)}). {bounds}"


def turning_sentence(result: Outcomes) -> str:
    chances = {one.step: one for one in result.steps or ()}
    last = chances.get(len(result.record.tokens))
    ending = {0.0: "The output is wrong. ", 1.0: "The output is right. "}.get(last.probability if last else -1, "")
    if (step := result.turning_point) is None:
        is_exact = len(chances) > len(result.record.tokens) and not any(one.samples for one in chances.values())
        return ending + ("Its chance never falls." if is_exact else "No clear fall in its chance was found.")
    sentence = f"{ending}The turning point is step {step}, {result.record.token_at(step).label!r}"
    if step - 1 in chances and step in chances:
        before, after = (share(chances[one].probability) for one in (step - 1, step))
        sentence += f", where the chance goes from {before} to {after}"
    if (confidence := result.turning_point_confidence or 0) < 0.9:
        return f"{sentence}. That step is only {confidence:.0%} sure; raise --budget to narrow it down."
    return f"{sentence}."


def chance_bands(result: Outcomes) -> Iterator[tuple[int | None, StepChance | None]]:
    """For each token, the band and the chance of the latest step that was examined, if there is one."""
    steps = result.steps or []
    numbers = [one.step for one in steps]
    for step in range(1, len(result.record.tokens) + 1):
        latest = steps[place - 1] if (place := bisect_right(numbers, step)) else None
        yield (sum(latest.probability < floor for floor in _CHANCES) if latest else None), latest


def tree_outputs(result: Outcomes) -> list[Output]:
    """The outcomes for the tree view, which shows each token's `logprob` and ends a path with its profile's name."""
    outputs = []
    for rank, one in enumerate(result.outcomes, 1):
        tokens = [replace(token, logprob=token.final_logprob) for token in one.output.tokens]
        name = f"#{rank} {share(one.probability)} {_verdict(one)}".strip()
        outputs.append(replace(one.output, tokens=tokens, profile=name, index=0))
    return outputs


def work_facts(result: Outcomes) -> list[str | None]:
    record = result.record
    is_sampled = any(one.samples for one in (result.correct, *(result.answers or ()), *(result.steps or ())) if one)
    return [
        f"{result.tokens_run:,} of {result.budget:,} tokens run",
        result.grade and f"graded by {result.grade}",
        f"seed {record.seed}" if is_sampled else None,
        settings_line(replace(record, settings=record.settings | {"seed": None}), full=False),
    ]


class OutcomesView:
    def __init__(self, console: Console, *, many: bool = False, full: bool = False, tree: bool = False) -> None:
        self.console = console
        self._tables = TablePrinter(console)
        self._many = many
        self._full = full
        self._tree = tree
        self._has_started = False

    def add(self, result: Outcomes) -> None:
        if result.error:  # The message is on standard error.
            return
        console = self.console
        console.print("" if self._has_started else runtime_line(result.record, full=self._full))
        self._has_started = True
        console.print(prompt_text(result.record, full=self._full, with_id=self._many))
        if result.steps is None or self._tree:
            self._show_outcomes(result)
        if result.steps is not None:
            self._show_steps(result)
        elif sentence := correct_sentence(result):
            console.print(Text(sentence, "bold"))
        console.print(parts.facts(*work_facts(result)))

    def close(self) -> None:
        pass

    def _show_outcomes(self, result: Outcomes) -> None:
        console = self.console
        if self._tree and result.outcomes:
            console.print()
            console.print(Group(*tree(tree_outputs(result), console, full=self._full)))
            console.print(parts.facts("% is the probability of the first token after a fork, after all stages"))
        else:
            self._show_table(outcome_columns(result, full=self._full))
        console.print(Text(f"\n{coverage_sentence(result)}"))
        if answers := answer_columns(result, full=self._full):
            self._show_table(answers)
            if hidden := len(result.answers or ()) - len(answers[0].cells):
                console.print(parts.facts(f"{parts.counted(hidden, 'more answer')}; --full shows them"))
            console.print()

    def _show_steps(self, result: Outcomes) -> None:
        console = self.console
        text = Text(overflow="fold")
        for step, (token, (band, _)) in enumerate(zip(result.record.tokens, chance_bands(result), strict=True), 1):
            style = "default" if band is None else parts.BAND_STYLES[band]
            is_marked = step == result.turning_point
            text.append(parts.marked_token(token, style) if is_marked else Text(visible(token.text), style))
        console.print(Padding(text, (1, 2), expand=False))
        if parts.has_colour(console):
            names = Text(" ").join(map(Text, CHANCE_BANDS, parts.BAND_STYLES))
            console.print(Text.assemble(("chance of ending right, at the latest step examined ", "dim"), names))
        console.print(Text(inline(turning_sentence(result)), "bold"))
        self._show_table(step_columns(result, full=self._full))
        if alternatives := alternative_columns(result):
            self._show_table(alternatives)
        elif result.turning_point is not None:
            console.print(Text("\nNo other token at that step was seen to do better."))
        console.print()

    def _show_table(self, columns: Sequence[TableColumn]) -> None:
        if columns:
            self.console.print()
            self._tables.print(columns, fold_numbers=False)
