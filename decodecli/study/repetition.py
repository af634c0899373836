"""How much a text repeats itself, as Welleck et al. (2020) and Su et al. (2022) measure it."""


def ngrams(text: str, size: int) -> list[tuple[str, ...]]:
    words = text.split()
    return list(zip(*(words[start:] for start in range(size)), strict=False))


def repeats(text: str, size: int) -> tuple[int, int]:
    """How many of the text's word n-grams repeat an earlier one, and how many it has."""
    found = ngrams(text, size)
    return len(found) - len(set(found)), len(found)
