"""Choosing the device and the dtype."""

import importlib.metadata
import math
import re
import sys
from typing import Literal

import psutil

from decodecli.errors import DecodeError

Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def choose_device(asked: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", asked):
        raise DecodeError(f"unknown device {asked!r}", "choose auto, cpu, cuda, cuda:N or mps")
    if asked == "cpu" or (asked == "auto" and _torch_is_cpu_only()):
        return "cpu"
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_mps = torch.backends.mps.is_available()
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if has_mps:
        present.append("mps")
    if asked == "auto":
        return "cuda" if gpus else present[-1]
    if asked in present or (asked == "cuda" and gpus):
        return asked
    cause = f"device {asked} is not available to torch {torch.__version__}"
    raise DecodeError(cause, f"choose from {', '.join(present)}")


def choose_dtype(asked: str, device: str, stored: object) -> str:
    """Choose the dtype for arithmetic. `stored` is the dtype of the checkpoint."""
    if asked != "auto":
        return asked
    return str(stored) if device != "cpu" and stored in ("bfloat16", "float16") else "float32"


def dtype_name(torch_dtype: object) -> str:
    return str(torch_dtype).removeprefix("torch.")


def available_on_device(device: str) -> float:
    """The free bytes on cuda or mps, including memory that torch has reserved but not used. Otherwise, infinity."""
    if not device.startswith(("cuda", "mps")):
        return math.inf
    import torch

    if device.startswith("mps"):
        # The device shares its memory with the host, whose other programs use it too.
        unused = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return max(min(unused, psutil.virtual_memory().available), 0)
    free, _ = torch.cuda.mem_get_info(device)
    return float(free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))


def _torch_is_cpu_only() -> bool:
    """Check torch's build without importing torch, which takes seconds."""
    return sys.platform != "darwin" and importlib.metadata.version("torch").endswith("+cpu")
