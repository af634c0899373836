"""The base of the terminal's views, which prints the model and the prompt above each prompt's outputs."""

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from decodecli.records.identity import is_remote, model_key, model_label
from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.safe import inline, visible
from decodecli.render.settings import Description, describe_profiles, differences
from decodecli.render.sinks import GroupSink
from decodecli.render.tables import TablePrinter

_KEPT_AT_EACH_END = 200  # A folded prompt keeps this many characters at each end.


class View(GroupSink):
    def __init__(self, console: Console, expected: int, *, many: bool, full: bool) -> None:
        super().__init__(expected)
        self.console = console
        self.tables = TablePrinter(console)
        self.many = many  # Whether more than one prompt may come.
        self.full = full
        self._described: Description | None = None

    def write_group(self, outputs: list[Output]) -> None:
        if not self.many and all(output.error and not output.tokens for output in outputs):
            self.prompts = 0  # A lone failure needs no table, since its message is on standard error.
            return
        if self.prompts == 1:
            for output in {model_key(output.runtime): output for output in outputs}.values():
                self.console.print(runtime_line(output, full=self.full))
        for output in {parts.prompt_of(output): output for output in outputs}.values():
            self.console.print(prompt_text(output, full=self.full, with_id=self.many))
        if self.full:
            self._show_rendered_prompts(outputs)
        self.show(outputs)

    def show(self, outputs: list[Output]) -> None:
        raise NotImplementedError

    def new_description(self, outputs: list[Output]) -> Description:
        """The profiles' settings. The description is empty if the previous prompt had the same one."""
        previous = self._described
        self._described = describe_profiles(outputs, full=self.full)
        return Description("", {}) if self._described == previous else self._described

    def show_description(self, description: Description) -> None:
        """List the settings, for a view that has no title to put them under."""
        names = parts.shown_names(description.own)
        for name, lines in description.own.items():
            if lines:
                self.console.print(parts.named_facts(names[name], *lines))
        if description.shared:
            self.console.print(parts.facts(description.shared))

    def show_differences(self) -> None:
        """Say how the profiles of a closing table differ."""
        lines = {name: [line] for name, line in differences(self.profiles, full=self.full).items() if line}
        if lines:
            self.console.print()
            self.show_description(Description("", lines))

    def _show_rendered_prompts(self, outputs: list[Output]) -> None:
        """Show the text that the model was given. Profiles may render one prompt in different ways."""
        sharing: dict[str, list[Output]] = {}
        for output in outputs:
            if rendered := output.extra.get("rendered_prompt"):
                sharing.setdefault(str(rendered), []).append(output)
        for rendered, own in sharing.items():
            profiles = ", ".join(parts.by_profile(own)) if len(own) < len(outputs) else None
            length = None if own[0].prompt_ids is None else parts.counted(len(own[0].prompt_ids), "token")
            self.console.print(parts.facts("as the model saw it", length, profiles))
            lines = visible(rendered).replace("\n", "\\n\n").removesuffix("\n")
            self.console.print(Padding(Text(lines, overflow="fold"), (0, 2), expand=False))


def runtime_line(output: Output, *, full: bool = False) -> Text:
    runtime = output.runtime
    if is_remote(runtime):
        served = runtime.get("served_model"), runtime.get("quantization"), f"{runtime.get('backend')} server"
        return parts.facts(model_label(runtime).partition("#")[0], *(str(fact) for fact in served if fact))
    where = str(runtime.get("device")), str(runtime.get("dtype"))
    runner = f"{runtime.get('runner')} runner"
    if reason := runtime.get("runner_reason"):
        runner += f" ({reason})"
    return parts.facts(model_label(runtime), *where, runner if full else None)


def prompt_text(output: Output, *, full: bool = False, with_id: bool = False) -> Text:
    prompt = parts.prompt_of(output)
    if len(prompt) > 2 * _KEPT_AT_EACH_END and not full:
        prompt = f"{prompt[:_KEPT_AT_EACH_END]} […] {prompt[-_KEPT_AT_EACH_END:]}"
    title = f"prompt {inline(output.id)}" if with_id else "prompt"
    return Text.assemble((f"{title}  ", "dim"), (visible(prompt), "bold"), overflow="fold")
