"""The table that closes a comparison, with a row for each profile."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.render.thought import UNFINISHED, thinking_of, thought_of
from decodecli.study.metrics.catalog import describe
from decodecli.study.words import count_repeats


@dataclass
class Totals:
    """A count becomes None if a server leaves it unreported for any output."""

    finishes: Counter[str] = field(default_factory=Counter)
    tokens: int | None = 0
    thinking_tokens: int | None = 0
    unfinished: int = 0  # The number of outputs that ended inside a thought.
    logprob: float = 0.0
    scored_tokens: int = 0  # The number of tokens that `logprob` covers.
    repeated: int = 0
    trigrams: int = 0
    rows: float | None = 0.0
    seconds: float = 0.0
    methods: parts.MethodTotals = field(default_factory=parts.MethodTotals)

    def add(self, outputs: list[Output]) -> None:
        """Add one prompt's outputs, which ran at the same time."""
        self.seconds += max(output.timing.seconds for output in outputs)
        self.methods.add(outputs)
        for output in outputs:
            repeated, trigrams = count_repeats(thinking_of(output).get("after_thinking", output.text), 3)
            self.finishes[output.finish_reason] += 1
            self.tokens = parts.add_known(self.tokens, parts.length_of(output))
            thought = thought_of(output)
            self.thinking_tokens = parts.add_known(self.thinking_tokens, thought.tokens)
            self.unfinished += not thought.finished
            if output.logprob is not None:
                self.logprob += output.logprob
                self.scored_tokens += len(output.tokens)
            self.repeated += repeated
            self.trigrams += trigrams
            self.rows = parts.add_known(self.rows, output.timing.rows)

    def mean_cell(self, total: int | None) -> str:
        if total is None:
            return ""
        outputs = self.finishes.total()
        return parts.number(total / outputs, 1) if outputs > 1 else str(total)

    def unfinished_cell(self) -> str:
        return f"{self.unfinished} of {self.finishes.total()}" if self.unfinished else ""

    def finish_cell(self) -> str:
        counts = [f"{reason} {count}" for reason, count in self.finishes.most_common()]
        return ", ".join(counts if self.finishes.total() > 1 else self.finishes)


class Summary:
    def __init__(self) -> None:
        self.totals: dict[str, Totals] = defaultdict(Totals)

    def add(self, outputs: list[Output]) -> None:
        for name, own in parts.by_profile(outputs).items():
            self.totals[name].add(own)

    def columns(self) -> list[TableColumn]:
        totals = list(self.totals.values())
        logprobs = [parts.number(one.logprob / one.scored_tokens) if one.scored_tokens else "" for one in totals]
        repeats = [f"{one.repeated / one.trigrams:.0%}" if one.trigrams else "" for one in totals]
        thinkers = totals if any(one.thinking_tokens for one in totals) else []
        columns = [
            text_column("profile", list(parts.shown_names(self.totals).values())),
            TableColumn("tokens", [one.mean_cell(one.tokens) for one in totals]),
            TableColumn("thinking", [one.mean_cell(one.thinking_tokens) for one in thinkers], "tokens in the thought"),
            TableColumn("unfinished", [one.unfinished_cell() for one in totals], f"outputs that {UNFINISHED}"),
            text_column("finish", [one.finish_cell() for one in totals], "why it ended"),
            TableColumn("mean logprob", logprobs, describe("mean_logprob")[1]),
            TableColumn("rep-3", repeats, describe("rep_3")[1]),
        ]
        return non_empty(columns) + parts.method_columns([one.methods for one in totals])
