import numpy as np
from pydantic import Field, NonNegativeInt

from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Options, Stage


class SuppressTokens(Stage):
    key = "suppress_tokens"
    order = 40

    suppress_tokens: list[NonNegativeInt] = Field([], description="Token ids that are never chosen.")

    def check(self, vocabulary: Vocabulary) -> None:
        vocabulary.check(self.key, self.suppress_tokens)

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.remove(self.once(branch, lambda _: np.array(self.suppress_tokens, np.int64)))
