"""The commands of `decode`, and the exit status of a command line."""

import logging
import re
from functools import cache
from typing import Annotated, Any

import typer

from decodecli.cli import (
    compare,
    doctor,
    explain,
    explore,
    guard,
    profile,
    report,
    run,
    score,
    serve,
    show,
    sweep,
    tune,
)
from decodecli.cli.command import App
from decodecli.cli.options.jobs import with_ray_address
from decodecli.cli.signals import Terminated
from decodecli.cli.terminal import NoteHandler, be_quiet, say
from decodecli.errors import DecodeError, RunError, as_flag, first_line
from decodecli.models.kernel import CPU_BACKEND
from decodecli.version import VERSION

app = App(
    name="decode",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(compare.compare)
app.command()(score.score)
app.command()(explain.explain)
app.command()(explore.explore)
app.command()(show.show)
app.command()(sweep.sweep)
app.command()(tune.tune)
app.command()(report.report)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.add_typer(profile.app, name="profile")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"decode {VERSION}\nCPU back end: {CPU_BACKEND}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and CPU back end."),
    ] = False,
) -> None:
    """Run, compare and explain decoding strategies on Hugging Face models.

    Examples:
        decode compare "Why is the sky blue?"
        decode run --help
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


@cache
def _command() -> Any:
    return typer.main.get_command(app)


def run_command(arguments: list[str]) -> int:
    command = _command()
    handler = NoteHandler()
    logging.getLogger("decodecli").addHandler(handler)
    try:
        # Not typer's own `main`, which gives a closed pipe and Ctrl-C other statuses than ours.
        with guard.guarding(), command.make_context("decode", with_ray_address(arguments)) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        say(f"{error.format_message()} ({_usage_advice(arguments)})", "error")
        return 2
    except DecodeError as error:
        say(error.describe(as_flag), "error")
        return 1 if isinstance(error, RunError) else 2
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt as interruption:
        return 143 if isinstance(interruption, Terminated) else 130
    except (OSError, MemoryError) as error:
        say(first_line(error), "error")
        return 1
    finally:
        logging.getLogger("decodecli").removeHandler(handler)
        be_quiet(False)


def _usage_advice(arguments: list[str]) -> str:
    # A word that starts with a dash and holds a space is a prompt that was taken for an option.
    if any(re.match(r"-+[^=]*\s", word) for word in arguments):
        return "give such a prompt as --prompt=TEXT"
    return "see --help"
