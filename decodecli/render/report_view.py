"""A report, and the race that `decode tune` ran for it, in the terminal."""

from dataclasses import replace

from rich.console import Console
from rich.text import Text

from decodecli.render import parts
from decodecli.render.report_tables import ReportTable, facts, further_tables, main_table, remarks, settings_column
from decodecli.render.safe import inline
from decodecli.render.tables import TableColumn, TablePrinter, split_to_fit, text_column, width_of
from decodecli.study.metrics.catalog import noun_and_unit, title
from decodecli.study.race import Round
from decodecli.study.report import Report
from decodecli.study.tuning import Tuning
from decodecli.study.verdict import NO_WINNER

_NARROWEST_PROMPT = 20
_MAX_CELLS = 8
_RESULT_MEANING = "a cell that trails is dropped early, which does not prove it worse"


def show(console: Console, report: Report) -> None:
    console.print(Text(inline(report.verdict.sentence), "bold"))
    console.print(parts.facts(*facts(report)))

    leading = next(iter(main_table(report).groups.values()), [])
    name_room = min(console.width // 2, console.width - width_of(leading))
    main = main_table(report, name_room=name_room)
    tables = TablePrinter(console)
    required = sum(map(len, list(main.groups.values())[: main.required]))
    shown: list[TableColumn] = []
    for columns in split_to_fit(main.groups.values(), console.width - width_of(main.names)):
        console.print()
        tables.print(main.names + columns, fold_numbers=False)
        shown += columns
        if len(shown) >= required:  # An optional metric is shown only if it fits beside the required ones.
            break
    hint = [] if report.asked else ["--metrics all shows more."]
    if report.verdict.sentence.startswith(NO_WINNER):
        hint.append("--grade RULE or --sort METRIC picks a winner.")
    console.print(parts.facts(" ".join([*remarks(report, shown), *hint])))

    for further in further_tables(report, name_room=name_room):
        console.print()
        console.print(Text(further.heading or "", "bold"))
        if further.rows or further.is_about_labels:
            room = console.width - width_of(further.names)
            for number, columns in enumerate(split_to_fit(further.groups.values(), room)):
                if number:
                    console.print()
                tables.print(further.names + columns, fold_numbers=False)
        elif further.lines:
            tables.print(_with_short_prompts(further, console.width), fold_numbers=False)


def _with_short_prompts(table: ReportTable, width: int) -> list[TableColumn]:
    """Shorten the prompts in a list of misses, so that each miss takes one line."""
    *columns, last = table.columns
    if last.title == "prompt":
        room = max(width - width_of(columns), _NARROWEST_PROMPT)
        last = replace(last, cells=[parts.shorten(str(cell), room) for cell in last.cells], dim=True)
    return [*columns, last]


def round_note(tuning: Tuning, one: Round) -> str:
    leader, value = next(iter(one.values.items()))
    leads = f"{tuning.names[leader]} leads with {noun_and_unit(tuning.metric.name)[0]} {tuning.format_score(value)}"
    return f"after {one.prompts:,} prompts, {leads}; {len(one.values) - len(one.dropped)} of {len(tuning.cells)} go on"


def show_race(console: Console, tuning: Tuning, made: int, in_a_sweep: int) -> None:
    """Show each cell's last round, longest survivors first. `made` and `in_a_sweep` are numbers of outputs."""
    race = tuning.race
    last_rounds: dict[str, Round] = {}
    for one in reversed(race.rounds):
        for cell in one.values:
            last_rounds.setdefault(cell, one)

    shown = list(last_rounds.items())[:_MAX_CELLS]
    cells = list(map(tuning.study.collection.cells.__getitem__, last_rounds))
    columns = [
        text_column("profile", [tuning.names[cell] for cell, _ in shown]),
        TableColumn("prompts", [f"{one.prompts:,}" for _, one in shown], "how many it ran on"),
        TableColumn(title(tuning.metric.name), [tuning.format_score(one.values[cell]) for cell, one in shown]),
        text_column("result", [_result(cell, one, race.winner) for cell, one in shown], _RESULT_MEANING),
        *(replace(column, cells=column.cells[:_MAX_CELLS]) for column in settings_column(cells)),
    ]
    console.print()
    console.print(Text(f"The race, in {parts.counted(len(race.rounds), 'round')}", "bold"))
    TablePrinter(console).print(columns)
    hidden = len(last_rounds) - _MAX_CELLS
    more = [f"and {parts.counted(hidden, 'more cell')}"] if hidden > 0 else []
    console.print(parts.facts(*more, f"{made:,} outputs in all, {made / in_a_sweep:.0%} of a sweep's {in_a_sweep:,}"))


def _result(cell: str, last: Round, winner: str | None) -> str:
    if cell == winner:
        return "won"
    if cell in last.dropped:
        return "dropped"
    return "tied" if last.values[cell] == max(last.values.values()) else "trailed"
