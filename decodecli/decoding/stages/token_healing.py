"""Token healing. The last token of a prompt, a prefix or a forced text is taken back, and must be spelled again."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.text import label, token_texts
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Vocabulary


class TokenHealing(Method):
    key = "token_healing"
    order = 1

    token_healing: bool = Field(
        False, description="Takes back the last token of the prompt or prefix, so that a longer one may spell it."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        if text := owed(branch):
            return options.keep(options.positions(spelling(branch.job.rules.vocabulary, text)))
        return options

    def summary(self, output: Branch) -> dict[str, Any]:
        codec = output.job.rules.vocabulary.codec
        healed = [
            {"of": of, "step": position + 1, "id": token, "text": label(codec, token)}
            for of, position, token in output.job.rules.healed
        ]
        return {"healed": healed} if healed else {}

    def notes(self, output: Branch) -> Iterator[str]:
        if text := owed(output):
            yield f"the output ended before it had spelled {text!r}, which token_healing took back"


def can_heal(vocabulary: Vocabulary, token: int) -> bool:
    """A special token is no part of a word, and part of a character cannot be matched as text."""
    return not vocabulary.codec.is_special(token) and "\ufffd" not in label(vocabulary.codec, token)


def owed(branch: Branch, of: str | None = None) -> str:
    """What the next tokens must spell. A forced token that spells something else ends the debt."""
    codec = branch.job.rules.vocabulary.codec
    for healed in reversed(branch.job.rules.healed):
        text = label(codec, healed.token)
        if of in (None, healed.of) and 0 <= branch.length - healed.position < len(text):
            spelled = "".join(label(codec, token) for token in branch.tokens(branch.length - healed.position))
            if text.startswith(spelled) and text != spelled:
                return text.removeprefix(spelled)
    return ""


@lru_cache(64)
def spelling(vocabulary: Vocabulary, text: str) -> Ints:
    """The tokens that spell a start of the text, or all of it and perhaps more."""
    return np.flatnonzero(
        [bool(own) and (own.startswith(text) or text.startswith(own)) for own in token_texts(vocabulary)]
    )
