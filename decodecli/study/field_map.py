"""`report --field`, which maps the fields of another tool's log to those of a record."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError, InputError, Option, log
from decodecli.prompts.paths import MISSING, look_up, parse_field
from decodecli.records.saved import Saved, listed
from decodecli.study import lm_eval
from decodecli.study.labels import LABEL_RULES

NAMES = (
    *("text", "id", "profile", "model", "prompt", "reference", "index"),
    *("finish_reason", "error", "logprob", "token_ids", "file"),
)

Assignments = str | Sequence[str] | Mapping[str, str]


class FieldMap:
    def __init__(self, assignments: Assignments = ()) -> None:
        if isinstance(assignments, Mapping):
            assignments = [f"{name}={source}" for name, source in assignments.items()]
        self._sources: dict[str, str] = {}  # An empty path leaves the field out.
        self._found: set[str] = set()
        self._lacking: dict[str, str] = {}  # The first record in which each name's path found nothing.
        self._notes: set[str] = set()
        for assignment in [assignments] if isinstance(assignments, str) else assignments:
            name, source = parse_field(assignment, NAMES, self._sources, "text=response")
            self._sources[name] = source.strip()

    def apply(self, records: Iterable[Saved], rules: Sequence[str] = ()) -> Iterator[Saved]:
        """Map the records of one file. `rules` are the names of the rules that will grade them."""
        first_filter = None
        for where, fields in records:
            try:
                if not lm_eval.is_sample(fields):
                    mapped = self._mapped(fields, self._sources, where)
                else:
                    mapped = self._from_lm_eval(fields, where, rules)
                    first_filter = first_filter or fields.get("filter")
                    if fields.get("filter") != first_filter and "filter" not in self._sources.values():
                        repeats = f"each document has a line for each filter, and only those of {first_filter} are read"
                        self._note(f"{repeats}; --field profile=filter reads them all")
                        continue
            except InputError as error:
                raise error.at(where) from None
            texts = mapped.get("text")
            if texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts):
                numbered = [{"index": at} if len(texts) > 1 else {} for at in range(len(texts))]
                if numbered[0] and mapped.get("id") is None:
                    cause = "its text is a list of samples, which need their prompt's id"
                    raise InputError(cause, Option("name it with {}", "field", "id=NAME")).at(where)
                yield from (
                    Saved(where, mapped | {"text": text} | one) for text, one in zip(texts, numbered, strict=True)
                )
            else:
                yield Saved(where, mapped)

    def check_all_found(self) -> None:
        """Refuse a path that no record had, since it is probably misspelt."""
        for name, where in self._lacking.items():
            problem = f"--field {name}={self._sources[name]} finds nothing in"
            if name not in self._found:
                raise DecodeError(f"{problem} any record", "check its spelling")
            log.warning("%s some records, such as %s, which are left without that field", problem, where)

    def _mapped(self, fields: dict[str, Any], sources: Mapping[str, str], where: str) -> dict[str, Any]:
        values = {name: _value_at(fields, path) for name, path in sources.items() if path}
        found = {name: value for name, value in values.items() if value is not MISSING}
        mapped = {name: value for name, value in fields.items() if name not in sources} | found
        if "text" in values and "text" not in found and not mapped.get("error"):
            raise InputError(
                f"--field text={sources['text']} finds nothing; the fields here are {listed(list(fields))}"
            )
        self._found.update(found)
        for name in (values.keys() - found.keys()) & self._sources.keys():
            self._lacking.setdefault(name, where)
        return mapped

    def _from_lm_eval(self, fields: dict[str, Any], where: str, rules: Sequence[str]) -> dict[str, Any]:
        implied = {name: path for name, path in lm_eval.sources(fields).items() if name not in self._sources}
        choices = {}
        reading = "reading the records as lm-evaluation-harness's samples"
        if lm_eval.has_likelihoods(fields):
            choices = lm_eval.as_choices(fields)
            self._check_likelihoods(rules, has_labels="reference" in choices)
            implied = {name: path for name, path in implied.items() if name not in ("text", "reference")}
            reading += " of log-likelihoods, whose answer is the likeliest choice"
        if implied:
            self._note(f"{reading}, as with {' '.join(f'--field {name}={path}' for name, path in implied.items())}")
        sources = implied | self._sources
        mapped = self._mapped(fields | choices, sources, where)
        if sources.get("reference") == "target" and "target" in fields:
            mapped["reference"] = lm_eval.references(fields)
        return mapped

    def _check_likelihoods(self, rules: Sequence[str], *, has_labels: bool) -> None:
        """Refuse all that would take log-likelihoods for generated text."""
        cause = "the responses of this task are log-likelihoods, not generated text"
        by_own_score = Option("use the harness's own score, as with {}", "grade", "field:acc")
        if "text" in self._sources:
            raise InputError(cause, "remove --field text=")
        of_text = [rule for rule in rules if not rule.startswith("field:")]
        if not has_labels and (of_text or not rules):
            raise InputError(f"{cause}, and its target does not name the right choice", by_own_score)
        if of_text := [rule for rule in of_text if rule not in LABEL_RULES]:
            fix = Option("grade the likeliest choice with {}", "grade", "exact")
            raise InputError(f"--grade {of_text[0]}: {cause}", fix, by_own_score)

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            log.warning("%s", message)


def _value_at(fields: Mapping[str, Any], path: str) -> Any:
    """In one of decode's own records, the input's fields are under `fields`."""
    value = look_up(fields, path)
    return look_up(fields, f"fields.{path}") if value is MISSING else value
