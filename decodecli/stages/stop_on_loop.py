"""Ends an output that has started to repeat itself."""

from pydantic import Field

from decodecli.decoding.history import ends_in_a_loop
from decodecli.plugin import Branch, Method


class StopOnLoop(Method):
    key = "stop_on_loop"
    order = 4
    replaceable = True

    stop_on_loop: int | None = Field(
        None,
        ge=2,
        description="Stops an output that ends in this many copies of a token sequence. The copies must total at "
        "least 16 tokens.",
    )

    def after_token(self, child: Branch) -> Branch:
        rules = child.job.rules
        may_end = not child.finish_reason or child.finish_reason in ("length", "context")
        if self.stop_on_loop and may_end and child.length > len(rules.prefix) and rules.may_stop_at(child.length):
            output = child.history()[len(rules.start) :]
            if ends_in_a_loop(output, self.stop_on_loop):
                child.finish_reason = "loop"
        return child
