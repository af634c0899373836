from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Search
from decodecli.decoding.options import Options
from decodecli.decoding.strategy import Strategy


class Greedy(Strategy):
    """Take the likeliest token at every step."""

    key = "greedy"

    def can_choose(self, options: Options, token: int) -> bool:
        return options.holds(token) and token == options.best()

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        while not branch.finish_reason:
            yield [branch]
            options = job.options(branch)
            branch = job.extend(branch, options.best(), options)
        return [branch]
