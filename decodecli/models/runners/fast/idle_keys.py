"""Finding the config keys that transformers never reads, which therefore cannot change a model's forward pass.

Publishers leave such keys in their configs, such as Granite's `init_method`, and no list of them would stay complete.
The installed source is searched instead. It is not imported, since that takes seconds.
"""

import importlib.util
import re
from functools import cache
from pathlib import Path

# Besides a family's own files, these read its config while it loads or runs.
_SHARED_CODE = (
    *("configuration_utils.py", "modeling_*.py", "masking_utils.py", "cache_utils.py", "utils/generic.py"),
    *("core_model_loading.py", "conversion_mapping.py", "models/auto/auto_factory.py", "quantizers/auto.py"),
    *("integrations/*_attention.py", "integrations/heterogeneity/*.py"),
)
# A key can be read only as an attribute, by a string, or as a field that a class declares.
_NAME = re.compile(r"""(?:[.'"]|^    (?=\w+(?::| =)))(\w+)""", re.MULTILINE)


def is_idle(model_type: str, key: str) -> bool:
    names = _names_in_source(model_type)
    return names is not None and key not in names


@cache
def _names_in_source(model_type: str) -> frozenset[str] | None:
    """Every name that the family's code might read, or None if that code is not found."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return None
    root = Path(spec.origin).parent
    own = list(root.glob(f"models/{model_type.removesuffix('_text')}/*.py"))
    if not own:
        return None
    paths = [*own, *(path for pattern in _SHARED_CODE for path in root.glob(pattern))]
    return frozenset(name for path in paths for name in _NAME.findall(path.read_text("utf-8")))
