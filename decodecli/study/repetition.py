"""How much a text repeats itself, as Welleck et al. (2020) and Su et al. (2022) measure it."""

from decodecli.study.words import Split, words


def ngrams(text: str, size: int, split: Split = words) -> list[tuple[str, ...]]:
    found = split(text)
    return list(zip(*(found[start:] for start in range(size)), strict=False))


def repeats(text: str, size: int, split: Split = words) -> tuple[int, int]:
    """How many of the text's word n-grams repeat an earlier one, and how many it has."""
    found = ngrams(text, size, split)
    return len(found) - len(set(found)), len(found)
