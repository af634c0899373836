"""A tensor whose values are kept in another layout. This is the only file that uses torch's private names."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import torch

from decodecli.errors import first_line, log


class LazyTensor(torch.Tensor):
    """A float32 tensor on the CPU. Any operation that `shortcut` does not handle is given the ordinary tensor."""

    # A missing name must not break the import. `passes_check` finds out whether the class works.
    __torch_function__ = getattr(torch._C, "_disabled_torch_function_impl", None)  # type: ignore[assignment]

    @classmethod
    def with_shape(cls, shape: Sequence[int], **attributes: Any) -> Self:
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        assert isinstance(made, cls)
        vars(made).update(attributes)
        return made

    def unpack(self) -> torch.Tensor:
        """Build the ordinary tensor. It must be contiguous, as this one claims to be, so that any view is valid."""
        raise NotImplementedError

    @staticmethod
    def shortcut(operation: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """The operation's result, if it can be computed without the ordinary tensor."""
        raise NotImplementedError

    @cached_property
    def unpacked(self) -> torch.Tensor:
        return self.unpack()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := cls.shortcut(operation, args, kwargs)) is not None:
            return result
        return operation(*_unpacked(args), **{name: _unpacked(value) for name, value in kwargs.items()})


def _unpacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpacked, value))
    return value.unpacked if isinstance(value, LazyTensor) else value


@cache
def passes_check(part: str, trial: Callable[[], list[tuple[torch.Tensor, torch.Tensor]]]) -> bool:
    """Whether a use of `LazyTensor` works with this torch. `trial` returns pairs of tensors that should be equal."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            for found, expected in trial():
                torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    except Exception as error:  # A private name may have gone, or changed in any way.
        message = "the generic runner's %s cannot use the CPU kernel with torch %s, so it is slower (%s)"
        log.warning(message, part, torch.__version__, first_line(error))
        return False
    return True
