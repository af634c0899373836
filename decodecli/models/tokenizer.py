"""Tokenizers. A model's tokenizer.json is used directly if that is enough, and transformers' classes otherwise."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

from decodecli.errors import DecodeError, ModelError, first_line
from decodecli.models import hub
from decodecli.models.chat import ChatTemplate
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.quiet import quiet_transformers
from decodecli.models.vocabulary import Codec

# These classes add nothing to a byte-level tokenizer.json, and importing them would take seconds.
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
_PLAIN_CLASSES = (*_BYTE_LEVEL_CLASSES, "PreTrainedTokenizer", "TokenizersBackend")
_BEHAVIOUR_KEYS = ("auto_map", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")


@dataclass(frozen=True)
class Languages:
    """The language tokens of a multilingual translator, such as NLLB, M2M100 or mBART."""

    ids: Mapping[str, int]  # The token for each language code.
    default_source: str
    source_comes_first: bool  # If False, the source language's token ends the encoder's input.
    target_starts_decoder: bool  # If False, the target language's token is forced after the decoder's start token.

    @staticmethod
    def of(tokenizer: Any) -> "Languages | None":
        """Read the languages of a transformers tokenizer, or return None if it is not a translator's."""
        if not isinstance(getattr(tokenizer, "src_lang", None), str):
            return None
        ids = getattr(tokenizer, "lang_code_to_id", None)
        if ids is None:
            ids = {str(code): tokenizer.convert_tokens_to_ids(str(code)) for code in tokenizer.extra_special_tokens}
        source = ids.get(tokenizer.src_lang)
        empty_prompt = tokenizer("")["input_ids"]
        if source not in (*empty_prompt[:1], *empty_prompt[-1:]):
            return None
        first_mbart = any(kind.__name__ == "MBartTokenizer" for kind in type(tokenizer).__mro__)
        return Languages(dict(ids), tokenizer.src_lang, empty_prompt[0] == source, first_mbart)

    def token(self, key: str, code: str) -> int:
        if code in self.ids:
            return self.ids[code]
        close = [known for known in self.ids if known.lower().startswith(code.lower()[:2])]
        examples = ", ".join((close or list(self.ids))[:8])
        raise DecodeError(f"this model has no language {code!r}", f"use a code such as {examples}", key=key).at(key)

    def from_source(self, ids: Sequence[int], code: str) -> list[int]:
        """Replace the default source language's token in the encoder's input with the token of `code`."""
        token = self.token("src_lang", code)
        return [token, *ids[1:]] if self.source_comes_first else [*ids[:-1], token]


class Tokenizer(Codec, Protocol):
    unknown: int | None  # The id of <unk>, which stands for text that the tokenizer cannot encode.
    eos: int | None
    chat_template: ChatTemplate | None
    languages: Languages | None

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenize `text`, adding the special tokens that the tokenizer puts around a prompt."""

    def token_starts(self, text: str) -> list[int]:
        """The character offset in `text` at which each token starts."""

    def ids(self) -> set[int]: ...


def load_tokenizer(files: Checkpoint, model: Checkpoint | None = None) -> Tokenizer:
    """If `files` belong to an adapter, `model` is its base, whose config applies."""
    try:
        from_file = FileTokenizer.load(files, model)
    except (TypeError, AttributeError, KeyError):  # A value has the wrong type.
        raise files.damaged("tokenizer_config.json") from None
    return from_file or TransformersTokenizer.load(files, model)


class FileTokenizer:
    def __init__(self, backend: Any, named: dict[str, str], template: str | None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self._encode = lru_cache(4096)(lambda text: backend.encode(text, add_special_tokens=False).ids)
        self.unknown = backend.token_to_id(named["unk_token"]) if "unk_token" in named else None
        self.eos = backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.chat_template = None if template is None else ChatTemplate.from_source(template, named)
        self.languages: Languages | None = None

    @staticmethod
    def load(files: Checkpoint, model: Checkpoint | None = None) -> "FileTokenizer | None":
        """Return None unless tokenizer.json alone behaves exactly as transformers' class for it would."""
        config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
        implied = "GPT2Tokenizer" if (model or files).config.get("model_type") == "gpt2" else ""
        declared = (config.get("tokenizer_class") or implied).removesuffix("Fast")
        if declared not in _PLAIN_CLASSES or any(map(config.get, _BEHAVIOUR_KEYS)):
            return None
        template = _template_file(files) or config.get("chat_template") or _processor_template(files)
        if not _is_plain_template(template) or (files.folder / hub.NAMED_TEMPLATES).is_dir():
            return None
        backend = _read_backend(files)
        if backend is None:
            return None

        extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
        if isinstance(extra, dict):  # These tokens have names, as `bos_token` does.
            config |= extra
            extra = []
        named = {
            name: _content(token)
            for name, token in config.items()
            if name.endswith("_token") and token and isinstance(token, str | dict)
        }
        listed = [*named.values(), *extra]
        is_special = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
        if not all(is_special.get(_content(token)) for token in listed):
            return None
        if not all(_content(token) in is_special for token in config.get("added_tokens_decoder", {}).values()):
            return None
        tokenizer = FileTokenizer(backend, named, template)
        if tokenizer.chat_template:
            tokenizer.chat_template.response_template = config.get("response_template")
        return tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._encode(text) if len(text) < 64 else self._encode.__wrapped__(text))

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)

    def token_starts(self, text: str) -> list[int]:
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=True))

    def spelling(self, token: int) -> str | None:
        spelling: str | None = self._backend.id_to_token(token)
        return spelling

    def is_special(self, token: int) -> bool:
        return token in self._special

    def serialised(self) -> str | None:
        return str(self._backend.to_str())

    def ids(self) -> set[int]:
        return set(self._backend.get_vocab().values())


class TransformersTokenizer:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.unknown = inner.unk_token_id
        self.eos = inner.eos_token_id
        self.languages = Languages.of(inner)
        self.chat_template: ChatTemplate | None = None
        if inner.chat_template:
            render = partial(inner.apply_chat_template, tokenize=False)
            self.chat_template = ChatTemplate(str(inner.chat_template), render)
            self.chat_template.response_template = inner.response_template
        language_ids = set(self.languages.ids.values()) if self.languages else set()
        self._added = {*inner.added_tokens_decoder, *language_ids}
        self._special = {token for token, entry in inner.added_tokens_decoder.items() if entry.special}
        self._special |= {*inner.all_special_ids, *language_ids}
        self._ids = {*inner.get_vocab().values(), *language_ids}

    @staticmethod
    def load(files: Checkpoint, model: Checkpoint | None = None) -> "TransformersTokenizer":
        no_files = ModelError(f"{files.name} has no tokenizer files", "save the tokenizer into the same folder")
        with quiet_transformers():
            try:
                inner = _auto_tokenizer(files, model or files)
            except Exception as error:  # Each tokenizer class raises its own errors.
                if not hub.vocabulary_files(files.folder) and not files.read_json("tokenizer_config.json"):
                    raise no_files from None
                raise _load_error(error).at(f"cannot load the tokenizer of {files.name}") from None
        inner.chat_template = inner.chat_template or _processor_template(files)
        if type(inner).__name__ in _BYTE_LEVEL_CLASSES:
            _restore_pre_tokenizer(inner, files)
        tokenizer = TransformersTokenizer(inner)
        ordinary = tokenizer._ids - tokenizer._special
        if ordinary <= tokenizer._added or len(ordinary) < 2:
            raise no_files
        return tokenizer

    @staticmethod
    def copy_of(tokenizer: object) -> "TransformersTokenizer":
        """Wrap a copy of the caller's tokenizer, because encoding changes its padding, truncation and language."""
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            kind = type(tokenizer).__name__
            raise DecodeError(f"tokenizer should be a transformers tokenizer, as AutoTokenizer gives, not {kind}")
        return TransformersTokenizer(copy.deepcopy(tokenizer))

    def encode(self, text: str) -> list[int]:
        # Marian has a separate vocabulary for its output, which `text_target` selects. Multilingual translators have
        # only one vocabulary, and M2M100 would refuse `text_target` without a target language.
        side = "text" if self.languages else "text_target"
        return list(self._inner(**{side: text}, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._inner(text, verbose=False)["input_ids"])

    def token_starts(self, text: str) -> list[int]:
        if not hasattr(self._inner, "backend_tokenizer"):
            return list(range(len(text)))  # Tokenizers written in Python keep no offsets.
        encoded = self._inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoded["offset_mapping"]]

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token in self._ids and token not in self._special]
        return str(self._inner.decode(known, clean_up_tokenization_spaces=False))

    def spelling(self, token: int) -> str | None:
        return str(self._inner.convert_ids_to_tokens(token)) if token in self._ids else None

    def is_special(self, token: int) -> bool:
        return token in self._special

    def serialised(self) -> str | None:
        return str(self._inner.backend_tokenizer.to_str()) if hasattr(self._inner, "backend_tokenizer") else None

    def ids(self) -> set[int]:
        return self._ids


def _auto_tokenizer(files: Checkpoint, model: Checkpoint) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=model.trust_remote_code)
    except (ValueError, OSError):
        config = PreTrainedConfig.from_pretrained(model.folder)
    if model.revision:
        # transformers chooses some tokenizers by the model's name on the Hub, which its folder does not show.
        config.name_or_path = model.name
    return AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=files.trust_remote_code)


def _restore_pre_tokenizer(inner: Any, files: Checkpoint) -> None:
    """Undo a byte-level class's override of tokenizer.json, since models such as SmolLM2 were trained without it."""
    from tokenizers import pre_tokenizers

    saved = _read_backend(files)
    if saved is None or saved.pre_tokenizer is None:
        return
    rules = saved.pre_tokenizer
    steps: Any = rules if isinstance(rules, pre_tokenizers.Sequence) else [rules]
    for rule in steps:
        if inner.add_prefix_space and isinstance(rule, pre_tokenizers.ByteLevel) and rule.use_regex:
            rule.add_prefix_space = True
    inner.backend_tokenizer.normalizer = saved.normalizer
    inner.backend_tokenizer.pre_tokenizer = rules


def _read_backend(files: Checkpoint) -> Any:
    import tokenizers

    path = files.folder / "tokenizer.json"
    if not path.is_file():
        return None
    with files.reading(path):
        return tokenizers.Tokenizer.from_file(str(path))


def _template_file(files: Checkpoint) -> str | None:
    path = files.folder / "chat_template.jinja"
    try:
        return path.read_text("utf-8") if path.is_file() else None
    except (OSError, UnicodeError) as error:
        raise files.unreadable(path.name, error) from None


def _processor_template(files: Checkpoint) -> Any:
    """Some multimodal models have a chat template only in their processor's file, which no tokenizer reads."""
    return files.read_json("chat_template.json").get("chat_template") or None


def _is_plain_template(template: object) -> bool:
    """Whether there is at most one template, and it lacks the `generation` tag that only transformers knows."""
    return template is None or (isinstance(template, str) and not re.search(r"\{%-?\s*generation", template))


def _load_error(error: Exception) -> ModelError:
    if "sentencepiece" in str(error).lower():  # transformers spreads this message over several lines.
        install = "run `pip install sentencepiece protobuf`"
        return ModelError("it has no tokenizer.json, and no SentencePiece file could be read", install)
    return ModelError(first_line(error))


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
