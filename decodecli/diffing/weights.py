"""The checks `weights` and `arithmetic`, which split the divergence between the stored numbers and the engine."""

import re
from dataclasses import asdict
from typing import Any

from decodecli.diffing.check import Check
from decodecli.diffing.divergence import Divergence, Measurement
from decodecli.diffing.stored_weights import Files, StoredWeights, Tensor
from decodecli.models.checkpoint import ModelFiles, some_of
from decodecli.models.gguf.file import GgufFile

SAME_BELOW = 1e-4  # A mean KL in nats. Rounding to float16 stays far below it, and rounding to 8 bits far above.
SMALL_BELOW = 0.01

_MOST_DAMAGED_LAYERS = 2  # Changes in more layers than this look like training.
_GGUF_KEYS = {"rope_theta": "rope.freq_base", "rope_scaling.factor": "rope.scaling.factor"}


def nats(value: float) -> str:
    """Two significant digits, without an exponent."""
    if 0 < value < 1e-6:
        return "<0.000001"
    return f"{float(f'{value:.2g}'):.7f}".rstrip("0").rstrip(".")


def _figures(divergence: Divergence) -> dict[str, Any]:
    return {name: getattr(divergence, name) for name in ("kl", "kl_low", "kl_high", "same_top")}


def _worst(measured: Measurement, cause: str) -> dict[str, Any] | None:
    token = measured.worst_by_cause.get(cause) or measured.worst_by_cause.get("total")
    return asdict(token) if token else None


def check_weights(reference: Files, candidate: Files, measured: Measurement | None, why_not: str) -> Check:
    """`why_not` is the reason if the weights' own KL could not be measured. The files may still show a fault then."""
    divergence = measured and measured.weights
    figures = _figures(divergence) if divergence else {"kl": None}
    cost = f" (KL {nats(divergence.kl)})" if divergence else ""
    stored = StoredWeights(reference, candidate)
    if settings := stored.changed_settings():
        # Short texts may hide a wrong hyperparameter, so it is a finding whatever the KL.
        name, ours, theirs = settings[0]
        detail = ", and ".join(f"{one.name} is {one.candidate:g} in place of {one.reference:g}" for one in settings[:3])
        fix = f"set {name} to {ours:g} in config.json"
        if isinstance(candidate, GgufFile):
            key = f", or set {candidate.architecture}.{_GGUF_KEYS[name]} to {ours:g}" if name in _GGUF_KEYS else ""
            fix = f"convert again from the reference's config.json{key}"
        example = {"setting": name, "reference": ours, "candidate": theirs}
        return Check("differs", detail + cost, example, fix, figures | {"cause": "setting"})
    if divergence and divergence.kl < SAME_BELOW:
        return Check("same", f"under float arithmetic, they predict as the reference does{cost}", figures=figures)

    tensors = list(stored.tensors())
    changed = sorted((one for one in tensors if one.is_changed), key=lambda one: -one.error)
    layers = sorted({_layer_of(one) for one in changed})
    if changed and len(layers) <= min(_MOST_DAMAGED_LAYERS, len({*map(_layer_of, tensors)}) // 3):
        worst = changed[0]
        amount = f"{worst.error:.0%} away from the reference's" if worst.error < 1e6 else "not finite, or huge"
        detail = f"only {' and '.join(layers)} changed by more than rounding: {worst.name} is {amount}{cost}"
        example = {"tensor": worst.name, "relative_error": worst.error, "changed": [one.name for one in changed]}
        fix = "unless you changed that on purpose, export or download the model again"
        return Check("differs", detail, example, fix, figures | {"cause": "tensor"})
    if not measured or not divergence:
        return Check("skipped", why_not, figures=figures)

    if isinstance(candidate, ModelFiles) and candidate.adapter:
        cause, detail, fix = "training", "the adapter changes the predictions", "nothing, if that is its purpose"
    elif isinstance(candidate, GgufFile) and not changed and "F" not in candidate.quantization[:2]:
        cause, detail = "quantization", f"quantising to {candidate.quantization} changes the predictions"
        fix = "use more bits, or quantise with an importance matrix"
    else:
        names = some_of([one.name for one in changed])
        detail = f"{len(changed)} of {len(tensors)} tensors changed by more than rounding ({names})"
        cause, detail = ("training", detail) if changed else ("unknown", "the weights give other predictions")
        fix = "if the candidate is a fine-tune, compare its export with that fine-tune, and not with the base"
    if divergence.kl < SMALL_BELOW and cause == "quantization":
        fix = "nothing, unless you need the reference's exact outputs; then use F16"
    return Check("differs", detail + cost, _worst(measured, "weights"), fix, figures | {"cause": cause})


def _layer_of(tensor: Tensor) -> str:
    number = re.search(r"\.(\d+)\.", tensor.name)
    return f"layer {number[1]}" if number else tensor.name.rpartition(".")[0]


def check_arithmetic(measured: Measurement, engine: str) -> Check:
    """`engine` names the arithmetic that the candidate really runs with."""
    assert measured.arithmetic is not None
    value = measured.arithmetic.kl
    figures = _figures(measured.arithmetic)
    if value < SAME_BELOW:
        return Check("same", f"{engine} predicts as float arithmetic does (KL {nats(value)})", figures=figures)
    fix = "nothing; llama.cpp rounds activations to 8 bits beside quantised weights, and only F16 or F32 avoids that"
    if engine != "llama.cpp":
        fix = "run it in float32"
    elif value >= 5 * SMALL_BELOW:
        fix = "this is more than rounding usually costs, so try another device or release of llama.cpp"
    detail = f"{engine} changes the predictions of the same weights (KL {nats(value)})"
    return Check("differs", detail, _worst(measured, "arithmetic"), fix, figures)
