import re
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import single_token
from decodecli.models.arrays import Floats, Ints
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Options, Stage


class LogitBias(Stage):
    key = "logit_bias"
    order = 5

    logit_bias: dict[str, Annotated[float, Field(ge=-1e30, le=1e30)]] = Field(
        {}, description="Maps tokens to numbers that are added to their logits. Give each token's id or its text."
    )

    def check(self, vocabulary: Vocabulary) -> None:
        self._arrays(vocabulary)

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.shifted(*self.once(branch, self._arrays))

    def _arrays(self, vocabulary: Vocabulary) -> tuple[Ints, Floats]:
        return _ids(vocabulary, tuple(self.logit_bias)), np.array(list(self.logit_bias.values()))


@lru_cache(8)
def _ids(vocabulary: Vocabulary, names: tuple[str, ...]) -> Ints:
    return np.array([single_token(vocabulary, LogitBias.key, as_id_or_text(name)) for name in names], np.int64)


def as_id_or_text(name: str) -> int | str:
    """The keys of a JSON object are always strings, so a string of digits has to mean an id."""
    return int(name) if re.fullmatch(r"-?[0-9]{1,30}", name) else name
