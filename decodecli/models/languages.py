"""The tokens by which multilingual translators (NLLB, M2M100, mBART) are told their languages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decodecli.errors import DecodeError


@dataclass(frozen=True)
class Languages:
    ids: Mapping[str, int]  # by the code that users write
    default_source: str
    source_comes_first: bool  # otherwise its token closes the encoder's input
    target_starts_decoder: bool  # otherwise its token is forced after the decoder's first

    @staticmethod
    def of(tokenizer: Any) -> "Languages | None":
        """From a transformers tokenizer; None if it is not a translator's."""
        if not isinstance(getattr(tokenizer, "src_lang", None), str):
            return None
        ids = getattr(tokenizer, "lang_code_to_id", None)
        if ids is None:
            ids = {str(code): tokenizer.convert_tokens_to_ids(str(code)) for code in tokenizer.extra_special_tokens}
        source = ids.get(tokenizer.src_lang)
        frame = tokenizer("")["input_ids"]
        if source not in (*frame[:1], *frame[-1:]):
            return None
        first_mbart = any(kind.__name__ == "MBartTokenizer" for kind in type(tokenizer).__mro__)
        return Languages(dict(ids), tokenizer.src_lang, frame[0] == source, first_mbart)

    def token(self, key: str, code: str) -> int:
        if code in self.ids:
            return self.ids[code]
        close = [known for known in self.ids if known.lower().startswith(code.lower()[:2])]
        examples = ", ".join((close or list(self.ids))[:8])
        raise DecodeError(f"{key}: this model has no language {code!r}", f"its codes include {examples}")

    def from_source(self, ids: Sequence[int], code: str) -> list[int]:
        """The encoder's input, with the token of `code` in place of the default's."""
        token = self.token("src_lang", code)
        return [token, *ids[1:]] if self.source_comes_first else [*ids[:-1], token]
