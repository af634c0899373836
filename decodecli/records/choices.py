"""The field `choice_scores` of a record, which `classify` writes and which views and reports read."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class ChoiceScore(NamedTuple):
    text: str
    logprob: float  # The plain sum of its tokens' log-probabilities.
    probability: float  # Normalised over the choices, after any `choice_length` and `choice_prior`.


def choice_scores(fields: Mapping[str, Any]) -> list[ChoiceScore]:
    """The scores in a record's JSON or an output's `extra`. There are none if the field has any other form."""
    listed = fields.get("choice_scores")
    found = []
    for one in listed if isinstance(listed, list) else ():
        match one:
            case {"text": str(text), "logprob": int() | float() | None as logprob, "probability": int() | float()}:
                if not 0 <= one["probability"] <= 1 or not (logprob in (None, -math.inf) or abs(logprob) < 1e300):
                    return []
                found.append(ChoiceScore(text, -math.inf if logprob is None else logprob, one["probability"]))
            case _:
                return []
    return found


def softmax(scores: NDArray[Any]) -> NDArray[np.float64]:
    weights = np.exp(scores - scores.max())
    probabilities: NDArray[np.float64] = weights / weights.sum()
    return probabilities
