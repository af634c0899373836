"""Rotary position embeddings (RoPE): their parameters in a config, and their frequencies."""

from typing import Any

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.models.runners.fast.model import Config
from decodecli.models.runners.fast.weights import Unsupported

_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def rope_parameters(config: Config, *, sliding: bool) -> dict[str, Any]:
    """The `rope_parameters` of a layer. Configs from before transformers 5 keep these in separate keys."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older = {"rope_theta": config["rope_theta"], "partial_rotary_factor": config.get("partial_rotary_factor", 1)}
    if "rotary_pct" in config:
        neox = {"rope_theta": config["rotary_emb_base"], "partial_rotary_factor": config["rotary_pct"]}
        if any(older[key] not in (None, (neox | given)[key]) for key in neox):
            raise Unsupported("its config gives two values for a rotary setting")
        older = neox
    if "rope_local_base_freq" in config:
        is_by_type = "full_attention" in given
        if sliding:
            return {"rope_theta": config["rope_local_base_freq"]} | (given["sliding_attention"] if is_by_type else {})
        given = given["full_attention"] if is_by_type else given
    if given.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in config:
        raise Unsupported("its config rotates only part of each head")
    return older | given


def rope_frequencies(parameters: Config, head_width: int) -> Floats:
    """The frequency of each rotated pair of a head's values, rounded as in transformers."""
    given = dict(parameters)
    theta = given.pop("rope_theta")
    width = int(head_width * given.pop("partial_rotary_factor", 1))
    kind = given.pop("rope_type", given.pop("type", "default"))
    if _SCALING_KEYS.get(kind) != set(given) or width % 2 or not 0 < width <= head_width:
        raise Unsupported(f"its rotary positions are of an unrecognised kind ({kind})")

    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies: Floats = 1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        frequencies /= given["factor"]
    if kind == "llama3":
        # Short wavelengths are kept, and wavelengths longer than the original context are stretched by `factor`.
        cycles = given["original_max_position_embeddings"] / (2 * np.pi / frequencies)
        low = given["low_freq_factor"]
        high = given["high_freq_factor"]
        kept = np.clip((cycles - low) / (high - low), 0, 1)
        frequencies = (1 - kept) * frequencies / given["factor"] + kept * frequencies
    return frequencies


def scaled_window(config: Config, stated: int) -> int:
    """The context length with linear or YaRN scaling, whose configs often still state the unscaled length."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) not in ("linear", "yarn"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))
