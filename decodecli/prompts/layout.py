"""Which of a record's fields serves as what: by its name, by `--field`, by a known shape, or through `--template`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, suggest
from decodecli.prompts.messages import is_chat
from decodecli.prompts.paths import MISSING, head, key_for, look_up, normal_name, starts_in
from decodecli.prompts.shapes import ANSWERS, SHAPES, Shape
from decodecli.prompts.template import Filled, fill, literal_paths, placeholders

log = logging.getLogger("decodecli")

BODY_FIELDS = ("prompt", "messages", "prompt_ids")
STAGE_FIELDS = ("negative_prompt",)  # Keys of stages that a prompt may set for itself.
FIELDS = (*BODY_FIELDS, "id", "prefix", "reference", "reference_ids", "tools", "chat_template_kwargs", *STAGE_FIELDS)

_MOST_NOTES = 20


class Cells(dict[str, Any]):
    """A row of CSV or TSV, in which empty text is the only way to leave a field out."""


class Arranged(NamedTuple):
    known: dict[str, Any]  # under the names in FIELDS
    others: dict[str, Any]


class Layout:
    """One for all the records of an input, so that each note is given once."""

    def __init__(self, template: str | None = None, sources: Mapping[str, str] | None = None) -> None:
        self.template = template
        self.sources = dict(sources or {})  # a path for each name; an empty one leaves that field unset
        self._placeholders = placeholders(template or "")
        self._found: set[str] = set()
        self._said: set[str] = set()
        self._shapes_noted: set[str] = set()

    @staticmethod
    def for_each(templates: Iterable[str | None], assignments: Sequence[str] = ()) -> "list[Layout]":
        """One for each distinct template. They read the same records, so a note that one gives, the others do not."""
        layouts = [Layout.parse(template, assignments) for template in dict.fromkeys(templates)]
        for layout in layouts[1:]:
            layout._said = layouts[0]._said
        return layouts

    @staticmethod
    def parse(template: str | None, assignments: Sequence[str]) -> "Layout":
        """From the text of `--template` and of each `--field`."""
        paths = placeholders(template or "")
        if template is not None and not paths:
            raise DecodeError("--template has no {prompt} or other {field}, so the input would be dropped", "add one")
        in_template = [normal_name(head(path)) for path in paths]
        sources: dict[str, str] = {}
        for assignment in assignments:
            name, equals, source = assignment.partition("=")
            name = normal_name(name)
            if not equals:
                raise DecodeError(f"--field {assignment}: expected NAME=SOURCE, such as prompt=question")
            if name not in (*FIELDS, *in_template):
                cure = suggest(name, FIELDS)
                if normal_name(source) in FIELDS:
                    cure = f"did you mean {source}={name}?"
                raise DecodeError(f"--field {assignment}: NAME should be one of {', '.join(FIELDS)}", cure)
            if name in sources:
                raise DecodeError(f"--field gives {name} twice", "keep one")
            if template is not None and name in BODY_FIELDS and name not in in_template and source:
                raise DecodeError(f"--field {assignment} and --template both give the prompt", f"put {{{name}}} in it")
            sources[name] = source.strip()
        return Layout(template, sources)

    @property
    def needed(self) -> list[str]:
        """The paths that the options name."""
        named = [path for path in self._placeholders if normal_name(head(path)) not in self.sources]
        return [*filter(None, self.sources.values()), *named]

    def fits(self, columns: Iterable[str]) -> bool:
        """Whether records with these fields could be prompts. This tells a table's header from a title."""
        offered = dict.fromkeys(columns)
        if not all(starts_in(offered, path) for path in self.sources.values() if path):
            return False
        offered |= dict.fromkeys(shape.body for shape in SHAPES if starts_in(offered, shape.source))
        offered |= dict.fromkeys(name for name, path in self.sources.items() if path)
        if self.template is None:
            return any(starts_in(offered, name) for name in BODY_FIELDS)
        literal = literal_paths(self.template, offered)
        return all(starts_in(offered, path) for path in self._placeholders if path not in literal)

    def arrange(self, record: Mapping[str, Any]) -> Arranged:
        sources = self._sources_for(record)
        known: dict[str, Any] = {}
        for name, path in sources.items():
            value = look_up(record, path)
            if value is MISSING and name in BODY_FIELDS:
                raise DecodeError(f"--field {name}={path} finds nothing", f"the fields here are {', '.join(record)}")
            if value is MISSING:
                self.note(f"--field {name}={path} finds nothing in some records, which are left without that field")
                continue
            self._found.add(name)
            known[name] = None if value == "" and isinstance(record, Cells) else value
        if isinstance(record, Cells) and isinstance(known.get("id"), str):
            known["id"] = known["id"].strip()
        used = {key_for(record, path) for path in sources.values()}
        return Arranged(known, {key: value for key, value in record.items() if key not in used})

    def text(self, record: Mapping[str, Any], known: Mapping[str, Any]) -> Filled:
        """The template, filled in. A field's new name works in it, and so does its own."""
        assert self.template is not None
        values = dict(record)
        for name, value in known.items():
            if name in self.sources or key_for(record, name) is None:
                values[name] = value
            elif value is None or isinstance(record, Cells):
                values[key_for(record, name) or name] = value
        for path in literal_paths(self.template, values):
            self.note(f"{{{path}}} in --template starts from no field, so it stays as it is written")
        return fill(self.template, values)

    def check_all_found(self, name: str) -> None:
        """A source that no record of a whole input has is a slip of the pen."""
        for field, path in self.sources.items():
            if path and field not in self._found:
                raise DecodeError(f"--field {field}={path} finds nothing in any record of {name}", "check its spelling")

    def note(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MOST_NOTES:
            self._said.add(message)
            log.warning("%s", message)

    def _sources_for(self, record: Mapping[str, Any]) -> dict[str, str]:
        keys = {normal_name(key): key for key in record}
        sources = {name: name if name in record else keys[name] for name in FIELDS if name in keys}
        sources = _overridden(sources, self.sources)
        if shape := self._shape_of(record, sources):
            given = {*self.sources, *(name for name in sources if name not in BODY_FIELDS)}
            # A record's own id or reference stands, unless the shape reaches inside that very field.
            implied = {
                name: path
                for name, path in shape.sources(record).items()
                if name not in given or (head(path) == name and name not in self.sources)
            }
            sources = _overridden(sources, implied)
            self._note_shape(shape, implied, record, sources)
            return sources
        if "reference" not in (*sources, *self.sources):
            self._note_answer(keys)
        return sources

    def _shape_of(self, record: Mapping[str, Any], sources: Mapping[str, str]) -> Shape | None:
        """A shape is only ever tried on a record that has no prompt without one."""
        if self.sources.keys() & BODY_FIELDS:
            return None
        if self.template is not None:
            wanted = {normal_name(head(path)) for path in self._placeholders} - sources.keys()
        else:
            has_body = sources.keys() & BODY_FIELDS and not is_chat(look_up(record, "prompt"))
            wanted = set() if has_body else set(BODY_FIELDS)
        return next((shape for shape in SHAPES if shape.body in wanted and shape.matches(record)), None)

    def _note_shape(
        self, shape: Shape, implied: Mapping[str, str], record: Mapping[str, Any], sources: Mapping[str, str]
    ) -> None:
        if shape.source in self._shapes_noted:
            return
        self._shapes_noted.add(shape.source)
        options = " ".join(f"--field {name}={path}" for name, path in implied.items())
        message = f"reading the records as {shape.name}, as with {options}"
        used = {key_for(record, head(path)) for path in (*sources.values(), *self._placeholders)}
        unseen = [key for key in record if key not in used]
        if shape.remark:
            message += f"; {shape.remark}"
        elif unseen:
            message += f"; the model does not see {', '.join(unseen):.200} (--template can use any field)"
        self.note(message)

    def _note_answer(self, keys: Mapping[str, str]) -> None:
        answer = next((keys[path] for path in ANSWERS if path in keys), None)
        if answer is not None:
            self.note(f"{answer} is not used as the reference; for that, add --field reference={answer}")


def _overridden(sources: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Choosing where the prompt is sets its other forms aside."""
    if any(chosen.get(name) for name in BODY_FIELDS):
        sources = {name: path for name, path in sources.items() if name not in BODY_FIELDS}
    return {name: path for name, path in {**sources, **chosen}.items() if path}
