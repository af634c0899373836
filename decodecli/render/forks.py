"""Outputs as a prefix tree: the runs of tokens between its forks, in the order that they are drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from decodecli.records.output import DeadEnd, Output, Token


class End(NamedTuple):
    place: int  # Of its output, among those given.
    dead: DeadEnd | None = None  # Set if it is a hypothesis that the output's search gave up.


class Run(NamedTuple):
    tokens: list[Token]
    step: int  # Of its first token.
    ends: list[End]  # What ends with its last token.
    leads_to_output: bool
    guide: str  # The lines of the tree that go before its first row.
    further_guide: str  # Those that go before any other.


@dataclass(eq=False)
class _Fork:
    token: Token | None = None
    step: int = 0
    children: dict[int, "_Fork"] = field(default_factory=dict)
    ends: list[End] = field(default_factory=list)
    leads_to_output: bool = False
    longest: int = 0  # The length of the longest path through it.

    def add(self, tokens: Sequence[Token], end: End) -> None:
        node = self
        for step, token in enumerate(tokens, 1):
            node = node.children.setdefault(token.id, _Fork(token, step))
            node.leads_to_output |= end.dead is None
            node.longest = max(node.longest, len(tokens))
        node.ends.append(end)


def runs(outputs: Sequence[Output]) -> Iterator[Run]:
    root = _Fork()
    for place, output in enumerate(outputs):
        root.add(output.tokens, End(place))
        for dead in output.dead_ends:
            root.add(dead.tokens, End(place, dead))

    # Each node waits with the guide that goes before its first row, and the one that goes before all that is under it.
    pending = [(root, "", "")]
    while pending:
        node, guide, under = pending.pop()
        tokens, last = _run(node)
        if tokens or last.ends:
            further_guide = under + ("│ " if last.children else "  ")
            yield Run(tokens, node.step, last.ends, last.leads_to_output, guide, further_guide)
        pending += reversed(list(_children(last, under)))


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
