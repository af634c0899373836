"""The check `sampler`: finds the settings that a server really sampled with, and compares them with those asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from decodecli.diffing.check import Check
from decodecli.errors import InputError
from decodecli.profiles.dialects import translate
from decodecli.profiles.resolve import ProfileSpec
from decodecli.prompts.prompt import PromptSpec
from decodecli.workbench.workbench import Workbench


def read_request(path: str | Path) -> dict[str, Any]:
    """An application's request to a server, in the engine's own fields. Any prompt or model in it is not used."""
    request = translate.read(Path(path), "openai")
    if not isinstance(request.get("options", {}), dict):
        raise InputError(f"options in {path} should hold settings by name")
    return request


def check_sampler(
    server: Workbench,
    scorer: Workbench,
    prompts: Sequence[PromptSpec],
    *,
    profile: ProfileSpec | None = None,
    request: Mapping[str, Any] | None = None,
    tokens: int = 2000,
    seed: int = 0,
    scorer_is_the_servers_model: bool = False,
) -> Check:
    """Draw about `tokens` tokens from `server`, and find the sampler under which they are likeliest.

    `scorer` is a local model: the server's own file if `scorer_is_the_servers_model`, and otherwise the reference.
    `prompts` are anything that `Workbench.generate` takes, and are used as often as needed.
    The server gets the fields of `request` as they are, or else those of `profile`. With neither, it gets a profile
    that can reveal both a dropped and an added filter.

    The result's figures are `asked`, `found` and `intervals`, each by setting, and `tokens`. The status is `skipped`
    if the samples cannot tell. Raises `DecodeError` for a profile that the server cannot honour, or if it is gone.
    """
    return Check("skipped", "the sampler cannot be checked yet")
