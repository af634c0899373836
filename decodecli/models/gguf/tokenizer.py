"""The tokenizer, chat template and stop tokens of a GGUF file, with libllama or without it."""

import ctypes
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from decodecli.errors import InputError
from decodecli.models.chat import ChatTemplate
from decodecli.models.gguf import tokenizer_json
from decodecli.models.gguf.vocabulary import BYTE, NORMAL, UNUSED, GgufVocabulary
from decodecli.models.runners.libllama.library import LlamaModel, llama
from decodecli.models.tokenizer import Languages
from decodecli.models.vocabulary import spelled_bytes
from decodecli.prompts.messages import Message


class GgufTokenizer(ABC):
    """What the two ways of tokenizing have in common. It implements `Tokenizer`."""

    languages: Languages | None = None

    def __init__(
        self, vocabulary: GgufVocabulary, special: set[int], stops: set[int], bos: int | None, eos: int | None
    ) -> None:
        self.vocabulary = vocabulary
        self.bos = bos
        self.eos = eos
        self.unknown = vocabulary.id_of("unknown")
        self.stop_tokens = tuple(sorted(stops, key=lambda token: (token != eos, token)))  # The file's EOS is first.
        self._special = special
        self._pieces: dict[int, bytes] = {}
        self.chat_template = self._chat_template()

    @property
    @abstractmethod
    def adds_bos(self) -> bool: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _read_piece(self, token: int) -> bytes:
        """The bytes that an ordinary token adds to a text."""

    def encode_prompt(self, text: str) -> list[int]:
        adds_eos = self.vocabulary.file.get("tokenizer.ggml.add_eos_token", False)
        before = [self.bos] if self.adds_bos and self.bos is not None else []
        after = [self.eos] if adds_eos and self.eos is not None else []
        return [*before, *self.encode(text), *after]

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self._piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.adds_space else text

    def token_starts(self, text: str) -> list[int]:
        """libllama keeps no offsets, so each token's bytes are matched against the text."""
        data = text.encode()
        starts = []
        at = 0
        for token in self.encode(text):
            starts.append(min(at, len(data) - 1))
            piece = self._piece(token) or self.vocabulary.tokens[token].encode()
            if not data.startswith(piece, at):  # The tokenizer added a space, or dropped something.
                piece = piece.removeprefix(b" ")
                at = max(data.find(piece, at), at)
            at += len(piece)
        starts_character = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
        return list((np.cumsum(starts_character) - 1)[starts].tolist())

    def spelling(self, token: int) -> str | None:
        return self.vocabulary.spelling(token)

    def is_special(self, token: int) -> bool:
        return token in self._special

    def serialised(self) -> str | None:
        return None if self._backend is None else str(self._backend.to_str())

    def ids(self) -> set[int]:
        return {token for token in range(len(self.vocabulary.tokens)) if self.spelling(token) is not None}

    @cached_property
    def _backend(self) -> Any:
        return tokenizer_json.build_backend(self.vocabulary, self._special)

    def _piece(self, token: int) -> bytes:
        if token not in self._pieces:
            has_text = token not in self._special and self.spelling(token) is not None
            self._pieces[token] = self._read_piece(token) if has_text else b""
        return self._pieces[token]

    def _chat_template(self) -> ChatTemplate | None:
        """As in llama-server, a chat with tools uses the file's template for tools, and starts with exactly one BOS."""
        file = self.vocabulary.file
        for_tools = file.get("tokenizer.chat_template.tool_use", "")
        source = file.get("tokenizer.chat_template", "") or for_tools
        if not source:
            return None
        bos, eos = ("" if token is None else self.vocabulary.tokens[token] for token in (self.bos, self.eos))
        plain, with_tools = (
            ChatTemplate.from_source(_without_generation_tags(one), {"bos_token": bos, "eos_token": eos})
            for one in (source, for_tools or source)
        )
        start = bos if self.adds_bos else ""

        def render(messages: list[Message], **variables: Any) -> str:
            text = str((with_tools if variables.get("tools") else plain).run(messages, **variables))
            return start + text.removeprefix(start) if text.strip() else text

        return ChatTemplate(source, render)


class LibllamaTokenizer(GgufTokenizer):
    """llama.cpp's own tokenizer. The file must have passed its trial run."""

    def __init__(self, vocabulary: GgufVocabulary) -> None:
        api = self._api = llama()
        # Caches of token texts keep a tokenizer alive, so it must not hold on to the model's weights.
        model = self._model = LlamaModel(list(vocabulary.file.parts), vocab_only=True)
        tokens = range(model.vocabulary_size)
        hidden = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
        special = {token for token in tokens if api.llama_vocab_get_attr(model.vocab, token) & hidden}
        stops = {token for token in tokens if api.llama_vocab_is_eog(model.vocab, token)}
        bos, eos = api.llama_vocab_bos(model.vocab), api.llama_vocab_eos(model.vocab)
        super().__init__(vocabulary, special, stops, bos if bos >= 0 else None, eos if eos >= 0 else None)

    @cached_property
    def adds_bos(self) -> bool:
        return bool(self._api.llama_vocab_get_add_bos(self._model.vocab))

    def encode(self, text: str) -> list[int]:
        self._check_spellable(text)
        data = text.encode()
        count = -len(data) - 2
        ids = (ctypes.c_int32 * 0)()
        while count < 0:  # A negative result is the room that the tokens need.
            ids = (ctypes.c_int32 * -count)()
            count = self._api.llama_tokenize(self._model.vocab, data, len(data), ids, len(ids), False, True)
        return list(ids[:count])

    def _read_piece(self, token: int) -> bytes:
        size = -self._api.llama_token_to_piece(self._model.vocab, token, None, 0, 0, False)
        piece = ctypes.create_string_buffer(size)
        if size:
            self._api.llama_token_to_piece(self._model.vocab, token, piece, size, 0, False)
        return piece.raw

    @cached_property
    def _lacked_bytes(self) -> set[int]:
        """The bytes on which libllama's SentencePiece tokenizer would abort, if it had to fall back on them."""
        if self.vocabulary.kind != "llama":
            return set()
        ids = self.vocabulary.ids
        return {byte for byte in range(256) if f"<0x{byte:02X}>" not in ids and (byte > 127 or chr(byte) not in ids)}

    def _check_spellable(self, text: str) -> None:
        if not self._lacked_bytes:
            return
        for character in dict.fromkeys(f" {text}".replace(" ", "▁")):
            if character not in self.vocabulary.ids and self._lacked_bytes & set(character.encode()):
                raise InputError(f"the tokenizer of {self.vocabulary.file.name} cannot spell {character!r}")


class RebuiltTokenizer(GgufTokenizer):
    """The file's vocabulary in the tokenizers library, which needs no libllama. See `tokenizer_json.is_known`."""

    def __init__(self, vocabulary: GgufVocabulary) -> None:
        special, stops = vocabulary.special_tokens(), vocabulary.stop_tokens()
        super().__init__(vocabulary, special, stops, vocabulary.id_of("bos"), vocabulary.id_of("eos"))
        assert self._backend is not None  # Building it now makes a corrupt vocabulary an error of loading.

    @cached_property
    def adds_bos(self) -> bool:
        return tokenizer_json.adds_bos(self.vocabulary)

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _read_piece(self, token: int) -> bytes:
        text, kind = self.vocabulary.tokens[token], self.vocabulary.types[token]
        if kind == BYTE or (kind == NORMAL and self.vocabulary.kind == "gpt2"):
            return spelled_bytes(text) or text.encode()
        if kind == NORMAL:
            return text.replace("▁", " ").encode()
        return b"" if kind == UNUSED else text.encode()


def _without_generation_tags(source: str) -> str:
    """Only transformers knows the `generation` block, which marks the assistant's text and changes nothing in it."""
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    return re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
