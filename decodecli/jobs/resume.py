"""Resuming a job: reading the records that it has saved, and checking that the command is still the same."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from decodecli.errors import DecodeError, InputError, RunError
from decodecli.files.rows import parse_json
from decodecli.models.chat import continued_text
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records import saved
from decodecli.records.identity import Runtime, is_folder, is_named, is_url, model_changes, model_key, model_label
from decodecli.records.output import Output, strict_json
from decodecli.records.saved import Saved

_DIGEST_CHANGES = {"profiles": "the profiles, or their settings, differ", "prompts": "the prompts differ"}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class _SavedPrompt:
    where: str  # The file and line of the prompt's first record.
    digests: dict[str, str] = field(default_factory=dict)  # The digest of the prompt and reference, by profile.
    done: set[tuple[str, int]] = field(default_factory=set)  # The profile and index of each saved output.
    prefixes: dict[str, str | None] = field(default_factory=dict)  # The prefix, by profile.
    own_settings: dict[tuple[str, str], str] = field(default_factory=dict)  # Per-prompt keys' digests, by profile.
    shots: dict[str, Any] = field(default_factory=dict)  # The ids of the examples before the prompt, by profile.
    seed: int | None = None  # The random seed that was picked for this prompt.


class Progress:
    def __init__(self, path: Path, profiles: Sequence[Profile], job: Mapping[str, Any]) -> None:
        """`job` describes the command. Each record that the command writes has a copy of it."""
        self.path = path
        self.job = job
        self.size = 0  # The number of bytes that the complete records take.
        self.records = 0
        self.failures = 0
        self.cut_short: list[tuple[str, str]] = []  # The profile and prompt id of each record marked `cut_short`.
        # The keys are this command's name for a model and its `model_key`, which differs in the records of 0.1.0.
        self._runtimes: dict[tuple[str, tuple[str, ...]], Runtime] = {}
        self._profiles = {profile.name: profile for profile in profiles}
        self._seen: dict[str, _SavedPrompt] = {}
        self._saved_job: Any = job
        self._rows: dict[str, int] = {}

    def read(self) -> None:
        for record, end in whole_records(self.path):
            self._add(record.where, saved.to_output(record))
            self.size = end
            if record.fields.get("cut_short"):
                self.cut_short.append((record.fields["profile"], record.fields["id"]))

    def check_prompts(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            self._rows.setdefault(prompt.id, prompt.row)
            if seen := self._seen.get(prompt.id):
                self._check_prompt(prompt, seen)
        if gone := [one for one in self._seen if one not in self._rows]:
            self._refuse(f"it has prompt {gone[0]}, which is not among these prompts")
        # The job's digests are compared last, because they cannot say what differs.
        for key, value in self.job.items():
            before = self._saved_job.get(key) if isinstance(self._saved_job, dict) else value
            if before != value and not (key == "prompts" and None in (before, value)):
                self._refuse(_DIGEST_CHANGES.get(key, f"--{key} was {before}, and is now {value}"))

    def check_model_names(self) -> None:
        """Refuse a different Hub model before it is downloaded. `check_models` checks a folder once it is loaded."""
        for (name, _), before in self._runtimes.items():
            if not is_folder(name) and not is_named(before, name if is_url(name) else name.partition("@")[0]):
                self._refuse(f"the model was {model_label(before)}, and is now {name}")

    def check_models(self, loaded: Mapping[str, Runtime]) -> None:
        for (name, _), before in self._runtimes.items():
            if name not in loaded:
                continue
            for change in model_changes(before, loaded[name]):
                self._refuse(change)
            if before.get("dtype") != loaded[name]["dtype"]:
                self._refuse(f"the dtype was {before.get('dtype')}, and is now {loaded[name]['dtype']}")

    def remaining(self, prompt: Prompt) -> Prompt:
        """The prompt, marked with its saved outputs and seed so that only the missing outputs are generated."""
        seen = self._seen.get(prompt.id)
        return replace(prompt, done=frozenset(seen.done), seed=seen.seed) if seen else prompt

    def restore_order(self) -> None:
        """Sort the file's records. Ctrl-C saves every finished output, so a resumed job may append earlier ones."""
        ranks = {name: at for at, name in enumerate(self._profiles)}
        places = []
        start = 0
        for (_, fields), end in whole_records(self.path):
            places.append((self._rows[fields["id"]], ranks[fields["profile"]], fields["index"], start, end))
            start = end
        if places == sorted(places):
            return
        target = self.path.resolve()
        try:
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                with target.open("rb") as source, (copy := Path(folder, target.name)).open("wb") as ordered:
                    ordered.writelines(os.pread(source.fileno(), end - at, at) for *_, at, end in sorted(places))
                shutil.copymode(target, copy)
                copy.replace(target)
        except OSError as error:
            raise RunError(f"{self.path} is complete, but could not be put in order: {error.strerror}") from None

    def _check_prompt(self, prompt: Prompt, seen: _SavedPrompt) -> None:
        for name, before in seen.digests.items():
            own = prompt.for_template(self._profiles[name].about.template)
            if before != digest([own.as_given, own.reference]):
                self._refuse(f"prompt {prompt.id}, or its reference, differs from the one at {seen.where}")
            if seen.shots[name] != own.fields.get("shots"):
                self._refuse(f"prompt {prompt.id} had other examples, which --shots, --shots-from and the seed choose")
        for name, prefix in seen.prefixes.items():
            common = self._profiles[name].common
            now = common.prefix_for(prompt, continued_text(prompt.messages))
            # The prefix leaves out a continued message in the records of a failed prompt, and in records of 0.1.0.
            if prefix not in (now, common.prefix_for(prompt)):
                self._refuse(f"the prefix of prompt {prompt.id} was {prefix!r}, and is now {now!r}")
        for (name, key), before in seen.own_settings.items():
            if before != digest(strict_json(self._profiles[name].own_settings(prompt)[key])):
                self._refuse(f"the {key} of prompt {prompt.id} differ from those at {seen.where}", key)

    def _add(self, where: str, output: Output) -> None:
        if not self.records:
            self._saved_job = output.extra.get("job")
        profile = self._profiles.get(output.profile)
        if profile is None:
            names = saved.listed(list(self._profiles))
            self._refuse(f"it has the profile {output.profile}, and this command has {names}")
        # These keys can differ from one prompt to the next, so the profile's value cannot be compared.
        per_prompt_keys = {"tools", "chat_template_kwargs", *profile.per_prompt_keys}
        varying = {"prefix", *per_prompt_keys}
        varying |= {key for key in ("chat", "seed") if profile.settings[key] in ("auto", None)}
        if "shots" in output.fields and not profile.common.stop_strings:
            varying.add("stop_strings")  # Examples that are laid out as text bring their own.
        for key, value in profile.settings.items():
            if key not in varying and (before := output.settings.get(key, value)) != value:
                self._refuse(f"in {profile.name}, {key} was {before}, and is now {strict_json(value)}", key)
        self._runtimes.setdefault((str(profile.about.model), model_key(output.runtime)), output.runtime)
        seen = self._seen.setdefault(output.id, _SavedPrompt(where))
        seen.digests.setdefault(profile.name, digest([output.prompt, output.reference]))
        if (output.profile, output.index) in seen.done and not output.error:
            raise InputError(f"a duplicate of an earlier record (id {output.id})", "remove that line").at(where)
        seen.shots[profile.name] = output.fields.get("shots")
        seen.prefixes[profile.name] = output.settings.get("prefix")
        for key in output.settings.keys() & per_prompt_keys:
            seen.own_settings[profile.name, key] = digest(output.settings[key])
        seen.done.add((profile.name, output.index))
        if profile.common.seed is None and output.seed is not None:
            seen.seed = output.seed
        self.records += 1
        if output.error:
            self.failures += 1

    def _refuse(self, difference: str, key: str | None = None) -> NoReturn:
        cause = f"cannot resume {self.path}: {difference}"
        raise DecodeError(cause, "undo that change", "write to a new file", key=key)


def whole_records(path: Path) -> Iterator[tuple[Saved, int]]:
    """Yield each record and the byte offset of its end. A partial last record from a killed job is skipped."""
    end = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.strip():
                continue
            try:
                fields = parse_json(line.decode("utf-8-sig"))
            except ValueError:
                fields = None
            if fields is None and not line.endswith(b"\n") and saved.starts_a_record(line.decode(errors="replace")):
                return
            where = f"{path}:{number}"
            if not isinstance(fields, dict):
                raise InputError("this line is not a record", "delete it, and --resume will redo it").at(where)
            yield Saved(where, fields), end
