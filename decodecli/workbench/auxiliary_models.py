"""The other models that a method's contexts name. Each is loaded once, and kept as long as the workbench."""

from dataclasses import replace

from decodecli.errors import DecodeError
from decodecli.models.gguf.finding import names_gguf
from decodecli.models.loading import LoadOptions, load_model, runs_in_libllama
from decodecli.models.model import Model
from decodecli.models.runners.stand_in import StandInRunner
from decodecli.models.shared_tokens import added_tokens, conflict
from decodecli.records.identity import is_named


class AuxiliaryModels:
    def __init__(self, main: Model, runner: str, trust_remote_code: bool, pool_size: int | None) -> None:
        self.loaded: dict[str, Model] = {}
        self._main = main
        self._options = LoadOptions(runner=runner, trust_remote_code=trust_remote_code, pool_size=pool_size)

    def get(self, name: str, key: str) -> Model:
        """Load a model on the main model's device, and check that it can share its ids. `key` named it."""
        main = self._main
        is_plain = not main.runtime.get("adapter") and not main.runtime.get("in_memory")
        if is_plain and is_named(main.runtime, name):
            return main
        if name not in self.loaded:
            try:
                self.loaded[name] = self._checked(name, load_model(name, self._options_for(name)))
            except DecodeError as error:
                raise error.at(key, key=key) from None
        return self.loaded[name]

    def _options_for(self, name: str) -> LoadOptions:
        """The main model's device and dtype apply, unless only one of the two models runs in libllama."""
        main = self._main.runner
        asked = self._options.runner
        runner = asked if asked == "generic" or (asked == "fast" and names_gguf(name)) else "auto"
        options = replace(self._options, runner=runner, device=main.device)
        in_libllama = runs_in_libllama(name, runner)
        if in_libllama != (main.name == "llama.cpp"):  # torch and libllama may not have the same GPUs.
            return replace(options, device="cpu" if main.device == "cpu" else "auto")
        return options if in_libllama else replace(options, dtype=main.dtype)

    def _checked(self, name: str, model: Model) -> Model:
        main = self._main
        own = main.runtime["model"]
        if difference := conflict(main.spellings, model.spellings):
            raise DecodeError(f"{name} has another vocabulary than {own} ({difference})", "choose one of its family")
        if model.runner.shape.encoder_decoder != main.runner.shape.encoder_decoder:
            raise DecodeError(f"only one of {name} and {own} is an encoder-decoder", "choose two of a kind")
        if lacked := added_tokens(main.spellings, model.spellings):
            return replace(model, runner=StandInRunner(model.runner, lacked, _stand_in(model)))
        return model


def _stand_in(model: Model) -> int:
    """Most added tokens separate the parts of a chat, so a line break misleads a model least."""
    candidates = (*model.tokenizer.encode("\n")[-1:], model.unknown)
    return next((token for token in candidates if token is not None and token < model.vocabulary.size), 0)
