"""What stands above the outputs: the model, and the prompt."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from decodecli.records.identity import model_label
from decodecli.records.output import Output
from decodecli.render.parts.figures import counted, facts
from decodecli.render.parts.outputs import by_profile
from decodecli.render.safe import inline, visible

_KEPT_AT_EACH_END = 200  # The characters of a folded prompt.


def runtime_line(output: Output) -> Text:
    runtime = output.runtime
    runner = f"{runtime.get('runner')} runner"
    if reason := runtime.get("runner_reason"):
        runner += f" ({reason})"
    return facts(model_label(runtime), str(runtime.get("device")), str(runtime.get("dtype")), runner)


def prompt_as_text(prompt: object) -> str:
    if prompt is None:
        return ""
    if isinstance(prompt, list):
        return "\n".join(map(_message_as_text, prompt))
    return str(prompt)


def _message_as_text(message: object) -> str:
    if isinstance(message, dict):
        return f"{message.get('role')}: {message.get('content') or ''}"
    return str(message)


def prompt_of(output: Output) -> str:
    if output.prompt is None:
        return " ".join(map(str, output.prompt_ids))
    return prompt_as_text(output.prompt)


def prompt_text(output: Output, *, full: bool, with_id: bool = False) -> Text:
    prompt = prompt_of(output)
    if len(prompt) > 2 * _KEPT_AT_EACH_END and not full:
        prompt = f"{prompt[:_KEPT_AT_EACH_END]} […] {prompt[-_KEPT_AT_EACH_END:]}"
    title = f"prompt {inline(output.id)}" if with_id else "prompt"
    return Text.assemble((f"{title}  ", "dim"), (visible(prompt), "bold"), overflow="fold")


def prompts_as_seen(outputs: Sequence[Output]) -> Iterator[RenderableType]:
    """Each text that the model was fed in place of the prompt as given. Profiles may build it in different ways."""
    sharing: dict[str, list[Output]] = {}
    for output in outputs:
        if seen := output.extra.get("rendered_prompt"):
            sharing.setdefault(str(seen), []).append(output)
    for seen, own in sharing.items():
        profiles = ", ".join(by_profile(own)) if len(own) < len(outputs) else None
        yield facts("as the model saw it", counted(len(own[0].prompt_ids), "token"), profiles)
        lines = visible(seen).replace("\n", "\\n\n").removesuffix("\n")
        yield Padding(Text(lines, overflow="fold"), (0, 2), expand=False)
