"""The explorer's HTML page. Each prompt's outputs are preceded by their tree, and by the tokens that were forced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from decodecli.records.output import Output, Token
from decodecli.render import parts
from decodecli.render.page import PageSink, macros, token_data
from decodecli.render.rows import continued_prompt
from decodecli.render.safe import inline, token_label
from decodecli.render.sinks import Write
from decodecli.render.tables import TableColumn, text_column
from decodecli.render.tree_view import runs


def with_removals(output: Output, removals: Mapping[int, str | None]) -> Output:
    """Give these steps the terms that `decode score` records. `removals` has the stage that removes each token."""
    tokens = list(output.tokens)
    for step, stage in removals.items():
        token = tokens[step - 1]
        tokens[step - 1] = replace(token, terms=token.terms | {"removed_by": stage, "possible": stage is None})
    return replace(output, tokens=tokens)


class BranchesPage(PageSink):
    def __init__(self, write: Write, *, is_encoder_decoder: bool) -> None:
        super().__init__(write, expected=0)
        self._is_encoder_decoder = is_encoder_decoder
        self._waiting = ""  # The next prompt's tree, which has to come after the page's header.
        self._write_outputs = self._write_after_tree

    def write_group(self, outputs: list[Output]) -> None:
        outputs = list(map(_without_kept_if_greedy, outputs))
        names = parts.output_names(outputs)
        self._waiting = macros("branches.html").tree(
            id=outputs[0].id,
            prompt=parts.prompt_of(outputs[0]),
            is_continued=not self._is_encoder_decoder and all(map(continued_prompt, outputs)),
            lines=_tree_lines(outputs, names),
            forced=_forced_columns(outputs, names),
        )
        super().write_group(outputs)

    def _write_after_tree(self, text: str) -> None:
        self._write_page(f"{self._waiting}{text}")
        self._waiting = ""


def _without_kept_if_greedy(output: Output) -> Output:
    """Greedy decoding takes one token, however many the stages leave."""
    if output.settings.get("strategy") != "greedy":
        return output
    return replace(output, tokens=[replace(token, kept=None) for token in output.tokens])


def _tree_lines(outputs: Sequence[Output], names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "guide": run.guide,
            "fork": f"@{run.step} {parts.percent(run.tokens[0].logprob)}" if run.tokens else "",
            "tokens": [token_data(at, one) for at, one in enumerate(run.tokens, run.step)],
            "ends": [(names[end.place], outputs[end.place].finish_reason) for end in run.ends],
        }
        for run in runs(outputs)
    ]


def _forced_columns(outputs: Sequence[Output], names: Sequence[str]) -> list[TableColumn]:
    forced = [
        (name, step, token)
        for name, output in zip(names, outputs, strict=True)
        for step, token in enumerate(output.tokens, 1)
        if token.forced
    ]
    if not forced:
        return []
    tokens = [token for *_, token in forced]
    return [
        text_column("branch", [inline(name) for name, *_ in forced]),
        TableColumn("step", [str(step) for _, step, _ in forced]),
        text_column("forced token", [token_label(token.label) for token in tokens]),
        TableColumn("prob", [parts.percent(token.logprob) for token in tokens], "before the stages"),
        TableColumn("rank", [f"{token.rank:,}" for token in tokens], "1 is likeliest"),
        text_column("removed by", list(map(_removed_by, tokens)), "what keeps the branch's settings from choosing it"),
    ]


def _removed_by(token: Token) -> str:
    return inline(token.terms.get("removed_by", "unknown") or "nothing")
