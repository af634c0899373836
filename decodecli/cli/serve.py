import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from decodecli import DecodeError, Output
from decodecli.cli.destination import Destination
from decodecli.cli.options.model import ModelOptions, load_workbench
from decodecli.cli.options.profiles import profile_option
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.errors import RunError, needs_extra
from decodecli.jobs.resume import whole_records
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.profiles.resolve import agreed, resolve
from decodecli.render.sinks import JsonLinesSink

_KEY = "DECODE_API_KEY"


def serve(
    model: ModelOptions,
    profile: Annotated[list[str] | None, profile_option("Served beside the shipped ones; may be repeated.")] = None,
    host: Annotated[str, option("Server", f"Any but loopback needs {_KEY}. Default: 127.0.0.1.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 picks a free one. Default: 8000.", min=0, max=65535, metavar="N")] = 8000,
    log: Annotated[
        Path | None, option("Server", "Add each output to these JSON Lines records.", metavar="FILE")
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("Server", "Another name that clients reach it by; may be repeated.", metavar="NAME")
    ] = None,
    cors: Annotated[
        list[str] | None, option("Server", "Let web pages of this origin use it; may be repeated.", metavar="ORIGIN")
    ] = None,
) -> int:
    """Keep a model warm behind OpenAI's API, with a profile as the model's name.

    Examples:
        decode serve --log traffic.jsonl
        decode serve -m openai-community/gpt2 -p mine.yaml --port 8080
    """
    for module in ("fastapi", "uvicorn"):
        needs_extra(module, "serve")
    from decodecli.server import desk, guard, listening, menu

    api_key = os.environ.get(_KEY, "").strip() or None
    if api_key is None and not guard.is_loopback(host):
        raise DecodeError(
            f"--host {host} can be reached from other machines", f"set {_KEY} to a key that clients must send"
        )
    profiles = resolve(profile) if profile else []
    name = model.model or agreed(profiles, "model", "a server has one, so give it with --model") or model.adapter
    name = name or DEFAULT_MODEL

    with ExitStack() as stack:
        listener = stack.enter_context(listening.bound(host, port))
        records = _Log(stack, log)
        bench = load_workbench(replace(model, model=name))
        offered = menu.Menu(bench, name, profiles)
        server = listening.Server(
            offered,
            stack.enter_context(desk.Desk(bench, records.add)),
            guard.Guard(host, api_key, allow_host or (), cors or ()),
        )
        server.on_start = lambda: say(f"serving {name} at {listening.url_of(listener)}; Ctrl-C ends it")
        server.run([listener])
    if records.lost:
        raise RunError(f"{records.lost:,} of the outputs could not be written to {log}")
    return 0


class _Log:
    """It goes on after the file's last whole record. A write that fails does not fail the request."""

    def __init__(self, stack: ExitStack, path: Path | None) -> None:
        self.lost = 0
        self._sink = None
        if path is None:
            return
        if path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise DecodeError(f"--log takes JSON Lines, so name a .jsonl file, not {path}")
        destination = stack.enter_context(Destination(path, resume=True))
        if path.is_file():
            destination.keep(max((end for _, end in whole_records(path)), default=0))
        destination.choose_format("jsonl", "jsonl")
        self._sink = JsonLinesSink(destination.write)

    def add(self, output: Output) -> None:
        try:
            if self._sink:
                self._sink.add(output)
        except (RunError, OSError) as error:
            self.lost += 1
            if self.lost == 1:
                say(f"{error}; requests are still answered", "error")
