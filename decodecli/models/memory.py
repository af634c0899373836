"""Memory for models: how much a KV cache gets, and releasing what a dropped model held."""

import gc
import math
import sys

from decodecli.errors import DecodeError, ModelError, Option, first_line
from decodecli.models.devices import available_on_device
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.contract import Runner
from decodecli.models.runners.fast.runner import FastRunner

_POOL_SHARE = 1 / 2  # The KV cache's share of free memory. Activations, logits and other models need the rest.
_AMPLE_TOKENS = 1 << 17  # A default pool needs no more than a full batch of 1,024-token sequences.
_ABSURD_BYTES = 1 << 60  # A size beyond this overflows in several ways before any memory is asked for.


def size_kv_pool(runner: Runner, asked: int | None) -> None:
    """Limit the KV cache, which grows on demand. A size that is asked for is reserved, and a CPU has no default."""
    if asked is None and available_on_device(runner.device) == math.inf:
        return
    size = _default_pool_size(runner) if asked is None else asked
    try:
        runner.set_pool_size(size)
        if asked is not None and isinstance(runner, FastRunner):
            runner.allocate_pool()
    except (MemoryError, RuntimeError, ValueError, TypeError) as error:
        if size < _ABSURD_BYTES and not is_out_of_memory(error):
            raise ModelError(f"cannot allocate the KV cache on {runner.device}: {first_line(error)}") from None
        cause = f"a pool of {size / 2**20:,.0f} MiB does not fit on {runner.device} ({first_line(error)})"
        raise DecodeError(cause, Option("lower {}", "pool_size"), kind="memory") from None


def _default_pool_size(runner: Runner) -> int:
    shape = runner.shape
    share = int(available_on_device(runner.device) * _POOL_SHARE)
    if not shape.token_bytes:  # The size of a recurrent state is not known in advance.
        return share
    return min(share, max(_AMPLE_TOKENS, 2 * (shape.window or 0)) * shape.token_bytes)


def release_memory() -> None:
    """Return the memory of dropped models to the system."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
