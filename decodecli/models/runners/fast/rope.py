"""The frequencies of rotary positions, rounded as transformers rounds them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.models.runners.fast.weights import Unsupported

_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def rope_frequencies(parameters: Mapping[str, Any], head_width: int) -> Floats:
    """One for each pair of a head's numbers that turns. `parameters` are as transformers' `rope_parameters`."""
    given = dict(parameters)
    theta = given.pop("rope_theta")
    width = int(head_width * given.pop("partial_rotary_factor", 1))
    kind = given.pop("rope_type", given.pop("type", "default"))
    if _KEYS.get(kind) != set(given) or width % 2 or not 0 < width <= head_width:
        raise Unsupported(f"its rotary positions are of an unrecognised kind ({kind})")

    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies: Floats = 1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        frequencies /= given["factor"]
    if kind == "llama3":
        # Waves that fit many times into the original window stay; those longer than it slow down by `factor`.
        cycles = given["original_max_position_embeddings"] / (2 * np.pi / frequencies)
        low = given["low_freq_factor"]
        high = given["high_freq_factor"]
        kept = np.clip((cycles - low) / (high - low), 0, 1)
        frequencies = (1 - kept) * frequencies / given["factor"] + kept * frequencies
    return frequencies
