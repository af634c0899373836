"""The base of the generic runners, which groups inputs into calls of the model, and the runner with no KV cache."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch

from decodecli.models.devices import check_embedding, dtype_name
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput, Resumes
from decodecli.models.runners.cudnn import without_cudnn_attention
from decodecli.models.runners.generic.kernel_attention import attends_on_kernel
from decodecli.models.runners.generic.kernel_linear import single_torch_thread
from decodecli.models.runners.generic.masks import masks_left_unread
from decodecli.models.runners.generic.wrapper import ModelWrapper
from decodecli.models.runners.transfer import Summariser


class GenericRunner:
    name = "generic"
    resumes: ClassVar[Resumes]
    caching: ClassVar[str]  # The cache's description in `backend`.
    drawback: str | None = None  # What the user loses if this runner has to stand in for a faster one.

    def __init__(self, model: ModelWrapper) -> None:
        self.model = model
        self.shape = model.shape
        self.pass_count = 0
        self.capabilities = Capabilities(self.resumes, model.hidden_states, model.lm_head)
        self.backend = f"transformers{' on the kernel' if model.on_kernel else ''}, {self.caching}"
        self.device = str(model.module.device)
        self.dtype = dtype_name(model.module.dtype)
        attends_on_kernel(self.device, self.dtype)  # Its check runs now, so that any note comes as the model loads.
        for table in model.module.modules():
            if isinstance(table, torch.nn.Embedding):
                check_embedding(table.weight.numel(), table.weight.device.type)

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        outputs: dict[ForwardInput, ForwardOutput] = {}
        threads = single_torch_thread(max(map(new_tokens, inputs))) if self.model.on_kernel else nullcontext()
        masks = nullcontext() if self.device == "cpu" else masks_left_unread()
        with torch.inference_mode(), quiet_transformers(), threads, masks, without_cudnn_attention(self.device):
            for batch in self.batches(inputs):
                outputs.update(zip(batch, self.run_batch(batch), strict=True))
                self.pass_count += 1
        return [outputs[seq] for seq in inputs]

    def track_tokens(self, tokens: Sequence[int]) -> None:
        if self.device != "cpu":
            self.model.summariser = Summariser(tokens, self.model.module.device)

    def set_pool_size(self, size: int) -> None:
        """Set a limit, but allocate nothing. The model decides the shapes of the tensors, so they grow on demand."""
        self.shape = replace(self.shape, pool_bytes=size)

    def batches(self, inputs: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
        groups: dict[Hashable, list[ForwardInput]] = {}
        for seq in inputs:
            # A model returns hidden states for all layers and rows or for none, and a prefill's are large.
            needs_prefill_states = bool(seq.layers or seq.spec.exits) and len(seq.tokens) > 1
            groups.setdefault((self.batch_key(seq), needs_prefill_states), []).append(seq)
        yield from groups.values()

    def batch_key(self, seq: ForwardInput) -> Hashable:
        """Inputs with equal keys can share a call of the model."""
        raise NotImplementedError

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        raise NotImplementedError


def new_tokens(seq: ForwardInput) -> int:
    return len(seq.source) + len(seq.tokens)


class _EncoderOutput(NamedTuple):
    states: torch.Tensor  # [1, source length, width]
    size: int


class UncachedRunner(GenericRunner):
    """Runs every sequence from its first token, for models whose cache cannot be forked safely."""

    caching = "no cache"
    drawback = "it runs with no KV cache, which is slow"
    resumes = "never"

    def batch_key(self, seq: ForwardInput) -> Hashable:
        source_length = len(seq.source) if seq.state is None else seq.state.states.shape[1]
        return len(seq.tokens), source_length

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        ids = self.model.tensor([seq.tokens for seq in batch])
        no_states = [[None] * len(seq.tokens) for seq in batch]
        if not self.model.encoder_decoder:
            return self.model.split_result(self.model.call(ids, batch), batch, no_states)

        encoded = [seq.state or self._encode(seq.source) for seq in batch]
        result = self.model.call(ids, batch, torch.cat([one.states for one in encoded]))
        outputs = self.model.split_result(result, batch, no_states)
        return [replace(output, encoded=one) for output, one in zip(outputs, encoded, strict=True)]

    def _encode(self, source: Sequence[int]) -> _EncoderOutput:
        states, _ = self.model.encode([source])
        return _EncoderOutput(states, states.nbytes)
