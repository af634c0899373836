from typing import Annotated

from decodecli.cli.decoding import decode
from decodecli.cli.options import InputOptions, KeyOptions, ModelOptions, OutputOptions, profile_option, with_groups
from decodecli.errors import DecodeError
from decodecli.profiles.resolve import ProfileSpec, resolve


@with_groups
def run(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    output: OutputOptions,
    profile: Annotated[list[str] | None, profile_option("Default: greedy.")] = None,
) -> int:
    """Decode with one profile, and show every token's scores."""
    if profile and len(profile) > 1:
        raise DecodeError("run takes one profile; for several, use decode compare")
    flags = keys.settings()
    # Extending it keeps greedy's prompt, but lets --strategy give the name.
    spec: ProfileSpec = profile[0] if profile else {"extends": "greedy"} if "strategy" in flags else "greedy"
    return decode(resolve(spec, flags), model, inputs, output, comparing=False)
