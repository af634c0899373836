"""Whether another model fits beside those that are loaded."""

import gc
import sys

from decodecli.models import hub
from decodecli.models.provenance import Provenance

_MARGIN = 1.25  # Loading holds some weights twice, and a model needs room for its cache.


def bytes_to_load(name: str, revision: str | None, trust_remote_code: bool) -> float:
    """An upper estimate, which supposes that 16-bit weights are widened."""
    base = Provenance.find(name, None, revision, trust_remote_code).base
    stored = sum(path.stat().st_size for path in hub.whole_weights(base.folder, hub.MODEL_WEIGHTS))
    is_narrow = (base.config.get("dtype") or base.config.get("torch_dtype")) in ("bfloat16", "float16")
    return _MARGIN * stored * (2 if is_narrow else 1)


def release_memory() -> None:
    """Give back what dropped models held."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
