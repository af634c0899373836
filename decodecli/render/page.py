"""`--format html`: one file that needs no network, written a prompt at a time."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from decodecli.records.output import Output, Token
from decodecli.render import parts, settings
from decodecli.render.safe import inline, token_label, visible
from decodecli.render.score_view import BOUNDARY, ScoreTally, admissions
from decodecli.render.sinks import GroupSink, Write
from decodecli.render.tally import Tally
from decodecli.render.token_table import terms_line


@cache
def macros(name: str) -> Any:
    import jinja2

    loader = jinja2.PackageLoader("decodecli.render")
    jinja = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters.update(visible=visible, inline=inline)
    return jinja.get_template(name).module


class PageSink(GroupSink):
    def __init__(self, write: Write, expected: int) -> None:
        super().__init__(expected)
        self._write = write
        self._tallies: dict[str, Tally] = {}
        self._scores: dict[str, ScoreTally] = {}

    def begin(self, head: str) -> None:
        self._write(head)

    def take(self, outputs: list[Output]) -> None:
        page = macros("outputs.html")
        if self.prompts == 1:
            scales = {name: scale.band_names for name, scale in parts.SCALES.items()}
            self.begin(page.start(parts.runtime_line(outputs[0]).plain, scales))
        for name, own in parts.by_profile(outputs).items():
            self._tallies.setdefault(name, Tally()).add(own)
            if "perplexity" in own[0].extra:
                self._scores.setdefault(name, ScoreTally()).add(own[0])
        tokens = [token for output in outputs for token in output.tokens]
        most_surprise = max([1.0, *(-token.logprob for token in tokens if token.logprob > -math.inf)])
        most_kept = max([2, *(token.kept for token in tokens)])
        shared = [note for note in outputs[0].notes if all(note in output.notes for output in outputs)]
        about = settings.summarise(outputs, full=False).own if self.prompts == 1 else {}
        cards = []
        for output, name in zip(outputs, parts.output_names(outputs), strict=True):
            card = _card(output, name, parts.parting(output, outputs), most_surprise, most_kept)
            card["about"] = about.get(output.profile, [])
            card["notes"] = [note for note in output.notes if note not in shared]
            cards.append(card)
        first = outputs[0]
        seen = list(
            dict.fromkeys(str(one.extra["rendered_prompt"]) for one in outputs if "rendered_prompt" in one.extra)
        )
        self._write(page.prompt(first.id, parts.prompt_of(first), seen, shared, cards, most_surprise, most_kept))

    def summarise(self) -> None:
        rows = {name: tally.cells() for name, tally in (self._scores or self._tallies).items()}
        notes = [*admissions(self._scores), BOUNDARY] if self._scores else []
        self._write(macros("outputs.html").end(rows, notes))


def _card(output: Output, name: str, parting: int | None, most_surprise: float, most_kept: int) -> dict[str, Any]:
    facts = parts.facts(*parts.output_facts(output), parts.seed_fact([output])).plain
    return {
        "name": name,
        "facts": facts,
        "error": output.error,
        "parting": parting,
        "tokens": [_token(step, token) for step, token in enumerate(output.tokens, 1)],
        "surprise": [min(-token.logprob / most_surprise, 1) for token in output.tokens],
        "kept": [math.log(max(token.kept, 1)) / math.log(most_kept) for token in output.tokens],
    }


def _token(step: int, token: Token) -> dict[str, Any]:
    kept = "forced" if token.forced else f"{token.kept:,} kept"
    return {
        "text": token.text,
        "label": token_label(token.label),
        "bands": [scale.band_of(token) for scale in parts.SCALES.values()],
        "drafted": bool(token.terms.get("drafted")),
        "removed": token.terms.get("possible") is False,
        "tip": {
            "title": f"step {step} · rank {token.rank:,} · entropy {token.entropy:.2f} · {kept}",
            "rows": _alternatives(token),
            "terms": terms_line(token.terms),
        },
    }


def _alternatives(token: Token) -> Sequence[tuple[str, str, float, bool]]:
    found = {other.id: (other.text, other.logprob) for other in token.alternatives}
    found[token.id] = token.label, token.logprob
    return [
        (token_label(text), parts.percent(logprob), round(math.exp(logprob), 3), one == token.id)
        for one, (text, logprob) in found.items()
    ]
