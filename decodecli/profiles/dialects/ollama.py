"""An Ollama Modelfile. Ollama runs a GGUF model with llama.cpp's samplers, in their default order."""

import re
from collections.abc import Mapping
from typing import Any

from decodecli.profiles.dialects import chat, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import check_order
from decodecli.profiles.profile import Profile

_ORDER = [*shared.PENALTY_WINDOWS, "top_k", "top_p", "min_p", "temperature"]
_INSTRUCTIONS = ("FROM", "TEMPLATE", "SYSTEM")  # Every other key of the result is a PARAMETER.
_PLACEHOLDER = "./model.gguf"
_QUOTE = '"""'


def from_profile(ledger: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or Ollama's defaults and the base model's would fill them in."""
    result = ledger.result
    _write_base(ledger, profile)
    _write_template(ledger, profile)
    if "system" in ledger.unread:
        _write_text(ledger, "SYSTEM", ledger.take("system"), source="system")

    strategy = shared.take_strategy(ledger)
    ledger.carry(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    if strategy == "greedy":
        result["temperature"] = 0.0
    shared.write_penalties_as_llama_cpp(ledger)
    if result["repeat_last_n"]:
        ledger.note("older releases run some models on a sampler of their own, which ignores the penalties")
    result["num_predict"] = ledger.take("max_new_tokens", 64)
    shared.write_seed(ledger, 2**31)
    _write_stops(ledger)
    check_order(ledger, profile, _ORDER)


def render(settings: Mapping[str, Any]) -> str:
    lines = []
    for key, value in settings.items():
        start = key if key in _INSTRUCTIONS else f"PARAMETER {key}"
        values = value if isinstance(value, list) else [value]
        lines += [f"{start} {_spell(key, one)}\n" for one in values]
    return "".join(lines)


def _spell(key: str, value: str | float) -> str:
    if not isinstance(value, str):
        return str(value)
    if key == "FROM" and re.fullmatch(r"[\w./:@~-]+", value):
        return value
    return f"{_QUOTE}{value}{_QUOTE}"


def _can_hold(ledger: Conversion, key: str, text: str) -> bool:
    """A Modelfile has no escapes. A text that closed its quotes would have its next lines read as instructions."""
    if re.search(_QUOTE + r"\s*[\r\n]", text):
        ledger.lose(key, f"a Modelfile cannot hold a line that ends with {_QUOTE}")
        return False
    for character in text:
        if not character.isprintable() and character not in "\t\r\n":
            ledger.lose(key, f"a Modelfile drops the character U+{ord(character):04X}")
            return False
    return True


def _write_text(ledger: Conversion, instruction: str, text: str, *, source: str) -> None:
    if _can_hold(ledger, source, text):
        ledger.result[instruction] = text


def _write_base(ledger: Conversion, profile: Profile) -> None:
    ledger.result["FROM"] = _PLACEHOLDER
    if profile.about.model is not None:
        _write_text(ledger, "FROM", profile.about.model, source="model")
    ledger.note(f"FROM is {ledger.result['FROM']}; it must name a GGUF file, a folder or one of Ollama's own models")


def _write_template(ledger: Conversion, profile: Profile) -> None:
    """A chat keeps the base model's template. Raw text gets one that adds only the prefix."""
    ledger.drop(["chat"])
    prefix = ledger.take("prefix", "")
    if profile.common.chat is not False:
        if prefix:
            ledger.lose("prefix", "a Modelfile's messages come before the prompt; it has a place only with chat: false")
        return
    ledger.result["TEMPLATE"] = "{{ .Prompt }}"
    if prefix:
        literal = prefix.replace("{{", '{{ "{{" }}')  # Two braces would open an action of Go's templates.
        _write_text(ledger, "TEMPLATE", "{{ .Prompt }}" + literal, source="prefix")
        chat.note_prefix(ledger)


def _write_stops(ledger: Conversion) -> None:
    stops = [stop for stop in ledger.take("stop_strings", []) if _can_hold(ledger, "stop_strings", stop)]
    if stops:
        ledger.result["stop"] = stops
        ledger.note("these stops replace the base model's own; add any that it needs")
