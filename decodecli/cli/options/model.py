"""Options that choose the model and how it runs."""

from dataclasses import dataclass
from typing import Annotated

from decodecli.cli.options.groups import option
from decodecli.models.devices import Dtype
from decodecli.models.model import RunnerChoice
from decodecli.workbench.workbench import DEFAULT_MODEL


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
