from decodecli.plugin import Branch, Job, Search, Strategy


class Sample(Strategy):
    """Sample each token from what the filters leave."""

    key = "sample"

    @property
    def samples(self) -> bool:
        return True

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        while not branch.finish_reason:
            yield [branch]
            options = job.options(branch)
            branch = job.extend(branch, job.draws.choose(options, branch.length), options)
        return [branch]


class TopKSample(Sample):
    """Sample among the k likeliest tokens."""

    key = "top_k"
    required = ("top_k",)


class TopPSample(Sample):
    """Sample among the fewest tokens whose probabilities add up to p."""

    key = "top_p"
    required = ("top_p",)
