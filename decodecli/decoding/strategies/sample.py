from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.strategy import Search, Strategy


class Sample(Strategy):
    """Draw each token from what the filters leave."""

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
    """Draw among the k likeliest tokens."""

    key = "top_k"
    required = ("top_k",)


class TopPSample(Sample):
    """Draw among the fewest tokens whose probabilities reach p."""

    key = "top_p"
    required = ("top_p",)
