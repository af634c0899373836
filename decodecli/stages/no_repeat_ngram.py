from pydantic import Field

from decodecli.decoding.history import followers, seen
from decodecli.plugin import Branch, Options, Stage


class NoRepeatNgram(Stage):
    key = "no_repeat_ngram_size"
    order = 20

    no_repeat_ngram_size: int = Field(0, ge=0, description="Removes tokens that would repeat an n-gram of this size.")

    def apply(self, options: Options, branch: Branch) -> Options:
        history = branch.history()
        if self.no_repeat_ngram_size == 1:
            return options.remove(seen(branch, 0, with_prompt=True)[0])
        for length, positions in enumerate(followers(history), 1):
            if length == self.no_repeat_ngram_size - 1:
                return options.remove(history[positions])
        return options
