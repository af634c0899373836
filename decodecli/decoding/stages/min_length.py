from pydantic import Field

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options


class MinLength(Stage):
    key = "min_length"
    order = 29

    min_length: int = Field(
        0, ge=0, description="Removes every EOS until the prompt (or start token) and output have this many tokens."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        task = branch.job.task
        return options.remove(task.vocabulary.eos_ids) if len(task.start) + branch.length < self.min_length else options
