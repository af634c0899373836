"""For models such as Phi-3, whose position encoding changes once a sequence passes a set length."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from decodecli.models.runners.contract import Feed, ModelShape, Node
from decodecli.models.runners.generic.slotted import SlottedRunner
from decodecli.models.runners.generic.wrapper import Wrapped


def rope_switch(config: Any) -> int | None:
    """The length at which LongRoPE changes its frequencies, for every position of every row in the pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


class LongRopeRunner(SlottedRunner):
    """Keys cached before LongRoPE's switch are stale after it, so a row that passes it is read again from its start."""

    def __init__(self, model: Wrapped, shape: ModelShape) -> None:
        super().__init__(model, shape, pads=False)
        self._switch = rope_switch(model.config)

    def run(self, feeds: Sequence[Feed]) -> list[Node]:
        before = [() if feed.state is None else feed.state.context for feed in feeds]
        whole = [(*earlier, *feed.tokens) for earlier, feed in zip(before, feeds, strict=True)]
        if len(before[0]) == self._switch:
            feeds = [Feed(tokens, layers=feed.layers) for tokens, feed in zip(whole, feeds, strict=True)]
        return [
            Node(
                replace(node.state, context=tokens),
                node.logits,
                {layer: hidden[len(earlier) - len(tokens) :] for layer, hidden in node.hidden.items()},
            )
            for node, tokens, earlier in zip(super().run(feeds), whole, before, strict=True)
        ]
