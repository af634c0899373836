"""The top of the screen: the model, the prompt, and the current branch's settings."""

from rich.text import Text
from textual.geometry import Size

from decodecli import DecodeError
from decodecli.explorer.panels.models import model_names
from decodecli.explorer.panels.panel import Panel, fit_width
from decodecli.explorer.panels.text import joined_prompt
from decodecli.explorer.settings import error_text, format_value
from decodecli.records.identity import model_label
from decodecli.render import parts
from decodecli.render.safe import inline

_SCREEN_ROWS_PER_ROW = 12  # The prompt and the settings each get one row for this many rows of the screen.
_LABEL_WIDTH = 9


class Heading(Panel):
    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self.draw(width, 0))

    def redraw(self) -> None:
        super().redraw()
        if len(self.rows) != self.size.height:
            self.refresh(layout=True)

    def draw(self, width: int, height: int) -> list[Text]:
        session = self.session
        output = session.current.output
        unsaved = len(session.unsaved) + session.unsaved_deletions
        counts = parts.facts(parts.counted(len(session.branches), "branch"), f"{unsaved} unsaved" if unsaved else None)
        names = " against ".join(model_names(session.pair)) if session.pair else model_label(session.bench.runtime)
        model = parts.facts(names, session.bench.runtime["device"])
        top = Text.assemble(
            ("model".ljust(_LABEL_WIDTH), "dim"), fit_width(model, width - _LABEL_WIDTH - counts.cell_len), counts
        )

        max_rows = max(self.app.size.height // _SCREEN_ROWS_PER_ROW, 1)
        prompt = Text(inline(parts.prompt_of(output)[-max_rows * width :].replace("\n", " ↵ ")), "bold")
        prompt_rows = [] if joined_prompt(session, output) else self._labelled("prompt", prompt, width)
        if len(prompt_rows) > max_rows:  # The prompt's end is kept, since the output continues from there.
            prompt_rows = prompt_rows[-max_rows:]
            prompt_rows[0] = Text.assemble(("prompt …".ljust(_LABEL_WIDTH), "dim"), prompt_rows[0][_LABEL_WIDTH:])
        settings_rows = self._labelled("settings", self._settings(), width)
        if len(settings_rows) > max_rows:
            settings_rows[max_rows - 1 :] = [fit_width(settings_rows[max_rows - 1], width - 1) + "…"]
        return [top, *prompt_rows, *settings_rows]

    def _settings(self) -> Text:
        try:
            settings = self.session.current.settings
        except DecodeError as error:  # A record may need a plug-in that is not installed here.
            return Text(inline(error_text(error)), "red")
        chat_varies = len({branch.output.settings.get("chat") for branch in self.session.branches}) > 1
        shown = {key: value for key, value in settings.items() if key != "chat" or chat_varies}
        return Text(" ".join(f"{key}={inline(parts.shorten(format_value(shown[key]), 40))}" for key in shown))

    def _labelled(self, label: str, text: Text, width: int) -> list[Text]:
        rows = text.wrap(self.app.console, max(width - _LABEL_WIDTH, 1), overflow="fold")
        labels = [label, *[""] * len(rows)]
        return [Text.assemble((name.ljust(_LABEL_WIDTH), "dim"), row) for name, row in zip(labels, rows, strict=False)]
