"""Every key that the current line's strategy takes, with its value and its help."""

from rich.text import Text

from decodecli import DecodeError
from decodecli.explorer import turning
from decodecli.explorer.panels.panel import Menu, beyond, rule
from decodecli.explorer.session import Session
from decodecli.profiles.profile import Profile
from decodecli.render import parts
from decodecli.render.safe import inline

_HELP_ROWS = 2


class KeyPanel(Menu):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.problem: str | None = None  # With the value that was last tried for the marked key.
        self._key = "strategy"
        self._resolved: tuple[turning.Settings, Profile] | None = None

    @property
    def profile(self) -> Profile:
        settings = self.session.current.settings
        if self._resolved is None or self._resolved[0] is not settings:
            self._resolved = settings, turning.checked(settings)
        return self._resolved[1]

    @property
    def key(self) -> str:
        return self._key if self._key in turning.keys_of(self.profile) else "strategy"

    def move(self, by: int) -> None:
        keys = turning.keys_of(self.profile)
        self.pick((keys.index(self.key) + by) % len(keys))

    def pick(self, place: int) -> None:
        self._key = turning.keys_of(self.profile)[place]
        self.problem = None
        self.redraw()

    async def find(self, text: str) -> None:
        keys = turning.keys_of(self.profile)
        wanted = text.strip().replace("-", "_")
        found = [key for key in keys if key == wanted] or [key for key in keys if wanted in key]
        if not found:
            raise DecodeError(f"{self.profile.strategy.key} takes no key with {wanted} in its name")
        self.pick(keys.index(found[0]))

    def draw(self, width: int, height: int) -> list[Text]:
        try:
            keys = turning.keys_of(self.profile)
        except DecodeError as error:
            return [rule(Text("settings", "bold"), width), Text(inline(str(error)), "red")]
        marked = keys.index(self.key)
        places = self.window(len(keys), marked, first_row=1, height=height - 1 - _HELP_ROWS)
        indent = max(map(len, keys)) + 3
        rows = [rule(Text("settings", "bold"), width, beyond(places, len(keys)))]
        for place in places:
            rows.append(self._row(keys[place], indent, is_marked=place == marked))
        about = Text(inline(turning.help_for(self.key, self.profile)), "dim italic")
        if self.problem:
            about = Text(inline(self.problem), "red")
        return [*rows, *about.wrap(self.app.console, width)]

    def _row(self, key: str, indent: int, *, is_marked: bool) -> Text:
        value = turning.as_typed(self.profile.settings[key]) or "unset"
        style = "bold" if key in self.session.current.settings else ""
        name = Text.assemble(" ", (key, "bold reverse" if is_marked else style), " " * (indent - len(key)))
        row = name + (Text(inline(value), style) if style else parts.facts(value))
        return row + Text("  ✗", "bold red") if is_marked and self.problem else row
