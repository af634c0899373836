from dataclasses import replace
from typing import Annotated, Any

from decodecli.cli.delivery import Delivery, load_workbench, model_name
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import read_prompts
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.profiles.resolve import resolve
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.render.score_view import ScoreView
from decodecli.workbench.scoring import UNBOUND
from decodecli.workbench.workbench import NEUTRAL


@with_groups
def score(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    output: OutputOptions,
    text: Annotated[
        str | None, option("Input", "The text to score, leading space included. With --prompts, each `reference` is.")
    ] = None,
    eos: Annotated[bool, option("Input", "Score an EOS after the text too.", "--eos")] = False,
    profile: Annotated[list[str] | None, profile_option("Says what it would have removed; may be repeated.")] = None,
) -> int:
    """Score given text in one pass, and say whether a profile could have produced it."""
    if (text is None) == (inputs.prompts is None):
        raise DecodeError("give either --text with one prompt, or --prompts whose records have a reference")
    if text == "" and not eos:
        raise DecodeError("--text is empty; give some, or --eos to score an ending alone")
    flags = keys.settings()
    if idle := flags.keys() & UNBOUND.keys():
        raise DecodeError(f"{flags[idle.pop()].origin} would be ignored, since the text is scored as it is given")
    profiles = resolve(profile or NEUTRAL, flags)
    name, prompts = model_name(model, profiles), read_prompts(inputs, profiles)
    if isinstance(prompts, Prompt):
        prompts = replace(prompts, reference=text, error=to_prompt({"prompt": "", "reference": text}, 1).error)
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "table")
        delivery = Delivery(destination, chosen, prompts, {one.name: 1 for one in profiles})
        bench = load_workbench(model, name)
        if isinstance(prompts, Prompt) and _lacks_a_space(prompts) and not bench._model.tokenizer.has_chat_template:
            say("the text follows the prompt directly; if it starts a new word, start it with a space")
        options: dict[str, Any] = {"alternatives": output.alternatives, "truncate": inputs.truncate, "eos": eos}
        if not profile:
            options |= {key: setting.value for key, setting in flags.items()}
        outputs = bench.score(prompts, profiles if profile else None, **options)
        view = ScoreView(delivery.console, len(profiles), many=delivery.source is not None, full=output.full)
        return delivery.deliver(outputs, view, ["perplexity", "possible_share", "smallest_top_k", "smallest_top_p"])


def _lacks_a_space(prompt: Prompt) -> bool:
    return (prompt.text or "")[-1:].isalnum() and str(prompt.reference or "")[:1].isalnum()
