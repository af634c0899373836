"""Outputs as a prefix tree, with the hypotheses that a search dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from decodecli.records.output import Output, Token
from decodecli.render import parts
from decodecli.render.safe import inline

FOLD_RUN = 40  # tokens between two forks
_NARROWEST = 24


@dataclass(eq=False)
class _Fork:
    token: Token | None = None
    children: dict[int, "_Fork"] = field(default_factory=dict)
    ends: list[Text] = field(default_factory=list)
    leads_to_output: bool = False
    longest: int = 0  # of the paths through it

    def add(self, tokens: Sequence[Token], end: Text, *, is_output: bool) -> None:
        node = self
        for token in tokens:
            node = node.children.setdefault(token.id, _Fork(token))
            node.leads_to_output |= is_output
            node.longest = max(node.longest, len(tokens))
        node.ends.append(end)


def tree(outputs: Sequence[Output], console: Console, *, full: bool) -> Iterator[Text]:
    root = _Fork()
    for output, name in zip(outputs, parts.output_names(outputs), strict=True):
        score = "" if output.score is None else f", score {parts.number(output.score, 3)}"
        end = Text.assemble((f"● {inline(name)}", "bold"), (f" ({output.finish_reason}{score})", "dim"))
        root.add(output.tokens, end, is_output=True)
        whose = f"{inline(output.profile)} " * (len({one.profile for one in outputs}) > 1)
        for dead in output.dead_ends:
            cause = f"pruned at step {len(dead.tokens) + 1}"
            if dead.score is not None:
                cause = f"ended at step {len(dead.tokens)}, outscored ({parts.number(dead.score, 3)})"
            root.add(dead.tokens, Text(f"✗ {whose}{cause}", "dim italic"), is_output=False)

    pending = [(root, "", "")]  # with the guides before its first line, and before the rest
    while pending:
        node, first, rest = pending.pop()
        text, last = _run(node, full)
        for at, line in enumerate(text.wrap(console, max(console.width - len(rest) - 2, _NARROWEST)) if text else ()):
            line.rstrip()
            guide = (rest + ("│ " if last.children else "  ") if at else first)[_NARROWEST - console.width :]
            yield Text.assemble((guide, "dim"), line, no_wrap=True)
        pending += reversed(list(_children(last, rest)))


def _children(node: _Fork, guides: str) -> Iterator[tuple[_Fork, str, str]]:
    children = sorted(node.children.values(), key=lambda child: -child.token.logprob if child.token else 0)
    living = [child for child in children if child.leads_to_output]
    # A search forks at almost every step. Its surviving line goes straight down, or it would leave the page.
    trunk = None if len(living) > 1 else max(living or children, key=lambda child: child.longest, default=None)
    sides = [child for child in children if child is not trunk]
    for child in sides:
        closes = child is sides[-1] and trunk is None
        yield child, guides + ("└─ " if closes else "├─ "), guides + ("   " if closes else "│  ")
    if trunk:
        yield trunk, guides, guides


def _run(node: _Fork, full: bool) -> tuple[Text, _Fork]:
    """The tokens from `node` to the next fork or end."""
    tokens = [node.token] if node.token else []
    while node.token and len(node.children) == 1 and not node.ends:
        [node] = node.children.values()
        tokens += filter(None, [node.token])
    text = Text(overflow="fold")
    if tokens:
        text.append(parts.percent(tokens[0].logprob) + " ", "bold" if node.leads_to_output else "dim")
    folded = range(FOLD_RUN - 10, len(tokens) - 6) if len(tokens) > FOLD_RUN and not full else range(0)
    for at, token in enumerate(tokens):
        shown = inline(parts.in_running_text(token))
        shown = shown.replace(" ", "·", not at and shown.startswith(" "))
        if at not in folded:
            text.append(shown, parts.probability_style(token.logprob) if node.leads_to_output else "dim")
        elif at == folded.start:
            text.append(f" [… {len(folded)} tokens …]", "dim italic")
    return Text("  ", overflow="fold").join(filter(None, [text, *node.ends])), node
