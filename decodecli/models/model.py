"""A loaded model: its runner, its tokenizer and its special tokens."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from decodecli.errors import DecodeError, ModelError
from decodecli.models.runners.contract import Runner
from decodecli.models.tokenizer import Languages, Tokenizer
from decodecli.models.vocabulary import Vocabulary
from decodecli.version import VERSION

SpecialIds = Mapping[str, tuple[int, ...]]  # The token ids for each of _ROLES.

_ROLES = ("eos", "bos", "decoder_start", "forced_bos")
LIBRARIES = ("torch", "transformers", "tokenizers", "numpy")  # A record gives the versions of these.
# Rendering this short chat shows which special tokens a template puts around a turn.
_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "\ue000"}


@dataclass(frozen=True)
class Model:
    runner: Runner
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    runtime: dict[str, Any]  # This is copied into every record.
    bos: int | None = None
    decoder_start: int | None = None
    forced_bos: int | None = None
    load_seconds: float = 0.0
    unknown: int | None = None  # The id of the tokenizer's <unk> token.
    languages: Languages | None = None
    check_unchanged: Callable[[], None] | None = None  # Detects further training of a model in memory.
    # How far a log-probability may move when the runner computes it in another batch, if that is more than float
    # arithmetic's rounding.
    batch_tolerance: float = 0.0
    adds_turn_ends: bool = True  # A GGUF file stops only where it says, since that is what its users get.

    @property
    def turn_ends(self) -> tuple[int, ...]:
        """The tokens that end an output in a chat, besides EOS."""
        return self.unlisted_turn_ends if self.adds_turn_ends else ()

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the chat template puts after the assistant's answer, if there is one."""
        return _end_of_turn_token(self.tokenizer)

    @cached_property
    def unlisted_turn_ends(self) -> tuple[int, ...]:
        """The tokens that end a chat turn but that the model's config does not list as EOS."""
        ends = dict.fromkeys([self.end_of_turn, self.tokenizer.eos])
        known = [token for token in ends if token is not None and token < self.vocabulary.size]
        return tuple(token for token in known if token not in self.vocabulary.eos_ids)

    @cached_property
    def spellings(self) -> tuple[str | None, ...]:
        """Each token's entry in the tokenizer's vocabulary, by id."""
        entries = [self.tokenizer.spelling(token) for token in range(self.vocabulary.size)]
        while entries and entries[-1] is None:  # Models of one family pad their logits to different sizes.
            entries.pop()
        return tuple(entries)

    @cached_property
    def in_chat(self) -> "Model":
        """A copy that also treats `turn_ends` as EOS."""
        vocabulary = replace(self.vocabulary, eos_ids=(*self.turn_ends, *self.vocabulary.eos_ids))
        return replace(self, vocabulary=vocabulary)

    def with_target_language(self, language: str | None) -> "Model":
        """A copy of a multilingual translator that starts its outputs with the token of `language`."""
        if language is None or self.languages is None:
            return self
        token = self.languages.token("tgt_lang", language)
        if self.languages.target_starts_decoder:
            return replace(self, decoder_start=token, forced_bos=None)
        return replace(self, forced_bos=token)


def special_token_ids(name: str, generation_config: Mapping[str, Any], config: Mapping[str, Any]) -> SpecialIds:
    """Special token ids are the only settings that are ever taken from a generation config."""
    sources = [one for one in (generation_config, config, config.get("text_config")) if isinstance(one, Mapping)]
    by_role = {}
    for role in _ROLES:
        key = f"{role}_token_id"
        value: Any = next((source[key] for source in sources if source.get(key) is not None), [])
        ids: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
        if any(type(token) is not int for token in ids):
            cause = f"{name} gives {key} as {value!r:.40}, but it should be a token id"
            raise ModelError(cause, "correct it in generation_config.json and config.json")
        by_role[role] = tuple(dict.fromkeys(ids))
    return by_role


def build_model(
    runner: Runner,
    runner_reason: str | None,
    tokenizer: Tokenizer,
    ids: SpecialIds,
    runtime: dict[str, Any],
    libraries: Sequence[str] = LIBRARIES,
) -> Model:
    """`runtime` names the model, its device and its dtype. The runner and the library versions are added to it."""
    size = runner.shape.vocabulary
    # An EOS id that has no logit can never be chosen, so it is dropped.
    eos_ids = tuple(token for token in ids["eos"] if 0 <= token < size)
    vocabulary = Vocabulary(tokenizer, size, eos_ids, tuple(sorted(set(range(size)) - tokenizer.ids())))
    ends = {token for token in (*eos_ids, tokenizer.eos) if token is not None and token < size}
    runner.track_tokens(sorted({*ends, *vocabulary.unknown_ids}))

    bos = next(iter(ids["bos"]), None)
    decoder_start = next(iter(ids["decoder_start"]), bos)
    name = runtime["model"]
    first_tokens = list(ids["forced_bos"][:1])
    if runner.shape.encoder_decoder:
        if decoder_start is None:
            raise ModelError(f"{name} names no decoder_start_token_id", "add it to the model's generation_config.json")
        first_tokens.append(decoder_start)
    vocabulary.check(f"{name}'s generation config", first_tokens, ModelError)

    libraries = (*libraries, "peft") if "adapter" in runtime else libraries
    versions = {"decodecli": VERSION} | {library: importlib.metadata.version(library) for library in libraries}
    how = {"runner": runner.name, "backend": runner.backend, "runner_reason": runner_reason, "versions": versions}
    return Model(
        runner,
        tokenizer,
        vocabulary,
        runtime | how,
        bos=bos,
        decoder_start=decoder_start,
        forced_bos=next(iter(ids["forced_bos"]), None),
        unknown=None if tokenizer.unknown in (bos, *eos_ids) else tokenizer.unknown,  # GPT-2 has one id for all three.
        languages=tokenizer.languages if runner.shape.encoder_decoder else None,
    )


def opens_turns(tokenizer: Tokenizer, token: int) -> bool:
    """Whether the chat template puts `token` before every turn, unlike a BOS token that only starts the text."""
    return tokenizer.encode(_try_render(tokenizer, [_QUESTION], add_generation_prompt=True)).count(token) > 1


def _end_of_turn_token(tokenizer: Tokenizer) -> int | None:
    """The special token that the chat template puts after the assistant's answer, if there is one."""
    chat = _try_render(tokenizer, [_QUESTION, _ANSWER], add_generation_prompt=False)
    after = chat.partition(_ANSWER["content"])[2].lstrip()
    for token in tokenizer.encode(after)[:2]:  # SentencePiece may put a space token first.
        if tokenizer.is_special(token) and after.startswith(str(tokenizer.spelling(token))):
            return token
    return None


def _try_render(tokenizer: Tokenizer, messages: list[dict[str, str]], **variables: bool) -> str:
    """Return an empty string if there is no chat template, or if the template refuses the messages."""
    if tokenizer.chat_template is None:
        return ""
    try:
        return tokenizer.chat_template.render(messages, variables)
    except DecodeError:
        return ""
