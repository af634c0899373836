"""A GGUF vocabulary rebuilt for the tokenizers library, for grammars and for running without libllama.

A file only names the rule that splits text into words. The rules themselves are part of llama.cpp.
"""

from typing import Any, NamedTuple

from decodecli.models.gguf.vocabulary import NORMAL, USER_DEFINED, GgufVocabulary

_SUFFIX = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_SUFFIX})|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    names: str  # The values of tokenizer.ggml.pre, separated by spaces.
    splits: tuple[str, ...]  # Regular expressions, each of which splits the pieces that the last one left.
    whole_words: bool = False  # Whether a word that is a token skips the merges. These also add BOS by default.


_PRE_TOKENIZERS = (
    PreTokenizer("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    PreTokenizer("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    PreTokenizer("gpt-2 phi-2 mpt olmo jais exaone4 trillion granite-docling", (_GPT2,)),
    PreTokenizer("smollm starcoder refact command-r codeshell exaone minerva-7b", (r"\p{N}", _GPT2)),
    PreTokenizer("llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2", (_words(r"\p{N}{1,3}"),), whole_words=True),
    PreTokenizer("dbrx smaug-bpe", (_words(r"\p{N}{1,3}"),)),
    PreTokenizer("qwen2 deepseek-r1-qwen stablelm2 megrez", (_words(r"\p{N}"),)),
    PreTokenizer("qwen35", (_words(r"\p{N}", r"\p{L}\p{M}"),)),
    PreTokenizer("tekken pixtral", (_cased_words(r"\p{N}"),), whole_words=True),
    PreTokenizer("gpt-4o llama4 minimax-m2", (_cased_words(r"\p{N}{1,3}", f"(?i:{_SUFFIX})?"),)),
)


def pre_tokenizer_name(vocabulary: GgufVocabulary) -> str:
    return vocabulary.file.get("tokenizer.ggml.pre", "") or "default"


def is_known(vocabulary: GgufVocabulary) -> bool:
    """Whether this kind of tokenizer can be rebuilt. Only libllama knows the others."""
    return vocabulary.kind in ("llama", "gemma4") or _pre_tokenizer(vocabulary) is not None


def adds_bos(vocabulary: GgufVocabulary) -> bool:
    rule = _pre_tokenizer(vocabulary)
    default = vocabulary.kind == "llama" or bool(rule and rule.whole_words)
    return vocabulary.kind == "gemma4" or vocabulary.file.get("tokenizer.ggml.add_bos_token", default)


def build_backend(vocabulary: GgufVocabulary, special: set[int]) -> Any:
    """A `tokenizers.Tokenizer` that adds no BOS, or None if only libllama knows this kind of tokenizer."""
    from tokenizers import AddedToken

    try:
        backend = _sentencepiece(vocabulary) if vocabulary.kind in ("llama", "gemma4") else _byte_level(vocabulary)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise vocabulary.file.corrupt(f"its tokenizer cannot be built ({error})") from None
    if backend is None:
        return None
    name = vocabulary.file.get("general.name", "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name  # Its chat markers swallow the white space after them.
    added = [
        AddedToken(
            text,
            special=token in special,
            normalized=False,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, text in enumerate(vocabulary.tokens)
        if token in special or vocabulary.types[token] == USER_DEFINED
    ]
    backend.add_tokens(added)
    return backend


def _pre_tokenizer(vocabulary: GgufVocabulary) -> PreTokenizer | None:
    name = pre_tokenizer_name(vocabulary)
    return next((one for one in _PRE_TOKENIZERS if vocabulary.kind == "gpt2" and name in one.names.split()), None)


def _byte_level(vocabulary: GgufVocabulary) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    rule = _pre_tokenizer(vocabulary)
    if rule is None:
        return None
    backend = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=rule.whole_words))
    if vocabulary.file.get("tokenizer.ggml.normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: GgufVocabulary) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    merges = _listed_merges(vocabulary) if vocabulary.kind == "gemma4" else _implied_merges(vocabulary)
    unknown = vocabulary.id_of("unknown")
    unknown_text = None if unknown is None else vocabulary.tokens[unknown]
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown_text, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if vocabulary.adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    merges: list[str] = vocabulary.file.get("tokenizer.ggml.merges", [])
    # The left token may itself be a space, so the separator is looked for from the second character on.
    return [(merge[:at], merge[at + 1 :]) for merge in merges for at in [merge.index(" ", 1)]]


def _implied_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, starting with the token that has the best score."""
    ids = vocabulary.ids
    scores = vocabulary.file.get("tokenizer.ggml.scores", [0.0] * len(vocabulary.tokens))
    ordinary = [text for text, token in ids.items() if vocabulary.types[token] == NORMAL]
    return [
        (text[:at], text[at:])
        for text in sorted(ordinary, key=lambda text: -scores[ids[text]])
        for at in range(len(text) - 1, 0, -1)
        if text[:at] in ids and text[at:] in ids
    ]
