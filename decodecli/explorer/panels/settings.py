"""Every key that the current branch's strategy takes, with its value and its help."""

from rich.text import Text

from decodecli import DecodeError
from decodecli.explorer.panels.panel import ListPanel, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.explorer.settings import Settings, editable_keys, error_text, format_value, help_for, to_profile
from decodecli.profiles.profile import Profile
from decodecli.render import parts
from decodecli.render.safe import inline

_HELP_ROWS = 2


class SettingsPanel(ListPanel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.error: str | None = None  # Why the last value that was tried for the selected key was refused.
        self._key = "strategy"
        self._resolved: tuple[Settings, Profile] | None = None

    @property
    def profile(self) -> Profile:
        settings = self.session.current.settings
        if self._resolved is None or self._resolved[0] is not settings:
            self._resolved = settings, to_profile(settings)
        return self._resolved[1]

    @property
    def key(self) -> str:
        return self._key if self._key in editable_keys(self.profile) else "strategy"

    def move(self, by: int) -> None:
        keys = editable_keys(self.profile)
        self.pick((keys.index(self.key) + by) % len(keys))

    def pick(self, index: int) -> None:
        self._key = editable_keys(self.profile)[index]
        self.error = None
        self.redraw()

    async def find(self, text: str) -> None:
        keys = editable_keys(self.profile)
        wanted = text.strip().replace("-", "_")
        found = [key for key in keys if key == wanted] or [key for key in keys if wanted in key]
        if not found:
            raise DecodeError(f"{self.profile.strategy.key} has no setting with {wanted} in its name")
        self.pick(keys.index(found[0]))

    def draw(self, width: int, height: int) -> list[Text]:
        try:
            keys = editable_keys(self.profile)
        except DecodeError as error:
            return [title_bar(Text("settings", "bold"), width), Text(inline(error_text(error)), "red")]
        selected = keys.index(self.key)
        visible = self.visible_range(len(keys), selected, first_row=1, height=height - 1 - _HELP_ROWS)
        indent = max(map(len, keys)) + 3
        rows = [title_bar(Text("settings", "bold"), width, scroll_counts(visible, len(keys)))]
        rows += [self._row(keys[index], indent, is_selected=index == selected) for index in visible]
        about = Text(inline(help_for(self.key, self.profile)), "dim italic")
        if self.error:
            about = Text(inline(self.error), "red")
        return [*rows, *about.wrap(self.app.console, width)]

    def _row(self, key: str, indent: int, *, is_selected: bool) -> Text:
        value = format_value(self.profile.settings[key]) or "unset"
        style = "bold" if key in self.session.current.settings else ""
        name = Text.assemble(" ", (key, "bold reverse" if is_selected else style), " " * (indent - len(key)))
        row = name + (Text(inline(value), style) if style else parts.facts(value))
        return row + Text("  ✗", "bold red") if is_selected and self.error else row
