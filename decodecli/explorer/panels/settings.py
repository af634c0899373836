"""Every key that the current branch's strategy takes, with its value."""

from rich.text import Text

from decodecli import DecodeError
from decodecli.explorer import settings
from decodecli.explorer.panels.panel import ListPanel, fit_width, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.profiles.profile import Profile
from decodecli.render import parts
from decodecli.render.safe import inline

_MAX_LISTED = 4  # A search names this many of its other matches.


class SettingsPanel(ListPanel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.error: str | None = None  # Why the last value that was tried for the selected key was refused.
        self._key = "strategy"
        self._resolved: tuple[settings.Settings, Profile, list[str]] | None = None

    @property
    def profile(self) -> Profile:
        return self._resolve()[1]

    @property
    def key(self) -> str:
        return self._key if self._key in self._keys else "strategy"

    @property
    def about(self) -> Text:
        """The selected key's help, or its error, for the status line."""
        try:
            about = f"{self.key}: {settings.help_for(self.key, self.profile)}"
        except DecodeError as error:  # A record may need a plug-in that is not installed here.
            return Text(inline(settings.error_text(error)), "red")
        return Text(inline(f"✗ {self.error}"), "red") if self.error else Text(inline(about), "dim italic")

    def move(self, by: int) -> None:
        if keys := self._keys:
            self.pick((keys.index(self.key) + by) % len(keys))

    def pick(self, index: int) -> None:
        self._key = self._keys[index] if index < len(self._keys) else self._key
        self.error = None
        self.session.on_change()

    def find(self, text: str) -> str | None:
        """Select the best match. Returns a note about the others."""
        found = settings.matching_keys(text, self._keys)
        if not found:
            raise DecodeError(f"{self.profile.strategy.key} has no setting with {text.strip()} in its name")
        best, *others = found
        self.pick(self._keys.index(best))
        if not others or best == text.strip():
            return None
        return (
            f"selected {best}; also found {', '.join(others[:_MAX_LISTED])}{' and more' * bool(others[_MAX_LISTED:])}"
        )

    def draw(self, width: int, height: int) -> list[Text]:
        keys = self._keys
        selected = keys.index(self.key) if keys else 0
        visible = self.visible_range(len(keys), selected, first_row=1, height=height - 1)
        rows = [self._row(keys[index], width, is_selected=index == selected) for index in visible]
        return [title_bar(Text("settings", "bold"), width, scroll_counts(visible, len(keys))), *rows]

    @property
    def _keys(self) -> list[str]:
        try:
            return self._resolve()[2]
        except DecodeError:
            return []

    def _resolve(self) -> tuple[settings.Settings, Profile, list[str]]:
        current = self.session.current.settings
        if self._resolved is None or self._resolved[0] is not current:
            profile = settings.to_profile(current)
            self._resolved = current, profile, settings.editable_keys(profile)
        return self._resolved

    def _row(self, key: str, width: int, *, is_selected: bool) -> Text:
        typed = inline(parts.shorten(settings.format_value(self.profile.settings.get(key)) or "unset", width // 2))
        style = "bold" if key in self.session.current.settings else ""
        value = Text(typed, style or "dim")
        if is_selected and self.error:
            value = Text.assemble(("✗ ", "bold red"), value)
        name = Text.assemble(" ", (key, self.selected_style if is_selected else style))
        return fit_width(name, width - value.cell_len - 1) + " " + value
