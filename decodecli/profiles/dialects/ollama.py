"""An Ollama Modelfile. Ollama runs a GGUF model with llama.cpp's samplers, in their default order."""

import re
from collections.abc import Mapping
from typing import Any

from decodecli.profiles.dialects import chat, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import check_order
from decodecli.profiles.profile import Profile

_ORDER = [*shared.PENALTY_WINDOWS, "top_k", "top_p", "min_p", "temperature"]
_INSTRUCTIONS = ("FROM", "TEMPLATE", "SYSTEM")  # Every other key of the result is a PARAMETER.
_QUOTE = '"""'


def from_profile(conversion: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or Ollama's defaults and the base model's would fill them in."""
    result = conversion.result
    result["FROM"] = "./model.gguf"
    if profile.about.model is not None:
        _write_text(conversion, "FROM", profile.about.model, key="model")
    conversion.note(f"FROM is {result['FROM']}; it must name a GGUF file, a folder or one of Ollama's own models")
    _write_template(conversion, profile)
    if "system" in conversion.pending:
        _write_text(conversion, "SYSTEM", conversion.take("system"), key="system")

    strategy = shared.take_strategy(conversion)
    conversion.copy(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    if strategy == "greedy":
        result["temperature"] = 0.0
    shared.write_penalties_as_llama_cpp(conversion)
    if result["repeat_last_n"]:
        conversion.note("older releases of Ollama run some models on their own sampler, which ignores the penalties")
    result["num_predict"] = conversion.take("max_new_tokens", 64)
    shared.write_seed(conversion, 2**31)
    if stops := [stop for stop in conversion.take("stop_strings", []) if _can_hold(conversion, "stop_strings", stop)]:
        result["stop"] = stops
        conversion.note("these stops replace the base model's own; add any that it needs")
    check_order(conversion, profile, _ORDER)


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


def _can_hold(conversion: Conversion, key: str, text: str) -> bool:
    """Whether a Modelfile can hold the text. There are no escapes, so text after a closing quote is an instruction."""
    if re.search(_QUOTE + r"\s*[\r\n]", text):
        conversion.lose(key, f"a Modelfile cannot hold a line that ends with {_QUOTE}")
        return False
    for character in text:
        if not character.isprintable() and character not in "\t\r\n":
            conversion.lose(key, f"a Modelfile drops the character U+{ord(character):04X}")
            return False
    return True


def _write_text(conversion: Conversion, instruction: str, text: str, *, key: str) -> None:
    if _can_hold(conversion, key, text):
        conversion.result[instruction] = text


def _write_template(conversion: Conversion, profile: Profile) -> None:
    """A chat keeps the base model's template. Raw text gets one that adds only the prefix."""
    conversion.drop(["chat"])
    prefix = conversion.take("prefix", "")
    if profile.common.chat is not False:
        if prefix:
            conversion.lose("prefix", "a Modelfile can hold a prefix only with chat: false")
        return
    conversion.result["TEMPLATE"] = "{{ .Prompt }}"
    if prefix:
        literal = prefix.replace("{{", '{{ "{{" }}')  # Two braces would open an action of Go's templates.
        _write_text(conversion, "TEMPLATE", "{{ .Prompt }}" + literal, key="prefix")
        chat.note_prefix(conversion)
