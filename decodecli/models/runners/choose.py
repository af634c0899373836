"""Which runner a model gets: the fast one where it can, and otherwise the generic one, with the reason."""

from collections.abc import Callable
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.models.provenance import Provenance
from decodecli.models.runners.contract import Runner
from decodecli.models.runners.fast.load import load_fast
from decodecli.models.runners.fast.weights import Unsupported


class Chosen(NamedTuple):
    runner: Runner
    reason: str | None  # why it is not the fast one


def runner_for_files(provenance: Provenance, asked: str, device: str, dtype: str) -> Chosen:
    base = provenance.base

    def generic() -> Runner:
        from decodecli.models.runners.generic.load import load_generic

        return load_generic(base, device, dtype)

    if provenance.adapter is None:
        return _choose(base.name, asked, lambda: load_fast(base, device, dtype), generic)

    from decodecli.models.adapters import attach
    from decodecli.models.quiet import quiet_transformers
    from decodecli.models.runners.generic.load import load_module

    with quiet_transformers():
        adapted = attach(load_module(base, device, dtype), provenance.adapter)
    return runner_for_module(base.name, adapted, asked, device, dtype)


def runner_for_module(name: str, module: Any, asked: str, device: str, dtype: str) -> Chosen:
    """`module` is a transformers or peft model of our own, on its device."""
    from decodecli.models.quiet import quiet_transformers
    from decodecli.models.runners.fast.from_module import fast_from_module
    from decodecli.models.runners.generic.load import generic_from_module

    unmerged = None

    def fast() -> Runner:
        if unmerged:
            raise Unsupported(unmerged)
        return fast_from_module(module, device, dtype)

    with quiet_transformers():
        if getattr(module, "peft_config", None):
            from decodecli.models.adapters import merge

            module, unmerged = merge(module, dtype)
        return _choose(name, asked, fast, lambda: generic_from_module(name, module))


def _choose(name: str, asked: str, fast: Callable[[], Runner], generic: Callable[[], Runner]) -> Chosen:
    if asked == "generic":
        return Chosen(generic(), None)
    try:
        return Chosen(fast(), None)
    except Unsupported as error:
        reason = str(error)
    if asked == "fast":
        raise DecodeError(f"the fast runner cannot take {name}: {reason}", "use --runner auto")
    return Chosen(generic(), reason)
