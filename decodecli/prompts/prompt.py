"""One input, however it arrived."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from decodecli.errors import DecodeError

BODY_FIELDS = ("prompt", "messages", "prompt_ids")
FIELDS = (*BODY_FIELDS, "id", "prefix", "reference", "reference_ids")

_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*)\}")


@dataclass(frozen=True)
class Prompt:
    id: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None  # fed exactly as they are, even where there is text too
    prefix: str | None = None
    reference: str | None = None
    reference_ids: list[int] | None = None  # scored in place of the reference's text
    tools: list[dict[str, Any]] | None = None  # for the chat template, in place of the profile's
    chat_template_kwargs: dict[str, Any] | None = None  # likewise, key by key
    fields: dict[str, Any] = field(default_factory=dict)  # the input's other fields, as they were given
    error: str | None = None  # why it cannot run; it still gets a record, in its place
    row: int = 0  # 1-based place in the input, blank rows counted, so that text output can line up with it
    done: frozenset[tuple[str, int]] = frozenset()  # the profile and index of outputs that an earlier run saved
    seed: int | None = None  # the fresh seed that it had in that run

    @property
    def content(self) -> list[Any]:
        return [self.id, self.as_given, self.token_ids, self.prefix, self.reference]

    @property
    def as_given(self) -> str | list[dict[str, Any]] | None:
        return self.text if self.messages is None else self.messages


PromptSpec = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Prompt


def to_prompt(spec: object, position: int, template: str | None = None, where: str | None = None) -> Prompt:
    """Never raises: what is wrong with one prompt goes into its record."""
    if isinstance(spec, Prompt):
        return spec
    prompt = Prompt(str(position))
    try:
        record = _as_record(spec)
        if record.get("id") not in (None, ""):
            prompt = Prompt(_text(record, "id", numbers_too=True) or "")
        if template is not None:
            record = {**record, "prompt": fill(template, record), "messages": None, "prompt_ids": None}
        prompt = replace(prompt, text=_text(record, "prompt"), reference=_text(record, "reference", numbers_too=True))
        prompt = replace(prompt, prefix=_text(record, "prefix"), messages=_messages(record))
        prompt = replace(prompt, token_ids=_ids(record, "prompt_ids"), reference_ids=_ids(record, "reference_ids"))
        if prompt.text is not None and prompt.messages is not None:
            raise DecodeError("has both prompt and messages; keep one")
        if prompt.as_given is None and prompt.token_ids is None:
            if empty := [name for name in BODY_FIELDS if name in record]:
                raise DecodeError(f"its {empty[0]} is empty; fill it in, or remove the record")
            found = ", ".join(map(str, record)) or "nothing"
            raise DecodeError(f"needs prompt, messages or prompt_ids, but has {found}; rename one, or use --template")
    except DecodeError as error:
        return replace(prompt, error=f"{where}: {error}" if where else str(error))
    return prompt


def each(prompts: object) -> Iterator[object]:
    """What a program gave as `prompts`, one prompt at a time."""
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    part_of_one = isinstance(first, Integral) or (isinstance(first, Mapping) and {"role", "content"} <= first.keys())
    if part_of_one or isinstance(prompts, str | Mapping | Prompt):
        return iter([prompts])
    if not isinstance(prompts, Iterable):
        raise DecodeError(f"prompts should be text or an iterable of prompts, not {type(prompts).__name__}")
    return iter(prompts)


def numbered(specs: Iterable[object]) -> Iterator[Prompt]:
    seen: set[str] = set()
    for position, spec in enumerate(specs, 1):
        prompt = to_prompt(spec, position)
        if prompt.id in seen and not prompt.error:
            prompt = replace(prompt, error=f"the id {prompt.id!r} is repeated; give each prompt its own")
        seen.add(prompt.id)
        yield replace(prompt, row=prompt.row or position)


def placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def fill(template: str, record: Mapping[str, Any]) -> str:
    """Plain substitution, in one pass: other braces stay, and a field's own braces are never read."""
    by_name = {normal_name(name): value for name, value in record.items()}

    def substitute(match: re.Match[str]) -> str:
        value = record.get(match[1], by_name.get(normal_name(match[1])))
        if value is None and normal_name(match[1]) in by_name:
            raise DecodeError(f"--template names {match[0]}, which is empty here")
        if value is None:
            raise DecodeError(f"--template names {match[0]}, but the fields here are {', '.join(record)}")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return _PLACEHOLDER.sub(substitute, template)


def normal_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _as_record(spec: object) -> Mapping[str, Any]:
    spec = spec.tolist() if hasattr(spec, "tolist") else spec  # an array or tensor of ids
    if isinstance(spec, str):
        return {"prompt": spec}
    if isinstance(spec, Mapping):
        return {**{normal_name(name): value for name, value in spec.items() if normal_name(name) in FIELDS}, **spec}
    if isinstance(spec, list | tuple) and spec:
        return {"messages" if isinstance(spec[0], Mapping) else "prompt_ids": list(spec)}
    raise DecodeError(f"expected text or a record with a prompt, got {spec!r:.40}")


def _text(record: Mapping[str, Any], name: str, *, numbers_too: bool = False) -> str | None:
    value = record.get(name)
    if numbers_too and type(value) in (int, float):
        return str(value)
    if value is not None and not isinstance(value, str):
        raise DecodeError(f"{name} should be text, got {value!r:.40}")
    if value is not None and re.search("[\ud800-\udfff]", value):
        raise DecodeError(f"{name} is not valid UTF-8; convert the input, for example with iconv")
    return value


def _messages(record: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    messages = record.get("messages")
    if messages is None:
        return None
    listed = messages if isinstance(messages, list | tuple) else []
    if not listed or not all(isinstance(one, Mapping) and _text(one, "role") for one in listed):
        raise DecodeError('messages should be a list such as [{"role": "user", "content": "Hi"}]')
    if any(_text(one, "content") is None and "tool_calls" not in one for one in listed):
        raise DecodeError("every message needs a content")
    return [dict(one) for one in listed]


def _ids(record: Mapping[str, Any], name: str) -> list[int] | None:
    ids = record.get(name)
    if ids is None:
        return None
    if (
        not isinstance(ids, list | tuple)
        or not ids
        or any(isinstance(one, bool) or not isinstance(one, Integral) for one in ids)
    ):
        raise DecodeError(f"{name} should be a list of one or more whole numbers, got {ids!r:.40}")
    return list(map(int, ids))
