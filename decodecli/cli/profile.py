"""`decode profile`: everything about profiles that needs no model."""

import json
from typing import Annotated, Literal

import typer

from decodecli.cli.command import App
from decodecli.cli.destination import Destination
from decodecli.cli.options.profiles import profile_argument
from decodecli.cli.porting import export_profile, import_profile
from decodecli.cli.terminal import make_console, say
from decodecli.errors import DecodeError
from decodecli.files.text import read_small_file
from decodecli.profiles import files
from decodecli.profiles.resolve import resolve
from decodecli.profiles.schema import json_schema, to_yaml
from decodecli.render import parts
from decodecli.render.safe import inline

app = App()


@app.callback()
def _group() -> None:
    """List, show, check, import and export profiles, without loading a model.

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
    table = parts.table("name", "strategy", "description")
    for profile in resolve(files.SHIPPED / f"{name}.yaml" for name in files.shipped_names()):
        parts.add_row(table, profile.name, profile.strategy.key, profile.about.description or "")
    make_console().print(table)


@app.command()
def show(
    profile: Annotated[str, profile_argument()],
    output_format: Annotated[Literal["yaml", "json"], typer.Option("--format", help="How to print it.")] = "yaml",
    source: Annotated[bool, typer.Option("--source", help="Print the file as written, comments and all.")] = False,
) -> None:
    """Print a profile with every key and default written out. The result is itself a profile.

    Examples:
        decode profile show top_p,temperature=0.7
        decode profile show stratified --source
    """
    [resolved] = resolve(profile)
    settings = {"name": resolved.name} | resolved.about.model_dump(exclude_none=True) | resolved.settings
    if source:
        text = read_small_file(files.find(profile), files.MAX_BYTES)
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
            say(str(error), "error")
            status = 2
        else:
            print(f"{inline(spec)}: ok")
    return status


@app.command()
def schema() -> None:
    """Print the JSON Schema of a profile, for editors.

    Examples:
        decode profile schema > profile.schema.json
    """
    print(json.dumps(json_schema(), indent=2))


app.command("import")(import_profile)
app.command("export")(export_profile)
