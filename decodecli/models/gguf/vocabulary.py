"""The tokens that a GGUF file lists, with llama.cpp's rules for which are special and which end an output."""

from functools import cached_property

from decodecli.errors import ModelError
from decodecli.models.gguf.file import GgufFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # The types of tokens.

_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp ends an output at a token with one of these spellings, whether or not the file says so.
_STOP_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|flush|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>", "[e~["),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>"),
    *("<REPO>", "<reponame>", "<|file_sep|>"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # These apply if the file gives none.


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.kind = file.get("tokenizer.ggml.model", "none")  # "gpt2" is a byte-level BPE, and "llama" SentencePiece.
        self.tokens: list[str] = file.get("tokenizer.ggml.tokens", [])
        if not self.tokens:
            raise ModelError(f"{file.name} has no tokenizer", "convert the model again, with its tokenizer's files")
        self.types: list[int] = file.get("tokenizer.ggml.token_type", [NORMAL] * len(self.tokens))
        if len(self.types) < len(self.tokens) or not isinstance(self.tokens[0], str):
            raise file.corrupt("its tokens and their types do not match")
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", self.kind == "llama")

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self.tokens)}

    def id_of(self, role: str) -> int | None:
        """The token with a role such as "bos"."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.kind == "llama" else -1
        token = self.file.get(f"tokenizer.ggml.{role}_token_id", default)
        return token if 0 <= token < len(self.tokens) else None

    def spelling(self, token: int) -> str | None:
        """A token as the original tokenizer spells it, which undoes two changes that llama.cpp's converter makes."""
        if not 0 <= token < len(self.tokens) or self.tokens[token] == f"[PAD{token}]":  # An id with no token.
            return None
        if self.kind == "llama" and self.types[token] == USER_DEFINED:
            return self.tokens[token].replace(" ", "▁")
        return self.tokens[token]

    def stop_tokens(self) -> set[int]:
        stops = {token for role in _STOP_ROLES if (token := self.id_of(role)) is not None}
        spellings = _STOP_SPELLINGS & self.ids.keys()
        if {"<|return|>", "<|call|>"} <= spellings or {"<|calls|>", "<|flush|>"} <= spellings:
            spellings.discard("<|end|>")  # In these formats, it ends a message within the assistant's turn.
        if "<|tool_response>" in spellings:
            spellings.discard("</s>")  # Gemma 4 has it as an HTML tag.
        return stops | {self.ids[text] for text in spellings}

    def special_tokens(self) -> set[int]:
        """The tokens that have no text in an output."""
        listed = {token for token, kind in enumerate(self.types[: len(self.tokens)]) if kind in (CONTROL, UNKNOWN)}
        return listed | {token for token in self.stop_tokens() if self.tokens[token] in _STOP_SPELLINGS}
