"""The explorer's keys. The bindings, and the list that `?` shows, both come from here."""

from typing import NamedTuple

from rich.table import Table
from rich.text import Text


class Key(NamedTuple):
    shown: str
    actions: dict[str, str]  # By Textual's name for a key.
    meaning: str


KEYS = {
    "Read": [
        Key("← →", {"left": "sideways(-1)", "right": "sideways(1)"}, "move along the tokens"),
        Key("Home End", {"home": "to_step(1)", "end": "to_end"}, "first and last token"),
        Key("g", {"g": "go_to"}, "go to a step by number"),
        Key("PgUp PgDn", {"pageup": "rows(-3)", "pagedown": "rows(3)"}, "three rows away"),
        Key("n N", {"n": "surprise(1)", "N": "surprise(-1)"}, "next, last surprise"),
        Key("↑ ↓", {"up": "vertical(-1)", "down": "vertical(1)"}, "mark another token"),
        Key("/", {"slash": "find"}, "look up a token or key"),
        Key("c", {"c": "colour"}, "colour by another figure"),
    ],
    "Branch": [
        Key("Enter", {"enter": "enter"}, "take the marked token"),
        Key("i", {"i": "insert"}, "type text at the cursor"),
        Key("r", {"r": "draw_again"}, "draw again from here"),
        Key("w", {"w": "write_on"}, "write on past the limit"),
        Key("Esc", {"escape": "escape"}, "close a panel; stop here"),
        Key("u", {"u": "back", "backspace": "back"}, "back to where it began"),
        Key("b", {"b": "panel('branches')"}, "the tree of branches"),
    ],
    "Turn and compare": [
        Key("t", {"t": "panel('keys')"}, "turn a setting"),
        Key("p", {"p": "pin"}, "pin beside the next"),
        Key("o", {"o": "open_profile"}, "open a profile beside it"),
        Key("Tab", {"tab": "next_pane(1)", "shift+tab": "next_pane(-1)"}, "go to another pane"),
    ],
    "Talk": [
        Key("e", {"e": "edit_prompt"}, "edit the prompt"),
        Key("a", {"a": "add_turn"}, "add a turn to the chat"),
    ],
    "Keep": [
        Key("s S", {"s": "save", "S": "save_as"}, "save all records; as…"),
        Key("y", {"y": "save_profile"}, "save settings as YAML"),
        Key("h", {"h": "export_page"}, "export an HTML page"),
        Key("?", {"question_mark": "help"}, "this list"),
        Key("q", {"q": "leave", "ctrl+c": "leave"}, "leave"),
    ],
}

# What the last row of the screen says, by the panel that has the arrow keys.
HINTS = {
    "step": {"←→": "move", "↑↓": "mark", "Enter": "branch", "t": "settings", "b": "tree", "s": "save"},
    "branches": {"↑↓": "branch", "←→": "move", "p": "pin", "Enter": "read it", "s": "save"},
    "keys": {"↑↓": "key", "←→": "turn", "Enter": "type a value", "/": "find", "Esc": "close"},
}
ALWAYS = {"?": "keys", "q": "leave"}


def key_table() -> Table:
    """In two columns, so that it fits a small screen."""
    sections = [_section(title, keys) for title, keys in KEYS.items()]
    whole = Table.grid(padding=(0, 3))
    whole.add_row(_stacked(sections[:2]), _stacked(sections[2:]))
    return whole


def _section(title: str, keys: list[Key]) -> list[tuple[Text, Text]]:
    return [(Text(), Text(title, "bold underline")), *((Text(key.shown, "bold"), Text(key.meaning)) for key in keys)]


def _stacked(sections: list[list[tuple[Text, Text]]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right")
    for section in sections:
        for row in section:
            table.add_row(*row)
        table.add_row()
    return table
