"""`Prompt`, and how text, token ids, chat messages or a record become one."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

from decodecli.errors import InputError
from decodecli.files.frames import frame_records, parse_cell, to_json_value
from decodecli.prompts.choices import READINGS, Choices, Reading
from decodecli.prompts.layout import BODY_FIELDS, Cells, Layout
from decodecli.prompts.messages import ROLES, is_chat, parse_messages, text_of
from decodecli.prompts.shots import Shots

Truncation = Literal["left", "right"]  # The side on which a prompt that is too long is cut.
LastMessage = Literal["continue", "reference"]  # What to do with a chat's last message if it is the assistant's.

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    id: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None  # The model gets exactly these ids, even if there is text too.
    prefix: str | None = None
    reference: str | list[str] | None = None  # If there are several references, any of them is right.
    reference_ids: list[int] | None = None  # These ids are scored in place of the reference's text.
    tools: list[dict[str, Any]] | None = None  # These tools replace the profile's.
    chat_template_kwargs: dict[str, Any] | None = None  # These variables override the profile's, key by key.
    fields: dict[str, Any] = field(default_factory=dict)  # The input's other fields, as they were given.
    error: InputError | None = None  # Why the prompt cannot run. It still gets a record, in its place.
    row: int = 0  # The 1-based place in the input. Blank rows count, so that text output lines up with the input.
    done: frozenset[tuple[str, int]] = frozenset()  # The profile and index of each output that an earlier run saved.
    seed: int | None = None  # The random seed that the earlier run picked for this prompt.
    data_spans: tuple[tuple[int, int], ...] | None = None  # The parts of `text` that the template took from fields.
    variants: "dict[str | None, Prompt]" = field(default_factory=dict)  # The same input in a job's other templates.
    shots: Shots | None = None  # The solved examples that come before this prompt.
    choices: Choices | None = None  # The options that the template lays out, or else those that `classify` scores.
    is_lettered: bool = False  # Whether the template lays out the options, so that the answer is a letter.

    def check(self) -> None:
        """Raise the prompt's error, if it has one."""
        if self.error:
            raise copy.copy(self.error)  # The original must get no traceback, whose frames could keep a model loaded.

    def for_template(self, template: str | None) -> "Prompt":
        if template not in self.variants:
            return self
        return replace(self.variants[template], id=self.id, row=self.row, done=self.done, seed=self.seed)

    def with_each_variant(self, change: "Callable[[Prompt], Prompt]") -> "Prompt":
        return replace(change(self), variants={template: change(one) for template, one in self.variants.items()})

    @property
    def content(self) -> list[Any]:
        """The values that a job's digest covers. Any change to this list would stop saved jobs from resuming."""
        others = [variant.content for variant in self.variants.values()]
        shots = [self.shots.examples] if self.shots else []
        return [self.id, self.as_given, self.token_ids, self.prefix, self.reference, *others, *shots]

    @property
    def references(self) -> list[str]:
        """The references that are not blank."""
        given = [self.reference] if isinstance(self.reference, str) else self.reference or []
        return [one for one in given if one.strip()]

    @property
    def as_given(self) -> str | list[dict[str, Any]] | None:
        return self.text if self.messages is None else self.messages


class Entry(NamedTuple):
    """A row of an input, once it is read."""

    where: str
    prompt: Prompt | None  # A blank row has none.
    is_line: bool = False  # Whether the row is a line of plain text.


PromptSpec = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Prompt


def iter_specs(prompts: object) -> Iterator[object]:
    """Iterate over the `prompts` argument of the Python API, which may be one prompt, several, or a table."""
    if (records := frame_records(prompts)) is not None:
        return records
    is_ids = isinstance(prompts, list | tuple) and bool(prompts) and isinstance(prompts[0], Integral)
    if is_ids or is_chat(prompts) or _is_frame_row(prompts) or isinstance(prompts, str | Mapping | Prompt):
        return iter([prompts])
    if not isinstance(prompts, Iterable):
        raise InputError(f"prompts should be text or an iterable of prompts, not {type(prompts).__name__}")
    return iter(prompts)


def read_specs(specs: Iterable[object], layouts: Sequence[Layout]) -> Iterator[Prompt]:
    """Read and number the prompts lazily. A prompt that repeats an earlier id fails."""
    seen: set[str] = set()
    for position, spec in enumerate(specs, 1):
        prompt = spec if isinstance(spec, Prompt) else with_letters(read_variants(spec, position, layouts))
        if prompt.id in seen and not prompt.error:
            error = InputError(f"the id {prompt.id!r} is repeated", "give each prompt its own")
            prompt = replace(prompt, error=error, variants={})
        seen.add(prompt.id)
        yield replace(prompt, row=prompt.row or position)


def read_variants(spec: object, position: int, layouts: Sequence[Layout], where: str | None = None) -> Prompt:
    """The prompt as the first layout reads it, with a variant for each of the other layouts."""
    if isinstance(spec, Prompt):
        return spec
    prompt = _read_prompt(spec, position, layouts[0], where)
    variants = {layout.template: _read_prompt(spec, position, layout, where) for layout in layouts[1:]}
    return replace(prompt, variants=variants) if variants else prompt


def to_prompt(spec: object, position: int, template: str | None = None) -> Prompt:
    """Read a prompt that is not part of a larger input."""
    return read_variants(spec, position, [Layout(template)])


def with_letters(prompt: Prompt, readings: Sequence[Reading] = READINGS, where: str | None = None) -> Prompt:
    """Turn references into letters, if the options are laid out with letters or have labels that grading cannot see."""

    def change(one: Prompt) -> Prompt:
        choices = one.choices
        if one.error or not one.references or not choices or not (one.is_lettered or choices.labels):
            return one
        try:
            letters = [choices.letter_of(reference, readings) for reference in one.references]
        except InputError as error:
            return replace(one, error=error.at(where) if where else copy.copy(error))
        reference = letters if isinstance(one.reference, list) else letters[0]
        return replace(one, reference=reference, choices=Choices(choices.texts))  # The labels no longer apply.

    return prompt.with_each_variant(change) if prompt.choices or prompt.variants else prompt


def with_last_message(prompt: Prompt, choice: LastMessage | None, *, scoring: bool = False) -> Prompt:
    """Make the assistant's last message the reference, or leave it for the model to continue, as `choice` says.

    When `scoring` with no choice, the message becomes the reference only if the prompt has none.
    """

    def change(one: Prompt) -> Prompt:
        by_default = choice is None and scoring and one.reference is None and one.reference_ids is None
        return _last_message_as_reference(one) if choice == "reference" or by_default else one

    return prompt.with_each_variant(change) if prompt.variants else change(prompt)


def _last_message_as_reference(prompt: Prompt) -> Prompt:
    if prompt.error or not prompt.messages or prompt.messages[-1]["role"] != "assistant":
        return prompt
    *earlier, last = prompt.messages
    if not earlier:
        error = InputError("the only message is the assistant's, which leaves no prompt", "add the user's")
        return replace(prompt, error=error)

    # The old reference, and a message that holds more than text, are kept among the record's fields.
    displaced = {"reference": prompt.reference, "reference_ids": prompt.reference_ids}
    fields = prompt.fields | {name: value for name, value in displaced.items() if value is not None}
    if last.keys() - {"role", "content"}:
        fields["last_message"] = last
    return replace(prompt, messages=earlier, reference=text_of(last), reference_ids=None, fields=fields)


def _read_prompt(spec: object, position: int, layout: Layout, where: str | None) -> Prompt:
    """Read one prompt without raising. A bad prompt has an `error`, and the parts that were read before it."""
    parts: dict[str, Any] = {"id": str(position)}

    def optional(name: str, convert: Callable[[Any], Any]) -> Any:
        """Convert a field that decoding does not need. An unusable value joins the other fields, with a note."""
        try:
            return None if known.get(name) in (None, [], {}) else convert(known[name])
        except TypeError as expected:
            use = "only for --grade json" if name == "reference" else "unused"
            if name != "reference" or not isinstance(known[name], dict):  # An object is that rule's usual reference.
                layout.note(f"{name} should be {expected}; other values are {use}, and kept under the record's fields")
            others[name] = known[name]
            return None

    try:
        record = layout.with_lists(_as_record(spec))
        known, others = layout.split(record)
        parts["fields"] = others
        if known.get("id") not in (None, ""):
            parts["id"] = _id(known["id"])
        if layout.template is not None:
            text, parts["data_spans"], parts["choices"] = layout.fill(record, known)
            parts["is_lettered"] = parts["choices"] is not None
            known.update(prompt=text, messages=None, prompt_ids=None)
        check_encoding(known)
        # A failed prompt is part of its job's digest too, so the order and grouping of these updates must not change.
        parts.update(text=_text(known, "prompt"), reference=optional("reference", _reference))
        parts.update(prefix=_text(known, "prefix"), messages=_messages(known, layout))
        parts.update(
            token_ids=_prompt_ids(known),
            reference_ids=optional("reference_ids", _ids),
            tools=optional("tools", _tools),
            chat_template_kwargs=optional("chat_template_kwargs", _mapping),
        )
        # A prompt's own profile keys stay among its fields, where the stage that declares each key looks for it.
        for name in layout.key_fields:
            if name == "choices" and parts.get("is_lettered"):
                others[name] = parts["choices"].letters
            elif name == "choices" and known.get(name) is not None:
                parts["choices"] = Choices.parse(known[name])
                others[name] = list(parts["choices"].texts)
            elif known.get(name) is not None:
                others[name] = _text(known, name)
        return _with_one_body(Prompt(**parts), record, known)
    except InputError as error:
        # A copy has no traceback, which would keep the record and the callers' frames in memory.
        return Prompt(**parts, error=error.at(where) if where else copy.copy(error))


def _is_frame_row(value: object) -> bool:
    """Whether the value is a pandas row. Iterating over one would take each of its cells for a prompt."""
    return hasattr(type(value), "iloc") and any(name in value for name in BODY_FIELDS)  # type: ignore[operator]


def _as_record(spec: Any) -> Mapping[str, Any]:
    if isinstance(spec, Cells):
        return spec
    if _is_frame_row(spec):
        spec = dict(spec)
    if isinstance(spec, str | Mapping | list | tuple) or hasattr(spec, "tolist"):
        spec = to_json_value(spec)
    if isinstance(spec, str):
        return {"prompt": spec}
    if isinstance(spec, dict):
        return spec
    if isinstance(spec, list) and spec:
        return {"messages" if isinstance(spec[0], dict) else "prompt_ids": spec}
    raise InputError(f"expected text or a record with a prompt, got {spec!r:.40}")


def _with_one_body(prompt: Prompt, record: Mapping[str, Any], known: Mapping[str, Any]) -> Prompt:
    if prompt.text is not None and prompt.messages is not None:
        if prompt.text not in map(text_of, prompt.messages):
            fixes = "keep one", "leave one out with --field prompt="
            raise InputError("the record has both prompt and messages", *fixes)
        # Many chat data sets repeat the user's message in a column of its own.
        return replace(prompt, text=None, fields=prompt.fields | {"prompt": prompt.text})
    if prompt.as_given is not None or prompt.token_ids is not None:
        return prompt
    if empty := [name for name in BODY_FIELDS if name in known]:
        raise InputError(f"its {empty[0]} is empty", "fill it in", "remove the record")
    cause = f"the record needs prompt, messages or prompt_ids, but has {', '.join(record) or 'nothing'}"
    raise InputError(cause, "name one with --field prompt=NAME", "use --template")


def check_encoding(known: Mapping[str, Any]) -> None:
    for name, value in known.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if _SURROGATE.search(text):
            raise InputError(f"{name} is not valid UTF-8", "convert the input, for example with iconv")


def _id(value: object) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"id should be text, got {value!r:.40}", "to number the prompts instead, pass --field id=")
    check_encoding({"id": value})
    return str(value)


def _text(known: Mapping[str, Any], name: str) -> str | None:
    value = known.get(name)
    if value is not None and not isinstance(value, str):
        raise InputError(f"{name} should be text, got {value!r:.40}")
    return value


def _messages(known: Mapping[str, Any], layout: Layout) -> list[dict[str, Any]] | None:
    if known.get("messages") is None:
        return None
    messages = parse_messages(parse_cell(known["messages"]))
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
        raise InputError(f"prompt_ids should be {expected}, got {value!r:.40}") from None


def _reference(value: object) -> str | list[str] | None:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise TypeError("text, a number or a list of these")
    texts = [item if isinstance(item, str) else json.dumps(item) for item in items if item is not None]
    return (texts or None) if isinstance(value, list) else texts[0]


def _ids(value: object) -> list[int]:
    ids = parse_cell(value)
    if not isinstance(ids, list) or not ids or any(type(one) is not int for one in ids):
        raise TypeError("a list of one or more whole numbers")
    return ids


def _tools(value: object) -> list[dict[str, Any]] | None:
    tools = parse_cell(value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise TypeError("a JSON list of objects")
    return tools or None


def _mapping(value: object) -> dict[str, Any] | None:
    mapping = parse_cell(value)
    if not isinstance(mapping, dict):
        raise TypeError("a JSON object")
    return mapping or None
