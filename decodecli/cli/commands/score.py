from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from decodecli import DecodeError
from decodecli.cli.destination import Destination
from decodecli.cli.options.cells import read_cells
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelsOptions, refuse_servers
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.signals import uninterrupted
from decodecli.cli.typer_app import option
from decodecli.cli.writer import Writer
from decodecli.jobs.model_pool import ModelPool
from decodecli.profiles.common import IGNORED_IN_SCORING, NEUTRAL, PROMPT_KEYS
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.render.score_view import ScoreView

_SUMMARY = ("perplexity", "possible_share", "smallest_top_k", "smallest_top_p")
_KL = ("mean_kl", "same_top_share")


def score(
    inputs: InputOptions,
    model: ModelsOptions,
    keys: KeyOptions,
    output: OutputOptions,
    text: Annotated[str | None, option("Input", "The text to score, with its leading space.", metavar="TEXT")] = None,
    eos: Annotated[bool, option("Input", "Score an EOS after the text too.", "--eos")] = False,
    stride: Annotated[
        int | None,
        option(
            "Input",
            "Score a long text in windows N tokens apart. With no text, the input is scored.",
            min=1,
            metavar="N",
        ),
    ] = None,
    profile: Annotated[
        list[str] | None, profile_option("Show which tokens this profile would remove. May be repeated.")
    ] = None,
) -> int:
    """Score a text, and say whether a profile could have written it.

    Examples:
        decode score "The old man" --text " kept a zeppelin." --no-chat -p top_p
        decode score "The old man" --text " kept a zeppelin." -m gpt2 -m distilgpt2
    """
    refuse_servers(model.model or (), "score")
    _check_text(text, inputs, eos=eos, stride=stride)
    flags = keys.settings()
    if ignored := flags.keys() & IGNORED_IN_SCORING.keys():
        raise DecodeError(f"{flags[ignored.pop()].origin} would be ignored, since the text is scored as it is given")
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
        # Reading the prompts has already applied --last-message, so the workbench must not apply it again.
        "last_message": "continue" if inputs.last_message else None,
    }
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "table")
        source = None if isinstance(prompts, Prompt) else prompts
        writer = Writer(
            destination, chosen, {one.name: 1 for one in profiles}, source, strict=output.strict, full=output.full
        )
        each = [prompts] if isinstance(prompts, Prompt) else prompts
        models = ModelPool(model.arguments())
        models.check(profiles)
        outputs = models.score(each, profiles, **options)
        has_several_models = len({cell.about.model for cell in profiles}) > 1
        columns = (*_SUMMARY, *_KL) if has_several_models else _SUMMARY
        with writer.writing(partial(ScoreView, full=output.full), more_columns=columns):
            for record in uninterrupted(outputs):
                writer.write(record)
    return writer.notes.status


def _check_text(text: str | None, inputs: InputOptions, *, eos: bool, stride: int | None) -> None:
    has_both = text is not None and inputs.prompts is not None
    has_neither = text is None and inputs.prompts is None and stride is None
    if has_both or has_neither:
        raise DecodeError("give either --text with one prompt, or --prompts whose records have a reference")
    if text == "" and not eos:
        raise DecodeError("--text is empty", "give some, or --eos to score an ending alone")
