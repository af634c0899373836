"""A race in the terminal."""

from rich.console import Console
from rich.text import Text

from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.study.metrics.catalog import title
from decodecli.study.race import Round
from decodecli.study.tuning import Tuning

_MOST_CELLS = 8


def round_note(tuning: Tuning, one: Round) -> str:
    leader, value = next(iter(one.values.items()))
    leads = f"{tuning.names[leader]} leads with {title(tuning.metric.name)} {tuning.shown(value)}"
    return f"after {one.prompts:,} prompts, {leads}; {len(one.values) - len(one.dropped)} of {len(tuning.cells)} go on"


def show(console: Console, tuning: Tuning, made: int, in_a_sweep: int) -> None:
    """Each cell as it stood in its last round, those that lasted longest first. The two numbers count outputs."""
    race = tuning.race
    last_rounds: dict[str, Round] = {}
    for one in reversed(race.rounds):
        for cell in one.values:
            last_rounds.setdefault(cell, one)

    table = parts.table("profile", ">prompts", f">{title(tuning.metric.name)}", "")
    for cell, one in list(last_rounds.items())[:_MOST_CELLS]:
        fate = _fate(cell, one, race.winner)
        parts.add_row(table, inline(tuning.names[cell]), f"{one.prompts:,}", tuning.shown(one.values[cell]), fate)
    console.print()
    console.print(Text(f"The race, in {parts.counted(len(race.rounds), 'round')}", "bold"))
    console.print(table)
    hidden = len(last_rounds) - _MOST_CELLS
    more = [f"and {parts.counted(hidden, 'more cell')}"] if hidden > 0 else []
    console.print(parts.facts(*more, f"{made:,} outputs in all, {made / in_a_sweep:.0%} of a sweep's {in_a_sweep:,}"))


def _fate(cell: str, last: Round, winner: str | None) -> str:
    if cell == winner:
        return "won"
    if cell in last.dropped:
        return "beaten"
    return "tied" if last.values[cell] == max(last.values.values()) else "within noise"
