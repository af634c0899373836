"""Records, ours or another tool's, reduced to what a report needs."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from decodecli.errors import DecodeError
from decodecli.records import saved
from decodecli.records.saved import Saved

REFERENCES = "references"

_VARY_BY_PROMPT = ("seed", "prefix", "chat")

_Texts = dict[tuple[str, str], set[str]]  # of one file's records that have no index, by profile and id


class _Timing(BaseModel):
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    text: str
    id: str | None = None
    profile: str | None = None
    index: int | None = None
    prompt: Any = None
    prompt_ids: Any = None
    reference: str | None = None
    token_ids: list[int] | None = None
    logprob: float | None = None
    finish_reason: str | None = None
    error: Any = None
    perplexity: Any = None
    timing: _Timing | None = None
    settings: dict[str, Any] = {}
    runtime: dict[str, Any] = {}


@dataclass(slots=True)
class Sample:
    text: str
    reference: str | None = None
    tokens: int | None = None
    logprob: float | None = None
    seconds: float | None = None
    finish_reason: str | None = None
    continues: bool = False  # its prompt, rather than answering it in a chat
    judged: float | None = None  # its mean log-probability under the judge


@dataclass
class Group:
    """One profile's outputs."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # with `model`, and less what differs between records
    samples: dict[str, dict[int, Sample]] = field(default_factory=dict)  # by prompt id and index

    def every_sample(self) -> list[Sample]:
        return [sample for own in self.samples.values() for sample in own.values()]


class Collection:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.prompts: dict[str, Any] = {}
        self.references: dict[str, str] = {}
        self.only_ids: set[str] = set()  # prompts that have no text
        self._continued: set[str] = set()
        self.reference_group: Group | None = None
        self._unnamed: Counter[str] = Counter()

    def read(self, *locations: str) -> None:
        stems = ["input" if location == "-" else Path(location).stem for location in locations]
        for location, stem in zip(locations, stems, strict=True):
            texts: _Texts = {}
            for record in saved.read(location):
                self.add(record, stem if stems.count(stem) == 1 else location, texts)

    def add(self, saved_record: Saved, usual_name: str = "", texts: _Texts | None = None) -> None:
        """Without an `index`, records of one file that share an id are samples of one prompt."""
        where, record = saved_record.where, _checked(saved_record)
        name = record.profile or usual_name
        if record.id is None:
            self._unnamed[name] += 1
            record.id = str(self._unnamed[name])
        if record.index is None and texts is not None:
            earlier = texts.setdefault((name, record.id), set())
            if record.text in earlier:
                cure = "remove one, or give each an index if they are equal samples"
                raise DecodeError(f"{where}: a duplicate of an earlier record (id {record.id}); {cure}")
            record.index = len(earlier)
            earlier.add(record.text)

        group = self._group(name, record, where)
        own = group.samples.setdefault(record.id, {})
        if record.index in own and record.error:
            return  # a piped prompt that was refused for repeating an id
        if record.index in own:
            key = f"id {record.id}, profile {name}, index {record.index}"
            raise DecodeError(f"{where}: a duplicate of an earlier record ({key}); remove one, or rename its profile")
        if record.prompt is not None and self.prompts.setdefault(record.id, record.prompt) != record.prompt:
            raise DecodeError(f"{where}: the id {record.id} stood for another prompt earlier; give each its own")
        if record.reference is not None:
            known = self.references.setdefault(record.id, record.reference)
            record.reference = known if known == record.reference else record.reference  # one copy for all profiles
        impossible = record.logprob is None and "schema" in saved_record.fields  # as our own records write it
        own[record.index or 0] = Sample(
            record.text,
            record.reference,
            None if record.token_ids is None else len(record.token_ids),
            -math.inf if impossible else record.logprob,
            record.timing.prefill_seconds + record.timing.decode_seconds if record.timing else None,
            "error" if record.error else record.finish_reason,
            record.settings.get("chat") is False,
        )
        if record.settings.get("chat") is False:
            self._continued.add(record.id)
        if record.prompt is None and record.prompt_ids:
            self.only_ids.add(record.id)

    def cut_references(self) -> None:
        """Each to the median number of words in its prompt's outputs, since longer texts repeat more."""
        for prompt_id, reference in self.references.items():
            samples = [one for group in self.groups.values() for one in group.samples.get(prompt_id, {}).values()]
            words = round(median([len(one.text.split()) for one in samples if one.finish_reason != "error"] or [0]))
            self.references[prompt_id] = _first_words(reference, words)
            for sample in samples:
                sample.reference = sample.reference and _first_words(sample.reference, words)

    def add_references(self) -> None:
        name = REFERENCES if REFERENCES not in self.groups else f"({REFERENCES})"
        if self.references:
            samples = {
                key: {0: Sample(text, continues=key in self._continued)} for key, text in self.references.items()
            }
            self.groups[name] = self.reference_group = Group(name, {}, samples)

    def _group(self, name: str, record: _Record, where: str) -> Group:
        settings = record.settings | ({"model": record.runtime["model"]} if "model" in record.runtime else {})
        group = self.groups.get(name) or self.groups.setdefault(name, Group(name, settings))
        for key in [key for key, value in group.settings.items() if settings.get(key, value) != value]:
            if key not in _VARY_BY_PROMPT and record.perplexity is None:  # a scored text sets its own length
                raise DecodeError(f"{where}: {name} had another {key} in earlier records; rename one of the two")
            del group.settings[key]
        return group


def _checked(record: Saved) -> _Record:
    if "text" not in record.fields:
        raise DecodeError(f"{record.where}: a record needs `text`, but this has {saved.listed(list(record.fields))}")
    try:
        return _Record.model_validate(record.fields)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise DecodeError(f"{record.where}: {error['loc'][0]}: {error['msg']}") from None


def _first_words(text: str, count: int) -> str:
    """With its spacing as it was."""
    parts = text.split(maxsplit=count)
    return text if len(parts) <= count else text[: len(text) - len(parts[-1])].rstrip()
