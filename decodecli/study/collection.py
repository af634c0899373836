"""Records from decode or another tool, reduced to what a report needs and grouped into cells."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from decodecli.decoding.history import ends_in_a_loop
from decodecli.errors import InputError, Option, log
from decodecli.profiles import catalog
from decodecli.records import saved
from decodecli.records.choices import choice_scores
from decodecli.records.identity import is_named, is_remote, model_key
from decodecli.records.output import SCHEMA, reported_length
from decodecli.records.saved import Saved
from decodecli.records.thinking import THINKING_FIELDS
from decodecli.study.cells import Cell, Sample
from decodecli.study.field_map import FieldMap
from decodecli.study.fields import (
    Record,
    as_text,
    field_names,
    final_entropies,
    given_text,
    look_up,
    method_metrics,
    read_logged,
    read_record,
    read_thought,
    references_of,
)
from decodecli.study.graders import Graders
from decodecli.study.labels import Choices
from decodecli.study.names import file_names
from decodecli.study.words import first_words, words

REFERENCES = "references"
FILE = "file"  # Under `--by file`, each file is a task of its own.
MAX_SCORES = 50  # Objects whose keys are data would otherwise give a metric for every key.
_COPIES_IN_A_LOOP = 3
_OWN_PROFILE = "give each system or setting its own name in the field `profile`"
_BY_FILE = Option("for files of different tasks, use {}", "by", FILE)


def per_prompt_settings(strategy: object) -> list[str]:
    """The settings that a prompt may give for itself, and that can therefore differ within a cell."""
    return ["seed", "prefix", "chat", "tools", "chat_template_kwargs", *catalog.per_prompt_keys(str(strategy))]


class Collection:
    def __init__(self, grader: Graders | None = None, by: str | None = None) -> None:
        self.grader = grader
        self.by = by
        self.references: dict[str, tuple[str, ...]] = {}
        self.token_id_prompts: set[str] = set()  # The prompts that were given as token ids, with no text.
        self.field_names: list[str] = []  # The first record's fields, for suggestions.
        self.method_fields: list[str] = []  # The names in any sample's `numbers`.
        self.planned: list[str] = []  # The cells that a sweep or a race is to run, in order.
        self.thought_units: set[str] = set()  # The units, tokens or words, in which thoughts' lengths are known.
        self.reference_cell: Cell | None = None
        self._cells: dict[str, list[Cell]] = {}  # Each profile has a cell for each model.
        self._prompts: dict[tuple[str, str], Any] = {}  # Cells share one copy for each id and template.
        self._referenced: dict[str, Sample] = {}  # Each prompt's first sample that has a reference.
        self._unnamed: Counter[tuple[int, str | None]] = Counter()  # The records without an id, by cell and task.
        self._unindexed: dict[tuple[int, str], set[str]] = {}  # This file's unindexed texts, by cell and id.
        self._files: set[tuple[int, str | None]] = set()  # Each cell's files.
        self._ids_may_collide = False  # Several files hold a task each, so an id is prefixed with its task.
        self._score_counts: Counter[str] = Counter()  # How many grades have each named score.
        self._not_scores: set[str] = set()  # The names that a grader gave a number beyond 0 to 1.
        self._ungraded: list[Sample] = []
        self._warnings: set[str] = set()

    @property
    def cells(self) -> dict[str, Cell]:
        every = [cell for cells in self._cells.values() for cell in cells]
        if self.reference_cell:
            every.append(self.reference_cell)
        return {cell.name: cell for cell in every}

    @property
    def names(self) -> list[str]:
        """The cells' names, with any that a subset lacks, in the order that numbers their templates."""
        return list(dict.fromkeys([*self.planned, *self.cells]))

    @property
    def score_names(self) -> list[str]:
        """The named scores that are metrics, in the order of their first appearance."""
        commonest = dict(self._score_counts.most_common(MAX_SCORES))
        return [name for name in self._score_counts if name in commonest and name not in self._not_scores]

    @property
    def recorded(self) -> list[str]:
        """The metrics whose names come from the records and their grades."""
        return [*self.method_fields, *self.score_names]

    @property
    def is_a_log(self) -> bool:
        return all(sample.logged for sample in self.every_sample())

    def every_sample(self) -> list[Sample]:
        return [sample for cell in self.cells.values() for sample in cell.every_sample()]

    def every_reference(self) -> list[str]:
        return [reference for own in self.references.values() for reference in own]

    def read(self, *locations: str, field_map: FieldMap | None = None) -> None:
        """Add the records in some files. A record without a profile takes one from its file's name."""
        self._ids_may_collide = self.by == FILE and len(locations) > 1
        for location, (profile, file) in zip(locations, file_names(locations, as_tasks=self.by == FILE), strict=True):
            self._unindexed.clear()
            for record in (field_map or FieldMap()).apply(saved.read(location), self.rules_for(file)):
                self.add(record, profile, file)

    def rules_for(self, file: str | None) -> list[str]:
        """The names of the rules that may grade a file's records."""
        if self.grader is None:
            return []
        return [grader.name for grader in (self.grader.of(file) if self.by == FILE else self.grader.every)]

    def add(self, saved_record: Saved, default_profile: str = "outputs", file: str | None = None) -> None:
        where, fields = saved_record
        record, unusable = read_record(saved_record)
        for name in unusable:
            self.warn_once(f"{name} is not in the form that decode writes, so the report ignores it", where)
        self.field_names = self.field_names or field_names(fields)

        logged = None if self.planned else read_logged(record, fields)
        own_file = look_up(fields, FILE)
        task = file if own_file is None else as_text(own_file)
        cell = self._cell(record.profile or default_profile, record, where, task, is_logged=logged is not None)
        prompt_id, index = self._key(cell, record, where, task if self._ids_may_collide else None)
        own = cell.samples.setdefault(prompt_id, {})
        if index in own and record.error:
            return  # This is a piped prompt that was refused for repeating an id.
        if index in own:
            key = f"id {prompt_id}, profile {cell.name}, index {index}"
            raise InputError(f"{where}: a duplicate of an earlier record ({key})", "remove one", *self._fixes)
        own[index] = self._sample(prompt_id, record, saved_record)
        own[index].file, own[index].logged = task, logged
        own[index].group = task if self.by == FILE else self._group(record, fields)
        for setting, by_prompt in cell.varied.items():
            by_prompt[prompt_id] = record.every_setting.get(setting)
        match fields:
            case {"schema": _, "fields": {"shots": list(examples)}}:
                cell.shots = max(cell.shots, len(examples))
        own[index].prompt = self._prompt(prompt_id, record, where)
        if self.grader:
            self.grader.submit(saved_record, own[index].group)
            self._ungraded.append(own[index])

    def grade_by(self, grader: Graders) -> None:
        """Choose the rules after the records were added. Such rules see only the answers and the references."""
        self.grader = grader
        self._ungraded += self.every_sample()
        for sample in self._ungraded:
            references = list(sample.references or ())
            reference = references[0] if len(references) == 1 else references
            fields = {"text": sample.answer, "reference": reference, "error": sample.failed}
            grader.submit(Saved("a record", fields), sample.group)

    def grade(self) -> None:
        """Grade the samples that were added since the last call. Choices with references need no rule to be named."""
        if not self.grader and any(sample.choices and sample.references for sample in self.every_sample()):
            self.grade_by(Graders(["exact"]))
        if self.grader:
            for sample, (grade, scores) in zip(self._ungraded, self.grader.collect(), strict=True):
                sample.grade, sample.scores = grade, scores
                is_unanswered = grade and self.grader.main(sample.group).extracts_answers and grade.answer is None
                sample.has_no_answer = bool(is_unanswered or sample.failed or not sample.answer.strip())
                if scores:
                    self._count_scores(sample)
            self._ungraded.clear()

    def replace_cells(self, cells: Iterable[Cell]) -> None:
        self._cells = {cell.name: [cell] for cell in cells}

    def subset(self, names: Sequence[str], prompt_ids: Sequence[str]) -> "Collection":
        """A view of some cells on some prompts, which shares this collection's samples."""
        cells = self.cells
        view = copy.copy(self)
        view.reference_cell = None
        view.planned = self.names
        view._cells = {}
        for name in names:
            samples = {prompt_id: cells[name].samples[prompt_id] for prompt_id in prompt_ids}
            view._cells[name] = [replace(cells[name], samples=samples)]
        return view

    def cut_references(self) -> None:
        """Cut each reference to the median word count of its prompt's outputs, since longer texts repeat more."""
        cells = self.cells.values()
        for prompt_id, references in self.references.items():
            samples = [sample for cell in cells for sample in cell.samples.get(prompt_id, {}).values()]
            lengths = [len(words(sample.answer)) for sample in samples if not (sample.failed or sample.is_unfinished)]
            length = round(median(lengths or [0]))
            self.references[prompt_id] = tuple(first_words(one, length) for one in references)
            for sample in samples:
                if sample.references:
                    sample.references = tuple(first_words(one, length) for one in sample.references)

    def add_reference_cell(self) -> None:
        """Give the references a cell of their own, as if a profile had written each prompt's first one."""
        if not self.references:
            return
        self.reference_cell = Cell(f"({REFERENCES})" if REFERENCES in self._cells else REFERENCES)
        for prompt_id, references in self.references.items():
            output = self._referenced[prompt_id]
            sample = Sample(references[0], output.prompt, is_completion=output.is_completion)
            self.reference_cell.samples[prompt_id] = {0: sample}

    def warn_once(self, warning: str, where: str, details: str = "") -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s: %s%s", where, warning, details and f": {details}")

    @property
    def _fixes(self) -> list[str | Option]:
        """The fixes for records that clash with earlier ones."""
        has_several_files = self.by != FILE and len({file for _, file in self._files}) > 1
        return [_OWN_PROFILE, _BY_FILE] if has_several_files else [_OWN_PROFILE]

    def _count_scores(self, sample: Sample) -> None:
        self._score_counts.update(sample.scores.keys())
        for name in [name for name, score in sample.scores.items() if not 0 <= score <= 1]:
            self._not_scores.add(name)
            self.warn_once(f"{name} is left out, because its values are not all from 0 to 1", "--grade")
        if len(self._score_counts) > MAX_SCORES:
            self.warn_once(f"only the {MAX_SCORES} commonest scores and fields are metrics", "--grade")

    def _cell(self, profile: str, record: Record, where: str, file: str | None, *, is_logged: bool) -> Cell:
        model = record.model_name
        cells = self._cells.setdefault(profile, [])
        # A prompt that failed before it was encoded does not say whether the chat template would have applied.
        settings = {key: value for key, value in record.every_setting.items() if (key, value) != ("chat", "auto")}
        cell = next((one for one in cells if _is_of_model(one, record)), None)
        if cell is None:
            cell = Cell(profile, model, settings, runtime=record.runtime)
            if any(one.model == model for one in cells):
                raise InputError(f"{where}: {model} had other weights in earlier records of {profile}", "rename one")
            cells.append(cell)
            if len(cells) > 1:
                for one in cells:
                    one.name = f"{profile},model={one.model}"
        cell.model = cell.model or model
        if "chat" in settings and "chat" not in cell.varied:
            cell.settings.setdefault("chat", settings["chat"])
        if (dtype := record.runtime.get("dtype")) and cell.runtime.get("dtype", dtype) != dtype:
            self.warn_once(f"{cell.name} had another dtype in earlier records; they are reported together", where)

        # Each task may have settings of its own, and so may each request to a server. Each text that `decode score`
        # scored has its own length limit.
        may_differ = (self.by == FILE and (id(cell), file) not in self._files) or is_logged or record.perplexity
        self._files.add((id(cell), file))
        for key in [key for key, value in cell.settings.items() if settings.get(key, value) != value]:
            if key not in (*per_prompt_settings(settings.get("strategy")), "template") and not may_differ:
                raise InputError(f"{where}: {cell.name} had another {key} in earlier records", *self._fixes)
            cell.varied[key] = dict.fromkeys(cell.samples, cell.settings.pop(key))
        return cell

    def _key(self, cell: Cell, record: Record, where: str, task: str | None) -> tuple[str, int]:
        """The prompt's id and the output's index. Without an index, a file's records with one id are samples."""
        prompt_id = record.id
        if prompt_id is None:
            self._unnamed[id(cell), task] += 1
            prompt_id = str(self._unnamed[id(cell), task])
        if task is not None and not re.match(rf"{re.escape(task)}\W", prompt_id):
            prompt_id = f"{task}/{prompt_id}"
        if record.index is not None:
            return prompt_id, record.index
        earlier = self._unindexed.setdefault((id(cell), prompt_id), set())
        if record.text in earlier:
            fixes = "remove one", "give each an index if they are equal samples", *self._fixes
            raise InputError(f"{where}: a duplicate of an earlier record (id {prompt_id}, profile {cell.name})", *fixes)
        earlier.add(record.text)
        return prompt_id, len(earlier) - 1

    def _prompt(self, prompt_id: str, record: Record, where: str) -> Any:
        """The shared copy of a record's prompt. Under one template, an id must stand for one prompt."""
        key = (prompt_id, as_text(record.template))
        if record.prompt is not None and self._prompts.setdefault(key, record.prompt) != record.prompt:
            cause = f"{where}: the id {prompt_id} stood for another prompt earlier"
            raise InputError(cause, "give each its own", *self._fixes[1:])
        if record.prompt is None and record.prompt_ids:
            self.token_id_prompts.add(prompt_id)
        return self._prompts.get(key)

    def _sample(self, prompt_id: str, record: Record, saved_record: Saved) -> Sample:
        fields = saved_record.fields
        sample = Sample(record.text, logprob=record.logprob, is_completion=record.settings.get("chat") is False)
        sample.finish_reason = "error" if record.error else record.finish_reason
        sample.choices = _read_choices(record, fields)
        if thought := read_thought(saved_record, record.text):
            sample.thought = thought
            self.thought_units.add("words" if thought.tokens is None else "tokens")
        if fields.get("schema") == SCHEMA and record.runtime:  # Other tools may mean something else by these fields.
            sample.is_scored = record.perplexity is not None
            sample.given = "" if sample.is_scored else given_text(record, fields)
            sample.is_ranked = record.score is not None
            sample.entropies = final_entropies(fields)
            numbers = method_metrics(fields)
            sample.numbers = {name: value for name, value in numbers.items() if name not in THINKING_FIELDS}
            self.method_fields += [name for name in sample.numbers if name not in self.method_fields]
        if not sample.is_scored and (references := references_of(fields)):
            self._referenced.setdefault(prompt_id, sample)
            known = self.references.setdefault(prompt_id, references)
            sample.references = known if known == references else references  # All cells share one copy.
        from_server = is_remote(record.runtime)
        if record.logprob is None and "schema" in fields and "logprob" in fields and not from_server:
            sample.logprob = -math.inf  # decode's own records write an impossible score as null.
        if record.token_ids is not None:
            sample.tokens = sample.scored_tokens = len(record.token_ids)
            sample.loops = record.finish_reason == "loop" or ends_in_a_loop(record.token_ids, _COPIES_IN_A_LOOP)
        if from_server:
            _read_server_tokens(sample, fields)
        # The cost of a selected output is unknown if its record lacks `spent_tokens`.
        sample.spent_tokens = record.spent_tokens if record.settings.get("select") else sample.tokens
        if record.timing:
            sample.seconds = record.timing.seconds
            sample.rows = record.timing.rows
        return sample

    def _group(self, record: Record, fields: dict[str, Any]) -> str | None:
        if self.by is None:
            return None
        value = look_up(fields, self.by)
        if value is None:
            value = {"model": record.model_name, **record.every_setting}.get(self.by)
        return None if value is None else as_text(value)


def _read_choices(record: Record, fields: dict[str, Any]) -> Choices | None:
    settings = record.settings
    if not record.error and (scores := choice_scores(fields)):
        is_adjusted = settings.get("choice_length") not in (None, "none") or bool(settings.get("choice_prior"))
        return Choices.of(scores, is_adjusted=is_adjusted)
    if record.error and "choice_length" in settings and isinstance(settings.get("choices"), list):
        return Choices(tuple(as_text(choice).strip() for choice in settings["choices"]))
    return None


def _read_server_tokens(sample: Sample, fields: dict[str, Any]) -> None:
    """A server may count its tokens without listing them, or list them without ids. Their texts then show a loop."""
    sample.tokens = reported_length(fields)
    tokens = fields.get("tokens")
    if sample.logprob is not None and isinstance(tokens, list) and all(isinstance(one, dict) for one in tokens):
        numbers: dict[str, int] = {}
        as_ids = [numbers.setdefault(as_text(token.get("label")), len(numbers)) for token in tokens]
        sample.scored_tokens = len(tokens)
        sample.loops = sample.finish_reason in ("length", "context") and ends_in_a_loop(as_ids, _COPIES_IN_A_LOOP)


def _is_of_model(cell: Cell, record: Record) -> bool:
    """A local model is identified by its files, not by its path. A record that names no model matches any cell."""
    if cell.model is None or record.model_name is None:
        return True
    if cell.runtime.get("fingerprint") and record.runtime.get("fingerprint"):
        return model_key(cell.runtime) == model_key(record.runtime)
    if record.runtime.get("path") and not cell.runtime.get("path"):  # A later release resumed a job of 0.1.0.
        return is_named(record.runtime, cell.model)
    return cell.model == record.model_name
