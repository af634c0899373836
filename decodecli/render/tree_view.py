"""Outputs drawn as a prefix tree, with the hypotheses that a search dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from decodecli.records.identity import is_remote
from decodecli.records.output import DeadEnd, Output, Token
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.thought import UNFINISHED, thought_of

# A run of more tokens than this between two forks keeps only its start and its end.
_FOLD_ABOVE = 40
_KEPT_AT_START = 30
_KEPT_AT_END = 6
_KEPT_OF_THOUGHT = 6  # A run's thought keeps only this many tokens, which show how it differs from its siblings.
_NARROWEST = 24  # However deep the tree is, its text gets this many columns.


class End(NamedTuple):
    place: int  # The output's position among those given.
    dead: DeadEnd | None = None  # This is set for a hypothesis that the output's search dropped.


class Run(NamedTuple):
    """The tokens between two forks."""

    tokens: list[Token]
    step: int  # The step of the first token.
    thought_steps: int  # The number of tokens at the run's start that belong to a thought.
    ends: list[End]  # The outputs and hypotheses that end at the last token.
    leads_to_output: bool
    guide: str  # The tree's branch lines, which are printed before the run's first line.
    further_guide: str  # The branch lines before each further line.


@dataclass(eq=False)
class _Node:
    token: Token | None = None
    step: int = 0
    children: dict[int | str, "_Node"] = field(default_factory=dict)
    ends: list[End] = field(default_factory=list)
    leads_to_output: bool = False
    longest: int = 0  # The length of the longest path through this node.
    thought_steps: int = 0  # The length of the thought, in the first output through this node.

    def add(self, tokens: Sequence[Token], end: End, thought_steps: int = 0, *, by_text: bool = False) -> None:
        node = self
        for step, token in enumerate(tokens, 1):
            node = node.children.setdefault(token.text if by_text else token.id, _Node(token, step))
            if not node.leads_to_output:
                node.thought_steps = thought_steps
            node.leads_to_output |= end.dead is None
            node.longest = max(node.longest, len(tokens))
        node.ends.append(end)


def runs(outputs: Sequence[Output]) -> Iterator[Run]:
    """The runs of the outputs' prefix tree, in the order in which they are drawn."""
    root = _Node()
    by_text = any(is_remote(output.runtime) for output in outputs)  # A server may give no ids.
    for place, output in enumerate(outputs):
        root.add(output.tokens, End(place), thought_of(output).steps, by_text=by_text)
        for dead in output.dead_ends:
            root.add(dead.tokens, End(place, dead), by_text=by_text)

    # Each entry holds a node, the guide before its first line, and the guide before everything under it.
    pending = [(root, "", "")]
    while pending:
        node, guide, under = pending.pop()
        tokens, last = _run(node)
        if tokens or last.ends:
            further_guide = under + ("│ " if last.children else "  ")
            thought_steps = min(max(last.thought_steps - node.step + 1, 0), len(tokens))
            yield Run(tokens, node.step, thought_steps, last.ends, last.leads_to_output, guide, further_guide)
        pending += reversed(list(_children(last, under)))


def _children(node: _Node, guides: str) -> Iterator[tuple[_Node, str, str]]:
    children = sorted(node.children.values(), key=lambda child: -(child.token.logprob or 0) if child.token else 0)
    trunk = _trunk(children)
    sides = [child for child in children if child is not trunk]
    for child in sides:
        if child is sides[-1] and trunk is None:
            yield child, guides + "└─ ", guides + "   "
        else:
            yield child, guides + "├─ ", guides + "│  "
    if trunk:
        yield trunk, guides, guides


def _trunk(children: Sequence[_Node]) -> _Node | None:
    """The child to draw without an indent. A search forks at almost every step, and would otherwise leave the page."""
    living = [child for child in children if child.leads_to_output]
    if len(living) > 1:
        return None
    return max(living or children, key=lambda child: child.longest, default=None)


def _run(node: _Node) -> tuple[list[Token], _Node]:
    """The tokens from `node` to the next fork or end, and the node there."""
    tokens = []
    while node.token:
        tokens.append(node.token)
        if len(node.children) != 1 or node.ends:
            break
        [node] = node.children.values()
    return tokens, node


def tree(outputs: Sequence[Output], console: Console, *, full: bool, numbered: bool = False) -> Iterator[Text]:
    """The lines of the tree. With `numbered`, each fork shows its step."""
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
    """The probability of a run's first token, and then the run's text."""
    text = Text(overflow="fold")
    if not run.tokens:
        return text
    if numbered:
        text.append(f"@{run.step} ", "dim")
    if chance := parts.percent(run.tokens[0].logprob):
        text.append(f"{chance} ", "bold" if run.leads_to_output else "dim")
    folded = folded_thought = range(0)
    if len(run.tokens) - run.thought_steps > _FOLD_ABOVE and not full:
        folded = range(run.thought_steps + _KEPT_AT_START, len(run.tokens) - _KEPT_AT_END)
    if run.thought_steps > 2 * _KEPT_OF_THOUGHT and not full:
        folded_thought = range(_KEPT_OF_THOUGHT, run.thought_steps)
    for at, token in enumerate(run.tokens):
        shown = inline(parts.display_text(token))
        if at == 0 and shown.startswith(" "):  # A space would be lost after the percentage.
            shown = "·" + shown[1:]
        if at not in folded and at not in folded_thought:
            style = parts.probability_style(token.logprob) + (" dim" if at < run.thought_steps else "")
            text.append(shown, style if run.leads_to_output else "dim")
        elif at in folded[:1]:
            text.append(f" [… {len(folded)} tokens …]", "dim italic")
        elif at in folded_thought[:1]:
            text.append(f" [… {len(folded_thought)} tokens of thought] ", "dim italic")
    return text


def _ending(output: Output, name: str) -> Text:
    details: str = output.finish_reason
    if not thought_of(output).finished:
        details += f", {UNFINISHED}"
    if output.score is not None:
        details += f", score {parts.number(output.score, 3)}"
    return Text.assemble((f"● {inline(name)}", "bold"), (f" ({details})", "dim"))


def _cause(dead: DeadEnd) -> str:
    if dead.score is None:
        return f"pruned at step {len(dead.tokens) + 1}"
    return f"ended at step {len(dead.tokens)}, outscored ({parts.number(dead.score, 3)})"
