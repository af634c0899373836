"""The report on a server's log, which is no experiment: its failures, cut-off outputs and latency."""

from collections.abc import Sequence

import numpy as np

from decodecli.study.cells import Sample
from decodecli.study.metrics.catalog import format_unknown_scale
from decodecli.study.mistakes import is_cut_off
from decodecli.study.report import Failure, Traffic, Verdict


def count_traffic(samples: Sequence[Sample]) -> Traffic:
    logged = [(sample, sample.logged) for sample in samples if sample.logged]
    seconds = [one.seconds for sample, one in logged if one.seconds is not None and not sample.failed]
    # Each percentile is a latency that occurred, so that "95% took at most this long" is true.
    latencies = np.quantile(seconds, [0.5, 0.95, 1], method="inverted_cdf").tolist() if seconds else [None] * 3
    times = sorted(one.time for _, one in logged if one.time)
    failures: dict[str, list[str]] = {}
    for sample, one in logged:
        if sample.failed:
            failures.setdefault(one.error, []).append(one.id)
    return Traffic(
        outputs=len(samples),
        failed=sum(sample.failed for sample in samples),
        cut_off=sum(map(is_cut_off, samples)),
        latency_p50=latencies[0],
        latency_p95=latencies[1],
        latency_max=latencies[2],
        includes_waiting=all(one.includes_waiting for _, one in logged),
        first=times[0] if times else None,
        last=times[-1] if times else None,
        errors=sorted((Failure(text, len(ids), ids[-1]) for text, ids in failures.items()), key=lambda one: -one.count),
    )


def traffic_verdict(traffic: Traffic) -> Verdict:
    def share(count: int) -> str:
        return f"{count:,} ({count / traffic.outputs:.1%})" if count else "none"

    were = "were" if traffic.cut_off > 1 else "was"
    outputs = f"{traffic.outputs:,} logged output{'s' * (traffic.outputs != 1)}"
    sentence = f"Of {outputs}, {share(traffic.failed)} failed and {share(traffic.cut_off)} {were} cut off."
    if traffic.latency_p50 is not None and traffic.latency_p95 is not None:
        median, p95 = map(format_unknown_scale, (traffic.latency_p50, traffic.latency_p95))
        sentence += f" The median latency is {median} s, and 95% took at most {p95} s."
    return Verdict(sentence, [])
