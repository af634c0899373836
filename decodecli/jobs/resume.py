"""What an interrupted job's file already holds, and whether this is still the same job."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from decodecli.errors import DecodeError, RunError
from decodecli.files.rows import parse_json
from decodecli.models.chat import continued_text
from decodecli.profiles.profile import Profile
from decodecli.prompts.layout import STAGE_FIELDS
from decodecli.prompts.prompt import Prompt
from decodecli.records import saved
from decodecli.records.identity import Runtime, is_folder, is_named, model_changes, model_key, model_label
from decodecli.records.output import Output, strict_json
from decodecli.records.saved import Saved

_START = b'{"schema"'
_OWN_KEYS = {"tools", "chat_template_kwargs", *STAGE_FIELDS}  # A prompt may set these for itself.
_MEANING = {"profiles": "the profiles, or their settings, differ", "prompts": "the prompts differ"}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class _Seen:
    where: str
    prompts: dict[str, str] = field(default_factory=dict)  # digests, by profile
    done: set[tuple[str, int]] = field(default_factory=set)  # profile and index
    prefixes: dict[str, str | None] = field(default_factory=dict)  # by profile
    own_settings: dict[tuple[str, str], str] = field(default_factory=dict)  # digests, by profile and key
    seed: int | None = None  # the fresh one that this prompt was given


class Progress:
    def __init__(self, path: Path, profiles: Sequence[Profile], job: Mapping[str, Any]) -> None:
        """`job` is what each record says of the command that wrote it."""
        self.path = path
        self.job = job
        self.size = 0  # bytes of whole records
        self.records = 0
        self.failures = 0
        # By the name that this command gives the model. Records of 0.1.0 and later ones say different things of it.
        self._runtimes: dict[tuple[str, tuple[str, ...]], Runtime] = {}
        self._profiles = {profile.name: profile for profile in profiles}
        self._seen: dict[str, _Seen] = {}
        self._saved_job: Any = job
        self._rows: dict[str, int] = {}
        self.cut_short: list[tuple[str, str]] = []  # The profile and prompt id of each such record.

    def read(self, also: Callable[[Saved], None]) -> None:
        for record, end in whole_records(self.path):
            self._add(record.where, saved.to_output(record))
            self.size = end
            if record.fields.get("cut_short"):
                self.cut_short.append((record.fields["profile"], record.fields["id"]))
            also(record)

    def check_prompts(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            self._rows.setdefault(prompt.id, prompt.row)
            if seen := self._seen.get(prompt.id):
                self._check_prompt(prompt, seen)
        if gone := [one for one in self._seen if one not in self._rows]:
            self._refuse(f"it has prompt {gone[0]}, which is not among these prompts")
        # Last, because a digest can say only that something differs.
        for key, value in self.job.items():
            before = self._saved_job.get(key) if isinstance(self._saved_job, dict) else value
            if before != value and not (key == "prompts" and None in (before, value)):
                self._refuse(_MEANING.get(key, f"--{key} was {before}, and is now {value}"))

    def check_model_names(self) -> None:
        """So that another model is refused before it is downloaded. Only its files can tell what a folder is."""
        for (name, _), before in self._runtimes.items():
            if not is_folder(name) and not is_named(before, name.partition("@")[0]):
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
        seen = self._seen.get(prompt.id)
        return replace(prompt, done=frozenset(seen.done), seed=seen.seed) if seen else prompt

    def restore_order(self) -> None:
        """Ctrl-C saves outputs that were waiting behind unfinished ones, so the rest may have come after them."""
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

    def _check_prompt(self, prompt: Prompt, seen: _Seen) -> None:
        for name, before in seen.prompts.items():
            own = prompt.under(self._profiles[name].about.template)
            if before != digest([own.as_given, own.reference]):
                self._refuse(f"prompt {prompt.id}, or its reference, differs from the one at {seen.where}")
        for name, prefix in seen.prefixes.items():
            common = self._profiles[name].common
            now = common.prefix_for(prompt, continued_text(prompt.messages))
            # A message is not continued in the records of a failed prompt, or in those of 0.1.0.
            if prefix not in (now, common.prefix_for(prompt)):
                self._refuse(f"the prefix of prompt {prompt.id} was {prefix!r}, and is now {now!r}")
        for (name, key), before in seen.own_settings.items():
            if before != digest(strict_json(self._profiles[name].own_settings(prompt)[key])):
                self._refuse(f"the {key} of prompt {prompt.id} differ from those at {seen.where}")

    def _add(self, where: str, output: Output) -> None:
        if not self.records:
            self._saved_job = output.extra.get("job")
        profile = self._profiles.get(output.profile)
        if profile is None:
            self._refuse(
                f"it has the profile {output.profile}, and this command has {saved.listed(list(self._profiles))}"
            )
        open_keys = {"prefix", *_OWN_KEYS}
        open_keys |= {key for key in ("chat", "seed") if profile.settings[key] in ("auto", None)}
        for key, value in profile.settings.items():
            if key not in open_keys and output.settings.get(key, value) != value:
                self._refuse(f"in {profile.name}, {key} was {output.settings[key]}, and is now {strict_json(value)}")
        self._runtimes.setdefault((str(profile.about.model), model_key(output.runtime)), output.runtime)
        seen = self._seen.setdefault(output.id, _Seen(where))
        seen.prompts.setdefault(profile.name, digest([output.prompt, output.reference]))
        if (output.profile, output.index) in seen.done and not output.error:
            raise DecodeError(f"{where}: a duplicate of an earlier record (id {output.id})", "remove that line")
        seen.prefixes[profile.name] = output.settings.get("prefix")
        for key in output.settings.keys() & _OWN_KEYS:
            seen.own_settings[profile.name, key] = digest(output.settings[key])
        seen.done.add((profile.name, output.index))
        if profile.common.seed is None and output.seed is not None:
            seen.seed = output.seed
        self.records += 1
        if output.error:
            self.failures += 1

    def _refuse(self, difference: str) -> NoReturn:
        raise DecodeError(f"cannot resume {self.path}: {difference}", "undo that change, or write to a new file")


def whole_records(path: Path) -> Iterator[tuple[Saved, int]]:
    """Each record, and the byte at which it ends. What a kill left of a last one is passed over."""
    end = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                return
            try:
                fields = parse_json(line.decode("utf-8-sig")) if line.strip() else None
            except ValueError:
                fields = line
            if isinstance(fields, dict):
                yield Saved(f"{path}:{number}", fields), end
            elif line.strip():
                raise DecodeError(f"{path}:{number}: this line is not a record", "delete it, and --resume will redo it")


def saved_seed(path: Path | None) -> int | None:
    """The seed that a sweep picked for itself."""
    for (_, fields), _ in whole_records(path) if path and path.is_file() else ():
        match fields:
            case {"job": {"seed": int(seed)}}:
                return seed
        break
    return None
