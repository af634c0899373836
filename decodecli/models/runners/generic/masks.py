"""Keeps transformers from waiting for a device while it builds attention masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from transformers import AttentionMaskInterface

_SKIP_FLAGS = ("allow_is_causal_skip", "allow_is_bidirectional_skip")
_in_our_pass = ContextVar("in_our_pass", default=False)


@contextmanager
def masks_left_unread() -> Iterator[None]:
    """transformers reads each padding mask back from the device, to see if it can be skipped. This makes it use it."""
    _register()
    token = _in_our_pass.set(True)
    try:
        yield
    finally:
        _in_our_pass.reset(token)


@cache
def _register() -> None:
    for name in ("sdpa", "eager"):
        AttentionMaskInterface.register(name, _without_skips(AttentionMaskInterface()[name]))


def _without_skips(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """The registry serves the whole process, so any call from outside `masks_left_unread` is passed on unchanged."""

    def make(*args: Any, **kwargs: Any) -> Any:
        if _in_our_pass.get() and kwargs.get("attention_mask") is not None:
            kwargs |= {flag: False for flag in _SKIP_FLAGS if flag in kwargs}
        return make_mask(*args, **kwargs)

    return make
