"""Options that name profiles and set their keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from decodecli import DecodeError
from decodecli.cli.typer_app import option
from decodecli.profiles import catalog, files
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import ProfileSpec, from_assignments, from_mapping
from decodecli.render.safe import unescape


def complete_profile(incomplete: str) -> list[str]:
    folder = Path(incomplete) if incomplete.endswith("/") else Path(incomplete).parent
    local = [str(path) for ending in ("*.yaml", "*.yml") for path in sorted(folder.glob(ending))]
    return [name for name in (*files.shipped_names(), *local) if name.startswith(incomplete)]


def default_profile(flags: Settings) -> ProfileSpec:
    """With --strategy, the default only extends greedy, so that it is named after the strategy."""
    return {"extends": "greedy"} if "strategy" in flags else "greedy"


def profile_option(text: str) -> Any:
    text += " Give a shipped name or a file, and optionally overrides, as in top_p,top_p=0.8."
    return option("Decoding", text, "--profile", "-p", metavar="PROFILE", autocompletion=complete_profile)


def profile_argument() -> Any:
    text = "A shipped name or a file. Overrides may follow, as in top_p,top_p=0.8."
    return typer.Argument(metavar="PROFILE", help=text, autocompletion=complete_profile)


def _key(metavar: str, text: str, *names: str) -> Any:
    return option("Decoding", text, *names, metavar=metavar)


_AS_TYPED = "A backslash is kept as typed."


@dataclass
class KeyOptions:
    """Flags for the most common profile keys. Their values are text here, and are validated with the profile."""

    temperature: Annotated[str | None, _key("T", "Below 1 is more focused, above 1 more random.")] = None
    top_p: Annotated[str | None, _key("P", "Sample from this share of the probability.")] = None
    top_k: Annotated[str | None, _key("K", "Sample from the K likeliest tokens.")] = None
    seed: Annotated[str | None, _key("N", "Random seed.")] = None
    max_new_tokens: Annotated[str | None, _key("N", "The most tokens in an output. Default: 64.")] = None
    num_return_sequences: Annotated[str | None, _key("N", "The number of outputs for each prompt.", "-n")] = None
    num_beams: Annotated[str | None, _key("B", "The number of beams in beam search.")] = None
    strategy: Annotated[str | None, _key("NAME", f"One of {', '.join(catalog.all_strategies())}.")] = None
    stop: Annotated[list[str] | None, _key("TEXT", r"Stop at this text. May be repeated. \n means a newline.")] = None
    prefix: Annotated[str | None, _key("TEXT", f"Start the output with this text. {_AS_TYPED}")] = None
    system: Annotated[str | None, _key("TEXT", f"The system message. {_AS_TYPED}")] = None
    chat: Annotated[bool | None, _key("", "Use the model's chat template, if it has one.", "--chat/--no-chat")] = None
    assignments: Annotated[
        list[str] | None,
        _key("KEY=VALUE", r"Set any profile key. May be repeated. In double quotes, \n means a newline.", "--set"),
    ] = None

    def settings(self) -> Settings:
        found = self._assigned()
        for key, value in vars(self).items():
            if key == "assignments" or value is None:
                continue
            flag = "-n" if key == "num_return_sequences" else f"--{key.replace('_', '-')}"
            setting = _from_flag(flag, key, value)
            if twice := setting.keys() & found.keys():
                raise DecodeError(f"{flag} and --set both give {twice.pop()}", "remove one")
            found |= setting
        return found

    def _assigned(self) -> Settings:
        pairs = []
        for assignment in self.assignments or ():
            key, equals, value = assignment.partition("=")
            if not equals:
                raise DecodeError(f"--set {key}: expected KEY=VALUE")
            pairs.append((key, value))
        return from_assignments(pairs, "--set")


def _from_flag(flag: str, key: str, value: Any) -> Settings:
    if key == "stop":
        return from_mapping({"stop_strings": [unescape(text) for text in value]}, flag)
    if key in ("prefix", "system", "chat"):  # These are taken as they are, and never read as YAML.
        return from_mapping({key: value}, flag)
    return from_assignments([(key, value)], flag)
