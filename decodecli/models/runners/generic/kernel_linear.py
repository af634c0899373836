"""Running a transformers model's linear layers on the CPU kernel, with each weight stored only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from decodecli.models import kernel
from decodecli.models.devices import dtype_name
from decodecli.models.runners.fast.kernel_ops import KernelOps, PackedMatrix
from decodecli.models.runners.fast.weights import narrowest_copy
from decodecli.models.runners.generic.lazy_tensor import LazyTensor, passes_check

# If less of the model can be packed, as in a mixture of experts, torch has much work left and needs its threads.
_MIN_PACKED_SHARE = 0.6
_LONG_PASS_TOKENS = 512


class PackedWeight(LazyTensor):
    """A weight in the kernel's layout. Any use other than a linear layer or an embedding lookup unpacks it."""

    ops: KernelOps
    packed: PackedMatrix
    transposed: bool  # Whether the weight's shape is [inputs, outputs].

    @staticmethod
    def of(weight: torch.Tensor, ops: KernelOps, *, transposed: bool) -> "PackedWeight":
        stored = narrowest_copy(weight.detach())
        packed = ops.matrix(stored.T if transposed else stored)
        return PackedWeight.with_shape(weight.shape, ops=ops, packed=packed, transposed=transposed)

    def unpack(self) -> torch.Tensor:
        whole = self.rows(torch.arange(self.packed.outputs))
        return whole.T.contiguous() if self.transposed else whole

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        found = self.ops.embed(self.packed, ids.flatten().numpy())
        return torch.from_numpy(found).view(*ids.shape, -1)

    @staticmethod
    def shortcut(operation: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        is_lookup = operation is torch.ops.aten.embedding.default and not args[0].transposed
        return args[0].rows(args[1]) if is_lookup else None


class _KernelLinear:
    """The replacement for a linear layer's `forward`."""

    def __init__(self, weight: PackedWeight, bias: torch.Tensor | None) -> None:
        self._ops = weight.ops
        self._packed = weight.packed
        # The bias is copied, because a tensor that is memory-mapped from its file may be unaligned.
        self._bias = None if bias is None else bias.detach().numpy().copy()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = np.require(x.detach().numpy(), requirements=["C", "ALIGNED"]).reshape(-1, x.shape[-1])
        out = self._ops.linear(rows, self._packed, self._bias)
        return torch.from_numpy(out.reshape(*x.shape[:-1], self._packed.outputs))


def move_to_kernel(model: Any) -> bool:
    """Pack the model's linear layers in place if the kernel suits the model, and return whether it does."""
    if not kernel.supports(model.device.type, dtype_name(model.dtype)):
        return False
    layers = [one for one in model.modules() if type(one) in (torch.nn.Linear, Conv1D) and _is_plain(one.weight)]
    tables = [one for one in model.modules() if isinstance(one, torch.nn.Embedding)]
    sizes = {id(one.weight): one.weight.numel() for one in (*layers, *tables)}
    if not layers or sum(sizes.values()) < _MIN_PACKED_SHARE * sum(one.numel() for one in model.parameters()):
        return False
    if not passes_check("matrix multiplication", _trial):
        return False
    _pack([*layers, *tables])
    return True


def _pack(modules: list[Any]) -> None:
    """Pack the weights of linear layers, and of the embedding tables that follow them in the list and share one."""
    ops = KernelOps()
    users: dict[int, list[Any]] = {}  # Modules are grouped by weight, since the LM head may be tied.
    for module in modules:
        users.setdefault(id(module.weight), []).append(module)
    for first, *others in users.values():
        if isinstance(first, torch.nn.Embedding):
            continue
        weight = PackedWeight.of(first.weight, ops, transposed=isinstance(first, Conv1D))
        for module in (first, *others):
            del module.weight
            vars(module)["weight"] = weight
            if not isinstance(module, torch.nn.Embedding):
                module.forward = _KernelLinear(weight, module.bias)


def _trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Use a small model's weights in every way that a real model might, after packing and before."""
    head = torch.nn.Linear(8, 20, dtype=torch.float32)
    table = torch.nn.Embedding(20, 8)
    table.weight = head.weight
    inner = Conv1D(8, 8).float()

    @torch.inference_mode()
    def results() -> list[torch.Tensor]:
        states = inner(table(torch.tensor([[3, 19, 0]])))
        return [head(states), states @ head.weight.T, torch.cat([head.weight, inner.weight])]

    expected = results()
    _pack([head, inner, table])
    return list(zip(results(), expected, strict=True))


def _is_plain(weight: Any) -> bool:
    return type(weight) is torch.nn.Parameter and weight.dtype == torch.float32


@contextmanager
def single_torch_thread(tokens: int) -> Iterator[None]:
    """Stop torch's idle threads from spinning on the kernel's cores, unless a long prefill's attention needs them."""
    threads = torch.get_num_threads()
    if threads == 1 or tokens >= _LONG_PASS_TOKENS:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
