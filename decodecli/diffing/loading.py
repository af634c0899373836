"""Loads the reference and a candidate, together if they fit in memory, and otherwise in turn."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from decodecli.diffing.scorer import Scorer
from decodecli.errors import DecodeError, log
from decodecli.models import hub
from decodecli.models.checkpoint import ModelFiles
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.finding import names_gguf
from decodecli.models.load_size import bytes_to_load
from decodecli.models.loading import LoadOptions, load_model, runs_in_libllama
from decodecli.models.memory import release_memory
from decodecli.models.model import Model
from decodecli.records.identity import model_label
from decodecli.workbench.workbench import Workbench

ModelSpec = str | os.PathLike[str] | Workbench

# The distributions of one round of texts take at most this many bytes for each model. A round is longer if the models
# take turns, because each round then loads them again.
_ROUND_BYTES = 240 << 20  # This fits in the share of the default prefix cache that logits may take.
_ROUND_BYTES_IN_TURN = 1 << 30
# A candidate only scores, which fills a forward pass with few texts, and reuses only the start of their prompts.
_CANDIDATE: dict[str, Any] = {"batch_size": 4, "cache_size": 32 << 20}


@dataclass(frozen=True)
class Source:
    """A local model, and the arithmetic to run it with."""

    given: str | Workbench
    options: LoadOptions
    dequantizes: bool = False  # Whether this is a GGUF file under float arithmetic, on whichever runner takes it.

    @property
    def name(self) -> str:
        return self.given if isinstance(self.given, str) else model_label(self.given.runtime)

    @property
    def under_floats(self) -> "Source":
        """The same weights under the reference's arithmetic. The result is equal to this source if nothing changes."""
        if not isinstance(self.given, str):
            return self
        if runs_in_libllama(self.given, self.options.runner):
            return Source(self.given, replace(self.options, dtype="auto", runner="fast"), dequantizes=True)
        return replace(self, options=replace(self.options, dtype="auto"))

    @cached_property
    def files(self) -> GgufFile | ModelFiles | None:
        """None for a model that was given already loaded."""
        if not isinstance(self.given, str):
            return None
        if names_gguf(self.given):
            return GgufFile.open(self.given, self.options.revision)
        return ModelFiles.find(self.given, None, self.options.revision, self.options.trust_remote_code)

    def size(self) -> int | None:
        """The bytes of the weights on disk."""
        files = self.files
        if not isinstance(files, ModelFiles):
            return files.size if files else None
        paths = hub.complete_weights(files.base.folder, hub.MODEL_WEIGHTS)
        of_adapter = hub.complete_weights(files.adapter.folder, hub.ADAPTER_WEIGHTS) if files.adapter else []
        return sum(path.stat().st_size for path in (*paths, *of_adapter))

    def bytes_to_load(self) -> float:
        if not isinstance(self.given, str):
            return 0
        return bytes_to_load(self.given, self.options.revision, self.options.trust_remote_code, self.options.runner)

    def load(self) -> Model:
        if not isinstance(self.given, str):
            return self.given._model
        try:
            return load_model(self.given, self.options)
        except DecodeError as error:
            if not self.dequantizes or error.kind != "setting":
                raise
        return load_model(self.given, replace(self.options, runner="generic"))


class LoadedModels:
    """A caller must drop a scorer before it asks for another, or the first cannot be unloaded."""

    def __init__(self, reference: Source) -> None:
        self.reference = reference
        self._loaded: dict[Source, Scorer] = {}
        self._takes_turns = False

    def get(self, source: Source) -> Scorer:
        if source not in self._loaded:
            if self._loaded and not self._has_room_for(source):
                if not self._takes_turns:
                    log.warning("the models do not fit in memory together, so they are loaded in turn")
                self._takes_turns = True
                self._loaded.clear()
                release_memory()
            # The reference keeps the logits of the round that it has just written, so that scoring it costs nothing.
            sizes: dict[str, Any] = {} if source == self.reference else _CANDIDATE
            self._loaded[source] = Scorer(source.load(), **sizes)
        return self._loaded[source]

    def rows_per_round(self, vocabulary: int) -> int:
        return max((_ROUND_BYTES_IN_TURN if self._takes_turns else _ROUND_BYTES) // (4 * vocabulary), 1)

    def drop_candidates(self) -> None:
        self._loaded = {source: one for source, one in self._loaded.items() if source == self.reference}
        self._takes_turns = False
        release_memory()

    def _has_room_for(self, source: Source) -> bool:
        needed = source.bytes_to_load()
        return not self._takes_turns and all(needed <= scorer.free_memory for scorer in self._loaded.values())
