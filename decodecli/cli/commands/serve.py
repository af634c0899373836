import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from decodecli import DecodeError, EngineThread, Output
from decodecli.cli.destination import Destination
from decodecli.cli.options.model import ModelOptions, load_workbench, refuse_servers
from decodecli.cli.options.profiles import profile_option
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.errors import InputError, RunError, needs_extra
from decodecli.files.rows import parse_json
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.profiles.resolve import agreed, resolve
from decodecli.records.saved import starts_a_record
from decodecli.render.sinks import JsonLinesSink

_API_KEY = "DECODE_API_KEY"


def serve(
    model: ModelOptions,
    profile: Annotated[list[str] | None, profile_option("Serve this profile too. May be repeated.")] = None,
    host: Annotated[
        str, option("Server", f"The address to listen on. Any but loopback needs {_API_KEY}.", metavar="HOST")
    ] = "127.0.0.1",
    port: Annotated[
        int, option("Server", "The port, or 0 for any free one. Default: 8000.", min=0, max=65535, metavar="N")
    ] = 8000,
    log: Annotated[Path | None, option("Server", "Append each output to this JSON Lines file.", metavar="FILE")] = None,
    allow_host: Annotated[
        list[str] | None, option("Server", "Accept this host name too. May be repeated.", metavar="NAME")
    ] = None,
    cors: Annotated[
        list[str] | None, option("Server", "Allow web pages from this origin. May be repeated.", metavar="ORIGIN")
    ] = None,
) -> int:
    """Serve OpenAI's API, with profiles as the model names.

    Examples:
        decode serve --log traffic.jsonl
        decode serve -m openai-community/gpt2 -p mine.yaml --port 8080
    """
    for module in ("fastapi", "uvicorn"):
        needs_extra(module, "serve")
    from decodecli.server import listening, security
    from decodecli.server.profiles import ServedProfiles

    api_key = os.environ.get(_API_KEY, "").strip() or None
    if api_key is None and not security.is_loopback(host):
        raise DecodeError(
            f"--host {host} can be reached from other machines", f"set {_API_KEY} to a key that clients must send"
        )
    profiles = resolve(profile) if profile else []
    name = model.model or agreed(profiles, "model", "choose one with --model") or model.adapter
    name = name or DEFAULT_MODEL
    refuse_servers([name], "serve")

    with ExitStack() as stack:
        listener = stack.enter_context(listening.bind(host, port))
        records = _RecordLog(stack, log)
        bench = load_workbench(replace(model, model=name))
        served = ServedProfiles(bench, name, profiles)
        access = security.AccessControl(host, api_key, allow_host or (), cors or ())
        server = listening.Server(stack.enter_context(EngineThread(bench)), served, access, records.add)
        server.on_start = lambda: say(f"serving {name} at {listening.url_of(listener)}; press Ctrl-C to stop")
        server.run([listener])
    if records.lost:
        raise RunError(f"{records.lost:,} of the outputs could not be written to {log}")
    return 0


class _RecordLog:
    """Appends records after the file's last complete one. A write that fails does not fail the request."""

    def __init__(self, stack: ExitStack, path: Path | None) -> None:
        self.lost = 0
        self._sink = None
        if path is None:
            return
        if path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise DecodeError(f"--log writes JSON Lines, which {path} is not", "name a .jsonl file")
        destination = stack.enter_context(Destination(path, resume=True))
        if path.is_file():
            destination.keep(_size_to_keep(path))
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


def _size_to_keep(path: Path) -> int:
    """The size of a log without any record that a killed server left unfinished. Only its last line is parsed."""
    size = 0
    last = b""
    with path.open("rb") as file:
        for line in file:
            size += len(line)
            last = line if line.strip() else last
    text = last.decode("utf-8-sig", errors="replace")
    with suppress(ValueError):
        if not last or isinstance(parse_json(text), dict):
            return size
    if last.endswith(b"\n") or not starts_a_record(text):
        raise InputError(f"the last line of {path} is not a record", "delete that line", "name another file")
    say(f"the last record of {path} is cut short, as when a server is killed, so it is removed")
    return size - len(last)
