"""Choosing the device and the dtype, and what a device can hold."""

import contextlib
import importlib.metadata
import math
import re
import resource
import sys
from pathlib import Path
from typing import Literal

import psutil

from decodecli.errors import DecodeError, ModelError, Option, log

Dtype = Literal["auto", "float32", "bfloat16", "float16"]

# For cgroups v2 and v1: the folder, the files of the limit and the usage, and the entry for reclaimable memory.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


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
    if device == "cpu" or stored not in ("bfloat16", "float16"):
        return "float32"
    if stored == "bfloat16" and not _has_bfloat16(device):
        # float16 has a far narrower range, in which the activations of some models, such as Gemma and T5, overflow.
        log.warning(
            "%s has no bfloat16 arithmetic, so the model runs in float32; dtype float16 takes half the memory, "
            "but some models overflow in it",
            device,
        )
        return "float32"
    return str(stored)


def _has_bfloat16(device: str) -> bool:
    """torch's own check looks only at the current device, and by default counts a slow emulation as support."""
    if not device.startswith("cuda"):
        return True
    import torch

    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


def check_embedding(size: int, device: str) -> None:
    """Refuse a table of `size` numbers if looking up its rows would give zeros, a fault that torch 2.14 fixed."""
    if size <= 2**31 or not device.startswith("mps"):
        return
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
        cause = f"an embedding table has {size:,} numbers, and on mps torch {torch.__version__} misreads more than 2^31"
        raise ModelError(cause, "install torch 2.14 or later", Option("use {}", "device", "cpu"))


def dtype_name(torch_dtype: object) -> str:
    return str(torch_dtype).removeprefix("torch.")


def available_on_host() -> float:
    """The bytes that can still be allocated, within the limits of the machine, a container and `ulimit -v`."""
    left = [psutil.virtual_memory().available]
    for folder, limit, used, reclaimable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such container, or it has no limit.
            left.append(_left_in_container(Path(folder), limit, used, reclaimable))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        left.append(address_space - psutil.Process().memory_info().vms)
    return max(min(left), 0)


def _left_in_container(folder: Path, limit: str, used: str, reclaimable: str) -> int:
    """Read a container's free memory from cgroups, because psutil sees only the whole machine."""
    details = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(details[reclaimable])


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


def release_unused(device: str) -> None:
    """Give back the memory that torch keeps from freed tensors. On mps, that is the system's memory."""
    if device.startswith(("cuda", "mps")):
        import torch

        (torch.mps if device.startswith("mps") else torch.cuda).empty_cache()


def _torch_is_cpu_only() -> bool:
    """Check torch's build without importing torch, which takes seconds."""
    return sys.platform != "darwin" and importlib.metadata.version("torch").endswith("+cpu")
