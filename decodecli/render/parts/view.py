"""What every terminal view does for each prompt."""

from rich.console import Console

from decodecli.records.identity import model_key
from decodecli.records.output import Output
from decodecli.render.parts.heading import prompt_of, prompt_text, prompts_as_seen, runtime_line
from decodecli.render.sinks import GroupSink


class View(GroupSink):
    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        super().__init__(expected)
        self.console = console
        self.many = many  # Whether more than one prompt may come.
        self.full = full

    def take(self, outputs: list[Output]) -> None:
        if not self.many and all(output.error and not output.tokens for output in outputs):
            self.prompts = 0  # A lone failure needs no table, since its message is on standard error.
            return
        if self.prompts == 1:
            for output in {model_key(output.runtime): output for output in outputs}.values():
                self.console.print(runtime_line(output))
        for output in {prompt_of(output): output for output in outputs}.values():
            self.console.print(prompt_text(output, full=self.full, with_id=self.many))
        if self.full:
            for piece in prompts_as_seen(outputs):
                self.console.print(piece)
        self.show(outputs)

    def show(self, outputs: list[Output]) -> None:
        raise NotImplementedError
