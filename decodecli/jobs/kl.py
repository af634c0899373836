"""The KL divergence between two models' predictions, at each token of a scored text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from decodecli.files.spool import Spool
from decodecli.models.arrays import Floats
from decodecli.records.identity import model_label
from decodecli.records.output import Output, with_note
from decodecli.workbench.workbench import Workbench


class Baseline:
    """The first model's scored texts and next-token distributions, which are spooled if that model will be unloaded."""

    def __init__(self, bench: Workbench, outputs: Sequence[Output], *, stays_loaded: bool) -> None:
        self._name = model_label(bench.runtime)
        self._vocabulary = bench.vocabulary
        self._by_row: dict[int, list[tuple[Output, Callable[[], Iterator[Floats]]]]] = {}
        spool = Spool[Floats]("the first model's distributions")
        for output in outputs:
            if output.error:
                continue
            read: Callable[[], Iterator[Floats]] = partial(bench.distributions, output)
            if not stays_loaded:
                start = spool.end
                for logprobs in read():
                    spool.add(logprobs)
                read = partial(spool.between, start, spool.end)
            self._by_row.setdefault(output.row, []).append((output, read))

    def compare(self, bench: Workbench, outputs: Iterable[Output]) -> Iterator[Output]:
        """Add `kl` and `same_top` to each token of another model's records, or a note that says why they are absent."""
        same_vocabulary = bench.vocabulary == self._vocabulary
        for output in outputs:
            if output.error:
                yield output
            elif same_vocabulary:
                yield self._with_kl(bench, output)
            else:
                cause = f"{model_label(bench.runtime)} and {self._name} have different vocabularies"
                yield with_note(output, f"{cause}, so there is no kl; compare their logprob, not their perplexity")

    def _with_kl(self, bench: Workbench, output: Output) -> Output:
        # The last token is predicted but is never an input, so two models may end a text with different EOS tokens.
        alike = [pair for pair in self._by_row.get(output.row, ()) if pair[0].token_ids[:-1] == output.token_ids[:-1]]
        if not alike:
            return with_note(output, f"{self._name} did not score the same tokens, so there is no kl")
        first, read = max(alike, key=lambda pair: _similarity(pair[0], output))
        tokens = []
        for token, theirs, own in zip(output.tokens, read(), bench.distributions(output), strict=True):
            terms = {"kl": kl(theirs, own), "same_top": bool(theirs.argmax() == own.argmax())}
            tokens.append(replace(token, terms=token.terms | terms))
        summary = {
            "mean_kl": fmean(token.terms["kl"] for token in tokens),
            "same_top_share": fmean(token.terms["same_top"] for token in tokens),
        }
        output = replace(output, tokens=tokens, extra=output.extra | summary)
        if first.prompt_ids == output.prompt_ids:
            return output
        cause = f"{model_label(bench.runtime)} and {self._name} were fed different prompts, which kl includes"
        return with_note(output, f"{cause}; if their chat templates differ, --no-chat feeds both the same")


def kl(first: Floats, other: Floats) -> float:
    """KL(first ‖ other) in nats, from log-probabilities [vocabulary]. Ids that only one model has are padding."""
    size = min(len(first), len(other))
    possible = first[:size] > -np.inf
    logprobs = first[:size][possible].astype(np.float64)
    # Rounding can take the sum a little below zero.
    return max(float(np.sum(np.exp(logprobs) * (logprobs - other[:size][possible]))), 0.0)


def _similarity(first: Output, other: Output) -> tuple[bool, ...]:
    """A sort key that finds the closest record, when the first model scored a text under several profiles."""
    same_profile = first.profile.partition(",model=")[0] == other.profile.partition(",model=")[0]
    return first.prompt_ids == other.prompt_ids, first.prompt == other.prompt, same_profile
