"""Writes a command's options as a study file, with the seed and the models' revisions that the run really used."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from decodecli.cli.study_file.keys import FORMAT, OUTPUTS, options_by_key, why_flag_only
from decodecli.cli.study_file.paths import Relocation
from decodecli.cli.study_file.reading import study_file_of, typed_flags
from decodecli.cli.terminal import say
from decodecli.files.text import STDIN
from decodecli.profiles.profile import Profile
from decodecli.records.identity import Runtime
from decodecli.render.safe import inline

# These options say where results go, or suit one machine. They change no result, so they are not saved.
_NOT_SAVED = (*OUTPUTS, "format", "full", "device", "batch_size", "cache_size", "pool_size", "concurrency")
_CHANGE_RESULTS = ("plugin", "trust_remote_code", "grade", "model", "judge")  # If flags only, a comment gives these.


class _Dumper(yaml.SafeDumper):
    """Writes a text such as 0.5 without quotes, since the reader takes each value as a flag would."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }


def as_study_file(
    context: Any, path: Path, cells: Sequence[Profile], seed: int | None, runtimes: Mapping[str, Runtime]
) -> str:
    """The text of the file at `path`. `seed` is the one that the run picked, and `runtimes` are its models'."""
    options = options_by_key(context.command)
    given = _given_options(context) | ({} if seed is None else {"seed": [str(seed)]})
    given |= _pinned_models(given, cells, runtimes)
    relocation = Relocation(Path(), path.parent)
    saved: dict[str, Any] = {"schema": str(FORMAT)}
    flags: list[str] = []
    for key, texts in given.items():
        option = options[key]
        if not why_flag_only(key, texts):
            moved = [relocation.option(option, text) for text in texts]
            saved[key] = moved if len(moved) > 1 else moved[0]
        elif key in _CHANGE_RESULTS:
            flags += option.opts[:1] if option.is_flag else [word for text in texts for word in (option.opts[0], text)]
    if "template_name" in saved:
        saved["template"] = dict(zip(given["template_name"], given["template"], strict=True))
        del saved["template_name"]

    if flags:
        say(f"a study file cannot hold {inline(shlex.join(flags))}, so pass that whenever you run {path}")
    if STDIN in given.get("prompts", ()) or not given.keys() & {"prompt", "prompts"}:
        say(f"{path} does not hold prompts that came from standard input")
    if relocation.moved:
        say(f"{path} needs {', '.join(relocation.moved)}")
    command = shlex.join(["decode", context.command.name, "--study", path.name, *flags])
    body = yaml.dump(saved, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    return f"# To run this study: {command.encode('unicode_escape').decode()}\n{body}"


def _given_options(context: Any) -> dict[str, list[str]]:
    """The values of the options that flags or a study file gave, as they would be typed."""
    earlier = study_file_of(context)
    keys = [*(earlier.used if earlier else ()), *typed_flags(context)]
    given = {}
    for key, option in options_by_key(context.command).items():
        value = context.params[option.name]
        if key in keys and key not in _NOT_SAVED:
            listed = value if option.multiple else [value]
            given[key] = [str(one).lower() if isinstance(one, bool) else str(one) for one in listed]
    if context.params["argument"] is not None:
        given["prompt"] = [context.params["argument"]]
    return given


def _pinned_models(
    given: Mapping[str, list[str]], cells: Sequence[Profile], runtimes: Mapping[str, Runtime]
) -> dict[str, list[str]]:
    """Name the model even if it was the default, and give each model from the Hub the commit that was loaded."""
    used = list(dict.fromkeys(str(cell.about.model) for cell in cells))
    is_named_elsewhere = any(cell.given["model"].origin not in ("--model", "the default") for cell in cells)
    if is_named_elsewhere or ("adapter" in given and "model" not in given):
        say("the study file has no revision for a model that --model did not name")
        return {}
    pinned = {"model": given.get("model", used)}
    # An adapter that is given as the model has its own revision, and the runtime's is that of its base model.
    commits = {
        model: runtime.get("revision" if runtime.get("model") == model else "adapter_revision")
        for model, runtime in runtimes.items()
    }
    if revisions := [f"{model}={commits[model]}" for model in pinned["model"] if commits.get(model)]:
        pinned["revision"] = revisions
    return pinned
