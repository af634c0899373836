"""A loaded model: everything that turns a prompt into logits."""

import importlib.metadata
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, get_args

from decodecli.errors import DecodeError
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.devices import choose_device, choose_dtype
from decodecli.models.runners.contract import Runner
from decodecli.models.tokenizer import Tokenizer, load_tokenizer
from decodecli.models.vocabulary import Vocabulary
from decodecli.version import VERSION

RunnerChoice = Literal["auto", "fast", "generic"]


@dataclass(frozen=True)
class Model:
    runner: Runner
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    runtime: dict[str, Any]  # copied into every record
    bos: int | None = None
    decoder_start: int | None = None
    forced_bos: int | None = None
    load_seconds: float = 0.0
    unknown: int | None = None


def load_model(
    name: str, *, device: str, dtype: str, runner: str, revision: str | None, trust_remote_code: bool
) -> Model:
    started = perf_counter()
    if runner not in get_args(RunnerChoice):
        raise DecodeError(f"unknown runner {runner!r}; choose from {', '.join(get_args(RunnerChoice))}")
    device = choose_device(device)
    choose_dtype(dtype, device, None)  # refuse a bad name before a download
    checkpoint = Checkpoint.find(name, revision, trust_remote_code)
    dtype = choose_dtype(dtype, device, checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"))

    loaded, reason = _load_runner(checkpoint, runner, device, dtype)
    tokenizer = load_tokenizer(checkpoint)
    size = loaded.shape.vocabulary
    # An EOS id that the model has no logit for can never be chosen, so it ends nothing.
    eos_ids = tuple(token for token in checkpoint.token_ids("eos_token_id") if 0 <= token < size)
    vocabulary = Vocabulary(tokenizer, size, eos_ids, tuple(sorted(set(range(size)) - tokenizer.ids())))

    bos, start, forced_bos = (
        next(iter(checkpoint.token_ids(f"{role}_token_id")), None) for role in ("bos", "decoder_start", "forced_bos")
    )
    start = bos if start is None else start
    if loaded.shape.encoder_decoder and start is None:
        raise DecodeError(f"{name} names no decoder_start_token_id; add it to the model's generation_config.json")
    needed = [forced_bos, start if loaded.shape.encoder_decoder else None]
    vocabulary.check(f"{name}'s generation config", [token for token in needed if token is not None])

    runtime = {
        "model": name,
        "revision": checkpoint.revision,
        "device": device,
        "dtype": dtype,
        "runner": loaded.name,
        "backend": loaded.backend,
        "runner_reason": reason,
        "versions": {"decodecli": VERSION}
        | {
            library: importlib.metadata.version(library) for library in ("torch", "transformers", "tokenizers", "numpy")
        },
    }
    unknown = None if tokenizer.unknown in (bos, *eos_ids) else tokenizer.unknown  # GPT-2 has one token for all three
    return Model(loaded, tokenizer, vocabulary, runtime, bos, start, forced_bos, perf_counter() - started, unknown)


def _load_runner(checkpoint: Checkpoint, asked: str, device: str, dtype: str) -> tuple[Runner, str | None]:
    """The runner, and why it is not the fast one."""
    from decodecli.models.runners.fast.load import load_fast
    from decodecli.models.runners.fast.weights import Unsupported

    reason = None
    try:
        if asked != "generic":
            return load_fast(checkpoint, device, dtype), None
    except Unsupported as error:
        reason = str(error)
    if asked == "fast":
        raise DecodeError(f"the fast runner cannot take {checkpoint.name}: {reason}; use --runner auto")

    from decodecli.models.runners.generic.load import load_generic

    return load_generic(checkpoint, device, dtype), reason
