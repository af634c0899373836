from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt

from decodecli.decoding.detokenize import encode_continuation
from decodecli.decoding.string_index import MatchState, as_string
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Options, Stage

Word = NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | Annotated[str, Field(min_length=1)]


class BadWords(Stage):
    key = "bad_words"
    order = 25

    bad_words: list[Word] = Field(
        [], description="Token sequences to block: an id, a list of ids, or text, with or without a leading space."
    )

    def check(self, vocabulary: Vocabulary) -> None:
        self._index(vocabulary)

    def apply(self, options: Options, branch: Branch) -> Options:
        index = self.once(branch, self._index)
        prompt = branch.job.rules.start
        state = branch.fold(
            (self.key, id(self)),
            lambda: reduce(MatchState.after, as_string(prompt[max(len(prompt) - index.longest, 0) :]), index.start),
            lambda state, child: state.after(chr(child.choice.token)),
        )
        ends = as_string(branch.history()[len(prompt) + branch.length - state.depth :].tolist())
        last_tokens = (index.last_tokens[ends[len(ends) - length :]] for length in (*state.matches, 0))
        return options.remove([token for tokens in last_tokens for token in tokens])

    def _index(self, vocabulary: Vocabulary) -> "_Index":
        return _index(vocabulary, tuple(tuple(word) if isinstance(word, list) else word for word in self.bad_words))


class _Index(NamedTuple):
    """Each sequence is split into its last token, and its start. A start is written with `as_string`."""

    last_tokens: dict[str, list[int]]  # By start.
    start: MatchState  # This finds the starts that the text ends with.
    longest: int


@lru_cache(8)
def _index(vocabulary: Vocabulary, words: tuple[str | int | tuple[int, ...], ...]) -> _Index:
    last_tokens: dict[str, list[int]] = {"": []}
    for word in words:
        for ids in _sequences(vocabulary, word):
            vocabulary.check(BadWords.key, ids)
            last_tokens.setdefault(as_string(ids[:-1]), []).append(ids[-1])
    return _Index(last_tokens, MatchState.start(filter(None, last_tokens)), max(map(len, last_tokens)))


def _sequences(vocabulary: Vocabulary, word: str | int | tuple[int, ...]) -> Iterable[Sequence[int]]:
    if not isinstance(word, str):
        return [word if isinstance(word, tuple) else (word,)]
    spellings = {word, word.lstrip(" "), " " + word.lstrip(" ")} if word.strip() else {word}
    return filter(None, (encode_continuation(vocabulary.codec, text) for text in spellings))
