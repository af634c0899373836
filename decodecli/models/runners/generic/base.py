"""What the ways of caching share: sorting feeds into calls of the model."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import ClassVar

import torch

from decodecli.models.arrays import Floats
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput, ModelShape, Resumes
from decodecli.models.runners.generic.on_kernel import is_on_kernel, torch_aside
from decodecli.models.runners.generic.wrapper import Wrapped
from decodecli.models.runners.transfer import Summariser, download


class GenericRunner:
    name = "generic"
    resumes: Resumes
    caching: ClassVar[str]

    def __init__(self, model: Wrapped, shape: ModelShape) -> None:
        self.model = model
        self.shape = shape
        self._is_on_kernel = is_on_kernel(model.model)
        self.capabilities = Capabilities(self.resumes)
        self.backend = f"transformers{' on the kernel' if self._is_on_kernel else ''}, {self.caching}"
        self.device = str(model.model.device)
        self.dtype = str(model.model.dtype).removeprefix("torch.")

    def forward(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        readings: dict[ForwardInput, ForwardOutput] = {}
        tokens = max(len(feed.tokens) + len(feed.source) for feed in feeds)
        threads = torch_aside(tokens) if self._is_on_kernel else nullcontext()
        with torch.inference_mode(), quiet_transformers(), threads:
            for group in self.calls(feeds):
                readings.update(zip(group, self.run(group), strict=True))
        return [readings[feed] for feed in feeds]

    def head(self, states: Floats) -> Floats:
        model = self.model.model
        with torch.inference_mode():
            logits: torch.Tensor = model.get_output_embeddings()(torch.tensor(states).to(model.device, model.dtype))
        return download([logits])[0]

    def watch(self, tokens: Sequence[int]) -> None:
        if self.device != "cpu":
            self.model.summariser = Summariser(tokens, self.model.model.device)

    def fix_pool(self, size: int) -> None:
        """It is a limit only. The tensors are the model's to shape, so they grow as needed."""
        self.shape = replace(self.shape, pool_bytes=size)

    def calls(self, feeds: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
        groups: dict[Hashable, list[ForwardInput]] = {}
        for feed in feeds:
            # A model keeps the states of every layer and row or of none, and those of long feeds are large.
            keeps_states = bool(feed.layers) and len(feed.tokens) > 1
            groups.setdefault((self.kind(feed), keeps_states), []).append(feed)
        yield from groups.values()

    def kind(self, feed: ForwardInput) -> Hashable:
        """Feeds of one kind can share a call."""
        raise NotImplementedError

    def run(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        raise NotImplementedError
