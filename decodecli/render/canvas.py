"""What all figures share: their size and style, legends and captions, and saving them to a file or a page."""

import html
import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from zlib import crc32

from decodecli.errors import log, needs_extra
from decodecli.render.safe import inline

WIDE = 7.5  # These widths are in inches.
NARROW = 3.7  # A phone shows a figure of this width at its natural size.
INK = "#010101"  # In a page, this placeholder is replaced by the page's text colour.
SMALL = 8  # The font size of labels, legends and captions.

_CHARACTERS_PER_INCH = 14  # These two hold for the small font.
_LINE_INCHES = 0.135
_LONGEST_WRAPPED = 160
_MAX_LEGEND = 40
_MISSING_GLYPH = "Glyph "  # matplotlib's warning starts with this.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "decode",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],  # An SVG repeats this list for each text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": SMALL,
    "legend.handlelength": 3,
    "lines.linewidth": 1.3,
    "lines.markersize": 5,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}

Legend = Sequence[tuple[str, Mapping[str, Any]]]  # Each entry is a name, and the style of its line and marker.


@contextmanager
def styled() -> Iterator[None]:
    """Figures must be both drawn and saved within this context."""
    with needs_extra("matplotlib", "metrics").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH)  # An SVG is drawn in its reader's fonts.
        yield


def new_figure(width: float, height: float, layout: str = "constrained") -> Any:
    return needs_extra("matplotlib.figure", "metrics").Figure((width, height), layout=layout)


def shorten(name: str, longest: int = 64) -> str:
    """Drop the middle of a long name, since cells' names differ at their ends."""
    return inline(name if len(name) <= longest else f"{name[: longest // 2 - 1]}…{name[-longest // 2 :]}")


def wrap(text: str, room: int) -> list[str]:
    """Break a name into lines of about `room` characters, after a space or a comma, or else an underscore."""
    pattern = rf".{{1,{room}}}$|.{{1,{room}}}[ ,]|.{{1,{room}}}_|.{{{room}}}"
    return [line.strip() for line in re.findall(pattern, inline(text))]


def wrapped(text: str, inches: float) -> str:
    """A text in lines of about this width. A very long one is shortened."""
    return "\n".join(wrap(shorten(text, _LONGEST_WRAPPED), round(inches * _CHARACTERS_PER_INCH)))


def add_legend(figure: Any, entries: Legend) -> None:
    """Put a legend below the figure, which grows to make room for it."""
    line = needs_extra("matplotlib.lines", "metrics").Line2D
    if len(entries) > _MAX_LEGEND:
        entries = [*entries[:_MAX_LEGEND], (f"and {len(entries) - _MAX_LEGEND:,} more", {"linestyle": "none"})]
    width, height = figure.get_size_inches()
    handle = 0.6  # The inches that an entry needs besides its name.
    names = [wrapped(name, width - handle) for name, _ in entries]
    longest = max(len(part) for name in names for part in name.split("\n"))
    fitting = max(1, int(width / (handle + longest / _CHARACTERS_PER_INCH)))
    columns = math.ceil(len(names) / math.ceil(len(names) / fitting))
    handles = [line([], [], **style) for _, style in entries]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=columns, columnspacing=1.2)
    figure.set_size_inches(width, height + legend.get_window_extent().height / figure.dpi)


def add_caption(figure: Any, sentences: Sequence[str]) -> None:
    """Put lines of small text above the figure, which grows to make room for them."""
    width, height = figure.get_size_inches()
    room = round(width * _CHARACTERS_PER_INCH)
    lines = [part for line in sentences for part in textwrap.wrap(line, room, subsequent_indent="    ")]
    figure.set_size_inches(width, height + _LINE_INCHES * len(lines))
    figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=SMALL, color="dimgrey")


def freeze(figure: Any) -> None:
    """Fix the layout, so that labels can be placed."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")


def as_file(figure: Any, file_format: str) -> bytes:
    """The same figure always gives the same bytes."""
    if file_format == "svg":
        return _svg(figure, transparent=False).encode()
    file = io.BytesIO()
    undated = {"CreationDate": None} if file_format == "pdf" else None
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(file, format=file_format, dpi=200, metadata=undated)
    if any(str(one.message).startswith(_MISSING_GLYPH) for one in caught):
        log.warning("the figure's font lacks some characters, which are drawn as boxes; an SVG would show them")
    return file.getvalue()


def as_inline_svg(figure: Any, css_class: str = "", link_titles: Mapping[str, str] | None = None) -> str:
    """SVG for a page, in the page's text colour. `link_titles` gives the tooltip of each link, by its URL."""
    svg = _svg(figure, transparent=True)
    # A browser ignores a clip path inside a hidden figure, so no two figures of a page may share an id.
    prefix = f"f{crc32(svg.encode()):x}"

    def for_a_page(tag: re.Match[str]) -> str:
        if link := re.match(r'<a xlink:href="([^"]*)"', tag[0]):
            return f"{link[0]}><title>{html.escape(inline((link_titles or {}).get(link[1], '')))}</title>"
        return re.sub(r' id="|url\(#|href="#', rf"\g<0>{prefix}", tag[0]).replace(INK, "currentColor")

    return f'<svg class="{css_class}"' + re.sub("<[^>]+>", for_a_page, svg.partition("<svg")[2])


def in_both_widths(draw: Callable[[float], Any], link_titles: Mapping[str, str] | None = None) -> str:
    """A figure for a wide screen and one for a phone, since a shrunken figure is illegible. CSS shows one of them."""
    return as_inline_svg(draw(WIDE), "wide", link_titles) + as_inline_svg(draw(NARROW), "narrow", link_titles)


def _svg(figure: Any, *, transparent: bool) -> str:
    """matplotlib's SVG, less its metadata, indentation, groups' ids, and digits beyond a hundredth of a point."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=transparent, metadata=no_metadata)

    def compact(tag: re.Match[str]) -> str:
        rounded = re.sub(r"\d+\.\d{3,}", lambda number: f"{round(float(number[0]), 2):g}", tag[0])
        return re.sub(r'(?<=<g) id="[^"]*"| transform="rotate\(-?0 [^"]*"', "", " ".join(rounded.split()))

    # Only tags are changed. matplotlib has escaped any < and > in the text between them.
    svg = re.sub("<[^>]+>", compact, re.sub(r"(?m)^ +(?=<)", "", text.getvalue()))
    return re.sub(r"(?<=<g>)\n|\n(?=</)", "", svg)
