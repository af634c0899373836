"""Outputs as a prefix tree, with the hypotheses that a search dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from decodecli.records.output import DeadEnd, Output, Token
from decodecli.render import parts
from decodecli.render.safe import inline

# A run of more tokens than this between two forks keeps only its start and its end.
_FOLD_ABOVE = 40
_KEPT_AT_START = 30
_KEPT_AT_END = 6
_NARROWEST = 24  # However deep the tree is, its text gets this many columns.


@dataclass(eq=False)
class _Fork:
    token: Token | None = None
    children: dict[int, "_Fork"] = field(default_factory=dict)
    ends: list[Text] = field(default_factory=list)
    leads_to_output: bool = False
    longest: int = 0  # The length of the longest path through it.

    def add(self, tokens: Sequence[Token], end: Text, *, is_output: bool) -> None:
        node = self
        for token in tokens:
            node = node.children.setdefault(token.id, _Fork(token))
            node.leads_to_output |= is_output
            node.longest = max(node.longest, len(tokens))
        node.ends.append(end)


def tree(outputs: Sequence[Output], console: Console, *, full: bool) -> Iterator[Text]:
    # Each node waits with the guides that go before its first line, and those that go before all that is under it.
    pending = [(_grown(outputs), "", "")]
    while pending:
        node, first_guide, guides = pending.pop()
        tokens, last = _run(node)
        text = _run_text(tokens, last, full)
        further_guide = guides + ("│ " if last.children else "  ")
        if text:
            room = max(console.width - len(further_guide), _NARROWEST)
            for at, line in enumerate(text.wrap(console, room)):
                line.rstrip()
                guide = further_guide if at else first_guide
                yield Text.assemble((guide[_NARROWEST - console.width :], "dim"), line, no_wrap=True)
        pending += reversed(list(_children(last, guides)))


def _grown(outputs: Sequence[Output]) -> _Fork:
    root = _Fork()
    several_profiles = len(parts.by_profile(outputs)) > 1
    for output, name in zip(outputs, parts.output_names(outputs), strict=True):
        root.add(output.tokens, _ending(output, name), is_output=True)
        whose = f"{inline(output.profile)} " if several_profiles else ""
        for dead in output.dead_ends:
            root.add(dead.tokens, Text(f"✗ {whose}{_cause(dead)}", "dim italic"), is_output=False)
    return root


def _ending(output: Output, name: str) -> Text:
    details: str = output.finish_reason
    if output.score is not None:
        details += f", score {parts.number(output.score, 3)}"
    return Text.assemble((f"● {inline(name)}", "bold"), (f" ({details})", "dim"))


def _cause(dead: DeadEnd) -> str:
    if dead.score is None:
        return f"pruned at step {len(dead.tokens) + 1}"
    return f"ended at step {len(dead.tokens)}, outscored ({parts.number(dead.score, 3)})"


def _children(node: _Fork, guides: str) -> Iterator[tuple[_Fork, str, str]]:
    children = sorted(node.children.values(), key=lambda child: -child.token.logprob if child.token else 0)
    trunk = _trunk(children)
    sides = [child for child in children if child is not trunk]
    for child in sides:
        if child is sides[-1] and trunk is None:
            yield child, guides + "└─ ", guides + "   "
        else:
            yield child, guides + "├─ ", guides + "│  "
    if trunk:
        yield trunk, guides, guides


def _trunk(children: Sequence[_Fork]) -> _Fork | None:
    """A search forks at almost every step. Its one surviving line goes straight down, or it would leave the page."""
    living = [child for child in children if child.leads_to_output]
    if len(living) > 1:
        return None
    return max(living or children, key=lambda child: child.longest, default=None)


def _run(node: _Fork) -> tuple[list[Token], _Fork]:
    """The tokens from `node` to the next fork or end, and the node there."""
    tokens = []
    while node.token:
        tokens.append(node.token)
        if len(node.children) != 1 or node.ends:
            break
        [node] = node.children.values()
    return tokens, node


def _run_text(tokens: Sequence[Token], last: _Fork, full: bool) -> Text:
    text = Text(overflow="fold")
    if tokens:
        text.append(parts.percent(tokens[0].logprob) + " ", "bold" if last.leads_to_output else "dim")
    folded = range(0)
    if len(tokens) > _FOLD_ABOVE and not full:
        folded = range(_KEPT_AT_START, len(tokens) - _KEPT_AT_END)
    for at, token in enumerate(tokens):
        shown = inline(parts.in_running_text(token))
        if at == 0 and shown.startswith(" "):  # A space would be lost after the percentage.
            shown = "·" + shown[1:]
        if at not in folded:
            text.append(shown, parts.probability_style(token.logprob) if last.leads_to_output else "dim")
        elif at == folded.start:
            text.append(f" [… {len(folded)} tokens …]", "dim italic")
    return Text("  ", overflow="fold").join(filter(None, [text, *last.ends]))
