"""Grouping a report's cells into the series of its figures: one for each method, with the same look in all of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from decodecli.render.report_tables import several_models
from decodecli.study.names import distinguishing_parts, shown_names, split_name, without_key
from decodecli.study.report import Report, Row

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and dashes differ too, for print in grey.
# The three lengths have no common factor, so that the first 210 series all look different.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_MARKERS = "os^DvPX"
_DASHES = ["-", "--", "-.", ":", (0, (8, 2))]
_UNLIMITED_AT_ZERO = ("top_k", "top_n_sigma", "no_repeat_ngram_size")  # For these keys, 0 comes after every value.


def look(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "linestyle": _DASHES[number % len(_DASHES)],
    }


class Series(NamedTuple):
    """Cells that differ only in one numeric key, in the order of that key. A lone cell has no key."""

    name: str
    key: str | None
    rows: Sequence[Row]
    values: Sequence[float] = ()  # Each cell's value of the key.
    number: int = 0  # The number picks the colour, the marker and the dashes.

    @property
    def style(self) -> dict[str, Any]:
        return look(self.number) | ({} if self.key else {"linestyle": "none"})

    @property
    def label(self) -> str:
        """The name for a legend, which says what the numbers along the curve are unless the profile's name does."""
        return self.name if self.key in (None, split_name(self.name)[0]) else f"{self.name} (by {self.key})"


class Methods:
    """A report's methods. A method is a profile, with its model and template, less the key that its curve follows."""

    def __init__(self, report: Report) -> None:
        self._report = report
        rows = {row.name: row for row in report.profiles}
        references = report.collection.reference_cell
        # The order is that of the records, so that `--sort` changes no colour.
        self._rows = [rows[name] for name, cell in report.collection.cells.items() if cell is not references]
        self.names = _names(report, self._rows)
        # References that are only answers to grade by are no text to compare with.
        self.references = rows[references.name] if references and not report.grade else None
        self.series = [one._replace(number=number) for number, one in enumerate(self._choose())]
        self.of = {row.name: one for one in self.series for row in one.rows}

    def _choose(self) -> list[Series]:
        """Among a profile's swept keys, curves follow the one with most values, or on a tie the profile's own."""
        candidates: dict[tuple[str, str], list[Series]] = defaultdict(list)
        for key in self._report.swept:
            for curve in self._curves(self._rows, key):
                candidates[split_name(curve.name)[0], key].append(curve)

        def merit(choice: tuple[str, str]) -> tuple[int, bool]:
            return max(len(set(curve.values)) for curve in candidates[choice]), choice[0] == choice[1]

        left = {row.name: row for row in self._rows}
        places = {name: place for place, name in enumerate(left)}
        curves = []
        for profile, key in sorted(candidates, key=merit, reverse=True):
            free = [row for curve in candidates[profile, key] for row in curve.rows if row.name in left]
            for curve in self._curves(free, key):
                curves.append(curve)
                for row in curve.rows:
                    del left[row.name]
        curves.sort(key=lambda curve: min(places[row.name] for row in curve.rows))
        return curves + [Series(self.names[name], None, [row]) for name, row in left.items()]

    def by_key(self) -> Iterator[tuple[str, list[Series]]]:
        """Each numeric swept key with all the curves along it. A curve that is no method gets a look of its own."""
        number = len(self.series)
        for key in self._report.swept:
            curves = self._curves(self._rows, key)
            taken = {row.name for curve in curves for row in curve.rows}
            cells = self._report.collection.cells
            # Profiles with different names, such as `cold` and `hot`, may also differ in this key alone.
            others = [row for row in self._rows if row.name not in taken and cells[row.name].settings]
            curves += self._curves(others, key, across_profiles=True)
            for place, curve in enumerate(curves):
                method = self.of[curve.rows[0].name]
                curves[place] = curve._replace(number=method.number if method.key == key else number)
                number += method.key != key
            if curves:
                yield key, curves

    def _curves(self, rows: Sequence[Row], key: str, *, across_profiles: bool = False) -> list[Series]:
        alike: dict[tuple[str, str], list[tuple[float, Row]]] = defaultdict(list)
        for row in rows if key != "seed" else ():
            if (value := self._value(row, key)) is not None:
                name = "" if across_profiles else without_key(self.names[row.name], key)
                alike[name, repr(row.settings | {key: None, "seed": None})].append((value, row))
        curves = []
        for points in alike.values():
            if len({value for value, _ in points}) > 1:
                points.sort(key=lambda point: math.inf if point[0] == 0 and key in _UNLIMITED_AT_ZERO else point[0])
                name = " / ".join(dict.fromkeys(without_key(self.names[row.name], key) for _, row in points))
                curves.append(Series(name, key, [row for _, row in points], [value for value, _ in points]))
        return curves

    def _value(self, row: Row, key: str) -> float | None:
        """A cell's value of a key, if it is a number. Without settings in its records, it is read from the name."""
        value = row.settings.get(key)
        if isinstance(value, str) and not self._report.collection.cells[row.name].settings:
            with suppress(ValueError):
                value = float(value)
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)
        return value if is_number else None


def _names(report: Report, rows: Sequence[Row]) -> dict[str, str]:
    """Each cell's short name. Among several models, it ends with the part of the model's name that differs."""
    names = shown_names(report.collection.names)
    models = distinguishing_parts(several_models(rows))
    for row in rows:
        if row.model in models:
            names[row.name] = f"{without_key(names[row.name], 'model')},model={models[row.model]}"
    return names
