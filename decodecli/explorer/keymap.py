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
    ],
    "Branch": [
        Key("Enter", {"enter": "enter"}, "branch on selected token"),
        Key("i", {"i": "insert"}, "type text at the cursor"),
        Key("r", {"r": "resample"}, "resample from the cursor"),
        Key("w", {"w": "extend"}, "continue past the limit"),
        Key("Esc", {"escape": "escape"}, "close a panel, or stop"),
        Key("u", {"u": "parent", "backspace": "parent"}, "go to the parent branch"),
        Key("b", {"b": "panel('tree')"}, "show the tree of branches"),
    ],
    "Change and compare": [
        Key("t", {"t": "panel('settings')"}, "change a setting"),
        Key("p", {"p": "pin"}, "pin this branch in view"),
        Key("o", {"o": "open_profile"}, "open a profile beside it"),
        Key("Tab", {"tab": "next_pane(1)", "shift+tab": "next_pane(-1)"}, "go to another pane"),
    ],
    "Prompt": [
        Key("e", {"e": "edit_prompt"}, "edit the prompt"),
        Key("a", {"a": "add_turn"}, "add a turn to the chat"),
    ],
    "Save": [
        Key("s S", {"s": "save", "S": "save_as"}, "save records, or save as"),
        Key("y", {"y": "save_profile"}, "save settings as YAML"),
        Key("h", {"h": "export_page"}, "export an HTML page"),
        Key("?", {"question_mark": "help"}, "show this list"),
        Key("q", {"q": "confirm_quit", "ctrl+c": "confirm_quit"}, "quit"),
    ],
}

# The last row of the screen, for each panel that can have the arrow keys.
HINTS = {
    "step": {"←→": "move", "↑↓": "select", "Enter": "branch", "t": "settings", "b": "tree", "s": "save"},
    "tree": {"↑↓": "branch", "←→": "move", "p": "pin", "Enter": "open", "s": "save"},
    "settings": {"↑↓": "select", "←→": "change", "Enter": "type a value", "/": "find", "Esc": "close"},
}
COMMON_HINTS = {"?": "keys", "q": "quit"}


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
