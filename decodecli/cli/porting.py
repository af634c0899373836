"""`decode profile import` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from decodecli.cli.destination import Destination
from decodecli.cli.options.groups import with_groups
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.profiles import profile_argument
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.models import hub
from decodecli.profiles.dialects import translate
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.translate import Dialect, Target
from decodecli.profiles.resolve import resolve
from decodecli.profiles.schema import to_yaml
from decodecli.render.safe import inline

Lossy = Annotated[bool, typer.Option("--lossy", help="Leave out what cannot carry over, rather than fail.")]


@with_groups
def import_profile(
    file: FileOptions,
    source: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="That engine's settings, as JSON or YAML.")
    ] = None,
    dialect: Annotated[Dialect | None, typer.Option("--from", help="The engine that they are for.")] = None,
    model: Annotated[
        str | None, typer.Option("--from-model", metavar="NAME", help="Read this model's generation_config.json.")
    ] = None,
    lossy: Lossy = False,
) -> int:
    """Print a profile that behaves as another engine's settings do, hidden defaults and order included.

    Examples:
        decode profile import request.json --from llama.cpp -o mine.yaml
        decode profile import --from-model facebook/bart-large-cnn
    """
    if model is not None and source is None and dialect in (None, "transformers"):
        config = translate.read(hub.small_file(model, "generation_config.json"))
        ledger = translate.to_profile(config, "transformers", model)
        ledger.result["model"] = model
    elif model is None and source is not None and dialect is not None:
        ledger = translate.to_profile(translate.read(source), dialect, str(source))
    else:
        raise DecodeError("give FILE and --from ENGINE, or --from-model NAME alone")
    heading = f"From {ledger.origin}, as {dialect or 'transformers'} reads it."
    remarks = _report(ledger, lossy)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        comments = "".join(map(_comment, [heading, *remarks]))
        destination.write(comments + to_yaml(ledger.result))
    return 0


@with_groups
def export_profile(
    profile: Annotated[str, profile_argument()],
    dialect: Annotated[Target, typer.Option("--to", help="The engine to write for.")],
    file: FileOptions,
    lossy: Lossy = False,
) -> int:
    """Print a profile as another engine's settings, with that engine's defaults switched off.

    Examples:
        decode profile export min_p --to llama.cpp
    """
    [resolved] = resolve(profile)
    ledger = translate.from_profile(resolved, dialect)
    _report(ledger, lossy)
    with Destination(file.out, overwrite=file.overwrite) as destination:
        destination.write(translate.render(ledger.result, dialect))
    return 0


def _comment(text: str) -> str:
    """In ASCII, since YAML refuses some other characters and ends a line at others."""
    escaped = inline(text).encode("ascii", "backslashreplace").decode()
    return f"# {escaped}\n"


def _report(ledger: Conversion, lossy: bool) -> list[str]:
    """Refuse a loss unless it is allowed. Says each loss and note, and returns them."""
    if ledger.lost and not lossy:
        raise DecodeError(f"{ledger.origin}: cannot carry over {'; '.join(ledger.lost)}. Pass --lossy to go on without")
    remarks = [*(f"left out: {loss}" for loss in ledger.lost), *ledger.notes]
    for remark in remarks:
        say(remark)
    return remarks
