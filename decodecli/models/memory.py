"""Memory for models: whether another fits beside those that are loaded, and how much each one's cache gets."""

import gc
import math
import sys

from decodecli.errors import DecodeError, first_line
from decodecli.models import hub
from decodecli.models.devices import available_on_device
from decodecli.models.provenance import Provenance
from decodecli.models.runners.contract import Runner

_MARGIN = 1.25  # Loading holds some weights twice, and a model needs room for its cache.
_POOL_SHARE = 1 / 2  # Of a device's free memory. Activations, logits and any second model need the rest.
_AMPLE_TOKENS = 1 << 17  # A default pool need hold no more than a full batch of 1,024-token rows.


def bytes_to_load(name: str, revision: str | None, trust_remote_code: bool) -> float:
    """An upper estimate, which supposes that 16-bit weights are widened."""
    base = Provenance.find(name, None, revision, trust_remote_code).base
    stored = sum(path.stat().st_size for path in hub.whole_weights(base.folder, hub.MODEL_WEIGHTS))
    is_narrow = (base.config.get("dtype") or base.config.get("torch_dtype")) in ("bfloat16", "float16")
    return _MARGIN * stored * (2 if is_narrow else 1)


def give_pool(runner: Runner, asked: int | None) -> None:
    """A device's cache has a budget of its own. On a CPU it grows as needed, unless a size is asked for."""
    if asked is None and available_on_device(runner.device) == math.inf:
        return
    size = _default_pool(runner) if asked is None else asked
    try:
        runner.fix_pool(size)
    except (MemoryError, RuntimeError, ValueError, TypeError) as error:  # An absurd size overflows in several ways.
        cause = f"a pool of {size / 2**20:,.0f} MiB does not fit on {runner.device} ({first_line(error)})"
        raise DecodeError(cause, "lower --pool-size") from None


def _default_pool(runner: Runner) -> int:
    shape = runner.shape
    share = int(available_on_device(runner.device) * _POOL_SHARE)
    if not shape.token_bytes:  # A recurrent state has no size that is known ahead.
        return share
    return min(share, max(_AMPLE_TOKENS, 2 * (shape.window or 0)) * shape.token_bytes)


def release_memory() -> None:
    """Give back what dropped models held."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
