"""Tokenizers: `tokenizer.json` alone where that is all a model needs, and transformers' classes otherwise."""

import copy
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

from decodecli.errors import DecodeError, first_line
from decodecli.models import hub
from decodecli.models.chat import ChatTemplate
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.languages import Languages
from decodecli.models.quiet import quiet_transformers
from decodecli.models.vocabulary import Codec

# Classes that add nothing to a byte-level tokenizer.json. Importing them would cost seconds.
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
_PLAIN_CLASSES = (*_BYTE_LEVEL_CLASSES, "PreTrainedTokenizer", "TokenizersBackend")
_SWITCHES = ("auto_map", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")


class Tokenizer(Codec, Protocol):
    unknown: int | None  # stands for text that it cannot spell
    eos: int | None
    chat_template: ChatTemplate | None
    languages: Languages | None
    has_chat_template: bool

    def encode_prompt(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer puts around a text."""
        ...

    def token_starts(self, text: str) -> list[int]:
        """The places in `text` where a token begins."""
        ...

    def ids(self) -> set[int]: ...


def load_tokenizer(files: Checkpoint, model: Checkpoint | None = None) -> Tokenizer:
    """`model` is the one whose config applies, where the files are an adapter's."""
    try:
        light = FileTokenizer.load(files, model)
    except (TypeError, AttributeError, KeyError):  # a value of the wrong kind
        raise files.damaged("tokenizer_config.json") from None
    return light or TransformersTokenizer.load(files, model)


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
        self.has_chat_template = template is not None
        self.languages: Languages | None = None

    @staticmethod
    def load(files: Checkpoint, model: Checkpoint | None = None) -> "FileTokenizer | None":
        """None unless the file alone says all that transformers' class would."""
        config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
        implied = "GPT2Tokenizer" if (model or files).config.get("model_type") == "gpt2" else ""
        declared = (config.get("tokenizer_class") or implied).removesuffix("Fast")
        if declared not in _PLAIN_CLASSES or any(map(config.get, _SWITCHES)):
            return None
        template = _template_file(files) or config.get("chat_template") or None
        if not _is_plain_template(template) or (files.folder / hub.NAMED_TEMPLATES).is_dir():
            return None
        backend = _read_backend(files)
        if backend is None:
            return None

        extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
        if isinstance(extra, dict):  # These have names, as the usual ones do.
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
        return FileTokenizer(backend, named, template)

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
        self.has_chat_template = bool(inner.chat_template)
        self.chat_template: ChatTemplate | None = None
        if self.has_chat_template:
            render = partial(inner.apply_chat_template, tokenize=False)
            self.chat_template = ChatTemplate(str(inner.chat_template), render)
        language_ids = set(self.languages.ids.values()) if self.languages else set()
        self._added = {*inner.added_tokens_decoder, *language_ids}
        self._special = {token for token, entry in inner.added_tokens_decoder.items() if entry.special}
        self._special |= {*inner.all_special_ids, *language_ids}
        self._ids = {*inner.get_vocab().values(), *language_ids}

    @staticmethod
    def load(files: Checkpoint, model: Checkpoint | None = None) -> "TransformersTokenizer":
        none_saved = DecodeError(f"{files.name} has no tokenizer files", "save the tokenizer into the same folder")
        with quiet_transformers():
            try:
                inner = _auto_tokenizer(files, model or files)
            except Exception as error:  # each tokenizer class fails in its own way
                if not hub.vocabulary_files(files.folder) and not files.read_json("tokenizer_config.json"):
                    raise none_saved from None
                raise DecodeError(f"cannot load the tokenizer of {files.name}: {_why_not(error)}") from None
        if type(inner).__name__ in _BYTE_LEVEL_CLASSES:
            _split_as_the_file_does(inner, files)
        tokenizer = TransformersTokenizer(inner)
        ordinary = tokenizer._ids - tokenizer._special
        if ordinary <= tokenizer._added or len(ordinary) < 2:
            raise none_saved
        return tokenizer

    @staticmethod
    def borrow(tokenizer: object) -> "TransformersTokenizer":
        """From a copy, because encoding changes a tokenizer's padding, truncation and language."""
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            kind = type(tokenizer).__name__
            raise DecodeError(f"tokenizer should be a transformers tokenizer, as AutoTokenizer gives, not {kind}")
        return TransformersTokenizer(copy.deepcopy(tokenizer))

    def encode(self, text: str) -> list[int]:
        # Marian spells its output with a vocabulary of its own. Multilingual translators share one, and M2M100 would
        # insist on a target language.
        side = "text" if self.languages else "text_target"
        return list(self._inner(**{side: text}, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._inner(text, verbose=False)["input_ids"])

    def token_starts(self, text: str) -> list[int]:
        if not hasattr(self._inner, "backend_tokenizer"):
            return list(range(len(text)))  # tokenizers written in Python keep no offsets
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


def _split_as_the_file_does(inner: Any, files: Checkpoint) -> None:
    """These classes replace the rules in tokenizer.json with their own, which a model such as SmolLM2 never saw."""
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
    try:
        return tokenizers.Tokenizer.from_file(str(path)) if path.is_file() else None
    except Exception:  # the library raises nothing narrower
        raise files.damaged(path.name) from None


def _template_file(files: Checkpoint) -> str | None:
    path = files.folder / "chat_template.jinja"
    try:
        return path.read_text("utf-8") if path.is_file() else None
    except (OSError, UnicodeError):
        raise files.damaged(path.name) from None


def _is_plain_template(template: object) -> bool:
    """One template, without the tag that only transformers knows."""
    return template is None or (isinstance(template, str) and not re.search(r"\{%-?\s*generation", template))


def _why_not(error: Exception) -> str:
    """transformers says over several lines that a SentencePiece file needs a library."""
    if "sentencepiece" in str(error).lower():
        return "it needs a tokenizer.json, or a SentencePiece file and `pip install sentencepiece protobuf`"
    return first_line(error)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
