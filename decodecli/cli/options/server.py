"""Options for a model that is on a server."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from decodecli.cli.typer_app import option
from decodecli.records.identity import is_url
from decodecli.remote.address import DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT, Address, Engine, check_key_has_one_owner

_PANEL = "A server as the model"


@dataclass
class ServerOptions:
    engine: Annotated[
        Engine | None,
        option(_PANEL, "The server's dialect: llama.cpp, vllm, ollama or openai. Default: detected.", metavar="NAME"),
    ] = None
    concurrency: Annotated[
        int | None,
        option(_PANEL, f"The most requests in flight. Default: {DEFAULT_CONCURRENCY}.", min=1, max=1024, metavar="N"),
    ] = None
    lossy: Annotated[
        bool, option(_PANEL, "Leave out the settings that the server cannot honour, rather than fail.", "--lossy")
    ] = False
    request_timeout: Annotated[
        float | None,
        option(_PANEL, f"The longest that one reply may take. Default: {DEFAULT_TIMEOUT:g}.", metavar="SECONDS"),
    ] = None

    def for_each(self, models: Iterable[str]) -> dict[str, dict[str, Any]]:
        """The keyword arguments for `Workbench`, for each URL among the values of `--model`."""
        urls = list(filter(is_url, models))
        check_key_has_one_owner(list(map(Address.parse, urls)))
        return dict.fromkeys(urls, vars(self))
