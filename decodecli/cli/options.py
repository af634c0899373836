"""Options that several commands share, declared once as groups."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from decodecli.errors import DecodeError
from decodecli.models.devices import Dtype
from decodecli.profiles import catalog, files
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import from_assignments, from_mapping
from decodecli.prompts.formats import InputFormat
from decodecli.study.local_ray import LOCAL
from decodecli.workbench.encoding import Truncation
from decodecli.workbench.model import RunnerChoice
from decodecli.workbench.workbench import DEFAULT_ALTERNATIVES, DEFAULT_MODEL, MAX_ALTERNATIVES

OutputFormat = Literal["auto", "table", "text", "json", "jsonl", "csv", "html"]


def with_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Let a command take a dataclass of options as one parameter. Typer sees its fields instead."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in parameters.items() if dataclasses.is_dataclass(one.annotation)
    }

    @functools.wraps(command)
    def grouped(**values: Any) -> int:
        built = {
            name: group(*(values.pop(one.name) for one in dataclasses.fields(group))) for name, group in groups.items()
        }
        return command(**built, **values)

    flat = [one for name, one in parameters.items() if name not in groups]
    flat += [one for group in groups.values() for one in inspect.signature(group).parameters.values()]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {one.name: one.annotation for one in flat}
    return grouped


def complete_profile(incomplete: str) -> list[str]:
    folder = Path(incomplete) if incomplete.endswith("/") else Path(incomplete).parent
    local = [str(path) for ending in ("*.yaml", "*.yml") for path in sorted(folder.glob(ending))]
    return [name for name in (*files.shipped_names(), *local) if name.startswith(incomplete)]


def option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def profile_option(text: str) -> Any:
    text += " A file or shipped name; overrides may follow, as in top_p,top_p=0.8."
    return typer.Option("--profile", "-p", help=text, metavar="PROFILE", autocompletion=complete_profile)


def profile_argument() -> Any:
    return typer.Argument(
        metavar="PROFILE", help="A file or shipped name; overrides may follow.", autocompletion=complete_profile
    )


TreeOption = Annotated[bool, option("Output", "Draw the outputs as a prefix tree, pruned beams included.", "--tree")]


def _key(key: str, metavar: str, *names: str) -> Any:
    return option("Profile keys", catalog.key_schema(key)["description"], *names, metavar=metavar)


@dataclass
class ModelOptions:
    model: Annotated[
        str | None,
        option("Model", f"Hub name or folder. Default: the profile's, else {DEFAULT_MODEL}.", "--model", "-m"),
    ] = None
    revision: Annotated[str | None, option("Model", "A branch, tag or commit on the Hub.")] = None
    trust_remote_code: Annotated[
        bool, option("Model", "Run code that comes with the model.", "--trust-remote-code")
    ] = False
    device: Annotated[str, option("Model", "auto (cuda, then mps, then cpu), cpu, cuda, cuda:N or mps.")] = "auto"
    dtype: Annotated[
        Dtype,
        option(
            "Model", "auto (float32 on a CPU, else the checkpoint's), float32, bfloat16 or float16.", metavar="TYPE"
        ),
    ] = "auto"
    runner: Annotated[RunnerChoice, option("Model", "auto (fast where it can), fast or generic.", metavar="NAME")] = (
        "auto"
    )
    batch_size: Annotated[
        int | None,
        option("Model", "Most rows in one forward pass. Default: 32 with the kernel, else 128.", min=1, metavar="N"),
    ] = None


@dataclass
class InputOptions:
    argument: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Default: standard input, else the profile's own prompt.")
    ] = None
    prompt: Annotated[str | None, option("Input", "The same as the argument.")] = None
    prompts: Annotated[str | None, option("Input", "A file of prompts; - is standard input.", metavar="FILE")] = None
    input_format: Annotated[
        InputFormat | None,
        option("Input", "text, jsonl, json, csv or tsv. Default: the file's ending.", metavar="FORMAT"),
    ] = None
    template: Annotated[str | None, option("Input", "Builds each prompt from {prompt} or any field of its record.")] = (
        None
    )
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that the model's window cannot hold.")] = None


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


@dataclass
class FileOptions:
    out: Annotated[
        Path | None,
        option("Output", "Write to this file; the format follows its ending.", "--out", "-o", metavar="FILE"),
    ] = None
    overwrite: Annotated[bool, option("Output", "Replace the --out file if it exists.", "--overwrite")] = False


@dataclass
class OutputOptions(FileOptions):
    output_format: Annotated[
        OutputFormat,
        option(
            "Output",
            "auto (tables on a terminal), table, text, json, jsonl, csv or html.",
            "--format",
            metavar="FORMAT",
        ),
    ] = "auto"
    alternatives: Annotated[
        int,
        option(
            "Output",
            f"The N likeliest tokens at each step. Default: {DEFAULT_ALTERNATIVES}.",
            min=0,
            max=MAX_ALTERNATIVES,
            metavar="N",
        ),
    ] = DEFAULT_ALTERNATIVES
    full: Annotated[bool, option("Output", "Fold nothing in tables.", "--full")] = False


@dataclass
class JobOptions:
    resume: Annotated[bool, option("Long jobs", "Finish the job whose records are in --out.", "--resume")] = False
    shard: Annotated[str | None, option("Long jobs", "Take every N-th prompt, from the I-th.", metavar="I/N")] = None
    ray: Annotated[
        str | None,
        option(
            "Long jobs",
            "Spread the prompts over a Ray cluster; with no address, over this machine.",
            metavar="[ADDRESS]",
        ),
    ] = None
    workers: Annotated[
        int | None,
        option(
            "Long jobs",
            "Ray workers. Default: one for each GPU, else for each node and at least 2.",
            min=1,
            max=4096,
            metavar="N",
        ),
    ] = None


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare `--ray` is given one here."""
    filled = list(arguments)
    for at, word in enumerate(arguments[: arguments.index("--") if "--" in arguments else None]):
        if word == "--ray" and not re.fullmatch(
            r"auto|local|\w+://\S+|[^\s-]\S*:\d+", "".join(arguments[at + 1 : at + 2])
        ):
            filled[at] = f"--ray={LOCAL}"
    return filled


def unescape(text: str) -> str:
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
