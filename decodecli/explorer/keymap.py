"""The explorer's keys. Both the bindings and the list that `?` shows are built from this table."""

from typing import NamedTuple

from rich.table import Table
from rich.text import Text


class Key(NamedTuple):
    shown: str
    actions: dict[str, str]  # From Textual's name for a key to an action of `MainScreen`.
    meaning: str


KEYS = {
    "Inspect": [
        Key("← →", {"left": "sideways(-1)", "right": "sideways(1)"}, "move along the tokens"),
        Key("Home End", {"home": "to_step(1)", "end": "to_end"}, "first or last token"),
        Key("g", {"g": "go_to"}, "go to a step by number"),
        Key("PgUp PgDn", {"pageup": "rows(-3)", "pagedown": "rows(3)"}, "move three rows"),
        Key("n N", {"n": "surprise(1)", "N": "surprise(-1)"}, "next or previous surprise"),
        Key("↑ ↓", {"up": "vertical(-1)", "down": "vertical(1)"}, "select another token"),
        Key("/", {"slash": "find"}, "find a token or setting"),
        Key("c", {"c": "colour"}, "change what colours show"),
        Key("B", {"B": "panel('search')"}, "show the search's beams"),
        Key("f", {"f": "panel('endings')"}, "show the likeliest endings"),
    ],
    "Branch": [
        Key("Enter", {"enter": "enter"}, "branch on selected token"),
        Key("i", {"i": "insert"}, "type text at the cursor"),
        Key("r", {"r": "resample"}, "resample from the cursor"),
        Key("w", {"w": "extend"}, "continue past the limit"),
        Key("Esc", {"escape": "escape"}, "close a panel, or stop"),
        Key("u", {"u": "parent", "backspace": "parent"}, "go to the parent branch"),
        Key("b", {"b": "panel('tree')"}, "show the tree of branches"),
        Key("R", {"R": "rename"}, "name this branch"),
        Key("x z", {"x": "delete", "z": "undo"}, "delete it, or undo"),
    ],
    "Change and compare": [
        Key("t", {"t": "panel('settings')"}, "change a setting"),
        Key("p", {"p": "pin"}, "pin this branch in view"),
        Key("o", {"o": "open_profile"}, "open a profile beside it"),
        Key("Tab", {"tab": "next_pane(1)", "shift+tab": "next_pane(-1)"}, "go to another pane"),
        Key("m", {"m": "models"}, "show two models, or stages"),
        Key("d D", {"d": "disagreement(1)", "D": "disagreement(-1)"}, "go to where they disagree"),
    ],
    "Prompt": [
        Key("e", {"e": "edit_prompt"}, "edit the prompt"),
        Key("a", {"a": "add_turn"}, "add a turn to the chat"),
    ],
    "Save": [
        Key("s S", {"s": "save", "S": "save_as"}, "save records, or save as"),
        Key("y", {"y": "save_profile"}, "save settings as YAML"),
        Key("h", {"h": "export_page"}, "export an HTML page"),
        Key("? !", {"question_mark": "help", "exclamation_mark": "notes"}, "show this list, or notes"),
        Key("q", {"q": "confirm_quit", "ctrl+c": "confirm_quit"}, "quit"),
    ],
}

# The last row of the screen, for each panel that can have the arrow keys. The last hints are left out if it is narrow.
_MOVING = {"←→": "move", "↑↓": "select", "Enter": "branch"}
_PANELS = {"t": "settings", "b": "tree", "s": "save", "f": "endings", "/": "find", "i": "type", "p": "pin"}
_HINTS = {
    "step": _MOVING | {"m": "models", "B": "beams"} | _PANELS,
    "models": {"←→": "move", "d": "disagreement", "m": "stages", "f": "endings"} | _MOVING | _PANELS,
    "search": _MOVING | {"Esc": "close"},
    "endings": _MOVING | {"Esc": "close"},
    "tree": {"↑↓": "branch", "Enter": "open", "R": "name", "x": "delete", "z": "undo", "p": "pin", "s": "save"},
    "settings": {"↑↓": "select", "←→": "change", "Enter": "type a value", "/": "find", "Esc": "close"},
}
_COMMON_HINTS = {"?": "keys", "q": "quit"}


def hints(mode: str, width: int, *, has_candidates: bool, has_second_model: bool) -> dict[str, str]:
    applies = {"B": has_candidates, "m": has_second_model}
    own = {key: meaning for key, meaning in _HINTS[mode].items() if applies.get(key, True)}
    while own and len("  ".join(map(" ".join, (own | _COMMON_HINTS).items()))) > width:
        own.popitem()
    return own | _COMMON_HINTS


def key_table() -> Table:
    """Every key, in two columns so that the list fits a small screen."""
    left, right = (Table.grid(padding=(0, 2)) for _ in range(2))
    for number, (title, keys) in enumerate(KEYS.items()):
        column = left if number < 2 else right
        column.add_row("", Text(title, "bold underline"))
        for key in keys:
            column.add_row(Text(key.shown, "bold", justify="right"), Text(key.meaning))
        column.add_row()
    whole = Table.grid(padding=(0, 3))
    whole.add_row(left, right)
    return whole
