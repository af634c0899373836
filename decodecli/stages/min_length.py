from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class MinLength(Stage):
    key = "min_length"
    order = 29

    min_length: int = Field(
        0, ge=0, description="Blocks EOS until the length, counted as for `max_length`, reaches this."
    )

    def top_tokens_needed(self, wanted: float) -> float:
        return wanted  # Every summary lists the EOS tokens.

    def apply(self, options: Options, branch: Branch) -> Options:
        rules = branch.job.rules
        if len(rules.start) + branch.length >= self.min_length:
            return options
        return options.remove(rules.vocabulary.eos_ids)
