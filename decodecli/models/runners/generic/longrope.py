"""For models such as Phi-3, whose position encoding changes once a sequence passes a set length."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from decodecli.models.runners.contract import ForwardInput, ForwardOutput, ModelShape
from decodecli.models.runners.generic.slotted import SlottedRunner, length_before
from decodecli.models.runners.generic.wrapper import Wrapped


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes its frequencies, for every position of every row in the call."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


class LongRopeRunner(SlottedRunner):
    """Keys cached before the switch are stale after it, so a feed that crosses it is read again from its start."""

    def __init__(self, model: Wrapped, shape: ModelShape, switch: int) -> None:
        super().__init__(model, shape, pads=False)
        self._switch = switch

    def forward(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        plain = [feed for feed in feeds if not self._crosses(feed)]
        readings = dict(zip(plain, super().forward(plain), strict=True)) if plain else {}
        return [readings.get(feed) or self._across(feed) for feed in feeds]

    def _crosses(self, feed: ForwardInput) -> bool:
        return 0 <= self._switch - length_before(feed) < len(feed.tokens)

    def _across(self, feed: ForwardInput) -> ForwardOutput:
        """Each position gets the numbers that it would have had if the tokens had come one at a time."""
        late = length_before(feed) + len(feed.tokens) - self._switch
        early = self._up_to_switch(feed, late)

        earlier = [slot.token for slot in feed.state.lineage()] if feed.state else []
        logits_at = tuple(offset for offset in feed.logits_at if offset >= -late)
        [whole] = super().forward([ForwardInput((*earlier, *feed.tokens), layers=feed.layers, logits_at=logits_at)])
        first: Any = whole.states[-late]
        first.size *= first.length  # It alone keeps the second copy of its ancestors alive.

        return ForwardOutput(
            [*early.states, *whole.states[-late:]],
            [*early.logits, *whole.logits],
            {
                layer: np.concatenate([early.hidden.get(layer, states[:0]), states[-late:]])
                for layer, states in whole.hidden.items()
            },
        )

    def _up_to_switch(self, feed: ForwardInput, late: int) -> ForwardOutput:
        """All but the last `late` tokens. They are read only if something is wanted of them."""
        tokens = feed.tokens[:-late]
        logits_at = tuple(offset + late for offset in feed.logits_at if offset < -late)
        if not tokens or not (logits_at or feed.layers):
            return ForwardOutput([None] * len(tokens), [], {})
        return super().forward([ForwardInput(tokens, feed.state, layers=feed.layers, logits_at=logits_at)])[0]
