"""Keeps torch from choosing cuDNN's attention during a forward pass.

torch prefers it on H100 and later cards. It builds a plan for each new shape, and decoding keeps changing the shape.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_passes = 0  # The setting belongs to the process, so it is restored only when no thread is in a pass.
_users_setting = False


@contextmanager
def without_cudnn_attention(device: str) -> Iterator[None]:
    global _passes, _users_setting
    if not device.startswith("cuda"):
        yield
        return
    from torch.backends import cuda

    with _lock:
        if not _passes:
            _users_setting = cuda.cudnn_sdp_enabled()
            # Only the math back end takes every call. A user who has turned it off may have left nothing but cuDNN.
            cuda.enable_cudnn_sdp(_users_setting and not cuda.math_sdp_enabled())
        _passes += 1
    try:
        yield
    finally:
        with _lock:
            _passes -= 1
            if not _passes:
                cuda.enable_cudnn_sdp(_users_setting)
