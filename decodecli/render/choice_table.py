"""The table of the choices that `classify` scored for one output."""

import json
import math

from rich.text import Text

from decodecli.records.choices import choice_scores
from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.tables import TableColumn, TablePrinter, text_column

_MAX_CHOICES = 10  # `--full` lifts this limit.
_MAX_IN_A_LINE = 4
_LONGEST_IN_A_LINE = 24


def print_choices(tables: TablePrinter, output: Output, *, full: bool) -> None:
    """List the choices, best first, exactly as they were scored."""
    scores = choice_scores(output.extra)
    scored = output.extra.get("scored_texts")
    texts = scored if isinstance(scored, list) and len(scored) == len(scores) else [one.text for one in scores]
    ranked = sorted(zip(texts, scores, strict=True), key=lambda pair: -pair[1].probability)
    shown = ranked if full else ranked[:_MAX_CHOICES]
    quoted = [inline(json.dumps(text, ensure_ascii=False)) for text, _ in shown]
    names = [Text(f"▸ {quoted[0]}", "bold"), *(Text(f"  {text}") for text in quoted[1:])]
    total = sum(math.exp(min(one.logprob, 0)) for one in scores)
    share = f"the model's own, {parts.percent(math.log(total) if total else -math.inf)} for all the choices together"
    adjusted = [key for key in ("choice_length", "choice_prior") if output.settings.get(key) not in (None, "none")]
    among = "among the choices" + (f", after {' and '.join(adjusted)}" if adjusted else "")
    columns = [
        text_column("choice, as scored", names),
        text_column("probability", [parts.bar(one.probability) for _, one in shown], among),
        TableColumn("logprob", [parts.number(float(one.logprob), 3) for _, one in shown], share),
    ]
    hidden = len(ranked) - len(shown)
    tables.print(columns, f"{hidden:,} more choices; --full shows them" if hidden else "")


def choices_line(output: Output) -> str:
    """The likeliest choices with their probabilities, for a view that has no room for a table."""
    ranked = sorted(choice_scores(output.extra), key=lambda one: -one.probability)
    cells = [f"{parts.shorten(one.text.strip(), _LONGEST_IN_A_LINE)} {one.probability:.1%}" for one in ranked]
    more = [f"{len(cells) - _MAX_IN_A_LINE:,} more"] if len(cells) > _MAX_IN_A_LINE else []
    return " · ".join(cells[:_MAX_IN_A_LINE] + more)
