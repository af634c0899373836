"""What `decode score` shows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from decodecli.records.identity import model_key, model_label
from decodecli.records.output import Output, Token, perplexity
from decodecli.render import parts
from decodecli.render.safe import inline, token_label
from decodecli.render.settings import describe_profiles
from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.render.token_table import print_tokens, term_column
from decodecli.render.view import View

BOUNDARY = "The prompt and the text are tokenised separately, so a space between them belongs in the text."
_MAX_KL_ROWS = 24


@dataclass
class _Totals:
    tokens: int = 0
    logprob: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    possible: int | None = None  # The number of tokens that the profile could have produced.
    removers: Counter[str] = field(default_factory=Counter)
    compared: int = 0  # The number of tokens that were compared with another model's.
    kl: float = 0.0
    same_top: int = 0

    def add(self, output: Output) -> None:
        self.tokens += len(output.tokens)
        self.logprob += output.logprob
        self.top_k = max(self.top_k, output.extra["smallest_top_k"])
        self.top_p = max(self.top_p, output.extra["smallest_top_p"])
        if "possible_share" in output.extra:
            self.possible = (self.possible or 0) + sum(token.terms["possible"] for token in output.tokens)
            self.removers.update(filter(None, (token.terms["removed_by"] for token in output.tokens)))
        if "mean_kl" in output.extra:
            self.compared += len(output.tokens)
            self.kl += sum(token.terms["kl"] for token in output.tokens)
            self.same_top += sum(token.terms["same_top"] for token in output.tokens)


class ScoreSummary:
    """Each profile's totals over all the scored texts."""

    def __init__(self) -> None:
        self.totals: dict[str, _Totals] = defaultdict(_Totals)

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if "perplexity" in output.extra and not output.error:
                self.totals[output.profile].add(output)

    def columns(self) -> list[TableColumn]:
        totals = self.totals.values()
        perplexities = [parts.number(perplexity(one.logprob, one.tokens)) for one in totals]
        kls = [parts.number(one.kl / one.compared, 3) if one.compared else "" for one in totals]
        same_top = [f"{one.same_top / one.compared:.1%}" if one.compared else "" for one in totals]
        possible = ["" if one.possible is None else f"{one.possible / one.tokens:.1%}" for one in totals]
        removers = [", ".join(f"{name} {count}" for name, count in one.removers.most_common()) for one in totals]
        columns = [
            text_column("profile", list(self.totals)),
            TableColumn("tokens", [str(one.tokens) for one in totals]),
            TableColumn("logprob", [parts.number(one.logprob) for one in totals], "summed over tokens"),
            TableColumn("perplexity", perplexities, "exp(-logprob / tokens)"),
            TableColumn("mean KL", kls, "from the first model, in nats"),
            TableColumn("same top", same_top, term_column("same_top").meaning),
            TableColumn(
                "could produce", possible, "share of the tokens that the profile allows; the whole text needs 100%"
            ),
            text_column("removed by", removers, "each stage, and how many tokens it removed"),
        ]
        return non_empty(columns)

    def limits(self) -> list[str]:
        """The tightest filters that allow the whole text: one line, unless the profiles need different ones."""
        line = "The whole text needs top_k ≥ {}, or top_p ≥ {:g}, at temperature 1 with no penalties."
        lines = {name: line.format(one.top_k, one.top_p) for name, one in self.totals.items()}
        distinct = list(set(lines.values()))
        return distinct if len(distinct) < 2 else [f"{inline(name)}: {line}" for name, line in lines.items()]


class ScoreView(View):
    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        super().__init__(console, expected, many=many, full=full)
        self._summary = ScoreSummary()

    def show(self, outputs: list[Output]) -> None:
        self._summary.add(outputs)
        by_model: dict[object, list[Output]] = {}
        for output in outputs:
            if output.tokens:
                by_model.setdefault(model_key(output.runtime), []).append(output)
        firsts = [own[0] for own in by_model.values()] or outputs[:1]
        self.console.print(Padding(parts.output_text(firsts[0], full=self.full), (not self.many, 2), expand=False))
        perplexities = ", ".join(parts.number(first.extra["perplexity"]) for first in firsts if not first.error)
        if self.many and perplexities:
            self.console.print(parts.facts(f"perplexity {perplexities}"))
        if by_model and (self.full or not self.many):
            self._show_tokens(list(by_model.values()))
        else:
            self.console.print()

    def summarise(self) -> None:
        if not self._summary.totals:
            return
        self.tables.print(self._summary.columns())
        if any(one.possible is not None for one in self._summary.totals.values()):
            self.console.print()
            self.show_description(describe_profiles(self.profiles.values(), full=self.full))
        else:
            self.show_differences()
        self.console.print()
        for line in self._summary.limits():
            self.console.print(Text(line))
        self.console.print(parts.facts(BOUNDARY))

    def _show_tokens(self, by_model: list[list[Output]]) -> None:
        """Comparable models share a KL table. A model gets its own table otherwise, or if it has removals to show."""
        first = by_model[0][0]
        later = [own[0] for own in by_model[1:] if _is_compared(own[0], first)]
        if later:
            self._show_kl(first, later)
        for own in by_model:
            is_shown = bool(later) and own[0] in (first, *later)
            if is_shown and "possible_share" not in own[0].extra:
                continue
            if len(by_model) > 1:
                self.console.print(parts.facts(model_label(own[0].runtime)))
            print_tokens(self.tables, own[0], self.console.width, full=self.full, removals=removal_columns(own))
            self.console.print()

    def _show_kl(self, first: Output, later: Sequence[Output]) -> None:
        """Show one text under several models, keeping the steps at which the later models differ most."""
        models = dict(zip(ascii_uppercase, [first, *later], strict=False))
        steps = range(len(first.tokens))
        largest_first = sorted(steps, key=lambda step: -max(output.tokens[step].terms["kl"] for output in later))
        shown = set(steps if self.full else largest_first[:_MAX_KL_ROWS])
        rows = [step for step in steps if step in shown or step == 0 or step - 1 in shown]

        def cells(output: Output, cell: Callable[[Token], Text]) -> list[Text]:
            return [cell(output.tokens[step]) if step in shown else Text() for step in rows]

        columns = [
            TableColumn("#", [str(step + 1) if step in shown else "⋮" for step in rows]),
            text_column("token", cells(first, lambda token: Text(token_label(token.label)))),
        ]
        for letter, output in models.items():
            columns.append(TableColumn(letter, cells(output, _probability_cell)))
            if output is not first:
                columns.append(TableColumn("KL", cells(output, _kl_cell), term_column("kl").meaning))
                columns.append(text_column("prefers", cells(output, _preferred_cell), "its top token, if not A's"))
        self.console.print(parts.facts(*(f"{letter}: {model_label(one.runtime)}" for letter, one in models.items())))
        hidden = len(steps) - len(shown)
        self.tables.print(columns, f"{hidden} rows with a smaller KL; --full shows them" if hidden else "")
        self.console.print()


def _is_compared(output: Output, first: Output) -> bool:
    return "mean_kl" in output.extra and "mean_kl" not in first.extra and len(output.tokens) == len(first.tokens)


def _probability_cell(token: Token) -> Text:
    return Text(parts.percent(token.logprob), parts.probability_style(token.logprob))


def _kl_cell(token: Token) -> Text:
    return Text(parts.number(token.terms["kl"], 3), "bold" if token.terms["kl"] >= 1 else "")


def _preferred_cell(token: Token) -> Text:
    preferred = token_label(token.alternatives[0].text) if token.alternatives else "another"
    return Text("" if token.terms["same_top"] else preferred, parts.REMOVED)


def removal_columns(outputs: list[Output]) -> list[TableColumn]:
    """What would have removed each token, for each profile that scored the same tokens as the first output."""
    first = outputs[0]
    columns = []
    for output in outputs:
        is_alike = output.prompt_ids == first.prompt_ids and output.token_ids == first.token_ids
        if is_alike and "possible_share" in output.extra:
            title = "removed by" if len(outputs) == 1 else output.profile.partition(",model=")[0]
            columns.append(text_column(title, [_removal_cell(token) for token in output.tokens]))
    return columns


def _removal_cell(token: Token) -> Text:
    cause = inline(str(token.terms["removed_by"] or "not the best"))
    return Text("" if token.terms["possible"] else f"✗ {cause}", parts.REMOVED)
