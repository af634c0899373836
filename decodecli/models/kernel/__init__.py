"""The CPU kernel, if it was built and this processor can run it. kernel.h describes its operations."""

import importlib
import math
import os
import sys
from pathlib import Path
from typing import Any

_MAX_DEFAULT_THREADS = 16  # Memory bandwidth runs out well before this many threads.


def _load() -> tuple[Any, str]:
    if os.environ.get("DECODE_KERNEL") == "0":
        return None, "torch (DECODE_KERNEL=0 turns the kernel off)"
    try:
        module = importlib.import_module("decodecli.models.kernel._native")
    except ModuleNotFoundError:
        return None, "torch (the kernel was not built; reinstall with a C compiler for more speed)"
    except ImportError as error:
        return None, f"torch (the kernel cannot run: {error})"
    return module, f"kernel ({module.INSTRUCTIONS})"


native, CPU_BACKEND = _load()


def supports(device: str, dtype: object) -> bool:
    """Whether work on this device runs on the kernel. `dtype` is a name or a NumPy dtype."""
    return native is not None and device == "cpu" and dtype == "float32"


def padded_head_width(width: int) -> int:
    """The width of a head in the KV cache, which the kernel's attention needs padded with zeros."""
    step: int = native.HEAD_STEP
    return -(-width // step) * step


def default_threads() -> int:
    """Use OMP_NUM_THREADS if it is set, then torch's setting if torch is imported, then the available cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return min(int(asked), 1 << 16)
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _container_quota() or cores, _MAX_DEFAULT_THREADS)


def _container_quota() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return None
