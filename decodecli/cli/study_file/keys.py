"""Which of a command's options a study file may hold. The file may come from anyone, so it must run no code."""

from collections.abc import Iterable
from typing import Any

from decodecli.records.identity import is_url

FORMAT = 1  # The value of the optional key `schema`.
OUTPUTS = ("out", "report", "save")  # The keys that name files to write.
MODELS = ("model", "adapter", "judge")

# These options are flags only, each for the given reason.
FLAGS_ONLY = {
    "plugin": "would run code",
    "trust_remote_code": "would run code",
    "ray": "would send the prompts to another machine",
    "overwrite": "could destroy a file",
    **dict.fromkeys(("resume", "shard", "workers", "dry_run", "quiet", "save_study"), "describes one run, not a study"),
    "study": "would name another study file",
}


def options_by_key(command: Any) -> dict[str, Any]:
    """A command's options, by the long flag's name with underscores. An option with no long flag uses its own name."""
    options = [one for one in command.params if one.param_type_name == "option"]
    return {key_of(one): one for one in options}


def key_of(option: Any) -> str:
    return next((flag[2:].replace("-", "_") for flag in option.opts if flag.startswith("--")), str(option.name))


def takes_pairs(option: Any) -> bool:
    """Whether the option's values look like NAME=VALUE, so that a file may give them as a mapping."""
    return "=" in (option.metavar or "")


def why_flag_only(key: str, texts: Iterable[str] = ()) -> str | None:
    """Why a file may not give this key, or may not give it these values."""
    if key == "grade" and any("command:" in text.lower() for text in texts):
        return "would run a command"
    if key in (*MODELS, "prompts") and any(map(is_url, texts)):
        return "names a URL"
    return FLAGS_ONLY.get(key)
