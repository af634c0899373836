# decode_example.py
from pydantic import Field

from decodecli.plugin import Branch, Job, Options, Search, Stage, Strategy


class Margin(Stage):
    key = "margin"  # the profile key that turns it on
    order = 145  # after min_p, which is 140
    sampling = True  # a filter; a penalty would apply to every strategy

    margin: float = Field(0.0, ge=0, description="Keeps tokens within this many nats of the best; 0 is off.")

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.at_least(options.values.max() - self.margin)


class RunnerUp(Strategy):
    key = "runner_up"

    every: int = Field(5, ge=1, description="Takes the second likeliest token at every n-th step.")

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        while not branch.finish_reason:
            yield [branch]  # the engine runs the model, in a pass shared with all other jobs
            options = job.options(branch)
            count = 2 if (branch.length + 1) % self.every == 0 else 1
            branch = job.extend(branch, options.head(count)[-1], options)
        return [branch]
