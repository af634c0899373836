"""The top of the screen: the model, the prompt, and the current line's settings."""

from rich.text import Text
from textual.geometry import Size

from decodecli import DecodeError
from decodecli.explorer.panels.panel import Panel, fitted
from decodecli.explorer.turning import as_typed
from decodecli.records.identity import model_label
from decodecli.render import parts
from decodecli.render.safe import inline

_SCREEN_ROWS_FOR_EACH = 12  # The prompt and the settings each get a row for every so many of the screen's.
_LABEL = 9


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
        unsaved = f"{len(session.unsaved)} unsaved" if session.unsaved else None
        tally = parts.facts("1 branch" if len(session.lines) == 1 else f"{len(session.lines):,} branches", unsaved)
        model = parts.facts(model_label(session.maker.bench.runtime), session.maker.bench.runtime["device"])
        top = Text.assemble(("model".ljust(_LABEL), "dim"), fitted(model, width - _LABEL - tally.cell_len), tally)

        most = max(self.app.size.height // _SCREEN_ROWS_FOR_EACH, 1)
        prompt = parts.prompt_of(output)[-most * width :]
        prompt_rows = self._labelled("prompt", Text(inline(prompt.replace("\n", " ↵ ")), "bold"), width)
        if len(prompt_rows) > most:  # Its end is what the output follows.
            prompt_rows = prompt_rows[-most:]
            prompt_rows[0] = Text.assemble(("prompt …".ljust(_LABEL), "dim"), prompt_rows[0][_LABEL:])
        return [top, *prompt_rows, *self._labelled("settings", self._settings(), width)[:most]]

    def _settings(self) -> Text:
        try:
            settings = self.session.current.settings
        except DecodeError as error:  # A record may need a plug-in that is not installed here.
            return Text(inline(str(error)), "red")
        shown = {key: value for key, value in settings.items() if key != "chat" or self._lines_differ_in_chat}
        words = [inline(f"{key}={as_typed(value):.40}") for key, value in shown.items()]
        return Text(" ".join(words))

    @property
    def _lines_differ_in_chat(self) -> bool:
        return len({line.output.settings.get("chat") for line in self.session.lines}) > 1

    def _labelled(self, label: str, text: Text, width: int) -> list[Text]:
        rows = text.wrap(self.app.console, max(width - _LABEL, 1), overflow="fold")
        labels = [label, *[""] * len(rows)]
        return [Text.assemble((name.ljust(_LABEL), "dim"), row) for name, row in zip(labels, rows, strict=False)]
