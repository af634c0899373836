"""Loading a model. The first of LOADERS that accepts a `-m` value loads it, and `_choose_runner` picks its runner."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Literal, NamedTuple, get_args

from decodecli.errors import DecodeError, Option, log
from decodecli.models.checkpoint import ModelFiles
from decodecli.models.devices import Dtype, choose_device, choose_dtype, dtype_name
from decodecli.models.failures import explaining_failures
from decodecli.models.gguf import build as gguf
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.finding import names_gguf
from decodecli.models.gguf.tokenizer import GgufTokenizer
from decodecli.models.gguf.vocabulary import GgufVocabulary
from decodecli.models.memory import size_kv_pool
from decodecli.models.model import LIBRARIES, Model, build_model, special_token_ids
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Runner
from decodecli.models.runners.fast.build import fast_from_checkpoint, fast_from_module
from decodecli.models.runners.fast.weights import Unsupported
from decodecli.models.runners.libllama.library import choose_gpus, llama
from decodecli.models.tokenizer import TransformersTokenizer, load_tokenizer

RunnerChoice = Literal["auto", "fast", "generic", "llama.cpp"]
ChosenRunner = tuple[Runner, str | None]  # A runner, and the reason if the fast runner was ruled out.


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    device: str = "auto"
    dtype: str = "auto"
    runner: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: str | os.PathLike[str] | None = None
    tokenizer: Any = None  # A transformers tokenizer, which replaces any in the model's files.
    pool_size: int | None = None


@dataclass(frozen=True)
class ModelSource:
    value: Any  # The `-m` value as a string, or a model in memory.
    options: LoadOptions

    @cached_property
    def files(self) -> ModelFiles:
        """The files of a Hub name or a folder, which are downloaded if necessary. Any other string is an error."""
        adapter = None if self.options.adapter is None else os.fspath(self.options.adapter)
        return ModelFiles.find(self.value, adapter, self.options.revision, self.options.trust_remote_code)


class Loader(NamedTuple):
    accepts: Callable[[ModelSource], bool]
    load: Callable[[ModelSource], Model]


# A loader for another kind of string belongs before the loaders that use `source.files`.
LOADERS = [
    # A transformers or peft model in memory.
    Loader(lambda source: not isinstance(source.value, str), lambda source: _load_in_memory(source)),
    # A GGUF file, by its path, on the Hub or in Ollama's store.
    Loader(lambda source: names_gguf(source.value), lambda source: _load_gguf(source)),
    # A PEFT adapter, which is given as the model or in addition to the model.
    Loader(lambda source: source.files.adapter is not None, lambda source: _load_files(source, _adapter_runner)),
    # A full checkpoint, on the Hub or in a folder.
    Loader(lambda source: source.files.adapter is None, lambda source: _load_files(source, _checkpoint_runner)),
]


def load_model(model: Any, options: LoadOptions) -> Model:
    started = perf_counter()
    source = ModelSource(os.fspath(model) if isinstance(model, os.PathLike) else model, options)
    _check_options(source)
    loaded = next(loader for loader in LOADERS if loader.accepts(source)).load(source)
    size_kv_pool(loaded.runner, options.pool_size)
    return replace(loaded, load_seconds=perf_counter() - started)


def runs_in_libllama(model: object, runner: str) -> bool:
    return isinstance(model, str) and names_gguf(model) and gguf.uses_libllama(runner)


def _check_options(source: ModelSource) -> None:
    """Refuse a bad option before anything is downloaded."""
    options = source.options
    if runs_in_libllama(source.value, options.runner):  # libllama has its own devices, and the file decides its dtype.
        llama()
        choose_gpus(options.device)
        return
    if options.runner == "llama.cpp":
        name = source.value if isinstance(source.value, str) else "a model in memory"
        raise DecodeError(f"the llama.cpp runner takes only GGUF files, not {name}", Option("use {}", "runner", "auto"))
    for name, value, choices in (("runner", options.runner, RunnerChoice), ("dtype", options.dtype, Dtype)):
        if value not in get_args(choices):
            raise DecodeError(f"unknown {name} {value!r}", f"choose from {', '.join(get_args(choices))}")
    if not isinstance(options.adapter, str | os.PathLike | None):
        cause = f"adapter should be a Hub name or a folder, not {type(options.adapter).__name__}"
        raise DecodeError(cause, "pass a peft model as the model itself")
    if options.device != "auto":
        choose_device(options.device)


def _load_files(source: ModelSource, build_runner: Callable[[ModelFiles, LoadOptions], ChosenRunner]) -> Model:
    files = source.files
    base = files.base
    ids = special_token_ids(base.name, base.read_json("generation_config.json"), base.config)
    device = choose_device(source.options.device)
    options = replace(source.options, device=device, dtype=choose_dtype(source.options.dtype, device, base.dtype))
    with explaining_failures(base.name, device, options.dtype):
        runner, reason = build_runner(files, options)
    given = options.tokenizer
    tokenizer = load_tokenizer(files.tokenizer, base) if given is None else TransformersTokenizer.copy_of(given)
    return build_model(runner, reason, tokenizer, ids, files.runtime() | {"device": device, "dtype": options.dtype})


def _load_in_memory(source: ModelSource) -> Model:
    from decodecli.models import in_memory

    options = source.options
    if options.revision is not None or options.adapter is not None:
        raise DecodeError("revision and adapter are for a model given by name", "apply them when you load yours")
    original = in_memory.check_model(source.value)
    if options.tokenizer is None:
        raise DecodeError("a model in memory needs its tokenizer", "call Workbench(model, tokenizer=tokenizer)")
    tokenizer = TransformersTokenizer.copy_of(options.tokenizer)
    runtime = in_memory.runtime(original)
    ids = special_token_ids(runtime["model"], original.generation_config.to_dict(), original.config.to_dict())
    move_to = None if options.device == "auto" else options.device
    device = move_to or str(original.device)
    dtype = choose_dtype(options.dtype, device, dtype_name(original.dtype))
    with explaining_failures(runtime["model"], device, dtype):
        module = in_memory.shallow_copy(original, move_to, dtype)
        runner, reason = _module_runner(runtime["model"], module, replace(options, device=device, dtype=dtype))
    detector = in_memory.WeightChangeDetector(original, None if runner.name == "fast" else module)
    model = build_model(runner, reason, tokenizer, ids, runtime | {"device": device, "dtype": dtype})
    return replace(model, check_unchanged=detector.check)


def _load_gguf(source: ModelSource) -> Model:
    options = source.options
    if options.adapter is not None:
        merge = "merge it into the model before converting that"
        raise DecodeError("an adapter cannot be applied to a GGUF file", merge, Option("remove {}", "adapter"))
    if options.tokenizer is not None:
        raise DecodeError("a GGUF file has its own tokenizer", "remove the argument tokenizer")
    file = GgufFile.open(source.value, options.revision)
    file.check_generates_text()
    load = _gguf_in_libllama if gguf.uses_libllama(options.runner) else _gguf_dequantized
    model = load(file, options)
    if file.location.ollama and (note := file.location.ollama.note()):
        log.warning(note)
    for token in model.unlisted_turn_ends:
        log.warning(
            f"the chat template of {file.name} ends a turn with {model.tokenizer.spelling(token)}, which is not one of "
            f"its stop tokens, so answers run on, as they do in llama.cpp; stop_token_ids=[{token}] ends them there"
        )
    return model


def _gguf_in_libllama(file: GgufFile, options: LoadOptions) -> Model:
    if options.dtype not in ("auto", file.quantization):  # A record gives the file's type as its dtype.
        cause = f"the llama.cpp runner cannot use the dtype {options.dtype}, since the file decides its arithmetic"
        raise DecodeError(cause, Option("remove {}", "dtype"), Option("dequantise it with {}", "runner", "fast"))
    tokenizer = gguf.libllama_tokenizer(GgufVocabulary(file))
    runner = gguf.libllama_runner(file, choose_gpus(options.device))
    model = _gguf_model(file, (runner, None), tokenizer, ("llama-cpp-python", "numpy"))
    return replace(model, batch_tolerance=gguf.batch_tolerance(file))


def _gguf_dequantized(file: GgufFile, options: LoadOptions) -> Model:
    tokenizer = gguf.tokenizer_for_floats(GgufVocabulary(file))
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, {"F16": "float16", "BF16": "bfloat16"}.get(file.quantization))
    fast, generic = (partial(build, file, device, dtype) for build in (gguf.fast_runner, gguf.generic_runner))
    with explaining_failures(file.name, device, dtype):
        chosen = _choose_runner(file.name, options.runner, fast, generic, otherwise="generic")
    if options.runner == "auto":
        log.warning(
            f"libllama is not installed, so {file.name} is dequantised and runs with float arithmetic; "
            f"for llama.cpp's own results, {gguf.INSTALL_LIBLLAMA}"
        )
    return _gguf_model(file, chosen, tokenizer, (*LIBRARIES, "gguf"))


def _gguf_model(file: GgufFile, chosen: ChosenRunner, tokenizer: GgufTokenizer, libraries: Sequence[str]) -> Model:
    runner, reason = chosen
    ids = special_token_ids(file.name, {"eos_token_id": tokenizer.stop_tokens, "bos_token_id": tokenizer.bos}, {})
    runtime = file.runtime() | {"device": runner.device, "dtype": runner.dtype}
    return replace(build_model(runner, reason, tokenizer, ids, runtime, libraries), adds_turn_ends=False)


def _choose_runner(
    name: str, choice: str, fast: Callable[[], Runner], generic: Callable[[], Runner], otherwise: str = "auto"
) -> ChosenRunner:
    """Use the fast runner if it supports the model, and otherwise the generic one, unless `choice` names a runner.

    `otherwise` is the choice to suggest if the fast runner was asked for in vain.
    """
    if choice == "generic":
        return generic(), None
    try:
        return fast(), None
    except Unsupported as error:
        reason = str(error)
    if choice == "fast":
        raise DecodeError(f"the fast runner cannot take {name}: {reason}", Option("use {}", "runner", otherwise))
    return generic(), reason


def _checkpoint_runner(files: ModelFiles, options: LoadOptions) -> ChosenRunner:
    def fast() -> Runner:  # On the kernel, this imports neither torch nor transformers.
        return fast_from_checkpoint(files.base, options.device, options.dtype)

    def generic() -> Runner:
        with quiet_transformers():
            from decodecli.models.runners.generic.build import generic_from_checkpoint

            return generic_from_checkpoint(files.base, options.device, options.dtype)

    return _choose_runner(files.base.name, options.runner, fast, generic)


def _adapter_runner(files: ModelFiles, options: LoadOptions) -> ChosenRunner:
    assert files.adapter is not None
    with quiet_transformers():
        from decodecli.models.adapters import attach, is_for_wrapper
        from decodecli.models.runners.generic.pretrained import load_pretrained

        base = load_pretrained(files.base, options.device, options.dtype, wrapper=is_for_wrapper(files.adapter))
        module = attach(base, files.adapter)
    return _module_runner(files.base.name, module, options)


def _module_runner(name: str, module: Any, options: LoadOptions) -> ChosenRunner:
    """`module` is a transformers or peft model that is on its device, and that may be modified."""
    why_unmerged = None

    def fast() -> Runner:
        if why_unmerged:
            raise Unsupported(why_unmerged)
        return fast_from_module(module, options.device, options.dtype)

    def generic() -> Runner:
        from decodecli.models.runners.generic.build import generic_from_module

        return generic_from_module(name, module)

    with quiet_transformers():
        if getattr(module, "peft_config", None):
            from decodecli.models.adapters import merge

            module, why_unmerged = merge(module, options.dtype)
        return _choose_runner(name, options.runner, fast, generic)
