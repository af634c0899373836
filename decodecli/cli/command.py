"""What every command has: `--quiet`, a note on a flag given twice, and examples at the end of its help."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from decodecli.cli import guard
from decodecli.cli.terminal import be_quiet, say

_EXAMPLES = re.compile(r"\n\nExamples?:\s+")
_MODEL_OPTIONS = ("model", "adapter", "judge")

_Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No notes or progress; errors stay.")]


class App(typer.Typer):
    """A command's docstring ends with `Example:` or `Examples:`, and then one command a line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(cls=_Group, **settings)

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Any], Any]:
        register = super().command(name, cls=_Command, **settings)
        return lambda function: register(_with_quiet(function))


def _with_quiet(function: Callable[..., Any]) -> Callable[..., Any]:
    """Typer sees one more parameter, which `_Command` acts on."""

    @functools.wraps(function)
    def without_quiet(*, quiet: bool, **values: Any) -> Any:
        return function(**values)

    quiet = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Quiet)
    parameters = [*inspect.signature(function).parameters.values(), quiet]
    without_quiet.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    without_quiet.__annotations__ = {one.name: one.annotation for one in parameters}
    return without_quiet


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)  # Parsing empties the list that it is given.
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # The shell is asking for completions.
            return rest
        be_quiet(ctx.params["quiet"])
        for note in self._repeated_flags(ctx, typed):
            say(note)
        for option in _MODEL_OPTIONS:
            given = ctx.params.get(option) or ()
            guard.protect_models([given] if isinstance(given, str) else given)
        return rest

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _print_help(self, ctx, functools.partial(super().format_help, ctx, formatter))

    def _repeated_flags(self, context: Any, typed: list[str]) -> Iterator[str]:
        """An option that is declared as a list uses all its values. Any other keeps only its last."""
        values, _, order = self.make_parser(context).parse_args(typed)
        for option, count in Counter[Any](order).items():
            if count == 1 or option.multiple:
                continue
            last = values[option.name]
            if option.secondary_opts:
                names = f"{option.opts[0]} or {option.secondary_opts[0]}"
                used = option.opts[0] if last else option.secondary_opts[0]
                yield f"{names} is given {count} times; only the last, {used}, is used"
            elif not option.is_flag:
                yield f"{option.opts[0]} is given {count} times; only the last, {last!r:.60}, is used"


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _print_help(self, ctx, functools.partial(super().format_help, ctx, formatter))


def _print_help(command: Any, context: Any, print_usual: Callable[[], None]) -> None:
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # Typer would print `<bool>`, as if a switch took a value.
    whole = command.help
    command.help, *examples = _EXAMPLES.split(inspect.cleandoc(whole or ""), maxsplit=1)
    print_usual()
    command.help = whole
    if examples:
        # Typer's epilog would wrap them, and a wrapped command cannot be pasted.
        lines = [line.strip() for line in examples[0].splitlines()]
        print("\n Examples:", *lines, sep="\n   ", end="")  # Typer ends the last line.
