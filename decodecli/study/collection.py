"""Records, ours or another tool's, reduced to what a report needs and sorted into cells."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from decodecli.decoding.history import ends_in_a_loop
from decodecli.errors import DecodeError
from decodecli.records import saved
from decodecli.records.identity import is_named, model_key
from decodecli.records.saved import Saved
from decodecli.study.fields import Record, as_text, field_names, look_up, read_record, references_of
from decodecli.study.grading import Grader, Mark
from decodecli.study.words import first_words, words

log = logging.getLogger("decodecli")

REFERENCES = "references"
_COPIES_IN_A_LOOP = 3

# The settings that a prompt's own record may give, so that they differ within a cell.
VARY_BY_PROMPT = ("seed", "prefix", "chat", "tools", "chat_template_kwargs", "negative_prompt")


@dataclass(slots=True)
class Sample:
    text: str
    prompt: Any = None
    references: tuple[str, ...] | None = None
    tokens: int | None = None
    spent_tokens: float | None = None  # with its share of the candidates that `select` threw away
    loops: bool | None = None
    drafts: int | None = None
    drafts_stood: int = 0
    rows: float | None = None
    logprob: float | None = None
    seconds: float | None = None
    finish_reason: str | None = None
    continues: bool = False  # its prompt, rather than answering it in a chat
    part: str | None = None  # its value of the field that the report is broken down by
    judged: float | None = None  # its mean log-probability under the judge
    mark: Mark | None = None

    @property
    def failed(self) -> bool:
        return self.finish_reason == "error"


@dataclass
class Cell:
    """The outputs of one profile under one model."""

    name: str
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # less those that differ between its records
    varied: list[str] = field(default_factory=list)  # the settings that differ
    runtime: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, dict[int, Sample]] = field(default_factory=dict)  # by prompt id and index

    def every_sample(self) -> list[Sample]:
        return [sample for own in self.samples.values() for sample in own.values()]

    def by_prompt(self) -> dict[str, list[Sample]]:
        """In an order that does not depend on the order of the records."""
        return {key: [own[index] for index in sorted(own)] for key, own in sorted(self.samples.items())}


class Collection:
    def __init__(self, grader: Grader | None = None, by: str | None = None) -> None:
        self.grader = grader
        self.by = by
        self.references: dict[str, tuple[str, ...]] = {}
        self.only_ids: set[str] = set()  # prompts that have no text
        self.field_names: list[str] = []  # of the first record
        self.reference_cell: Cell | None = None
        self._cells: dict[str, list[Cell]] = {}  # by profile, one for each model
        self._prompts: dict[tuple[str, str], Any] = {}  # by id and template; all cells share one copy
        self._referenced: dict[str, Sample] = {}  # each prompt's first sample that has a reference
        self._unnamed: Counter[int] = Counter()  # records without an id, by cell
        self._unindexed: dict[tuple[int, str], set[str]] = {}  # one file's texts without an index, by cell and id
        self._ungraded: list[Sample] = []
        self._passed_over: set[str] = set()

    @property
    def cells(self) -> dict[str, Cell]:
        every = [cell for cells in self._cells.values() for cell in cells]
        if self.reference_cell:
            every.append(self.reference_cell)
        return {cell.name: cell for cell in every}

    def read(self, *locations: str) -> None:
        """Records that name no profile are named after their file."""
        stems = ["input" if location == "-" else Path(location.removesuffix(".gz")).stem for location in locations]
        for location, stem in zip(locations, stems, strict=True):
            self._unindexed.clear()
            for record in saved.read(location):
                self.add(record, stem if stems.count(stem) == 1 else location)

    def add(self, saved_record: Saved, usual_name: str = "outputs") -> None:
        where, fields = saved_record
        record, unusable = read_record(saved_record)
        for name in unusable:
            if name not in self._passed_over:
                self._passed_over.add(name)
                log.warning("%s: %s is not in the form that decode writes, so the report passes it over", where, name)
        self.field_names = self.field_names or field_names(fields)

        cell = self._cell(record.profile or usual_name, record, where)
        prompt_id, index = self._key(cell, record, where)
        own = cell.samples.setdefault(prompt_id, {})
        if index in own and record.error:
            return  # This is a piped prompt that was refused for repeating an id.
        if index in own:
            key = f"id {prompt_id}, profile {cell.name}, index {index}"
            raise DecodeError(f"{where}: a duplicate of an earlier record ({key})", "remove one, or rename its profile")
        own[index] = self._sample(prompt_id, record, fields)
        own[index].prompt = self._prompt(prompt_id, record, where)
        if self.grader:
            self.grader.submit(saved_record)
            self._ungraded.append(own[index])

    def grade(self) -> None:
        """Marks the samples that have come since the last call."""
        if self.grader:
            for sample, mark in zip(self._ungraded, self.grader.collect(), strict=True):
                sample.mark = mark
            self._ungraded.clear()

    def narrowed(self, names: Sequence[str], prompt_ids: Sequence[str]) -> "Collection":
        """Only these cells on these prompts, for measuring. It shares their samples."""
        cells = self.cells
        narrow = copy.copy(self)
        narrow.reference_cell = None
        narrow._cells = {}
        for name in names:
            samples = {prompt_id: cells[name].samples[prompt_id] for prompt_id in prompt_ids}
            narrow._cells[name] = [replace(cells[name], samples=samples)]
        return narrow

    def cut_references(self) -> None:
        """Each to the median number of words in its prompt's outputs, since longer texts repeat more."""
        cells = self.cells.values()
        for prompt_id, references in self.references.items():
            samples = [sample for cell in cells for sample in cell.samples.get(prompt_id, {}).values()]
            lengths = [len(words(sample.text)) for sample in samples if not sample.failed]
            length = round(median(lengths or [0]))
            self.references[prompt_id] = tuple(first_words(one, length) for one in references)
            for sample in samples:
                if sample.references:
                    sample.references = tuple(first_words(one, length) for one in sample.references)

    def add_references(self) -> None:
        """Gives the references a cell of their own, as if a profile had written each prompt's first one."""
        if not self.references:
            return
        self.reference_cell = Cell(f"({REFERENCES})" if REFERENCES in self._cells else REFERENCES)
        for prompt_id, references in self.references.items():
            output = self._referenced[prompt_id]
            sample = Sample(references[0], output.prompt, continues=output.continues)
            self.reference_cell.samples[prompt_id] = {0: sample}

    def _cell(self, profile: str, record: Record, where: str) -> Cell:
        model = record.model_name
        cells = self._cells.setdefault(profile, [])
        settings = record.every_setting
        cell = next((one for one in cells if _is_of_model(one, record)), None)
        if cell is None:
            cell = Cell(profile, model, dict(settings), runtime=record.runtime)
            if any(one.model == model for one in cells):
                raise DecodeError(f"{where}: {model} had other weights in earlier records of {profile}", "rename one")
            cells.append(cell)
            if len(cells) > 1:
                for one in cells:
                    one.name = f"{profile},model={one.model}"
        cell.model = cell.model or model

        for key in [key for key, value in cell.settings.items() if settings.get(key, value) != value]:
            may_vary = (
                key in (*VARY_BY_PROMPT, "template") or record.perplexity is not None
            )  # A text sets its own length.
            if not may_vary:
                raise DecodeError(f"{where}: {cell.name} had another {key} in earlier records", "rename one of the two")
            del cell.settings[key]
            cell.varied.append(key)
        return cell

    def _key(self, cell: Cell, record: Record, where: str) -> tuple[str, int]:
        """The prompt's id and the output's index. Without an index, a file's records with one id are samples."""
        prompt_id = record.id
        if prompt_id is None:
            self._unnamed[id(cell)] += 1
            prompt_id = str(self._unnamed[id(cell)])
        if record.index is not None:
            return prompt_id, record.index
        earlier = self._unindexed.setdefault((id(cell), prompt_id), set())
        if record.text in earlier:
            cure = "remove one, or give each an index if they are equal samples"
            raise DecodeError(f"{where}: a duplicate of an earlier record (id {prompt_id})", cure)
        earlier.add(record.text)
        return prompt_id, len(earlier) - 1

    def _prompt(self, prompt_id: str, record: Record, where: str) -> Any:
        """Under one template, an id stands for one prompt."""
        key = (prompt_id, as_text(record.template))
        if record.prompt is not None and self._prompts.setdefault(key, record.prompt) != record.prompt:
            raise DecodeError(f"{where}: the id {prompt_id} stood for another prompt earlier", "give each its own")
        if record.prompt is None and record.prompt_ids:
            self.only_ids.add(prompt_id)
        return self._prompts.get(key)

    def _sample(self, prompt_id: str, record: Record, fields: dict[str, Any]) -> Sample:
        sample = Sample(record.text, logprob=record.logprob, continues=record.settings.get("chat") is False)
        sample.finish_reason = "error" if record.failed else record.finish_reason
        if references := references_of(record.reference):
            self._referenced.setdefault(prompt_id, sample)
            known = self.references.setdefault(prompt_id, references)
            sample.references = known if known == references else references  # All cells share one copy.
        if record.logprob is None and "schema" in fields and "logprob" in fields:
            sample.logprob = -math.inf  # Our own records write an impossible score as null.
        if record.token_ids is not None:
            sample.tokens = len(record.token_ids)
            sample.loops = record.finish_reason == "loop" or ends_in_a_loop(record.token_ids, _COPIES_IN_A_LOOP)
        sample.drafts = record.drafts or None
        sample.drafts_stood = record.drafts_stood
        # A record that was selected, and does not say from how many tokens, has no known cost.
        sample.spent_tokens = record.spent_tokens if record.settings.get("select") else sample.tokens
        if record.timing:
            sample.seconds = record.timing.seconds
            sample.rows = record.timing.rows
        if self.by is not None:
            value = look_up(fields, self.by)
            if value is None:
                value = {"model": record.model_name, **record.every_setting}.get(self.by)
            sample.part = None if value is None else as_text(value)
        return sample


def _is_of_model(cell: Cell, record: Record) -> bool:
    """A local model is known by its files, however its path was typed. A record that names none is of any."""
    if cell.model is None or record.model_name is None:
        return True
    if cell.runtime.get("fingerprint") and record.runtime.get("fingerprint"):
        return model_key(cell.runtime) == model_key(record.runtime)
    if record.runtime.get("path") and not cell.runtime.get("path"):  # A job of 0.1.0 was finished by a later release.
        return is_named(record.runtime, cell.model)
    return cell.model == record.model_name
