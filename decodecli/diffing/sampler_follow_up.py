"""Chooses the steps to draw again, so as to tell apart the filters that a server's tokens still allow.

One filter can hide another in ordinary text. Under a min-p of 0.05, a top-k of 40 removes tokens only at the rare
steps where the distribution is very flat. Drawing many tokens at those steps shows whether it runs.
"""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from decodecli.diffing.sampler_fit import FILTERS, Fit
from decodecli.diffing.sampler_model import Likelihood

_EVIDENCE = 6.0  # The draws for one rival sampler should separate it from the best by about this many nats.
_STEPS_PER_RIVAL = 3  # With several steps, no one token that lies close to a cut-off decides the result.


def steps_to_redraw(likelihood: Likelihood, fit: Fit, allowed: Collection[int], most: int, left: int) -> list[int]:
    """Up to `most` of the `allowed` steps, with repeats. A rival that `left` draws cannot settle gets none."""
    if not allowed:
        return []
    candidates = np.array(sorted(allowed))
    found = likelihood.probabilities(fit.found)[candidates]
    wanted: list[tuple[int, list[int]]] = []
    for key in FILTERS:
        for value in sorted(fit.plausible[key] - {getattr(fit.found, key)}):
            rival = likelihood.probabilities(fit.found.changed(key, value))[candidates]
            # This is twice the Bhattacharyya distance. If one sampler removes a small share, it is about that share.
            distances = -2 * np.log(np.sqrt(found * rival).sum(axis=1).clip(1e-6, 1))  # [candidates]
            best = np.argsort(-distances, kind="stable")[:_STEPS_PER_RIVAL]
            best = best[distances[best] >= distances[best[0]] / 2]
            if (gain := float(distances[best].mean())) * left >= _EVIDENCE / 2:
                wanted.append((math.ceil(_EVIDENCE / gain), candidates[best].tolist()))
    draws: Counter[int] = Counter()
    for count, steps in sorted(wanted):  # The rivals that need the fewest draws come first.
        draws |= Counter(dict.fromkeys(steps, math.ceil(min(count, most) / len(steps))))
    return list(draws.elements())[:most]
