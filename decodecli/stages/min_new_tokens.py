from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class MinNewTokens(Stage):
    key = "min_new_tokens"
    order = 30

    min_new_tokens: int = Field(
        0, ge=0, description="Blocks EOS, and ignores stops, until the output has this many tokens."
    )

    def top_tokens_needed(self, wanted: float) -> float:
        return wanted  # Every summary lists the EOS tokens.

    def apply(self, options: Options, branch: Branch) -> Options:
        if branch.length >= self.min_new_tokens:
            return options
        return options.remove(branch.job.rules.vocabulary.eos_ids)
