"""Tokenizers: `tokenizer.json` alone where that is all a model needs, and transformers' classes otherwise."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn, Protocol

from decodecli.errors import DecodeError, first_line
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.vocabulary import Codec

Messages = Sequence[dict[str, Any]]

# Classes that add nothing to a byte-level tokenizer.json. Importing them would cost seconds.
_PLAIN_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizer", "TokenizersBackend")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Tokenizer(Codec, Protocol):
    unknown: int | None  # stands for text that it cannot spell

    @property
    def has_chat_template(self) -> bool: ...

    def encode_prompt(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer puts around a text."""
        ...

    def render_chat(self, messages: Messages) -> str: ...

    def ids(self) -> set[int]: ...


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return FileTokenizer.load(checkpoint) or TransformersTokenizer(checkpoint)


class FileTokenizer:
    def __init__(self, backend: Any, named: dict[str, str], template: str | None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._named = named
        self.unknown = backend.token_to_id(named["unk_token"]) if "unk_token" in named else None
        self._template = template
        self._special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self.has_chat_template = template is not None
        self._encode = lru_cache(4096)(lambda text: backend.encode(text, add_special_tokens=False).ids)

    @staticmethod
    def load(checkpoint: Checkpoint) -> "FileTokenizer | None":
        """None unless the file alone gives what transformers would."""
        import tokenizers

        config = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
        implied = "GPT2Tokenizer" if checkpoint.config.get("model_type") == "gpt2" else ""
        declared = (config.get("tokenizer_class") or implied).removesuffix("Fast")
        switches = ("auto_map", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")
        path, template_path = checkpoint.folder / "tokenizer.json", checkpoint.folder / "chat_template.jinja"
        template = template_path.read_text("utf-8") if template_path.is_file() else config.get("chat_template")
        if declared not in _PLAIN_CLASSES or not path.is_file() or any(map(config.get, switches)):
            return None
        if template is not None and (not isinstance(template, str) or re.search(r"\{%-?\s*generation", template)):
            return None
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # the library raises nothing narrower
            raise checkpoint.damaged(path.name) from None

        named = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
        added = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
        listed = [
            *named.values(),
            *(config.get("additional_special_tokens") or config.get("extra_special_tokens") or []),
        ]
        complete = all(added.get(_content(token)) for token in listed) and all(
            _content(token) in added for token in config.get("added_tokens_decoder", {}).values()
        )
        return FileTokenizer(backend, named, template) if complete else None

    def encode(self, text: str) -> list[int]:
        return list(self._encode(text) if len(text) < 64 else self._encode.__wrapped__(text))

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)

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

    def render_chat(self, messages: Messages) -> str:
        given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        return str(self._compiled.render(**given, **self._named))

    @cached_property
    def _compiled(self) -> Any:
        """The environment that chat templates are written for. It is a sandbox, since they come from strangers."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
        jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return jinja.from_string(self._template or "")


class TransformersTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from decodecli.models.quiet import quiet_transformers

        with quiet_transformers():
            from transformers import AutoTokenizer

            try:
                self._inner = AutoTokenizer.from_pretrained(
                    checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code
                )
            except Exception as error:  # each tokenizer class fails in its own way
                raise DecodeError(f"cannot load the tokenizer of {checkpoint.name}: {first_line(error)}") from None
        added = self._inner.added_tokens_decoder
        self._special = {*self._inner.all_special_ids, *(token for token, entry in added.items() if entry.special)}
        self._ids = set(self._inner.get_vocab().values())
        if self._ids <= self._special | set(added) or len(self._ids - self._special) < 2:
            raise DecodeError(f"{checkpoint.name} has no tokenizer files; save the tokenizer into the same folder")
        self.unknown = self._inner.unk_token_id
        self.has_chat_template = bool(self._inner.chat_template)

    def encode(self, text: str) -> list[int]:
        # Some translation models spell their output with a vocabulary of its own.
        return list(self._inner(text_target=text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._inner(text, verbose=False)["input_ids"])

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

    def render_chat(self, messages: Messages) -> str:
        return str(self._inner.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
