"""Options that name profiles and set their keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from decodecli.cli.options.groups import option
from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import from_assignments, from_mapping


def complete_profile(incomplete: str) -> list[str]:
    folder = Path(incomplete) if incomplete.endswith("/") else Path(incomplete).parent
    local = [str(path) for ending in ("*.yaml", "*.yml") for path in sorted(folder.glob(ending))]
    return [name for name in (*files.shipped_names(), *local) if name.startswith(incomplete)]


def profile_option(text: str) -> Any:
    text += " A file or shipped name; overrides may follow, as in top_p,top_p=0.8."
    return typer.Option("--profile", "-p", help=text, metavar="PROFILE", autocompletion=complete_profile)


def profile_argument() -> Any:
    return typer.Argument(
        metavar="PROFILE", help="A file or shipped name; overrides may follow.", autocompletion=complete_profile
    )


def _key(key: str, metavar: str, *names: str) -> Any:
    return option("Profile keys", catalog.key_schema(key)["description"], *names, metavar=metavar)


@dataclass
class KeyOptions:
    assignments: Annotated[
        list[str] | None, option("Profile keys", "Any profile key.", "--set", metavar="KEY=VALUE")
    ] = None
    strategy: Annotated[
        str | None, option("Profile keys", f"{', '.join(catalog.all_strategies())}.", metavar="NAME")
    ] = None
    max_new_tokens: Annotated[str | None, _key("max_new_tokens", "N")] = None
    num_return_sequences: Annotated[str | None, _key("num_return_sequences", "N", "-n")] = None
    seed: Annotated[str | None, _key("seed", "N")] = None
    temperature: Annotated[str | None, _key("temperature", "T")] = None
    top_k: Annotated[str | None, _key("top_k", "K")] = None
    top_p: Annotated[str | None, _key("top_p", "P")] = None
    num_beams: Annotated[str | None, _key("num_beams", "B")] = None
    stop: Annotated[
        list[str] | None,
        option("Profile keys", r"Ends the output; may be repeated. Reads \n, \t and \\.", metavar="TEXT"),
    ] = None
    prefix: Annotated[str | None, _key("prefix", "TEXT")] = None
    system: Annotated[str | None, _key("system", "TEXT")] = None
    chat: Annotated[
        bool | None, option("Profile keys", "Use the chat template. Default: if there is one.", "--chat/--no-chat")
    ] = None

    def settings(self) -> Settings:
        pairs = [assignment.partition("=") for assignment in self.assignments or ()]
        if bare := [key for key, equals, _ in pairs if not equals]:
            raise DecodeError(f"--set {bare[0]}: expected KEY=VALUE")
        found = from_assignments(((key, value) for key, _, value in pairs), "--set")
        for key, value in vars(self).items():
            if key == "assignments" or value is None:
                continue
            flag = "-n" if key == "num_return_sequences" else f"--{key.replace('_', '-')}"
            if key == "stop":
                setting = from_mapping({"stop_strings": [unescape(text) for text in value]}, flag)
            elif key in ("prefix", "system", "chat"):
                setting = from_mapping({key: value}, flag)
            else:
                setting = from_assignments([(key, value)], flag)
            if twice := setting.keys() & found.keys():
                raise DecodeError(f"{flag} and --set both give {twice.pop()}; remove one")
            found |= setting
        return found


def unescape(text: str) -> str:
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
