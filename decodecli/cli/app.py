"""The list of commands, and the function that runs a command line and turns its errors into an exit status."""

import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import typer

from decodecli import DecodeError, __version__
from decodecli.cli import guard, live
from decodecli.cli.commands import (
    compare,
    diff,
    doctor,
    explain,
    explore,
    outcomes,
    profile,
    report,
    run,
    score,
    serve,
    show,
    sweep,
    tune,
)
from decodecli.cli.options.output import with_ray_address
from decodecli.cli.signals import Terminated
from decodecli.cli.terminal import NoteHandler, be_quiet, say
from decodecli.cli.typer_app import App
from decodecli.errors import RunError, as_flag, first_line, log
from decodecli.models.kernel import CPU_BACKEND

app = App(
    name="decode",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_SAMPLING = "--profile --temperature --top-p --top-k --seed --max-new-tokens"
_GRID = "--study --profile --grid --seed --max-new-tokens --prompts --template --grade --model --out --resume"

# The commands by job, each with the options that its `-h` shows.
_COMMANDS: dict[str, dict[Callable[..., int], str]] = {
    "Decode and look closer": {
        run.run: f"{_SAMPLING} -n --set --model --prompts --format --out",
        compare.compare: f"{_SAMPLING} --set --model --prompts --tree --format --out",
        explore.explore: f"{_SAMPLING} --set --model --from --out",
        explain.explain: "--step --at --token --alternatives --id --last --profile --index --format",
        outcomes.outcomes: "--profile --max-new-tokens --top --budget --grade --reference --from --prompts --model "
        "--tree --format --out",
        score.score: "--text --profile --eos --stride --prompts --model --format --out",
        diff.diff: "--prompts --profile --request --tokens --grade --check --max-kl --save --format --out",
        show.show: "--id --last --profile --index --full --tree --format --out",
    },
    "Find the best settings": {
        sweep.sweep: f"{_GRID} --baseline --dry-run",
        tune.tune: f"{_GRID} --metric --save",
        report.report: "--grade --baseline --metrics --sort --by --wrong --best --save --format --out",
    },
    "Set up and serve": {serve.serve: "--profile --model --host --port --log --device", doctor.doctor: ""},
}
for panel, commands in _COMMANDS.items():
    for function, common in commands.items():
        app.command(common=common, rich_help_panel=panel)(function)
app.add_typer(profile.app, name="profile", rich_help_panel="Set up and serve")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"decode {__version__}\nCPU back end: {CPU_BACKEND}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and CPU back end."),
    ] = False,
) -> None:
    """Run, compare and explain decoding strategies on local or served models.

    Examples:
        decode compare "Why is the sky blue?"
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


@cache
def _command() -> Any:
    return typer.main.get_command(app)


def run_command(arguments: list[str]) -> int:
    """Run a command line in this process, and return its exit status."""
    command = _command()
    handler = NoteHandler()
    log.addHandler(handler)
    try:
        # Typer's own `main` is not used, because its exit statuses for a closed pipe and Ctrl-C differ from ours.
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
        live.restore_cursor()
        return 143 if isinstance(interruption, Terminated) else 130
    except (OSError, MemoryError) as error:
        say(first_line(error), "error")
        return 1
    finally:
        log.removeHandler(handler)
        be_quiet(False)


def _usage_advice(arguments: list[str]) -> str:
    # A word that starts with a dash and holds a space is a prompt that was taken for an option.
    if any(re.match(r"-+[^=]*\s", word) for word in arguments):
        return "give such a prompt as --prompt=TEXT"
    return "see --help"
