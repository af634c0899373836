"""A loaded model: everything that turns a prompt into logits."""

import importlib.metadata
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Any, Literal, get_args

from decodecli.errors import DecodeError
from decodecli.models.devices import choose_device, choose_dtype
from decodecli.models.languages import Languages
from decodecli.models.markers import closing_token
from decodecli.models.memory import give_pool
from decodecli.models.provenance import Provenance
from decodecli.models.runners.choose import Chosen, runner_for_files, runner_for_module
from decodecli.models.runners.contract import Runner
from decodecli.models.tokenizer import Tokenizer, TransformersTokenizer, load_tokenizer
from decodecli.models.vocabulary import Vocabulary
from decodecli.version import VERSION

RunnerChoice = Literal["auto", "fast", "generic"]
TokenIds = Mapping[str, tuple[int, ...]]  # by role

_ROLES = ("eos", "bos", "decoder_start", "forced_bos")
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy")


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
    languages: Languages | None = None
    check_unchanged: Callable[[], None] | None = None  # for a model that its owner may go on training

    @cached_property
    def turn_ends(self) -> tuple[int, ...]:
        """The tokens that end a turn of a chat, though the model's config does not count them as an EOS."""
        ends = dict.fromkeys([closing_token(self.tokenizer), self.tokenizer.eos])
        known = [token for token in ends if token is not None and token < self.vocabulary.size]
        return tuple(token for token in known if token not in self.vocabulary.eos_ids)

    @cached_property
    def spellings(self) -> tuple[str | None, ...]:
        """Each token's entry in the tokenizer's table, by id."""
        entries = [self.tokenizer.spelling(token) for token in range(self.vocabulary.size)]
        while entries and entries[-1] is None:  # Models of one family pad their logits to different sizes.
            entries.pop()
        return tuple(entries)

    @cached_property
    def in_chat(self) -> "Model":
        vocabulary = replace(self.vocabulary, eos_ids=(*self.turn_ends, *self.vocabulary.eos_ids))
        return replace(self, vocabulary=vocabulary)

    def writing_in(self, language: str | None) -> "Model":
        """A multilingual translator, set to start its outputs with the token of `language`."""
        if language is None or self.languages is None:
            return self
        token = self.languages.token("tgt_lang", language)
        if self.languages.target_starts_decoder:
            return replace(self, decoder_start=token, forced_bos=None)
        return replace(self, forced_bos=token)


def load_model(
    name: Any,
    *,
    device: str,
    dtype: str,
    runner: str,
    revision: str | None,
    trust_remote_code: bool,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    pool_size: int | None = None,
) -> Model:
    """`name` is a Hub name, a folder, or a transformers or peft model. `tokenizer` is a transformers tokenizer."""
    started = perf_counter()
    if runner not in get_args(RunnerChoice):
        raise DecodeError(f"unknown runner {runner!r}", f"choose from {', '.join(get_args(RunnerChoice))}")
    if not isinstance(adapter, str | os.PathLike | None):
        raise DecodeError(
            f"adapter should be a Hub name or a folder, not {type(adapter).__name__}",
            "a peft model goes in as the model",
        )
    if isinstance(name, str | os.PathLike):
        device = choose_device(device)
        choose_dtype(dtype, device, None)  # refuse a bad name before a download
        adapter = None if adapter is None else os.fspath(adapter)
        provenance = Provenance.find(os.fspath(name), adapter, revision, trust_remote_code)
        model = _from_files(provenance, tokenizer, runner, device, dtype)
    elif revision is not None or adapter is not None:
        raise DecodeError("revision and adapter are for a model given by name", "apply them when you load yours")
    else:
        model = _from_memory(name, tokenizer, runner, device, dtype)
    give_pool(model.runner, pool_size)
    return replace(model, load_seconds=perf_counter() - started)


def _from_files(provenance: Provenance, tokenizer: Any, runner: str, device: str, dtype: str) -> Model:
    base = provenance.base
    ids = _token_ids(base.name, base.read_json("generation_config.json"), base.config)
    dtype = choose_dtype(dtype, device, base.config.get("dtype") or base.config.get("torch_dtype"))
    chosen = runner_for_files(provenance, runner, device, dtype)
    own = (
        load_tokenizer(provenance.tokenizer_files, base)
        if tokenizer is None
        else TransformersTokenizer.borrow(tokenizer)
    )
    return _assemble(chosen, own, ids, provenance.runtime() | {"device": device, "dtype": dtype})


def _from_memory(given: Any, tokenizer: Any, runner: str, device: str, dtype: str) -> Model:
    from decodecli.models import in_memory as borrowed

    model = borrowed.checked(given)
    if tokenizer is None:
        raise DecodeError("a model in memory needs its tokenizer: Workbench(model, tokenizer=tokenizer)")
    own = TransformersTokenizer.borrow(tokenizer)
    runtime = borrowed.runtime(model)
    ids = _token_ids(runtime["model"], model.generation_config.to_dict(), model.config.to_dict())
    moved_to = None if device == "auto" else choose_device(device)
    device = moved_to or str(model.device)
    dtype = choose_dtype(dtype, device, str(model.dtype).removeprefix("torch."))
    twin = borrowed.twin(model, moved_to, dtype)
    chosen = runner_for_module(runtime["model"], twin, runner, device, dtype)
    loan = borrowed.Loan(model, None if chosen.runner.name == "fast" else twin)
    assembled = _assemble(chosen, own, ids, runtime | {"device": device, "dtype": dtype})
    return replace(assembled, check_unchanged=loan.check)


def _token_ids(name: str, generation_config: Mapping[str, Any], config: Mapping[str, Any]) -> TokenIds:
    """Token ids are all that is ever taken from a generation config."""
    sources = [one for one in (generation_config, config, config.get("text_config")) if isinstance(one, Mapping)]
    found = {}
    for role in _ROLES:
        key = f"{role}_token_id"
        value: Any = next((source[key] for source in sources if source.get(key) is not None), [])
        ids: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
        if any(type(token) is not int for token in ids):
            raise DecodeError(
                f"{name} gives {key} as {value!r:.40}, but it should be a token's number",
                "correct it in generation_config.json and config.json",
            )
        found[role] = tuple(dict.fromkeys(ids))
    return found


def _assemble(chosen: Chosen, tokenizer: Tokenizer, ids: TokenIds, runtime: dict[str, Any]) -> Model:
    runner = chosen.runner
    size = runner.shape.vocabulary
    # An EOS id that the model has no logit for can never be chosen, so it ends nothing.
    eos_ids = tuple(token for token in ids["eos"] if 0 <= token < size)
    vocabulary = Vocabulary(tokenizer, size, eos_ids, tuple(sorted(set(range(size)) - tokenizer.ids())))
    ends = {token for token in (*eos_ids, tokenizer.eos) if token is not None and token < size}
    runner.watch(sorted({*ends, *vocabulary.unknown_ids}))

    bos = next(iter(ids["bos"]), None)
    decoder_start = next(iter(ids["decoder_start"]), bos)
    forced_bos = next(iter(ids["forced_bos"]), None)
    name = runtime["model"]
    vocabulary.check(f"{name}'s generation config", ids["forced_bos"][:1])
    if runner.shape.encoder_decoder:
        if decoder_start is None:
            raise DecodeError(f"{name} names no decoder_start_token_id", "add it to the model's generation_config.json")
        vocabulary.check(f"{name}'s generation config", [decoder_start])

    libraries = (*_LIBRARIES, "peft") if "adapter" in runtime else _LIBRARIES
    versions = {"decodecli": VERSION} | {library: importlib.metadata.version(library) for library in libraries}
    how = {"runner": runner.name, "backend": runner.backend, "runner_reason": chosen.reason, "versions": versions}
    return Model(
        runner,
        tokenizer,
        vocabulary,
        runtime | how,
        bos=bos,
        decoder_start=decoder_start,
        forced_bos=forced_bos,
        unknown=None if tokenizer.unknown in (bos, *eos_ids) else tokenizer.unknown,  # GPT-2 has one for all three
        languages=tokenizer.languages if runner.shape.encoder_decoder else None,
    )
