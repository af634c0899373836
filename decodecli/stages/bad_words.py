from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeInt

from decodecli.decoding.detokenize import encode_continuation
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
        vocabulary.check(self.key, (token for ids in self._sequences(vocabulary) for token in ids))

    def apply(self, options: Options, branch: Branch) -> Options:
        history = branch.history()
        completed = [
            last
            for *start, last in self._sequences(branch.job.rules.vocabulary)
            if not start or history[-len(start) :].tolist() == start
        ]
        return options.remove(completed)

    def _sequences(self, vocabulary: Vocabulary) -> Iterator[list[int]]:
        for word in self.bad_words:
            if isinstance(word, str):
                spellings = {word, word.lstrip(" "), " " + word.lstrip(" ")} if word.strip() else {word}
                yield from filter(None, (encode_continuation(vocabulary.codec, text) for text in spellings))
            else:
                yield word if isinstance(word, list) else [word]
