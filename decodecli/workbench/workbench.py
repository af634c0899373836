"""The Python API."""

import os
from collections.abc import Generator, Iterable, Mapping
from typing import Any, get_args

from decodecli.engine.engine import Counts, Engine
from decodecli.errors import DecodeError
from decodecli.models.model import Model, load_model
from decodecli.profiles.resolve import ProfileSpec, from_mapping, resolve
from decodecli.prompts.prompt import PromptSpec, each
from decodecli.records.output import Output
from decodecli.workbench.batch import Batch, Watcher
from decodecli.workbench.encoding import Truncation
from decodecli.workbench.plan import Plan
from decodecli.workbench.scoring import Scoring

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ALTERNATIVES = 3
MAX_ALTERNATIVES = 1000
NEUTRAL = {"name": "score", "strategy": "sample"}


class Workbench:
    """A loaded model, ready to decode under any profiles. Use it from one thread at a time."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
        *,
        device: str = "auto",
        dtype: str = "auto",
        runner: str = "auto",
        batch_size: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise DecodeError(f"batch_size should be a whole number of at least 1, got {batch_size!r}")
        if not isinstance(model, str | os.PathLike | Model):
            raise DecodeError(f"model should be a Hub name or a folder, not {type(model).__name__}")
        if not isinstance(model, Model):
            model = load_model(
                os.fspath(model),
                device=str(device),
                dtype=str(dtype).removeprefix("torch."),
                runner=runner,
                revision=revision,
                trust_remote_code=trust_remote_code,
            )
        self._model = model
        # The kernel is at full speed by 32 rows; torch's products go on gaining.
        self._batch_size = batch_size or (32 if model.runner.backend.startswith("kernel") else 128)
        self._counts = Counts()

    def generate(
        self,
        prompts: PromptSpec | Iterable[PromptSpec],
        profiles: ProfileSpec | Iterable[ProfileSpec] = "greedy",
        *,
        alternatives: int = DEFAULT_ALTERNATIVES,
        truncate: Truncation | None = None,
        isolate: bool = False,
        _watch: Watcher | None = None,
        _traced: bool = False,
        **overrides: Any,
    ) -> Generator[Output]:
        """Yield outputs by prompt, then profile, then index. Prompts are read lazily.

        A prompt is text, token ids, chat messages, or a record as in a prompt file. A profile is a name, a path or
        a mapping, and `overrides` act as flags do. Bad settings raise `DecodeError` here; a prompt that fails
        yields an output whose `error` says why. `isolate` runs each profile alone, for timing.
        """
        plans = self._plans(profiles, overrides, alternatives, truncate)
        return Batch(plans, alternatives, truncate, isolate, _traced).run(self._engine(), each(prompts), _watch)

    def score(
        self,
        prompts: PromptSpec | Iterable[PromptSpec],
        profiles: ProfileSpec | Iterable[ProfileSpec] | None = None,
        *,
        alternatives: int = DEFAULT_ALTERNATIVES,
        truncate: Truncation | None = None,
        eos: bool = False,
        **overrides: Any,
    ) -> Generator[Output]:
        """Teacher-force each prompt's `reference`, as in `{"prompt": "A", "reference": " cat"}`.

        With profiles, each token also says which stage would have removed it. `eos` scores an EOS after the text.
        """
        plans = self._plans(NEUTRAL if profiles is None else profiles, overrides, alternatives, truncate)
        judged = profiles is not None or bool(overrides.keys() - {"chat", "system"})
        return Scoring(plans, alternatives, truncate, eos, judged).run(self._engine(), each(prompts))

    def _plans(
        self,
        profiles: ProfileSpec | Iterable[ProfileSpec],
        overrides: Mapping[str, Any],
        alternatives: int,
        truncate: Truncation | None,
    ) -> list[Plan]:
        if type(alternatives) is not int or not 0 <= alternatives <= MAX_ALTERNATIVES:
            raise DecodeError(
                f"alternatives should be a whole number from 0 to {MAX_ALTERNATIVES}, got {alternatives!r}"
            )
        if truncate not in (None, *get_args(Truncation)):
            raise DecodeError(f"truncate should be left or right, got {truncate!r}")
        resolved = resolve(profiles, from_mapping(overrides, "overrides"))
        return [Plan.fit(self._model, profile) for profile in resolved]

    def _engine(self) -> Engine:
        return Engine(self._model.runner, self._batch_size, self._counts, self._model.free_bytes)
