"""The generic runner for models with recurrent or convolution layers, with or without attention layers among them.

Attention layers use the shared KV cache slots. The other layers' states are stacked into a batch for each pass, and
are copied out again for each row, so any sequences can share a pass.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from decodecli.models.runners.contract import ForwardInput, ForwardOutput
from decodecli.models.runners.generic.kv_cache import RESERVED_SLOTS, SlotAccess, SlotLayer, SlotStore
from decodecli.models.runners.generic.pieces import forward_in_pieces
from decodecli.models.runners.generic.slotted import SlotCacheRunner
from decodecli.models.runners.generic.wrapper import ModelWrapper
from decodecli.models.runners.slots import KVSlotPool, Slot


class _Place(NamedTuple):
    """Where a transformers cache holds one of its recurrent tensors."""

    layer: int
    kind: str  # "conv" or "recurrent"
    number: int  # A layer may have several states of each kind.


class _State(NamedTuple):
    slot: Slot  # The slot of the last token, which keeps the attention layers' KV cache of the whole sequence alive.
    tensors: dict[_Place, torch.Tensor]  # These have no batch dimension.
    size: int


class _HybridLayer(LinearAttentionLayer, SlotLayer):  # type: ignore[misc]
    """The cache of a layer that has recurrent states, and that may attend too, as Falcon-H1's layers do."""

    def __init__(self, store: SlotStore, layer: int, access: SlotAccess, number_of_states: int) -> None:
        SlotLayer.__init__(self, store, layer, access)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    get_seq_length = SlotLayer.get_seq_length  # Masks are built for the padded length of the batch.

    def restore(self, kind: str, number: int, stacked: torch.Tensor) -> None:
        getattr(self, f"{kind}_states")[number] = stacked
        getattr(self, f"is_{kind}_states_initialized")[number] = True
        self.has_previous_state[number] = True
        if kind == "conv":
            self.conv_kernel_size[number] = stacked.shape[-1]


class HybridRunner(SlotCacheRunner):
    caching = "shared cache and the model's own recurrent state"
    resumes = "at_ends"

    def __init__(self, model: ModelWrapper, *, pads_prompts: bool, one_at_a_time: bool) -> None:
        """`pads_prompts` lets new prompts of different lengths share a pass, which the model must mask correctly.

        Tokens that extend a state are never padded, because the padding would enter that state.
        """
        super().__init__(model, pads=True)
        self._pads_prompts = pads_prompts
        self._one_at_a_time = one_at_a_time
        layers = enumerate(DynamicCache(config=model.module.config).layers)
        self._recurrent = {at: one.number_of_states for at, one in layers if isinstance(one, LinearAttentionLayer)}

        # A config does not say how large the states are, so one token is run to find out.
        self.shape = replace(self.shape, token_bytes=0)
        state: Any = self.forward([ForwardInput((0,))])[0].states[0]
        self.shape = replace(self.shape, token_bytes=self._store.token_bytes, state_bytes=state.size)
        self._one_at_a_time = one_at_a_time or self._drops_state(state)
        self.pool = KVSlotPool(self.shape.token_bytes, RESERVED_SLOTS)

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        return forward_in_pieces(super().forward, inputs, one_at_a_time=self._one_at_a_time)

    def batch_key(self, seq: ForwardInput) -> Hashable:
        return None if seq.state is None and self._pads_prompts else len(seq.tokens)

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        earlier: list[_State] = [seq.state for seq in batch if seq.state is not None]
        padded = self.pad_batch([replace(seq, state=seq.state and seq.state.slot) for seq in batch])
        cache = self._store.as_cache(self._layers, padded.access)
        for layer, number_of_states in self._recurrent.items():
            cache.layers[layer] = _HybridLayer(self._store, layer, padded.access, number_of_states)
        # The model updates its states in place, so stacking them also keeps the earlier states usable.
        for place in earlier[0].tensors if earlier else ():
            stacked = torch.stack([state.tensors[place] for state in earlier])
            cache.layers[place.layer].restore(place.kind, place.number, stacked)

        # A model with no attention has no use for a mask of its past, and Mamba would refuse one.
        mask = None if earlier and not self.shape.token_bytes else padded.mask
        result = self.model.call(padded.ids, batch, cache=cache, mask=mask, positions=padded.positions)
        by_place = self._recurrent_tensors(cache)
        row_bytes = sum(stacked[0].nbytes for stacked in by_place.values())
        states = []
        for row, (*before, last) in enumerate(padded.slots):
            # A view would keep the whole batch's tensor alive for as long as this state is cached.
            tensors = {place: stacked[row].clone() for place, stacked in by_place.items()}
            # The earlier states of a sequence may be dropped, so each state accounts for the whole KV cache.
            size = row_bytes + last.length * self.shape.token_bytes
            states.append([*[None] * len(before), _State(last, tensors, size)])
        return self.model.split_result(result, batch, states)

    def _drops_state(self, state: _State) -> bool:
        """Whether the model restarts its recurrence when it is given several tokens, as Mamba and Jamba do.

        That error can be smaller than the rounding of a 16-bit dtype, so this looks for it exactly: the first layer's
        new state is then the same whatever its old state was.
        """
        place = next((place for place in state.tensors if place.kind == "recurrent"), None)
        if place is None:
            return False
        altered = state._replace(tensors=state.tensors | {place: state.tensors[place] + 1})
        ends: list[Any] = [self.forward([ForwardInput((0, 0), one)])[0].states[-1] for one in (state, altered)]
        return torch.equal(ends[0].tensors[place], ends[1].tensors[place])

    def _recurrent_tensors(self, cache: Any) -> dict[_Place, torch.Tensor]:
        return {
            _Place(layer, kind, number): stacked
            for layer in self._recurrent
            for kind in ("conv", "recurrent")
            for number, stacked in getattr(cache.layers[layer], f"{kind}_states").items()
            if stacked is not None
        }
