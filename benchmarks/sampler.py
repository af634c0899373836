"""How often `diff`'s sampler check accuses an honest server, and how often it finds a fault."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from benchmarks.tables import table
from benchmarks.workload import MODELS
from decodecli import Workbench
from decodecli.decoding.options import Options
from decodecli.diffing.check import Check
from decodecli.diffing.prompts import CHATS
from decodecli.diffing.sampler_fit import fit
from decodecli.diffing.sampler_model import (
    HEAD,
    LAST_64,
    OFF,
    WHOLE_HEAD_NOISE,
    WHOLE_TEXT,
    Likelihood,
    Sampler,
    Step,
    column_edges,
    summarise,
)
from decodecli.diffing.sampler_report import report
from decodecli.diffing.sampler_requests import OUTPUT_TOKENS
from decodecli.diffing.sampler_steps import with_history
from decodecli.models.arrays import Floats, largest
from decodecli.profiles.resolve import resolve

TOKENS = 2000
TRIALS_PER_ROUND = 20  # An honest server gets twice as many, which are quicker to fit.

_USUAL = Sampler(0.8, top_k=40, top_p=0.9)
# Each server has the sampler that it is asked for, the one that it runs, and the setting in which they differ.
_SERVERS = {
    "Honest": (_USUAL, _USUAL, None),
    "Drops top-p 0.9": (Sampler(top_p=0.9), Sampler(), "top_p"),
    "Drops top-k 40": (Sampler(top_k=40), Sampler(), "top_k"),
    "Runs temperature 1 for 0.8": (_USUAL, _USUAL._replace(temperature=1.0), "temperature"),
    "Runs temperature 0.6 for 0.8": (_USUAL, _USUAL._replace(temperature=0.6), "temperature"),
}
_STATED = {*OFF, "order", "window"}


def error_rates(rounds: int) -> None:
    """Each trial draws a new token, through decode's own stages, at every step of one set of the model's outputs."""
    ran = {sampler for _, sampler, _ in _SERVERS.values()}
    steps: list[Step] = []
    chances: dict[Sampler, list[Floats]] = {sampler: [] for sampler in ran}
    stages = {one: resolve({"strategy": "sample", **one.to_settings()})[0].active_stages for one in ran}
    for step, descending in islice(_steps(), TOKENS):
        steps.append(step)
        size = len(descending)
        for sampler in ran:
            options = Options.dense(descending)
            for stage in stages[sampler]:
                options = stage.apply(options, None)  # type: ignore[arg-type]  # Only penalties read the branch.
            dense = np.zeros(size)
            dense[options.ids] = np.exp(options.logprobs())
            chances[sampler].append(np.add.reduceat(dense, column_edges(size)[:-1]))

    def checks(server: int, asked: Sampler, sampler: Sampler) -> Iterator[Check]:
        cumulative = np.cumsum(chances[sampler], axis=1)  # [steps, columns]
        for trial in range(rounds * TRIALS_PER_ROUND * (2 if sampler == asked else 1)):
            points = np.random.default_rng([server, trial]).random((TOKENS, 1)) * cumulative[:, -1:]
            columns = (cumulative > points).argmax(axis=1).tolist()
            drawn = [step._replace(chosen=column) for step, column in zip(steps, columns, strict=True)]
            likelihood = Likelihood(drawn, size, WHOLE_HEAD_NOISE)
            yield report(likelihood, fit(likelihood, asked, _STATED), asked, _STATED, reported=True)

    print(f"The sampler check on simulated servers, with {TOKENS:,} tokens in each trial.\n")
    rows = (
        [name, *_counts(checks(server, asked, sampler), fault)]
        for server, (name, (asked, sampler, fault)) in enumerate(_SERVERS.items())
    )
    table(["Server", "Trials", "Accused", "Fault named", "Named alone"], rows)


def _steps() -> Iterator[tuple[Step, Floats]]:
    """The steps of outputs for `diff`'s own prompts, each with its sorted logits [vocabulary]."""
    bench = Workbench(MODELS["smollm2"])
    prompts = [chat for chat in CHATS.values() if not chat.keys() & {"tools", "chat_template_kwargs"}]
    profile = {"strategy": "sample", **_USUAL.to_settings(), "max_new_tokens": OUTPUT_TOKENS}
    batches = (list(bench.generate(prompts, profile, seed=seed)) for seed in range(TOKENS))
    for output in chain.from_iterable(batches):
        history = list(output.prompt_ids)
        for token, row in zip(output.token_ids, bench.distributions(output, logits=True), strict=True):
            descending = np.sort(row)[::-1].copy()
            step = Step(summarise(descending), 0)
            yield (
                with_history(step, largest(row, HEAD), history, len(output.prompt_ids), [LAST_64, WHOLE_TEXT]),
                descending,
            )
            history.append(token)


def _counts(checks: Iterable[Check], fault: str | None) -> list[str]:
    results = list(checks)
    accused = [check for check in results if check.status == "differs"]
    named = [check.figures.get("differences", []) for check in accused]
    found = [sum(fault in keys for keys in named), named.count([fault])] if fault else ["", ""]
    return list(map(str, [len(results), len(accused), *found]))
