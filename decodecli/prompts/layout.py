"""Mapping a record's fields to the parts of a prompt: by name, by `--field`, by a known shape or by `--template`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, InputError, log
from decodecli.files.frames import parse_cell
from decodecli.prompts import paths
from decodecli.prompts.messages import is_chat
from decodecli.prompts.paths import MISSING, head, key_for, look_up, normal_name, starts_in

BODY_FIELDS = ("prompt", "messages", "prompt_ids")  # These are the three ways to give the prompt itself.
FIELDS = (*BODY_FIELDS, "id", "prefix", "reference", "reference_ids", "tools", "chat_template_kwargs")

_OPTIONS = ("choices", "options")  # The usual names of a multiple-choice question's options.
_MAX_NOTES = 20


class Shape(NamedTuple):
    """The structure of a well-known kind of data set, written as the `--field` options that would read it."""

    name: str
    body: str  # The name in BODY_FIELDS that `source` fills.
    source: str  # The path of the body. A record has this shape if it has this path.
    optional: Mapping[str, str] = {}  # Further paths, and the field that each one fills. The first one found wins.
    remark: str = ""

    def matches(self, record: Mapping[str, Any]) -> bool:
        value = look_up(record, self.source)
        return is_chat(parse_cell(value)) if self.body == "messages" else isinstance(value, str)

    def sources(self, record: Mapping[str, Any]) -> dict[str, str]:
        found = {self.body: self.source}
        for path, name in self.optional.items():
            if look_up(record, path) is not MISSING:
                found.setdefault(name, path)
        return found


_REQUEST = {"custom_id": "id", "body.tools": "tools", "body.chat_template_kwargs": "chat_template_kwargs"}
_REQUEST_REMARK = "the requests' models and settings are not applied"
_ANSWERS = dict.fromkeys(("answer", "answers.text", "answers", "references", "completion"), "reference")
_FIRST_TURN = {"question_id": "id", "reference[0]": "reference"}
SHAPES = (
    Shape("OpenAI batch requests", "messages", "body.messages", _REQUEST, _REQUEST_REMARK),
    Shape("OpenAI batch requests", "prompt", "body.prompt", _REQUEST, _REQUEST_REMARK),
    Shape("ShareGPT chats", "messages", "conversations"),
    Shape("chats", "messages", "conversation"),
    Shape("chats", "messages", "turns"),
    Shape("chats", "messages", "prompt"),
    Shape("lists of turns", "prompt", "turns[0]", _FIRST_TURN, "only the first turn is asked"),
    Shape("questions", "prompt", "question", _ANSWERS),
    Shape("problems", "prompt", "problem", _ANSWERS),
)


class Cells(dict[str, Any]):
    """A row of CSV or TSV. An empty cell means that the field is absent, since these formats have no null."""


class Layout:
    """The field mapping of one input. All its records share one layout, so that each note is logged only once."""

    def __init__(
        self,
        template: str | None = None,
        assignments: Sequence[str] = (),
        key_fields: Sequence[str] = (),
        splits: Sequence[str] = (),
    ) -> None:
        """`assignments` and `splits` are the values of `--field` and `--split`.

        `key_fields` are the profile keys that a prompt may set itself.
        """
        self.template = template
        self.key_fields = [key for key in key_fields if key not in FIELDS]
        self.field_names = [*FIELDS, *self.key_fields]
        self.sources: dict[str, str] = {}  # The path that `--field` gives each name. An empty path unsets the field.
        self._placeholders = paths.placeholders(template or "")
        self._template_fields = {normal_name(head(path)) for path in self._placeholders}
        self._separators = _parse_splits(splits)
        self._was_split: dict[str, bool] = {}  # For each name of `--split` that was found, whether a separator was.
        self._found: set[str] = set()
        self._notes: set[str] = set()
        self._shapes_noted: set[str] = set()
        for assignment in assignments:
            self._assign(assignment)

    @staticmethod
    def for_each(
        templates: Iterable[str | None],
        assignments: Sequence[str] = (),
        key_fields: Sequence[str] = (),
        splits: Sequence[str] = (),
    ) -> "list[Layout]":
        """A layout for each distinct template. The layouts read the same records, so they share their notes."""
        layouts: list[Layout] = []
        for template in dict.fromkeys(templates):
            if template is not None and not paths.placeholders(template):
                cause = "--template has no {prompt} or other {field}, so the input would be dropped"
                raise DecodeError(cause, "add one", key="template")
            layouts.append(Layout(template, assignments, key_fields, splits))
            layouts[-1]._notes = layouts[0]._notes
        return layouts

    @property
    def required_paths(self) -> list[str]:
        """The paths that `--field` and `--template` name."""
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
        literal = paths.literal_paths(self.template, offered)
        return all(starts_in(offered, path) for path in self._placeholders if path not in literal)

    def with_lists(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """The record with `--split` applied to its own fields."""
        if not self._separators:
            return record
        lists = {key: self.listed(normal_name(key), value) for key, value in record.items()}
        return Cells(lists) if isinstance(record, Cells) else lists

    def listed(self, name: str, value: Any) -> Any:
        """A text as a list, if `--split` names its field. Spaces around the items, and empty items, are dropped."""
        separator = self._separators.get(name)
        if separator is None or value is None:
            return value
        is_text = isinstance(value, str)
        self._was_split[name] = self._was_split.get(name, False) or (is_text and separator in value)
        return [item.strip() for item in value.split(separator) if item.strip()] if is_text else value

    def split(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The record's known fields, under the names in `field_names`, and its other fields."""
        sources = self._sources_for(record)
        known: dict[str, Any] = {}
        for name, path in sources.items():
            value = look_up(record, path)
            if value is MISSING and name in BODY_FIELDS:
                raise InputError(f"--field {name}={path} finds nothing; the fields here are {', '.join(record)}")
            if value is MISSING:
                self.note(f"--field {name}={path} finds nothing in some records, which are left without that field")
                continue
            self._found.add(name)
            known[name] = self.listed(name, None if value == "" and isinstance(record, Cells) else value)
        if _holds_several(sources.get("reference", ""), known.get("reference")):
            self.note(f"{sources['reference']} is read as one reference; for several, add --split 'reference=;'")
        if isinstance(record, Cells) and isinstance(known.get("id"), str):
            known["id"] = known["id"].strip()
        used = {key_for(record, path) for path in sources.values()}
        return known, {key: value for key, value in record.items() if key not in used}

    def fill(self, record: Mapping[str, Any], known: Mapping[str, Any]) -> paths.Filled:
        """Fill in the template, which may call a field by its name in the record or its name from `--field`."""
        assert self.template is not None
        values = dict(record)
        for name, value in known.items():
            if name in self.sources or key_for(record, name) is None:
                values[name] = value
            elif value is None or isinstance(record, Cells):
                values[key_for(record, name) or name] = value
        for path in paths.literal_paths(self.template, values):
            self.note(f"{{{path}}} in --template matches no field, so it stays as it is written")
        for path in self._lists_as_json(values):
            self.note(f"{{{path}}} in --template is written as JSON; {{{path}:A.}} lays it out as lettered lines")
        for typed in paths.unknown_forms(self.template, values):
            self.note(f"{typed} in --template stays as it is written; lettered options look like {{choices:A.}}")
        return paths.fill_template(self.template, values)

    def check_all_found(self, name: str) -> None:
        """Refuse a name in `--field` or `--split` that no record of the input had, since it is probably misspelt."""
        for field, path in self.sources.items():
            if path and field not in self._found:
                raise DecodeError(f"--field {field}={path} finds nothing in any record of {name}", "check its spelling")
        for field, separator in self._separators.items():
            if field not in self._was_split:
                fixes = "check its spelling", f"add --field {field}=SOURCE" if field in self.field_names else ""
                raise DecodeError(f"--split names {field}, which no record of {name} has", *fixes)
            if not self._was_split[field]:
                self.note(f"--split finds no {separator!r} in any {field} of {name}")

    def note(self, message: str) -> None:
        if message not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(message)
            log.warning("%s", message)

    def _lists_as_json(self, values: Mapping[str, Any]) -> list[str]:
        if paths.has_options(self.template or ""):
            return []
        named = [path for path in self._placeholders if normal_name(path) in _OPTIONS]
        return [path for path in named if isinstance(look_up(values, path), list | dict)]

    def _assign(self, assignment: str) -> None:
        name, source = paths.parse_field(
            assignment, self.field_names, self.sources, "prompt=question", also=self._template_fields
        )
        if self.template is not None and name in BODY_FIELDS and name not in self._template_fields and source:
            raise DecodeError(f"--field {assignment} and --template both give the prompt", f"put {{{name}}} in it")
        self.sources[name] = source.strip()

    def _sources_for(self, record: Mapping[str, Any]) -> dict[str, str]:
        """The path of each known field in this record."""
        keys = {normal_name(key): key for key in record}
        sources = {name: name if name in record else keys[name] for name in self.field_names if name in keys}
        sources = _merge_sources(sources, self.sources)
        if shape := self._shape_of(record, sources):
            given = {*self.sources, *(name for name in sources if name not in BODY_FIELDS)}
            # A record's own id or reference is kept, unless the shape's path leads into it, as `reference[0]` does.
            implied = {
                name: path
                for name, path in shape.sources(record).items()
                if name not in given or (head(path) == name and name not in self.sources)
            }
            sources = _merge_sources(sources, implied)
            self._note_shape(shape, implied, record, sources)
        elif "reference" not in (*sources, *self.sources) and keys.keys() & _ANSWERS:
            answer = next(keys[path] for path in _ANSWERS if path in keys)
            self.note(f"{answer} is not used as the reference; for that, add --field reference={answer}")
        return sources

    def _shape_of(self, record: Mapping[str, Any], sources: Mapping[str, str]) -> Shape | None:
        """The known shape that a record has. Shapes are tried only if the record would otherwise have no prompt."""
        if self.sources.keys() & BODY_FIELDS:
            return None
        if self.template is not None:
            wanted = self._template_fields - sources.keys()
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
            listed = [key for key in unseen if normal_name(key) in _OPTIONS]
            lettered = f", and lays out {{{listed[0]}:A.}} as lettered lines" if listed else ""
            message += f"; the model does not see {', '.join(unseen):.200} (--template can use any field{lettered})"
        self.note(message)


def _parse_splits(splits: Sequence[str]) -> dict[str, str]:
    separators = {}
    for typed in splits:
        name, _, separator = typed.partition("=")
        if not name.strip() or not separator:
            cause = f"--split {typed}: expected NAME=SEPARATOR, such as 'reference=;'"
            raise DecodeError(cause, "quote it for the shell")
        if normal_name(name) in separators:
            raise DecodeError(f"--split gives {name} twice", "keep one")
        separators[normal_name(name)] = separator
    return separators


def _holds_several(path: str, reference: object) -> bool:
    """Whether a field such as TruthfulQA's `Correct Answers` has several references in one text."""
    return path.lower().endswith(("answers", "references")) and isinstance(reference, str) and ";" in reference


def _merge_sources(sources: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Lay `chosen` over `sources`. Choosing any of BODY_FIELDS discards the other two."""
    if any(chosen.get(name) for name in BODY_FIELDS):
        sources = {name: path for name, path in sources.items() if name not in BODY_FIELDS}
    return {name: path for name, path in {**sources, **chosen}.items() if path}
