"""Options that choose the model and how it runs, and the loading of the model that they or a record name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from decodecli import DecodeError, Output, Workbench
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.errors import as_flag
from decodecli.models.devices import Dtype
from decodecli.models.loading import RunnerChoice
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.records.identity import (
    Runtime,
    is_named,
    is_remote,
    is_url,
    needs_local_model,
    recorded_adapter,
    recorded_model,
)

_MODEL_HELP = (
    "A Hub name, folder, GGUF file or server's URL. A name or folder may be a PEFT adapter. A GGUF model is FILE.gguf, "
    "OWNER/REPO:Q4_K_M or ollama:NAME. A server, for run, compare, sweep and tune, is http://HOST:PORT/v1, with #MODEL "
    f"after it if it has several. Default: the profile's, or {DEFAULT_MODEL}."
)
_REVISION_HELP = "A branch, tag or commit on the Hub."
_RUNNER_HELP = (
    "auto, fast, generic or llama.cpp. auto is fast where it can, and llama.cpp for a GGUF file if that is installed. "
    "fast and generic dequantise a GGUF file."
)


def byte_size(flag: str, text: str) -> int:
    try:
        # pydantic would accept the start of "1,5GB" and ignore the rest.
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
        option("Model", "A PEFT adapter, for --model or for the base model that it names.", metavar="FOLDER"),
    ] = None
    trust_remote_code: Annotated[
        bool, option("Model", "Run code that comes with the model.", "--trust-remote-code")
    ] = False
    device: Annotated[str, option("Model", "cpu, cuda, cuda:N or mps. Default: the best one.", metavar="NAME")] = "auto"
    dtype: Annotated[
        Dtype,
        option(
            "Model", "auto (float32 on a CPU, else the checkpoint's), float32, bfloat16 or float16.", metavar="TYPE"
        ),
    ] = "auto"
    runner: Annotated[RunnerChoice, option("Model", _RUNNER_HELP, metavar="NAME")] = "auto"
    batch_size: Annotated[
        int | None,
        option(
            "Model",
            "The most sequences in a batch. Default: 32 for a causal model on the CPU kernel, 64 on libllama, or 128.",
            min=1,
            metavar="N",
        ),
    ] = None
    cache_size: Annotated[
        int | None,
        option(
            "Model",
            "The size of the prefix cache, such as 500MB. Default: 1GiB.",
            parser=partial(byte_size, "--cache-size"),
            metavar="SIZE",
        ),
    ] = None
    pool_size: Annotated[
        int | None,
        option(
            "Model",
            "A fixed size for the whole KV cache. Default: up to half of a GPU's memory, or no limit on a CPU.",
            parser=_pool_size,
            metavar="SIZE",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(LoadingOptions)}


@dataclass
class _OneModel:
    model: Annotated[str | None, option("Model", _MODEL_HELP, "--model", "-m", metavar="NAME")] = None
    revision: Annotated[str | None, option("Model", _REVISION_HELP)] = None


@dataclass
class _SeveralModels:
    model: Annotated[
        list[str] | None, option("Model", f"{_MODEL_HELP} May be repeated.", "--model", "-m", metavar="NAME")
    ] = None
    revision: Annotated[
        list[str] | None,
        option("Model", f"{_REVISION_HELP} Repeat it with MODEL= to give each its own.", metavar="[MODEL=]REVISION"),
    ] = None


@dataclass
class ModelOptions(LoadingOptions, _OneModel):
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Workbench`."""
        return super().arguments() | {"revision": self.revision}


@dataclass
class ModelsOptions(LoadingOptions, _SeveralModels):
    def arguments(self) -> dict[str, Any]:
        """The arguments for `ModelPool`. They are `Workbench`'s, except that the revision may be one for each model."""
        given = self.revision or []
        if not any("=" in text for text in given):
            if len(given) > 1:
                say(f"--revision is given {len(given)} times; only the last, {given[-1]!r:.60}, is used")
            return super().arguments() | {"revision": given[-1] if given else None}
        revisions: dict[str, str] = {}
        for text in given:
            model, _, revision = text.rpartition("=")
            if model not in (self.model or ()) or model in revisions or not revision:
                raise DecodeError(f"--revision {text}: expected MODEL=REVISION, once for each --model that has one")
            revisions[model] = revision
        return super().arguments() | {"revision": revisions}

    def each(self) -> list[ModelOptions]:
        """The options of each model. If none is named, there is one entry, which has no model."""
        arguments = self.arguments()
        revision = arguments.pop("revision")
        models: Sequence[str | None] = self.model or [None]
        return [
            ModelOptions(model, revision.get(model) if isinstance(revision, dict) else revision, **arguments)
            for model in models
        ]


def refuse_servers(models: Iterable[str | None], command: str) -> None:
    if any(map(is_url, models)):
        raise needs_local_model(command)


def refuse_replay(options: ModelOptions, record: Output, command: str) -> None:
    """A server's record cannot be replayed, and no record can be replayed on a server."""
    if is_remote(record.runtime):
        raise needs_local_model(f"the record is from a server, but {command}")
    refuse_servers([options.model or record.runtime["model"]], command)


def load_workbench(options: ModelOptions) -> Workbench:
    """Load a local model. The name may have come from a profile or a record, so it is never taken for a server."""
    refuse_servers([options.model or options.adapter], "this command")
    return Workbench(options.model or options.adapter or DEFAULT_MODEL, **options.arguments())


def load_as_recorded(options: ModelOptions, record: Output) -> Workbench:
    """Load a record's model with its revision, dtype and runner, unless flags say otherwise or that fails."""
    runtime = record.runtime
    if options.model is None:
        plain = _with_recorded_model(options, runtime)
    elif is_named(runtime, options.model):
        plain = options
    else:
        return load_workbench(options)
    try:
        return load_workbench(_run_as_recorded(plain, runtime))
    except DecodeError as error:
        bench = load_workbench(plain)
        say(f"cannot load the model as recorded: {error.describe(as_flag)}")
        return bench


def _with_recorded_model(options: ModelOptions, runtime: Runtime) -> ModelOptions:
    model = recorded_model(runtime)
    adapter = options.adapter or recorded_adapter(runtime)
    if runtime.get("in_memory"):
        say(f"the record's model was in memory, so {model}, which it began as, stands in; name another with --model")
    return replace(options, model=model, adapter=adapter)


def _run_as_recorded(options: ModelOptions, runtime: Runtime) -> ModelOptions:
    if options.revision is None and runtime.get("revision") and options.model == runtime["model"]:
        options = replace(options, revision=str(runtime["revision"]))
    if options.dtype == "auto":
        options = replace(options, dtype=runtime.get("dtype", "auto"))
    if options.runner == "auto":
        options = replace(options, runner=runtime.get("runner", "auto"))
    return options
