from decodecli.decoding.rules import Rules
from decodecli.plugin import Branch, Job, Options, Search, Strategy


class Greedy(Strategy):
    """Take the likeliest token at every step."""

    key = "greedy"

    def top_tokens_needed(self, rules: Rules) -> float:
        return 1

    def can_choose(self, options: Options, token: int) -> bool:
        return options.holds(token) and token == options.best()

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        while not branch.finish_reason:
            yield [branch]
            options = job.options(branch)
            branch = job.extend(branch, options.best(), options)
        return [branch]
