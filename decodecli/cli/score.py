from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from decodecli.cli.cells import read_cells
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import read_prompts
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.writing import Writer
from decodecli.errors import DecodeError
from decodecli.jobs.model_pool import ModelPool
from decodecli.profiles.common import IGNORED_IN_SCORING, NEUTRAL, PROMPT_KEYS
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.render.score_view import ScoreView

_SUMMARY = ("perplexity", "possible_share", "smallest_top_k", "smallest_top_p")
_DEPARTURE = ("mean_kl", "same_top_share")


@with_groups
def score(
    inputs: InputOptions,
    model: ModelsOptions,
    keys: KeyOptions,
    output: OutputOptions,
    text: Annotated[
        str | None, option("Input", "The text to score, leading space included. With --prompts, each `reference` is.")
    ] = None,
    eos: Annotated[bool, option("Input", "Score an EOS after the text too.", "--eos")] = False,
    stride: Annotated[
        int | None,
        option(
            "Input",
            "Score a text longer than the window, which moves on by N tokens. With no text, the input is scored.",
            min=1,
            metavar="N",
        ),
    ] = None,
    profile: Annotated[list[str] | None, profile_option("Says what it would have removed; may be repeated.")] = None,
) -> int:
    """Score given text, and say whether a profile could have produced it.

    Examples:
        decode score "The old man" --text " kept a zeppelin." --no-chat -p top_p
        decode score "The old man" --text " kept a zeppelin." -m gpt2 -m distilgpt2
    """
    _check_text(text, inputs, eos=eos, stride=stride)
    flags = keys.settings()
    if idle := flags.keys() & IGNORED_IN_SCORING.keys():
        raise DecodeError(f"{flags[idle.pop()].origin} would be ignored, since the text is scored as it is given")
    profiles = read_cells(profile or NEUTRAL, flags, model, inputs)
    prompts = read_prompts(inputs, profiles)
    if isinstance(prompts, Prompt):
        error = to_prompt({"prompt": "", "reference": text}, 1).error
        prompts = prompts.with_each_variant(lambda prompt: replace(prompt, reference=text, error=error))

    options: dict[str, Any] = {
        "alternatives": output.alternatives,
        "truncate": inputs.truncate,
        "eos": eos,
        "stride": stride,
        "judge": bool(profile or flags.keys() - PROMPT_KEYS - {"model"}),
        # A message that was to become the reference did so as it was read.
        "last_message": "continue" if inputs.last_message else None,
    }
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "table")
        source = None if isinstance(prompts, Prompt) else prompts
        writer = Writer(destination, chosen, {one.name: 1 for one in profiles}, source, strict=output.strict)
        each = [prompts] if isinstance(prompts, Prompt) else prompts
        outputs = ModelPool(model.arguments()).score(each, profiles, **options)
        view = partial(ScoreView, expected=len(profiles), many=writer.many, full=output.full)
        has_several_models = len({cell.about.model for cell in profiles}) > 1
        return writer.write(outputs, view, more_columns=(*_SUMMARY, *_DEPARTURE) if has_several_models else _SUMMARY)


def _check_text(text: str | None, inputs: InputOptions, *, eos: bool, stride: int | None) -> None:
    has_both = text is not None and inputs.prompts is not None
    has_neither = text is None and inputs.prompts is None and stride is None
    if has_both or has_neither:
        raise DecodeError("give either --text with one prompt, or --prompts whose records have a reference")
    if text == "" and not eos:
        raise DecodeError("--text is empty", "give some, or --eos to score an ending alone")
