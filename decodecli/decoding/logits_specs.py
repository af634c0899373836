"""Decides what a job asks for with each row of logits, so that a device can send it all in the pass's one transfer.

Asking for too little never changes a result. `LazyOptions` then fetch the row, at the cost of another wait.
"""

from collections.abc import Sequence
from dataclasses import replace

from decodecli.decoding.method import Method
from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.models.logits import LogitsSpec

# A summary cannot rank the tokens that tie with the first one that it leaves out, and 16-bit logits often tie. So it
# is relied on for fewer tokens than it lists.
_MOST_FROM_SUMMARY = 50


class LogitsSpecs:
    def __init__(self, rules: Rules, stages: Sequence[Stage], top_tokens: float) -> None:
        """`top_tokens` is how many of the likeliest tokens the strategy reads, of those that the stages leave."""
        methods = [stage for stage in stages if isinstance(stage, Method)]
        for stage in reversed([*(method for method in methods if method.runs_first), *stages]):
            top_tokens = stage.top_tokens_needed(top_tokens)
        may_force = any(type(method).forced_token is not Method.forced_token for method in methods)
        self.exits = frozenset[int]().union(*(method.exit_layers(rules.runner.shape) for method in methods))
        self._usual = LogitsSpec(may_force or max(top_tokens, rules.alternatives) > _MOST_FROM_SUMMARY, self.exits)
        self._rules = rules

    def after(self, length: int, lookahead: int) -> LogitsSpec:
        """What the main model is asked for after an output of this length, and after its lookahead tokens."""
        rules = self._rules
        # A given or forced token may be unlikely, and its record needs its logit and its rank.
        if length < len(rules.given) or any(rules.forced_after(length + more) is not None for more in (0, lookahead)):
            return replace(self._usual, whole_row=True)
        return self._usual
