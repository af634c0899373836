"""A GGUF file's runner and tokenizer: libllama on the file as it is, or float arithmetic on dequantised weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from decodecli.errors import ModelError, Option
from decodecli.models import kernel
from decodecli.models.devices import available_on_device, available_on_host
from decodecli.models.gguf import tokenizer_json
from decodecli.models.gguf.config import FAMILIES
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.tensors import GgufTensors, dequantized_bytes
from decodecli.models.gguf.tokenizer import GgufTokenizer, LibllamaTokenizer, RebuiltTokenizer
from decodecli.models.gguf.vocabulary import GgufVocabulary
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Runner
from decodecli.models.runners.fast.build import fast_from_tensors
from decodecli.models.runners.fast.weights import Unsupported
from decodecli.models.runners.libllama.library import LlamaModel, is_installed
from decodecli.models.runners.libllama.runner import LlamaRunner
from decodecli.models.runners.libllama.trial import Findings, try_in_child

INSTALL_LIBLLAMA = "run pip install 'decodecli[llama]'"

# How far a token's log-probability may move when libllama runs it in another batch. With quantised weights, libllama
# rounds the activations to 8 bits, which magnifies any small difference.
_FLOAT_TOLERANCE = 0.05
_QUANTIZED_TOLERANCE = 1.0

_tried: dict[str, Findings] = {}  # By fingerprint, for the files that this process has loaded before.


def uses_libllama(runner: str) -> bool:
    """Whether this choice of runner gives a GGUF file to libllama."""
    return runner == LlamaRunner.name or (runner == "auto" and is_installed())


def batch_tolerance(file: GgufFile) -> float:
    return _FLOAT_TOLERANCE if file.quantization in ("F32", "F16") else _QUANTIZED_TOLERANCE


def libllama_runner(file: GgufFile, gpus: list[str]) -> LlamaRunner:
    with _explaining_libllama(file, gpus):
        findings = _trial(file)
        return LlamaRunner(LlamaModel(list(file.parts), gpus), findings, file.quantization, _min_cells(file))


def libllama_tokenizer(vocabulary: GgufVocabulary) -> GgufTokenizer:
    with _explaining_libllama(vocabulary.file, []):
        _trial(vocabulary.file)
        return LibllamaTokenizer(vocabulary)


def tokenizer_for_floats(vocabulary: GgufVocabulary) -> GgufTokenizer:
    """libllama is used only for a tokenizer that cannot be rebuilt without it."""
    if tokenizer_json.is_known(vocabulary):
        return RebuiltTokenizer(vocabulary)
    if is_installed():
        return libllama_tokenizer(vocabulary)
    kind = f"{vocabulary.kind}, {tokenizer_json.pre_tokenizer_name(vocabulary)}"
    raise ModelError(f"only libllama knows the tokenizer of {vocabulary.file.name} ({kind})", INSTALL_LIBLLAMA)


def _trial(file: GgufFile) -> Findings:
    if file.fingerprint not in _tried:
        _tried[file.fingerprint] = try_in_child(list(file.parts))
    return _tried[file.fingerprint]


@contextmanager
def _explaining_libllama(file: GgufFile, gpus: list[str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        reason = str(error)
        if "allocate" in reason:
            on_cpu = [Option("try {}", "device", "cpu")] if gpus else []
            cause = f"{file.name} does not fit on {','.join(gpus) or 'cpu'} ({reason})"
            raise ModelError(cause, *on_cpu, "try a smaller quantisation", kind="memory") from None
        fix = "upgrade llama-cpp-python if the model is newer" if "unknown" in reason else file.location.remedy
        if file.location.ollama:  # Some of Ollama's files load only in Ollama.
            fix = file.location.ollama.use_its_server
        raise ModelError(f"llama.cpp cannot run {file.name}: {reason}", fix) from None


def _min_cells(file: GgufFile) -> int:
    """LongRoPE's factors depend on the size of libllama's cache, so the cache must not grow past their threshold."""
    if "rope_factors_long.weight" not in file.tensors:
        return 0
    return file.get(f"{file.architecture}.rope.scaling.original_context_length", 0) + 1


def fast_runner(file: GgufFile, device: str, dtype: str) -> Runner:
    if file.architecture not in FAMILIES:
        raise Unsupported(f"it has no forward pass for the architecture {file.architecture}")
    tensors = GgufTensors(file)
    _check_memory(file, device, dtype, keeps_16_bits=kernel.supports(device, dtype))
    runner = fast_from_tensors(tensors.config, tensors, device, dtype)
    tensors.check_unread()
    return runner


def generic_runner(file: GgufFile, device: str, dtype: str) -> Runner:
    for place in dict.fromkeys(["cpu", device]):  # transformers holds all of the weights on the host first.
        _check_memory(file, place, dtype, keeps_16_bits=False)
    with quiet_transformers():
        from decodecli.models.gguf.module import load_module
        from decodecli.models.runners.generic.build import generic_from_module
        from decodecli.models.runners.generic.kernel_linear import move_to_kernel

        try:
            module = load_module(file, device, dtype)
        except Unsupported as error:
            cause = f"{file.name} ({file.architecture}) cannot run under float arithmetic: {error}"
            raise ModelError(cause, use_libllama()) from None
        return generic_from_module(file.name, module, on_kernel=move_to_kernel(module))


def use_libllama() -> str | Option:
    return Option("use {}", "runner", LlamaRunner.name) if is_installed() else INSTALL_LIBLLAMA


def _check_memory(file: GgufFile, device: str, dtype: str, *, keeps_16_bits: bool) -> None:
    """Refuse before loading, because the system would kill the process rather than refuse it memory."""
    needed = dequantized_bytes(file, keeps_16_bits=keeps_16_bits, value_bytes=4 if dtype == "float32" else 2)
    free = available_on_host() if device == "cpu" else available_on_device(device)
    if needed > free:
        narrower = [Option("try {}", "dtype", "bfloat16")] if dtype == "float32" else []
        amounts = f"{needed / 1e9:,.1f} GB on {device} once it is dequantised, and {free / 1e9:,.1f} GB is free"
        raise ModelError(f"{file.name} needs {amounts}", use_libllama(), *narrower, kind="memory")
