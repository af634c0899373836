"""Puts the fit of a server's sampler into words and figures."""

from collections.abc import Collection
from typing import Any

import numpy as np

from decodecli.diffing.check import Check
from decodecli.diffing.sampler_fit import FILTERS, Fit
from decodecli.diffing.sampler_model import ARITHMETIC_NOISE, OFF, Likelihood, Sampler, Window

_WIDEST_TEMPERATURES = 0.45  # An interval that is wider than this could hide a temperature that is off by 0.2.


def report(likelihood: Likelihood, fit: Fit, asked: Sampler, stated: Collection[str], *, reported: bool) -> Check:
    """`reported` says that the logits are the server's own, so that only its sampler can be the cause of a misfit."""
    count = f"{len(likelihood.steps):,} tokens"
    if fit.misfit:
        closest = {"found": None, "closest": fit.found.to_settings()}
        detail = f"no candidate sampler fits the server's {count}: even under the closest, {fit.misfit}"
        if not reported:
            return Check("skipped", f"{detail}; the cause may be its sampler or its weights", figures=closest)
        fix = "look in the server's flags for another sampler, such as DRY, XTC, typical-p, Mirostat or a logit bias"
        return Check("differs", detail, {"misfit": fit.misfit}, fix, closest)

    intervals = {key: list(interval) for key, interval in fit.intervals.items()}
    figures: dict[str, Any] = {"found": fit.found.to_settings(), "intervals": intervals}
    figures |= {"differences": fit.differences, "unconfirmed": fit.unconfirmed}
    caveats = [_unconfirmed(key, fit.found) for key in fit.unconfirmed if key not in fit.differences]
    if fit.differences:
        findings = [_difference(key, fit, asked, stated) for key in fit.differences]
        if any(key in FILTERS and key not in stated for key in fit.differences):
            caveats += [_not_ruled_out(key, fit) for key in FILTERS if key not in stated and not fit.found.is_on(key)]
        example = _example(likelihood, fit, asked)
        return Check("differs", ". ".join(findings + caveats), example, _fix(fit, stated), figures)
    low, high = fit.intervals["temperature"]
    if high is None or high - low > _WIDEST_TEMPERATURES * max(asked.temperature, 1):
        detail = f"{count} are too few to tell: the temperature may be anything {_between(low, high)}"
        fix = "sample more tokens, or use prompts with many possible answers"
        if not reported and likelihood.noise > ARITHMETIC_NOISE:  # More tokens would not narrow the interval.
            detail = (
                f"the server's {count} do not contradict what you sent, but it gives no raw log-probabilities, and"
                f" under the scorer's weights its temperature may be anything {_between(low, high)}"
            )
            fix = "give the server's own file too"
        return Check("skipped", detail, fix=fix, figures=figures | {"found": None})
    detail = f"the server's {count} fit what you sent: {_described(asked)}"
    return Check("same", ". ".join([detail, *caveats]), figures=figures)


def _described(sampler: Sampler) -> str:
    settings = [f"{key} {getattr(sampler, key):g}" for key in OFF if sampler.is_on(key) and key != "temperature"]
    return ", ".join([f"temperature {sampler.temperature:g}" if sampler.temperature else "greedy decoding", *settings])


def _difference(key: str, fit: Fit, asked: Sampler, stated: Collection[str]) -> str:
    found = fit.found
    if key == "order":
        sent = found._replace(order=asked.order).running_order
        return f"you asked for the order {', '.join(sent)}; it ran {', '.join(found.running_order)}"
    if key == "window":
        return f"you asked for penalties on {_window(asked.window)}; it ran them on {_window(found.window)}"
    is_sent = key in stated and (asked.is_on(key) or key == "temperature")
    sent_value = f"{key} {getattr(asked, key):g}" if is_sent else f"{key} off" if key in stated else f"no {key}"
    if not found.is_on(key) and key != "temperature":
        return f"you sent {sent_value}; it ran none (or a value {_between(*fit.intervals[key])})"
    return f"you sent {sent_value}; it ran {getattr(found, key):g} ({_between(*fit.intervals[key])})"


def _between(low: float, high: float | None) -> str:
    return f"above {low:g}" if high is None else f"between {low:g} and {high:g}"


def _window(window: Window) -> str:
    return f"the last {window.size} tokens" if window.size else "the whole text"


def _unconfirmed(key: str, found: Sampler) -> str:
    effect = "removed too few tokens" if key in FILTERS else "changed too little"
    return f"{key} {getattr(found, key):g} would have {effect} to tell whether it ran"


def _not_ruled_out(key: str, fit: Fit) -> str:
    """One of a server's default filters can hide the others."""
    low, high = fit.intervals[key]
    return f"a {key} {_between(low, high)} is not ruled out"


def _fix(fit: Fit, stated: Collection[str]) -> str:
    defaults = [key for key in fit.differences if key not in stated]
    overridden = [key for key in fit.differences if key in stated and key in OFF]
    fixes = []
    if defaults:
        values = ", ".join(f"{key} {OFF[key]:g}" for key in defaults)
        fixes.append(f"send {values} to turn off the server's defaults, or change them in the server")
    if overridden:
        fixes.append(f"check that this route takes {', '.join(overridden)}, and that no proxy or flag overrides it")
    if len(defaults) + len(overridden) < len(fit.differences):
        fixes.append("tune your settings under the server's order and window, which are in `found`")
    return "; ".join(fixes)


def _example(likelihood: Likelihood, fit: Fit, asked: Sampler) -> dict[str, Any]:
    """The best supported difference, and if there is one, a drawn token that the request should have ruled out."""
    key = fit.differences[0]
    example: dict[str, Any] = {"setting": key, "asked": getattr(asked, key), "found": getattr(fit.found, key)}
    drawn = likelihood.rows, likelihood.chosen
    as_asked, as_found = (likelihood.probabilities(sampler)[drawn] for sampler in (asked, fit.found))
    if len(ruled_out := np.flatnonzero(as_asked < 1e-4 * as_found)):
        step = min((likelihood.steps[at] for at in ruled_out.tolist()), key=lambda step: len(step.after))
        example |= {"after": step.after, "drew": step.text}
    return example
