"""The `decode` command."""

import logging
import os
import re
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

from decodecli.cli import compare, explain, profile, report, run, score, sweep
from decodecli.cli.options.jobs import with_ray_address
from decodecli.cli.signals import Terminated, install_handlers
from decodecli.cli.terminal import NoteHandler, say
from decodecli.errors import DecodeError, RunError, first_line
from decodecli.models.kernel import CPU_BACKEND
from decodecli.version import VERSION

app = typer.Typer(
    name="decode",
    help="Run, compare and explain decoding strategies on Hugging Face models.",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(compare.compare)
app.command()(score.score)
app.command()(explain.explain)
app.command()(sweep.sweep)
app.command()(report.report)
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
    if context.invoked_subcommand is None:
        print(context.get_help())


def execute(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    command = typer.main.get_command(app)
    _hide_types_of_switches(command)
    handler = NoteHandler()
    logging.getLogger("decodecli").addHandler(handler)
    try:
        # Not typer's own `main`, which gives a closed pipe and Ctrl-C other statuses than ours.
        with command.make_context("decode", with_ray_address(arguments)) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        dashed = any(re.match(r"-+[^=]*\s", word) for word in arguments)
        say(f"{error.format_message()} ({'give such a prompt as --prompt=TEXT' if dashed else 'see --help'})", "error")
        return 2
    except DecodeError as error:
        say(str(error), "error")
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


def _hide_types_of_switches(command: Any) -> None:
    """Typer's help would print `<bool>` after each, as if it took a value."""
    for parameter in command.params:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _hide_types_of_switches(inner)


def main() -> NoReturn:
    if "_DECODE_COMPLETE" in os.environ:
        app(prog_name="decode")
    _quiet_libraries()
    install_handlers()
    status = execute(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        status = status or 141
    if status > 128:
        os._exit(status)  # at once: a download's threads would otherwise be waited for
    sys.exit(status)


def _quiet_libraries() -> None:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
