from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options


class NoRepeatNgram(Stage):
    key = "no_repeat_ngram_size"
    order = 20

    no_repeat_ngram_size: int = Field(0, ge=0, description="Removes tokens that would repeat an n-gram of this size.")

    def apply(self, options: Options, branch: Branch) -> Options:
        history, size = branch.history(), self.no_repeat_ngram_size
        if len(history) < size:
            return options
        ngrams = sliding_window_view(history, size)  # [positions, size]
        same_start = (ngrams[:, :-1] == history[len(history) - size + 1 :]).all(axis=1)
        return options.remove(ngrams[same_start, -1])
