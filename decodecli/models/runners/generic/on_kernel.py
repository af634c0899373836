"""A transformers model's matrix products on the CPU kernel, with each weight held once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from decodecli.models import kernel
from decodecli.models.runners.fast.from_module import narrowest
from decodecli.models.runners.fast.kernel_ops import KernelOps, Packed

# Unless this share of the weights is packed, torch has real work left, as with experts, and needs its threads.
_LEAST_SHARE = 0.6
_LONG_PASS = 512  # tokens


class PackedWeight(torch.Tensor):
    """It stands where a weight was. A model that uses it in any way but a product or a look-up gets it unpacked."""

    ops: KernelOps
    packed: Packed
    transposed: bool  # Its shape is [inputs, outputs].

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(weight: torch.Tensor, ops: KernelOps, *, transposed: bool) -> "PackedWeight":
        made = torch.Tensor._make_wrapper_subclass(PackedWeight, weight.shape, dtype=weight.dtype, device=weight.device)
        stored = narrowest(weight.detach())
        vars(made).update(ops=ops, packed=ops.matrix(stored.T if transposed else stored), transposed=transposed)
        assert isinstance(made, PackedWeight)
        return made

    @cached_property
    def unpacked(self) -> torch.Tensor:
        whole = self.rows(torch.arange(self.packed.outputs))
        return whole.T.contiguous() if self.transposed else whole

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        found = self.ops.embed(self.packed, ids.flatten().numpy())
        return torch.from_numpy(found).view(*ids.shape, -1)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.embedding.default and not args[0].transposed:
            return args[0].rows(args[1])
        args, kwargs = tree_map_only(PackedWeight, lambda weight: weight.unpacked, (args, kwargs or {}))
        return operation(*args, **kwargs)


class _Product:
    """The forward pass of a linear layer."""

    def __init__(self, weight: PackedWeight, bias: torch.Tensor | None) -> None:
        self._ops = weight.ops
        self._packed = weight.packed
        # It is copied because a tensor that is mapped from its file may be unaligned.
        self._bias = None if bias is None else bias.detach().numpy().copy()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = np.require(x.detach().numpy(), requirements=["C", "ALIGNED"]).reshape(-1, x.shape[-1])
        out = self._ops.linear(rows, self._packed, self._bias)
        return torch.from_numpy(out.reshape(*x.shape[:-1], self._packed.outputs))


def move_to_kernel(model: Any) -> None:
    """In place, if the model is one that the kernel suits. It must be our own copy."""
    if not kernel.native or (model.device.type, model.dtype) != ("cpu", torch.float32):
        return
    layers = [one for one in model.modules() if type(one) in (torch.nn.Linear, Conv1D) and _is_plain(one.weight)]
    tables = [one for one in model.modules() if isinstance(one, torch.nn.Embedding)]
    sizes = {id(one.weight): one.weight.numel() for one in (*layers, *tables)}
    if sum(sizes.values()) < _LEAST_SHARE * sum(parameter.numel() for parameter in model.parameters()):
        return

    ops = KernelOps()
    users: dict[int, list[Any]] = {}  # By weight, since a head may be tied to the embeddings.
    for module in (*layers, *tables):
        users.setdefault(id(module.weight), []).append(module)
    for first, *others in users.values():
        if isinstance(first, torch.nn.Embedding):
            continue
        weight = PackedWeight.of(first.weight, ops, transposed=isinstance(first, Conv1D))
        for module in (first, *others):
            del module.weight
            vars(module)["weight"] = weight
            if not isinstance(module, torch.nn.Embedding):
                module.forward = _Product(weight, module.bias)


def _is_plain(weight: Any) -> bool:
    return type(weight) is torch.nn.Parameter and weight.dtype == torch.float32


def is_on_kernel(model: Any) -> bool:
    return any(isinstance(vars(module).get("weight"), PackedWeight) for module in model.modules())


@contextmanager
def torch_aside(tokens: int) -> Iterator[None]:
    """torch's idle threads spin, taking cores from the kernel's. Only a long pass's attention needs them."""
    threads = torch.get_num_threads()
    if threads == 1 or tokens >= _LONG_PASS:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
