"""Options that choose the model and how it runs."""

import re
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from decodecli.cli.options.groups import option
from decodecli.errors import DecodeError
from decodecli.models.devices import Dtype
from decodecli.models.model import RunnerChoice
from decodecli.profiles.common import DEFAULT_MODEL

_MODEL_HELP = f"Hub name or folder, of a model or a PEFT adapter. Default: the profile's, else {DEFAULT_MODEL}."


def byte_size(flag: str, text: str) -> int:
    try:
        # The library would take the start of "1,5GB" and pass over the rest.
        if re.fullmatch(r"[0-9]*\.?[0-9]+ ?([kmgt]i?)?b?", text, re.IGNORECASE):
            return int(TypeAdapter(ByteSize).validate_python(text if text[-1] in "bB" else f"{text}B"))
    except ValidationError:
        pass
    raise DecodeError(f"{flag} {text}: expected a size such as 0, 500MB or 2GiB")


def _pool_size(text: str) -> int:
    if size := byte_size("--pool-size", text):
        return size
    raise DecodeError("--pool-size 0 would hold no token", "to keep nothing for reuse, pass --cache-size 0")


@dataclass
class LoadingOptions:
    adapter: Annotated[
        str | None,
        option("Model", "A PEFT adapter for the --model, else for the base that it names.", metavar="FOLDER"),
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
        option(
            "Model",
            "Most rows in one pass. Default: 32 for a causal model on the kernel, else 128.",
            min=1,
            metavar="N",
        ),
    ] = None
    cache_size: Annotated[
        int | None,
        option(
            "Model",
            "Memory for reusing what was read, such as 500MB or 2GiB; 0 keeps nothing. Default: 1GiB.",
            parser=partial(byte_size, "--cache-size"),
            metavar="SIZE",
        ),
    ] = None
    pool_size: Annotated[
        int | None,
        option(
            "Model",
            "Memory for a model's whole cache, in use or kept. Default: up to half of a GPU's; as needed on a CPU.",
            parser=_pool_size,
            metavar="SIZE",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """For `Workbench`, whichever the model."""
        return {field.name: getattr(self, field.name) for field in fields(LoadingOptions)}


@dataclass
class _OneModel:
    model: Annotated[str | None, option("Model", _MODEL_HELP, "--model", "-m")] = None


@dataclass
class _SeveralModels:
    model: Annotated[list[str] | None, option("Model", f"{_MODEL_HELP} May be repeated.", "--model", "-m")] = None


@dataclass
class ModelOptions(LoadingOptions, _OneModel):
    pass


@dataclass
class ModelsOptions(LoadingOptions, _SeveralModels):
    pass
