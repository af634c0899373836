from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class TopK(Stage):
    """Fan et al. (2018)."""

    key = "top_k"
    order = 120
    sampling = True

    top_k: int = Field(0, ge=0, description="Keeps exactly the k likeliest tokens; 0 is off.")

    def top_tokens_needed(self, wanted: float) -> float:
        return self.top_k

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.top(self.top_k)
