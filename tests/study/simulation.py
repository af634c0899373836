"""Reports on invented outputs whose true differences are known. `python -m tests.study.simulation` prints a table."""

import itertools
import logging

import numpy as np

import decodecli


def _accuracy(rng, ease, gain, samples=1):
    return [{"text": "", "ok": bool(rng.normal() + ease + gain > 0)} for _ in range(samples)]


def _logprob(value):
    return [{"text": "", "token_ids": [1], "logprob": value}]


def _sentence(rng, ease, gain):
    reference = [f"w{at}" for at in range(12 + round(2 * np.tanh(ease)))]
    kept = [word if rng.normal() + (ease + gain) / 3 > -0.3 else f"x{rng.integers(3)}" for word in reference]
    return [{"text": " ".join(kept[: rng.integers(8, 15)]), "reference": " ".join(reference)}]


def _length(rng, ease, gain):
    """Most outputs are either very short or cut off at the limit."""
    is_cut_off = rng.normal() + ease + gain > 0
    tokens = 16 if is_cut_off else int(rng.integers(1, 3))
    return [{"text": "", "token_ids": list(range(tokens)), "finish_reason": "length" if is_cut_off else "eos"}]


# Each kind of metric has a report's options, and a function that gives one prompt's records in one cell.
KINDS = {
    "proportion": ({"grade": "field:ok"}, _accuracy),
    "4 samples": ({"grade": "field:ok"}, lambda *arguments: _accuracy(*arguments, samples=4)),
    "normal": ({"sort": "mean_logprob"}, lambda rng, ease, gain: _logprob(rng.normal() + ease + gain - 9)),
    "skewed": ({"sort": "mean_logprob"}, lambda rng, ease, gain: _logprob(-np.exp(rng.normal() - ease - gain))),
    "heavy-tailed": ({"sort": "mean_logprob"}, lambda rng, ease, gain: _logprob(rng.standard_t(2) + ease + gain - 9)),
    "discrete": ({"sort": "length:max"}, _length),
    "corpus": ({"sort": "bleu", "metrics": "bleu,diversity"}, _sentence),
}


def simulated_report(rng, kind, prompts, gains, *, paired, baseline=None):
    """`gains` has each cell's true advantage. If `paired`, a prompt that is easy for one cell is easy for all."""
    options, outputs = KINDS[kind]
    records = [
        {"id": prompt, "profile": f"c{cell}", "index": index, **record}
        for prompt, ease in enumerate(rng.normal(size=prompts) * paired)
        for cell, gain in enumerate(gains)
        for index, record in enumerate(outputs(rng, ease, gain))
    ]
    if baseline is None:  # Only the leading metric is compared then, so measuring the others would waste time.
        options = options | {"metrics": options.get("sort", "accuracy")}
    return decodecli.report(records, baseline=baseline, **options)


def claims_a_difference(report):
    differences = [report.verdict.lead, *(one for row in report.profiles for one in row.differences.values())]
    return "beyond noise" in report.verdict.sentence or any(one and not one.within_noise for one in differences)


def false_claims(kind, prompts, cells, baseline, trials):
    """The share of reports on equal cells that claim any difference. Half of the trials are paired."""
    rng = np.random.default_rng([prompts, cells])
    found = (
        simulated_report(rng, kind, prompts, [0] * cells, paired=at % 2, baseline=baseline) for at in range(trials)
    )
    return np.mean(list(map(claims_a_difference, found)))


def power(kind, prompts, cells, baseline, trials, gain=1.0):
    """The share of reports whose verdict finds that the one better cell is best beyond noise."""
    rng = np.random.default_rng([prompts, cells])
    gains = [0] * (cells - 1) + [gain]
    found = [simulated_report(rng, kind, prompts, gains, paired=at % 2, baseline=baseline) for at in range(trials)]
    return np.mean([one.verdict.best == [f"c{cells - 1}"] and not one.verdict.lead.within_noise for one in found])


if __name__ == "__main__":
    logging.disable()
    trials = {2: 1000, 5: 500, 20: 250}  # By the number of cells.
    sizes = list(itertools.product((5, 20), trials))
    print("% of false claims; prompts x cells:", *(f"{prompts}x{cells}" for prompts, cells in sizes))
    for name, first in itertools.product(KINDS, (None, "c0")):
        shares = (false_claims(name, prompts, cells, first, trials[cells]) for prompts, cells in sizes)
        print(f"{name:12} {'baseline' if first else '':8}", *(f"{100 * share:5.1f}" for share in shares), flush=True)
