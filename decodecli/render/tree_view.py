"""Outputs drawn as a prefix tree, with the hypotheses that a search dropped."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from decodecli.records.output import DeadEnd, Output
from decodecli.render import parts
from decodecli.render.forks import Run, runs
from decodecli.render.safe import inline

# A run of more tokens than this between two forks keeps only its start and its end.
_FOLD_ABOVE = 40
_KEPT_AT_START = 30
_KEPT_AT_END = 6
_NARROWEST = 24  # However deep the tree is, its text gets this many columns.


def tree(outputs: Sequence[Output], console: Console, *, full: bool, numbered: bool = False) -> Iterator[Text]:
    """`numbered` gives the step of each fork."""
    names = parts.output_names(outputs)
    several_profiles = len(parts.by_profile(outputs)) > 1
    for run in runs(outputs):
        pieces = [run_text(run, full=full, numbered=numbered)]
        for place, dead in run.ends:
            if dead is None:
                pieces.append(_ending(outputs[place], names[place]))
            else:
                whose = f"{inline(outputs[place].profile)} " if several_profiles else ""
                pieces.append(Text(f"✗ {whose}{_cause(dead)}", "dim italic"))
        text = Text("  ", overflow="fold").join(filter(None, pieces))
        room = max(console.width - len(run.further_guide), _NARROWEST)
        for at, line in enumerate(text.wrap(console, room)):
            line.rstrip()
            guide = run.further_guide if at else run.guide
            yield Text.assemble((guide[_NARROWEST - console.width :], "dim"), line, no_wrap=True)


def run_text(run: Run, *, full: bool, numbered: bool) -> Text:
    """The model's probability of its first token, and then its text."""
    text = Text(overflow="fold")
    if not run.tokens:
        return text
    if numbered:
        text.append(f"@{run.step} ", "dim")
    text.append(parts.percent(run.tokens[0].logprob) + " ", "bold" if run.leads_to_output else "dim")
    folded = range(0)
    if len(run.tokens) > _FOLD_ABOVE and not full:
        folded = range(_KEPT_AT_START, len(run.tokens) - _KEPT_AT_END)
    for at, token in enumerate(run.tokens):
        shown = inline(parts.in_running_text(token))
        if at == 0 and shown.startswith(" "):  # A space would be lost after the percentage.
            shown = "·" + shown[1:]
        if at not in folded:
            text.append(shown, parts.probability_style(token.logprob) if run.leads_to_output else "dim")
        elif at == folded.start:
            text.append(f" [… {len(folded)} tokens …]", "dim italic")
    return text


def _ending(output: Output, name: str) -> Text:
    details: str = output.finish_reason
    if output.score is not None:
        details += f", score {parts.number(output.score, 3)}"
    return Text.assemble((f"● {inline(name)}", "bold"), (f" ({details})", "dim"))


def _cause(dead: DeadEnd) -> str:
    if dead.score is None:
        return f"pruned at step {len(dead.tokens) + 1}"
    return f"ended at step {len(dead.tokens)}, outscored ({parts.number(dead.score, 3)})"
