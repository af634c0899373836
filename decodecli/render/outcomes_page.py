"""The HTML page of `decode outcomes`, which has the terminal's tables and tree, and the tooltips of other pages."""

from typing import Any

from decodecli.records.outcomes import Outcomes
from decodecli.records.output import Output
from decodecli.render import outcomes_view as view
from decodecli.render import parts
from decodecli.render.page import macros, token_data
from decodecli.render.sinks import Write
from decodecli.render.tree_view import runs
from decodecli.render.view import runtime_line


class OutcomesPage:
    """Writes a page one prompt at a time."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._page = macros("outcomes.html")
        self._has_started = False

    def add(self, result: Outcomes) -> None:
        record = result.record
        if not self._has_started:
            self._write(self._page.start(runtime_line(record).plain))
            self._has_started = True
        is_followed = result.steps is not None
        section = self._page.prompt(
            record=record,
            prompt=parts.prompt_of(record),
            verdict=view.turning_sentence(result) if is_followed else view.correct_sentence(result),
            followed=_followed_tokens(result) if is_followed else [],
            turning_point=result.turning_point,
            bands=view.CHANCE_BANDS,
            tables=[
                view.step_columns(result, full=False),
                view.alternative_columns(result),
                view.answer_columns(result, full=False),
                [] if is_followed else view.outcome_columns(result, full=True),
            ],
            coverage="" if is_followed else view.coverage_sentence(result),
            tree=[] if is_followed else _tree_lines(view.tree_outputs(result)),
            facts=parts.facts(*view.work_facts(result)).plain,
        )
        self._write(section)

    def close(self) -> None:
        if self._has_started:
            self._write(self._page.end())


def _followed_tokens(result: Outcomes) -> list[dict[str, Any]]:
    tokens = []
    for step, (token, (band, chance)) in enumerate(
        zip(result.record.tokens, view.chance_bands(result), strict=True), 1
    ):
        data = token_data(step, token)
        data["bands"][0] = "" if band is None else band  # The page colours by the first band.
        if chance:
            data["tip"]["title"] += (
                f" · {view.share(chance.probability)} chance of ending right after step {chance.step}"
            )
        tokens.append(data)
    return tokens


def _tree_lines(outputs: list[Output]) -> list[dict[str, Any]]:
    return [
        {
            "guide": run.guide,
            "probability": parts.percent(run.tokens[0].logprob) if run.tokens else "",
            "tokens": [token_data(step, token) for step, token in enumerate(run.tokens, run.step)],
            "ends": [outputs[end.place] for end in run.ends],
        }
        for run in runs(outputs)
    ]
