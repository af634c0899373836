"""One input, however it arrived."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

from decodecli.errors import DecodeError
from decodecli.files.frames import frame_records
from decodecli.files.values import plain, unpacked
from decodecli.prompts.layout import BODY_FIELDS, STAGE_FIELDS, Arranged, Cells, Layout
from decodecli.prompts.messages import ROLES, checked_messages, is_chat, text_of

Truncation = Literal["left", "right"]  # the side on which a prompt that is too long is cut

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    id: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None  # fed exactly as they are, even where there is text too
    prefix: str | None = None
    reference: str | list[str] | None = None  # of several, any is right
    reference_ids: list[int] | None = None  # scored in place of the reference's text
    tools: list[dict[str, Any]] | None = None  # for the chat template, in place of the profile's
    chat_template_kwargs: dict[str, Any] | None = None  # likewise, key by key
    fields: dict[str, Any] = field(default_factory=dict)  # the input's other fields, as they were given
    error: str | None = None  # why it cannot run; it still gets a record, in its place
    row: int = 0  # 1-based place in the input, blank rows counted, so that text output can line up with it
    done: frozenset[tuple[str, int]] = frozenset()  # the profile and index of outputs that an earlier run saved
    seed: int | None = None  # the fresh seed that it had in that run
    data_spans: tuple[tuple[int, int], ...] | None = None  # the parts of `text` that `--template` took from fields
    variants: "dict[str | None, Prompt]" = field(default_factory=dict)  # the same input under a job's other templates

    def under(self, template: str | None) -> "Prompt":
        if template not in self.variants:
            return self
        return replace(self.variants[template], id=self.id, row=self.row, done=self.done, seed=self.seed)

    def with_each_variant(self, change: "Callable[[Prompt], Prompt]") -> "Prompt":
        return replace(change(self), variants={template: change(one) for template, one in self.variants.items()})

    @property
    def content(self) -> list[Any]:
        """What a job's digest covers. Adding to it would stop saved jobs from resuming."""
        others = [variant.content for variant in self.variants.values()]
        return [self.id, self.as_given, self.token_ids, self.prefix, self.reference, *others]

    @property
    def as_given(self) -> str | list[dict[str, Any]] | None:
        return self.text if self.messages is None else self.messages


PromptSpec = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Prompt


def each(prompts: object) -> Iterator[object]:
    """What a program gave as `prompts`, one prompt at a time."""
    if (records := frame_records(prompts)) is not None:
        return records
    if _is_frame_row(prompts):
        return iter([dict(prompts)])  # type: ignore[call-overload]
    is_ids = isinstance(prompts, list | tuple) and bool(prompts) and isinstance(prompts[0], Integral)
    if is_ids or is_chat(prompts) or isinstance(prompts, str | Mapping | Prompt):
        return iter([prompts])
    if not isinstance(prompts, Iterable):
        raise DecodeError(f"prompts should be text or an iterable of prompts, not {type(prompts).__name__}")
    return iter(prompts)


def numbered(specs: Iterable[object], layouts: Sequence[Layout]) -> Iterator[Prompt]:
    seen: set[str] = set()
    for position, spec in enumerate(specs, 1):
        prompt = read_under(spec, position, layouts)
        if prompt.id in seen and not prompt.error:
            prompt = replace(prompt, error=f"the id {prompt.id!r} is repeated; give each prompt its own", variants={})
        seen.add(prompt.id)
        yield replace(prompt, row=prompt.row or position)


def read_under(spec: object, position: int, layouts: Sequence[Layout], where: str | None = None) -> Prompt:
    """The prompt as the first layout reads it, with a variant for each other."""
    prompt = read_prompt(spec, position, layouts[0], where)
    if len(layouts) == 1 or isinstance(spec, Prompt):
        return prompt
    return replace(prompt, variants={one.template: read_prompt(spec, position, one, where) for one in layouts[1:]})


def to_prompt(spec: object, position: int, template: str | None = None, where: str | None = None) -> Prompt:
    """`read_prompt`, for a prompt that stands alone."""
    return read_prompt(spec, position, Layout(template), where)


def read_prompt(spec: object, position: int, layout: Layout, where: str | None = None) -> Prompt:
    """Never raises: what is wrong with one prompt goes into its record, with as much as was read before that."""
    if isinstance(spec, Prompt):
        return spec
    parts: dict[str, Any] = {"id": str(position)}
    try:
        record = _as_record(spec)
        arranged = layout.arrange(record)
        known = arranged.known
        parts["fields"] = arranged.others
        if known.get("id") not in (None, ""):
            parts["id"] = _id(known["id"])
        if layout.template is not None:
            filled = layout.text(record, known)
            parts["data_spans"] = filled.spans
            known.update(prompt=filled.text, messages=None, prompt_ids=None)
        _check_encoding(known)
        # A failed prompt is part of its job's digest too, so what is read before each possible failure must not change.
        parts.update(text=_text(known, "prompt"), reference=_optional("reference", _reference, arranged, layout))
        parts.update(prefix=_text(known, "prefix"), messages=_messages(known, layout))
        parts.update(
            token_ids=_prompt_ids(known),
            reference_ids=_optional("reference_ids", _ids, arranged, layout),
            tools=_optional("tools", _tools, arranged, layout),
            chat_template_kwargs=_optional("chat_template_kwargs", _mapping, arranged, layout),
        )
        # They stay among the fields too, since a profile without that stage has no use for them.
        arranged.others.update({name: _text(known, name) for name in STAGE_FIELDS if known.get(name) is not None})
        return _with_one_body(Prompt(**parts), record, known)
    except DecodeError as error:
        return Prompt(**parts, error=f"{where}: {error}" if where else str(error))


def _is_frame_row(value: object) -> bool:
    """A pandas row iterates over its cells, each of which would otherwise be taken for a prompt."""
    return hasattr(type(value), "iloc") and any(name in value for name in BODY_FIELDS)  # type: ignore[operator]


def _as_record(spec: Any) -> Mapping[str, Any]:
    if isinstance(spec, Cells):
        return spec
    if _is_frame_row(spec):
        spec = dict(spec)
    if isinstance(spec, str | Mapping | list | tuple) or hasattr(spec, "tolist"):
        spec = plain(spec)
    if isinstance(spec, str):
        return {"prompt": spec}
    if isinstance(spec, dict):
        return spec
    if isinstance(spec, list) and spec:
        return {"messages" if isinstance(spec[0], dict) else "prompt_ids": spec}
    raise DecodeError(f"expected text or a record with a prompt, got {spec!r:.40}")


def _with_one_body(prompt: Prompt, record: Mapping[str, Any], known: Mapping[str, Any]) -> Prompt:
    if prompt.text is not None and prompt.messages is not None:
        if prompt.text not in map(text_of, prompt.messages):
            raise DecodeError("has both prompt and messages", "keep one, or leave one out with --field prompt=")
        # Many chat data sets repeat the user's message in a column of its own.
        return replace(prompt, text=None, fields=prompt.fields | {"prompt": prompt.text})
    if prompt.as_given is not None or prompt.token_ids is not None:
        return prompt
    if empty := [name for name in BODY_FIELDS if name in known]:
        raise DecodeError(f"its {empty[0]} is empty", "fill it in, or remove the record")
    found = ", ".join(record) or "nothing"
    cure = "name one with --field prompt=NAME, or use --template"
    raise DecodeError(f"needs prompt, messages or prompt_ids, but has {found}", cure)


def _check_encoding(known: Mapping[str, Any]) -> None:
    for name, value in known.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if _SURROGATE.search(text):
            raise DecodeError(f"{name} is not valid UTF-8", "convert the input, for example with iconv")


def _optional(name: str, convert: Callable[[Any], Any], arranged: Arranged, layout: Layout) -> Any:
    """A field that decoding can do without. If it cannot be used, it joins the other fields, with a note."""
    value = arranged.known.get(name)
    if value is None or value in ([], {}):
        return None
    try:
        return convert(value)
    except TypeError as expected:
        layout.note(f"{name} should be {expected}; where it is not, it is unused, and kept under the record's fields")
        arranged.others[name] = value
        return None


def _id(value: object) -> str:
    if type(value) not in (str, int, float):
        raise DecodeError(f"id should be text, got {value!r:.40}", "to number the prompts instead, pass --field id=")
    _check_encoding({"id": value})
    return str(value)


def _text(known: Mapping[str, Any], name: str) -> str | None:
    value = known.get(name)
    if value is not None and not isinstance(value, str):
        raise DecodeError(f"{name} should be text, got {value!r:.40}")
    return value


def _messages(known: Mapping[str, Any], layout: Layout) -> list[dict[str, Any]] | None:
    if known.get("messages") is None:
        return None
    messages = checked_messages(unpacked(known["messages"]))
    for message in messages:
        if message["role"] not in ROLES:
            usual = f"the usual ones are {', '.join(ROLES)}"
            layout.note(f"the role {message['role']!r:.40} goes to the chat template as it is written; {usual}")
    return messages


def _prompt_ids(known: Mapping[str, Any]) -> list[int] | None:
    value = known.get("prompt_ids")
    try:
        return None if value is None else _ids(value)
    except TypeError as expected:
        raise DecodeError(f"prompt_ids should be {expected}, got {value!r:.40}") from None


def _reference(value: object) -> str | list[str] | None:
    if isinstance(value, list):
        return [_one_reference(item) for item in value if item is not None] or None
    return _one_reference(value)


def _one_reference(value: object) -> str:
    if isinstance(value, list | dict):
        raise TypeError("text, a number or a list of these")
    return value if isinstance(value, str) else json.dumps(value)


def _ids(value: object) -> list[int]:
    ids = unpacked(value)
    if not isinstance(ids, list) or not ids or any(type(one) is not int for one in ids):
        raise TypeError("a list of one or more whole numbers")
    return ids


def _tools(value: object) -> list[dict[str, Any]] | None:
    tools = unpacked(value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise TypeError("a JSON list of objects")
    return tools or None


def _mapping(value: object) -> dict[str, Any] | None:
    mapping = unpacked(value)
    if not isinstance(mapping, dict):
        raise TypeError("a JSON object")
    return mapping or None
