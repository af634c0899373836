import numpy as np
from pydantic import Field

from decodecli.decoding.options import count_to_reach
from decodecli.plugin import Branch, Options, Stage


class Typical(Stage):
    """Locally typical sampling: Meister et al. (2023). It can remove the likeliest token."""

    key = "typical_p"
    order = 150
    sampling = True

    typical_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Keeps the tokens whose surprisal is nearest the entropy, until their probabilities add up to "
        "this; 1 is off.",
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        options = options.present()
        logprobs = options.logprobs().astype(np.float64)
        distance = np.abs(logprobs + options.moments.entropy)
        nearest = distance.argsort()
        last = nearest[count_to_reach(np.exp(logprobs[nearest]), self.typical_p) - 1]
        return options.keep(distance <= distance[last])
