"""How many positions a model can hold once its rotary positions are stretched."""

from collections.abc import Mapping
from typing import Any


def stretched_window(config: Mapping[str, Any], stated: int) -> int:
    """Configs with linear or YaRN scaling often keep the length that the model had before it."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) not in ("linear", "yarn"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))
