"""Vilnis et al. (2023), "Arithmetic Sampling: Parallel Diverse Decoding for Large Language Models"."""

import numpy as np

from decodecli.decoding.draws import Draws
from decodecli.plugin import Branch, Job, Search
from decodecli.strategies.sample import Sample

_LOW_BITS = 2.0**-40


class Arithmetic(Sample):
    """Lay all sequences along [0, 1), each as wide as its probability, and pick those at evenly spaced codes."""

    key = "arithmetic"

    def search(self, job: Job, root: Branch) -> Search:
        # All the samples share one offset, so it is drawn as sample 0 would draw it.
        offset = Draws(job.rules.seed, job.rules.prompt, 0).number(0, "offset")
        # The code is kept for each length, since a method may backtrack.
        codes = [offset + job.sample / job.rules.outputs]
        branch = root
        while not branch.finish_reason:
            yield [branch]
            options = job.options(branch)
            spread = (options.whole or options).present()
            edges = np.cumsum(np.append(0, np.exp(spread.logprobs().astype(np.float64))))
            if branch.length in job.draws.retries:  # The old code is known to lead to a rejected text.
                codes[branch.length] = job.draws.number(branch.length, "code")
            # Rescaling the code at each token uses up its precision, so its low bits are refilled at random.
            point = (codes[branch.length] + _LOW_BITS * job.draws.number(branch.length, self.key)) % 1 * edges[-1]
            at = int(edges[1:-1].searchsorted(point, "right"))
            codes[branch.length + 1 :] = [float((point - edges[at]) / max(edges[at + 1] - edges[at], 1e-300))]
            is_given = options.whole is not None
            token = options.best() if is_given else int(spread.ids[at])
            branch = job.extend(branch, token, options)
        return [branch]
