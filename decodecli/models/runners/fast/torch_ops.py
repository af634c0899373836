"""The ops on torch: cuda, mps, and any CPU without the kernel.

Between `send` and `to_host` nothing waits for the device or depends on the host, and shapes are those of `padding.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners import transfer
from decodecli.models.runners.fast import torch_attention as attention
from decodecli.models.runners.fast.ops import SCRATCH, Sent, Stored
from decodecli.models.runners.fast.padding import padded
from decodecli.models.runners.fast.rows import Rows
from decodecli.models.runners.fast.torch_attention import Layout, Visibility


class TorchOps:
    name = "torch"

    def __init__(self, device: str, dtype: str) -> None:
        self._device = torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)
        self.watch(())

    def matrix(self, weight: Stored) -> Tensor:
        return self.tensor(weight)

    def tensor(self, values: Stored) -> Tensor:
        is_bfloat16 = values.dtype == np.uint16
        host = torch.from_numpy(np.ascontiguousarray(values.view(np.int16) if is_bfloat16 else values))
        return (host.view(torch.bfloat16) if is_bfloat16 else host).to(self._dtype).to(self._device)

    def send(self, rows: Rows) -> Sent:
        own = padded(rows.own)
        own[len(rows.tokens) :] = SCRATCH
        by_row = [padded(rows.tokens), padded(rows.positions), own, padded(rows.scored), padded(rows.inspected)]
        sight = Layout.arrays(rows.sight)
        source = Layout.arrays(rows.source) if rows.source else []
        tokens, positions, slots, scored, inspected, *rest = transfer.upload([*by_row, *sight, *source], self._device)
        crossed = Layout.of(rest[len(sight) :]) if source else None
        return Sent(tokens, positions, slots, scored, inspected, Layout.of(rest[: len(sight)]), crossed)

    def to_host(self, tensors: Sequence[Tensor]) -> list[Floats]:
        return transfer.download(tensors)

    def watch(self, tokens: Sequence[int]) -> None:
        self._summariser = transfer.Summariser(tokens, self._device)

    def summarise(self, logits: Tensor) -> Tensor:
        return self._summariser.summarise(logits)

    def rows_of(self, logits: Tensor, summaries: Floats) -> list[Logits]:
        return self._summariser.rows_of(logits, summaries)

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

    def rotary(self, frequencies: Floats) -> Callable[[Tensor], Tensor]:
        on_device = torch.tensor(frequencies, dtype=torch.float32, device=self._device)

        def turns(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * on_device
            return torch.stack([angles.cos(), angles.sin()], dim=1).to(self._dtype)

        return turns

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids]

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        out = functional.linear(x, matrix, bias)
        return out if residual is None else out.add_(residual)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        normed, width = weight.shape
        if bias is not None:
            return functional.layer_norm(x, (width,), weight[0], bias[0], epsilon)
        groups = x.reshape(len(x), -1, width)
        out = functional.rms_norm(groups[:, :normed].float(), (width,), eps=epsilon).to(x.dtype) * weight
        return (out if normed == groups.shape[1] else torch.cat([out, groups[:, normed:]], 1)).reshape(x.shape)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def exact_gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def geglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.gelu(gate) * up

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate(self, qkv: Tensor, turns: Tensor, heads: int) -> None:
        turning = qkv[:, :heads, : 2 * turns.shape[2]]
        first, second = turning.chunk(2, dim=-1)
        cosine, sine = turns[:, :1], turns[:, 1:]
        turning[:] = torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1)

    def new_cache(self, kv_heads: int, slots: int, width: int, old: Tensor | None) -> Tensor:
        cache = torch.zeros(2, kv_heads, slots, width, dtype=self._dtype, device=self._device)
        if old is not None:
            cache[:, :, : old.shape[2]] = old
        return cache

    def keep(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        attention.keep(kv, cache, slots)

    def visibility(self, sent: Sent, window: int | None = None, relative: Tensor | None = None) -> Visibility:
        masks = list(attention.masks(sent.sight, window))
        if relative is not None:
            biases = attention.biases(sent.sight, sent.positions, relative)
            masks = [bias.where(mask, -torch.inf).contiguous() for bias, mask in zip(biases, masks, strict=True)]
        return Visibility(sent.sight, masks, sent.own)

    def cross_visibility(self, sent: Sent) -> Visibility:
        return Visibility(sent.source, list(attention.masks(sent.source)))

    def attend(
        self, qkv: Tensor, cache: Tensor, visibility: Visibility, scale: float | None = None, cap: float | None = None
    ) -> Tensor:
        return attention.attend(qkv, cache, visibility, scale or qkv.shape[2] ** -0.5, cap)
