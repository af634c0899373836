"""Our additions to Typer: groups of options, `--quiet`, `--plugin`, `--study`, a short `-h`, and help examples."""

import dataclasses
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text
from typer.core import TyperCommand, TyperGroup

from decodecli.cli import guard
from decodecli.cli.study_file.reading import apply_study_file
from decodecli.cli.terminal import be_quiet, make_console, say
from decodecli.profiles.catalog import load_plugin
from decodecli.records.identity import is_url
from decodecli.remote.address import Address

_EXAMPLES = re.compile(r"\n\nExamples:\s+")
_MODEL_OPTIONS = ("model", "adapter", "judge")
_PANELS = (
    "Study",
    "Decoding",
    "Tuning",
    "Server",
    "Input",
    "Grading",
    "Report",
    "Output",
    "Model",
    "A server as the model",
    "Record",
    "Long jobs",
    "Other",
)


def option(panel: str, text: str, *names: str, **more: Any) -> Any:
    """An option in one of the help's panels. `-h` shows only the first sentence of `text`, so keep that short."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


@dataclasses.dataclass
class _EveryCommand:
    plugin: Annotated[
        list[Path] | None,
        option("Other", "Load the stages and strategies in this Python file. May be repeated.", metavar="FILE.py"),
    ] = None
    quiet: Annotated[bool, option("Other", "Hide notes and progress, but not errors.", "--quiet", "-q")] = False


class App(typer.Typer):
    """A command may take a dataclass of options as one parameter. Its docstring ends with `Examples:`, one a line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(cls=_Group, **settings)

    def command(self, name: str | None = None, *, common: str = "", **settings: Any) -> Callable[[Any], Any]:
        """`common` lists the flags that `-h` shows, in order. Without it, `-h` shows every option."""
        command_class = type("Command", (_Command,), {"common_flags": common.split()})
        register = super().command(name, cls=command_class, **settings)
        return lambda function: register(_with_flat_options(function))


def _with_flat_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that Typer sees the fields of its dataclass parameters, and those of `_EveryCommand`."""
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in parameters.items() if dataclasses.is_dataclass(one.annotation)
    }

    @functools.wraps(function)
    def command(*, plugin: list[Path] | None, quiet: bool, **values: Any) -> Any:
        built = {}
        for name, group in groups.items():
            built[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        return function(**built, **values)

    flat = [one for name, one in parameters.items() if name not in groups]
    flat += [one for group in (*groups.values(), _EveryCommand) for one in inspect.signature(group).parameters.values()]
    command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in flat}
    return command


class _Command(TyperCommand):
    common_flags: list[str]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)  # Parsing empties the list that it is given.
        ctx.meta["short_help"] = "--help" not in typed
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # The shell is asking for completions.
            return rest
        be_quiet(ctx.params["quiet"])
        for path in ctx.params["plugin"] or ():
            load_plugin(Path(path))
        if ctx.params.get("study"):  # The file is read after the plug-ins, whose profile keys it may set.
            apply_study_file(ctx)
        for url in filter(is_url, self._values_of("model", ctx)):
            Address.parse(url)  # A URL that holds a secret is refused before any message can quote it.
        for note in self._repeated_flags(ctx, typed):
            say(note)
        for name in _MODEL_OPTIONS:
            guard.protect_models(self._values_of(name, ctx))
        return rest

    @staticmethod
    def _values_of(name: str, context: Any) -> list[str]:
        given = context.params.get(name) or ()
        return [given] if isinstance(given, str) else list(given)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        ranks = {panel: rank for rank, panel in enumerate(_PANELS)}
        self.params.sort(key=lambda one: ranks.get(getattr(one, "rich_help_panel", ""), -1))
        by_flag: dict[str, Any] = {flag: one for one in self.params for flag in one.opts}
        common = [by_flag[flag] for flag in self.common_flags]
        rows = [(f"  {', '.join(sorted(one.opts, key=len))} {one.metavar or ''}", one.help) for one in common]
        _print_help(self, ctx, rows, functools.partial(super().format_help, ctx, formatter))

    def _repeated_flags(self, context: Any, typed: list[str]) -> Iterator[str]:
        """A note for each option that was given twice but keeps only its last value."""
        values, _, order = self.make_parser(context).parse_args(typed)
        for one, count in Counter[Any](order).items():
            if count == 1 or one.multiple:
                continue
            last = values[one.name]
            if one.secondary_opts:
                used = one.opts[0] if last else one.secondary_opts[0]
                yield f"{one.opts[0]} or {one.secondary_opts[0]} is given {count} times; only the last, {used}, is used"
            elif not one.is_flag:
                yield f"{one.opts[0]} is given {count} times; only the last, {last!r:.60}, is used"


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["short_help"] = "--help" not in args
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for panel, commands in groupby(self.commands.values(), lambda one: getattr(one, "rich_help_panel", None)):
            rows += [(panel, "")] if isinstance(panel, str) else []
            rows += [(f"  {one.name}", (one.help or "").partition("\n")[0]) for one in commands]
        _print_help(self, ctx, rows, functools.partial(super().format_help, ctx, formatter))


def _print_help(command: Any, context: Any, short_rows: list[tuple[str, str]], print_all: Callable[[], None]) -> None:
    """Print the short help or Typer's full one, and then the examples from the end of the command's docstring."""
    docstring = command.help
    command.help, examples = _EXAMPLES.split(inspect.cleandoc(docstring), maxsplit=1)
    if short_rows and context.meta["short_help"]:
        console = make_console()
        console.print(f" Usage: {context.command_path} {' '.join(command.collect_usage_pieces(context))}", style="bold")
        console.print(f" {command.help}")
        indent = 2 + max(len(name) for name, text in short_rows if text)
        for name, text in short_rows:
            first_sentence = re.split(r"(?<=\.) ", text)[0]
            console.print(Text.assemble(" ", (name.ljust(indent), "bold" if text else "dim"), first_sentence))
        console.print(f" {context.command_path} --help lists every option.", style="dim")
    else:
        for parameter in command.get_params(context):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # Typer would print `<bool>`, as if a switch took a value.
        print_all()
    command.help = docstring
    # Typer's epilog would wrap the examples, and a wrapped command cannot be pasted. Typer ends the last line.
    print("\n Examples:", *map(str.strip, examples.splitlines()), sep="\n   ", end="")
