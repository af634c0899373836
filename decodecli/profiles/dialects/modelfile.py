"""The syntax of Ollama's Modelfile. Its settings are a mapping of instructions, in capitals, and of parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from decodecli.errors import DecodeError, log, suggest
from decodecli.profiles import values

INSTRUCTIONS = (
    "FROM",
    "TEMPLATE",
    "SYSTEM",
    "ADAPTER",
    "DRAFT",
    "LICENSE",
    "RENDERER",
    "PARSER",
    "REQUIRES",
    "MESSAGE",
)

_QUOTE = '"""'
_COMMENTS = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")
_HEAD = re.compile(r"(?:(PARAMETER|MESSAGE)[ \t]+(\w+)|(\S+))[ \t]*", re.IGNORECASE)
# There are no escapes. A quoted value ends at the first line that ends with its quotes.
_VALUE = re.compile(r'(?:"""(.*?)"""|"(?!"")(.*?)"|(?!")([^\r\n]*))[ \t]*(?:[\r\n]|\Z)', re.DOTALL)


def is_modelfile(text: str) -> bool:
    """Whether the text starts with a word that is not a key, as no JSON or YAML mapping does."""
    return bool(re.match(rf"{_COMMENTS.pattern}\w+[ \t]++(?!:)", text))


def parse(text: str, name: str) -> dict[str, Any]:
    """`stop` and `MESSAGE` collect their values. Of any other repeated key the last one counts, as in Ollama."""
    if dropped := _dropped_character(text):
        log.warning("%s has characters that Ollama drops, such as %s, so they are dropped here too", name, dropped)
    if not re.search(r"(?<!\r)\n", text):  # The carriage returns are the file's line ends, and no part of its texts.
        text = re.sub(r"\r\n?", "\n", text)
    settings: dict[str, Any] = {}
    for instruction, word, value, place in _entries("".join(filter(_is_kept, text)), name):
        if instruction == "MESSAGE":
            settings.setdefault("MESSAGE", []).append({"role": word, "content": value})
        elif instruction != "PARAMETER":
            settings[instruction] = value
        elif word == "stop":
            settings.setdefault("stop", []).append(value)
        elif word != word.lower():
            raise DecodeError(f"Ollama has no parameter {word}", "write it in lower case").at(place)
        elif re.fullmatch(r"[\w.+-]+", value):
            settings[word] = values.read_untyped(value, place)
        else:
            fixes = "write a number with a decimal point", "put a comment on a line of its own"
            raise DecodeError(f"{word} should be one number, got {value!r:.60}", *fixes).at(place)
    return settings


def _entries(text: str, name: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield each instruction, the parameter or role that follows it, its value, and its file and line."""
    at = 0
    line = 1
    while (comments := _COMMENTS.match(text, at)) and (head := _HEAD.match(text, comments.end())):
        line += comments[0].count("\n")
        place = f"{name}:{line}"
        instruction = (head[1] or head[3]).upper()
        if not head[1] and instruction in ("PARAMETER", "MESSAGE"):
            raise DecodeError(f"{instruction} needs a name and a value").at(place)
        if not head[1] and instruction not in INSTRUCTIONS:
            fix = suggest(instruction, map(str.lower, (*INSTRUCTIONS, "PARAMETER"))) or "start the line with PARAMETER"
            raise DecodeError(f"{head[3]!r:.60} is not an instruction of a Modelfile", fix).at(place)
        value = _VALUE.match(text, head.end())
        if value is None:
            raise DecodeError(f"the text of {instruction} has no closing quotes at the end of a line").at(place)
        yield instruction, head[2], value[1] or value[2] or (value[3] or "").strip(), place
        line += value[0].count("\n")
        at = value.end()


def render(settings: Mapping[str, Any]) -> str:
    lines = []
    for key, value in settings.items():
        start = key if key in INSTRUCTIONS else f"PARAMETER {key}"
        lines += [f"{start} {_spell(key, one)}\n" for one in (value if isinstance(value, list) else [value])]
    return "".join(lines)


def _spell(key: str, value: str | float) -> str:
    if not isinstance(value, str):
        return str(value)
    if key == "FROM" and re.fullmatch(r"[\w./:@~-]+", value):
        return value
    return f"{_QUOTE}{value}{_QUOTE}"


def why_not_held(text: str) -> str | None:
    """Why a Modelfile cannot hold the text, if it cannot. Text after a closing quote would be an instruction."""
    if re.search(_QUOTE + r"\s*[\r\n]", text):
        return f"a Modelfile cannot hold a line that ends with {_QUOTE}"
    if dropped := _dropped_character(text):
        return f"a Modelfile drops the character {dropped}"
    return None


def _dropped_character(text: str) -> str | None:
    return next((f"U+{ord(character):04X}" for character in text if not _is_kept(character)), None)


def _is_kept(character: str) -> bool:
    return character.isprintable() or character in "\t\r\n"
