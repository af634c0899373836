"""`decode profile`: the subcommands that list, show, check and convert profiles. None of them loads a model."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from decodecli import DecodeError
from decodecli.cli.destination import Destination
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.profiles import profile_argument
from decodecli.cli.terminal import make_console, say
from decodecli.cli.typer_app import App
from decodecli.errors import as_flag
from decodecli.models import hub
from decodecli.profiles import files
from decodecli.profiles.dialects import translate
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.translate import Dialect
from decodecli.profiles.resolve import resolve, split_overrides
from decodecli.profiles.schema import json_schema, to_yaml
from decodecli.render.safe import inline
from decodecli.render.tables import draw_table, text_column

app = App()


@app.callback()
def _group() -> None:
    """List, show, check, import and export profiles.

    Examples:
        decode profile list
        decode profile show top_p > mine.yaml
    """


@app.command("list")
def list_profiles() -> None:
    """List the shipped profiles.

    Examples:
        decode profile list
    """
    profiles = resolve(files.SHIPPED / f"{name}.yaml" for name in files.shipped_names())
    columns = [
        text_column("name", [one.name for one in profiles]),
        text_column("strategy", [one.strategy.key for one in profiles]),
        text_column("description", [one.about.description or "" for one in profiles]),
    ]
    make_console().print(draw_table(columns))


@app.command()
def show(
    profile: Annotated[str, profile_argument()],
    output_format: Annotated[Literal["yaml", "json"], typer.Option("--format", help="How to print it.")] = "yaml",
    source: Annotated[bool, typer.Option("--source", help="Print the file as written, comments and all.")] = False,
) -> None:
    """Print a profile with every key. The result is itself a profile.

    Examples:
        decode profile show top_p,temperature=0.7
        decode profile show stratified --source
    """
    [resolved] = resolve(profile)
    settings = {"name": resolved.name} | resolved.about.model_dump(exclude_none=True) | resolved.settings
    if source:
        text = files.read_text(files.find(split_overrides(profile)[0]))
    elif output_format == "yaml":
        text = to_yaml(settings)
    else:
        text = json.dumps(settings, indent=2) + "\n"
    Destination(None).write(text)


@app.command()
def check(profiles: Annotated[list[str], profile_argument()]) -> int:
    """Check profiles. The exit status is 2 if any is at fault.

    Examples:
        decode profile check mine.yaml beam,num_beams=8
    """
    status = 0
    for spec in profiles:
        try:
            resolve(spec)
        except DecodeError as error:
            say(_naming(spec, error).describe(as_flag), "error")
            status = 2
        else:
            print(f"{inline(spec)}: ok")
    return status


def _naming(spec: str, error: DecodeError) -> DecodeError:
    """The error with the checked profile's name in front, if it was found in a file that this profile extends."""
    place = next(iter(error.where), "")
    is_named = place in (spec, f"-p {spec}") or Path(place.rpartition(":")[0]) == Path(spec)
    return error if is_named else error.at(spec)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a profile, for editors.

    Examples:
        decode profile schema > profile.schema.json
    """
    print(json.dumps(json_schema(), indent=2))


Lossy = Annotated[bool, typer.Option("--lossy", help="Leave out what cannot be converted, rather than fail.")]


@app.command("import")
def import_profile(
    file: FileOptions,
    source: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="That engine's settings: JSON, YAML or a Modelfile.")
    ] = None,
    dialect: Annotated[Dialect | None, typer.Option("--from", help="The engine that they belong to.")] = None,
    model: Annotated[
        str | None, typer.Option("--from-model", metavar="NAME", help="Read this model's generation_config.json.")
    ] = None,
    lossy: Lossy = False,
) -> int:
    """Convert another engine's settings, hidden defaults included.

    Examples:
        decode profile import request.json --from llama.cpp -o mine.yaml
        decode profile import --from-model facebook/bart-large-cnn
    """
    if model is not None and source is None and dialect in (None, "transformers"):
        config = translate.read(hub.small_file(model, "generation_config.json"), "transformers")
        conversion = translate.to_profile(config, "transformers", model)
        conversion.result["model"] = model
    elif model is None and source is not None and dialect is not None:
        conversion = translate.to_profile(translate.read(source, dialect), dialect, str(source))
    else:
        raise DecodeError("give FILE and --from ENGINE, or --from-model NAME alone")
    heading = f"From {conversion.origin}, as {dialect or 'transformers'} reads it."
    remarks = _report(conversion, lossy)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        comments = "".join(map(_comment, [heading, *remarks]))
        destination.write(comments + to_yaml(conversion.result))
    return 0


@app.command("export")
def export_profile(
    profile: Annotated[str, profile_argument()],
    dialect: Annotated[Dialect, typer.Option("--to", help="The engine to write for.")],
    file: FileOptions,
    lossy: Lossy = False,
    request: Annotated[
        bool, typer.Option("--request", help="For Ollama, write a request and not a Modelfile. So does -o FILE.json.")
    ] = False,
) -> int:
    """Convert a profile to another engine's settings.

    Examples:
        decode profile export min_p --to llama.cpp
        decode profile export top_k,model=llama3.2 --to ollama --request
    """
    if request and dialect in ("transformers", "textgen"):
        raise DecodeError(f"an export to {dialect} is not a request", "remove --request")
    as_request = request or (file.out is not None and file.out.suffix.lower() == ".json")
    [resolved] = resolve(profile)
    conversion = translate.from_profile(resolved, dialect, as_request=as_request)
    _report(conversion, lossy)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        destination.write(translate.render(conversion.result, dialect, as_request=as_request))
    return 0


def _comment(text: str) -> str:
    """A YAML comment. It is in ASCII, because YAML refuses some other characters and treats some as line breaks."""
    escaped = inline(text).encode("ascii", "backslashreplace").decode()
    return f"# {escaped}\n"


def _report(conversion: Conversion, lossy: bool) -> list[str]:
    """Print and return the conversion's notes and lost settings. A lost setting is an error without --lossy."""
    if conversion.lost and not lossy:
        lost = "; ".join(map(str, conversion.lost))
        raise DecodeError(f"{conversion.origin}: cannot carry over {lost}. Pass --lossy to go on without")
    remarks = [*(f"left out: {loss}" for loss in conversion.lost), *conversion.notes]
    for remark in remarks:
        say(remark)
    return remarks
