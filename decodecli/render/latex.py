"""Typesetting tables in LaTeX, so that they fit the page, need only booktabs, and compile with pdflatex."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise

from decodecli.render.canvas import wrap
from decodecli.render.report_tables import STAR, WITHIN_NOISE, ReportTable
from decodecli.render.tables import TableColumn

# Without graphicx a table cannot be scaled, so widths are estimated. They are in ems of the \small font.
_TEXT_WIDTH = 35.5  # The article class has this much room at any font size, and most papers have more.
_GAP = 0.8
_NARROWEST_TEXT = 5.5
_WIDTHS = {
    **dict.fromkeys("il.,:;'![]|", 0.28),
    **dict.fromkeys(" fjI-", 0.35),
    **dict.fromkeys("rst()", 0.39),
    **dict.fromkeys("cez", 0.45),
    **dict.fromkeys(f"0123456789ago/_{STAR}", 0.5),
    **dict.fromkeys("bdhknpquvxyS", 0.56),
    **dict.fromkeys("mMW%…—", 1.0),
}
_OTHER_WIDTH = 0.78
_LINES_IN_A_FLOAT = 35  # A float cannot break across pages. At 12 points, this many lines leave room for a caption.
_FLOATS_AT_ONCE = 16  # LaTeX fails if it has to hold back too many floats.
_LONGEST_TITLE = 16
_CONTINUED = r"\addtocounter{table}{-1}\caption[]{Continued.}"

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # After \\, LaTeX would read these as options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "·": r"$\cdot$",
    "…": r"\,\dots{}",
    "−": "$-$",  # noqa: RUF001
    STAR: r"$\star$",
    WITHIN_NOISE: r"$\approx$",
}
# pdflatex's default font has these characters, and the Latin letters that have one of these accents.
_IN_THE_FONT = "ßæÆœŒøØłŁ¡¿§°±×£–—‘’“”"  # noqa: RUF001
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def floats(tables: Iterable[tuple[ReportTable, str, str]]) -> str:
    """Typeset tables, given each with its caption and the words for its label."""
    labels: set[str] = set()
    found: list[str] = []
    for table, caption, name in tables:
        stem = "tab:" + ("-".join(re.findall("[a-z0-9]+", name.lower())[:6]) or "results")
        label = next(one for n in count(1) if (one := stem + f"-{n}" * (n > 1)) not in labels)
        labels.add(label)
        found += _floats(table, _breakable(caption, _TEXT_WIDTH * 2 / 3), label)
    for at in range(_FLOATS_AT_ONCE, len(found), _FLOATS_AT_ONCE):
        found[at] = "\\clearpage\n" + found[at]
    return "\n".join(found)


def fits(columns: Sequence[TableColumn]) -> bool:
    return _width(columns) <= _TEXT_WIDTH + _GAP


def _floats(table: ReportTable, caption: str, label: str) -> Iterator[str]:
    """A table that is too wide becomes several, one below another. One that is too long continues in further floats."""
    blocks: list[list[str]] = [[]]
    room = _LINES_IN_A_FLOAT
    for columns, widths in _fitted(table):
        rows = list(_rows(columns, widths))
        while rows:
            room -= 4  # The header and the rules take about this many lines.
            if blocks[-1] and sum(height for _, height in rows) > room:
                blocks.append([])
                room = _LINES_IN_A_FLOAT - 4
            lines: list[str] = []
            while rows and (not lines or rows[0][1] <= room):
                line, height = rows.pop(0)
                lines.append(line)
                room -= height
            blocks[-1].append(_tabular(columns, widths, lines))
    for place, tabulars in enumerate(blocks):
        heading = rf"\caption{{{caption}}}" + "\n" + rf"\label{{{label}}}"
        lines = [r"\begin{table}[htbp]", r"\centering", _CONTINUED if place else heading]
        lines += [r"\smallskip\small\setlength{\tabcolsep}{0.4em}", "\n\\par\\medskip\n".join(tabulars), r"\end{table}"]
        yield "\n".join(lines) + "\n"


def _fitted(table: ReportTable) -> Iterator[tuple[list[TableColumn], list[float | None]]]:
    """The columns of each tabular, and the width to which each column is wrapped, if it is."""
    names = _width(table.names)
    if not fits(table.columns):
        names = max(min(names, _TEXT_WIDTH / 2), _least_width(table.names))
    room = _TEXT_WIDTH + _GAP - names
    parts: list[list[TableColumn]] = [[]]
    for group in table.groups.values():
        # A group stays together if it can. Otherwise each column takes along only the interval that follows it.
        starts = [0] if _least_width(group) <= room else [at for at, one in enumerate(group) if not (at and one.dim)]
        for start, end in pairwise([*starts, len(group)]):
            if parts[-1] and _least_width(parts[-1] + group[start:end]) > room:
                parts.append([])
            parts[-1] += group[start:end]
    for part in parts:
        columns = [*table.names, *part]
        widths = [_width([column]) - _GAP for column in columns]
        texts = sorted((at for at, column in enumerate(columns) if not column.numeric), key=widths.__getitem__)
        room = _TEXT_WIDTH + _GAP - _width(columns) + sum(widths[at] for at in texts)
        wrapped: list[float | None] = [None] * len(columns)
        for place, at in enumerate(texts):  # Narrow columns of text keep their width, and the wide ones share the rest.
            share = max(room / (len(texts) - place), _NARROWEST_TEXT)
            wrapped[at] = math.floor(10 * share) / 10 if widths[at] > share else None
            room -= min(widths[at], share)
        yield columns, wrapped


def _tabular(columns: Sequence[TableColumn], widths: Sequence[float | None], lines: Sequence[str]) -> str:
    alignment, titles = "", []
    for column, width in zip(columns, widths, strict=True):
        side = "r" if column.numeric else "l"
        alignment += f"p{{{width}em}}" if width else side
        own = [_escape(line) for line in _title_lines(column)]
        stacked = rf"\shortstack[{side}]{{" + r"\\".join(own) + "}" if len(own) > 1 else "".join(own)
        titles.append(_wrapped(column.title, width) if width else stacked)
    header = [rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule", _line(titles, widths), r"\midrule"]
    return "\n".join([*header, *lines, r"\bottomrule", r"\end{tabular}"])


def _rows(columns: Sequence[TableColumn], widths: Sequence[float | None]) -> Iterator[tuple[str, int]]:
    """Each row, with an estimate of the lines that it takes."""
    for texts in zip(*map(_texts, columns), strict=True):
        cells, height = [], 1
        for text, column, width in zip(texts, columns, widths, strict=True):
            cells.append(_wrapped(text, width) if width else _number(text) if column.numeric else _escape(text))
            height = max(height, _height(text, width) if width else 1)
        yield _line(cells, widths), height


def _line(cells: Sequence[str], widths: Sequence[float | None]) -> str:
    return " & ".join(cells) + (r" \tabularnewline" if widths[-1] else r" \\")  # \raggedright redefines \\.


def is_interval(column: TableColumn) -> bool:
    return column.numeric and column.title == "95%"


def _texts(column: TableColumn) -> list[str]:
    """A column's cells as a paper writes them, with intervals in brackets and true minus signs."""
    texts = list(map(str, column.cells))
    if is_interval(column):
        texts = [f"[{text.replace('…', ', ')}]" if text else "" for text in texts]
    sign = r"-(?=\d|inf)" if column.numeric else r"^-(?=[\d.]+$)"
    return [re.sub(sign, "\N{MINUS SIGN}", text) for text in texts]


def _title_lines(column: TableColumn) -> list[str]:
    return ["95% CI"] if is_interval(column) else wrap(column.title, _LONGEST_TITLE)


def _number(text: str) -> str:
    def power(found: re.Match[str]) -> str:
        return rf"$\times10^{{{'-' * (found[1] != '+')}{int(found[2])}}}$"

    escaped = _escape(text).replace("{[}", "[")  # A number is never first in its row.
    return re.sub(r"(?<=\d)e(\+|\$-\$)(\d+)", power, escaped).replace("inf", r"$\infty$")


def _wrapped(text: str, width: float) -> str:
    return rf"\raggedright {_breakable(text, width)}"


def _breakable(text: str, width: float) -> str:
    return " ".join(r"\allowbreak{}".join(map(_escape, pieces)) for pieces in _words(text, width))


def _words(text: str, width: float) -> Iterator[list[str]]:
    """Each word's pieces. Only a word that is wider than `width` breaks: after punctuation, or else anywhere."""
    for word in unicodedata.normalize("NFC", text).split(" "):
        parts = re.split("(?<=[,=/_])(?=.)", word) if _ems(word) > width else [word]
        yield [piece for part in parts for piece in (part if _ems(part) > width else [part])]


def _height(text: str, width: float) -> int:
    """The number of lines that a text takes in a column of this width."""
    lines, used = 1, 0.0
    for pieces in _words(text, width):
        for size in map(_ems, pieces):
            lines, used = (lines + 1, size) if used + size > width else (lines, used + size)
        used += _WIDTHS[" "]
    return lines


def _width(columns: Sequence[TableColumn]) -> float:
    """The natural width of some columns, including a gap for each."""
    return sum(_GAP + max(map(_ems, [*_title_lines(column), *_texts(column)]), default=0) for column in columns)


def _least_width(columns: Sequence[TableColumn]) -> float:
    """The width of some columns if their text is wrapped as narrowly as stays readable."""
    return sum(min(_width([one]), math.inf if one.numeric else _NARROWEST_TEXT + _GAP) for one in columns)


def _ems(text: str) -> float:
    powers = 2.0 * len(re.findall(r"\de[+\N{MINUS SIGN}]\d", text))
    return powers + sum(_WIDTHS.get(character, _OTHER_WIDTH) for character in "".join(map(_printable, text)))


def _printable(character: str) -> str:
    """pdflatex stops at a character that its font lacks, so such a character is written as its code point."""
    is_accented = character < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character))
    is_known = character.isascii() or character in _ESCAPES or character in _IN_THE_FONT or is_accented
    return character if is_known else f"[U+{ord(character):04X}]"


def _escape(text: str) -> str:
    printable = "".join(map(_printable, unicodedata.normalize("NFC", text)))
    # TeX would join -- into a dash, and '' into a quotation mark.
    return re.sub(r"([-'])(?=\1)", r"\1{}", "".join(_ESCAPES.get(character, character) for character in printable))
