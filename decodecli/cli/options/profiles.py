"""Options that name profiles and set their keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from decodecli.cli.options.groups import option
from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import ProfileSpec, from_assignments, from_mapping
from decodecli.render.safe import unescape


def complete_profile(incomplete: str) -> list[str]:
    folder = Path(incomplete) if incomplete.endswith("/") else Path(incomplete).parent
    local = [str(path) for ending in ("*.yaml", "*.yml") for path in sorted(folder.glob(ending))]
    return [name for name in (*files.shipped_names(), *local) if name.startswith(incomplete)]


def default_profile(flags: Settings) -> ProfileSpec:
    """A profile that only extends greedy keeps its prompt, but lets --strategy give the name."""
    return {"extends": "greedy"} if "strategy" in flags else "greedy"


def profile_option(text: str) -> Any:
    text += " A file or shipped name; overrides may follow, as in top_p,top_p=0.8."
    return typer.Option("--profile", "-p", help=text, metavar="PROFILE", autocompletion=complete_profile)


def profile_argument() -> Any:
    return typer.Argument(
        metavar="PROFILE", help="A file or shipped name; overrides may follow.", autocompletion=complete_profile
    )


def _key(key: str, metavar: str, *names: str) -> Any:
    text = catalog.key_schema(key)["description"]
    if metavar == "TEXT":
        text += r" Does not read \n; use the shell's $'\n'."
    return option("Profile keys", text, *names, metavar=metavar)


@dataclass
class KeyOptions:
    assignments: Annotated[
        list[str] | None,
        option(
            "Profile keys",
            r"""Any profile key; may be repeated. Reads \n only in double quotes: 'stop_strings="\n"'.""",
            "--set",
            metavar="KEY=VALUE",
        ),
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
