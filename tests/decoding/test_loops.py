"""The end of an output that repeats itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decodecli
from decodecli.decoding.history import ends_in_a_loop
from tests.support.table import EVERY_STRATEGY, table


@given(st.lists(st.integers(0, 1), max_size=6), st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(2, 5))
def test_loops_are_found_as_the_rule_says(start, run, copies):
    tokens = (start + run * 40)[:60]
    for length in range(len(tokens)):
        text = tokens[:length]
        periods = [period for period in range(1, length) if period * copies >= 16]
        assert ends_in_a_loop(text, copies) == any(text[-one * copies :] == text[-one:] * copies for one in periods)


@pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
def test_a_loop_ends_the_output_and_is_counted(profile):
    bench = table(np.where(np.roll(np.eye(6), 1, axis=1), 0, -np.inf))
    ended, endless = bench.generate("a", [profile | {"stop_on_loop": 3}, profile | {"name": "on"}], max_new_tokens=30)
    assert (ended.finish_reason, len(ended.tokens), endless.finish_reason) == ("loop", 18, "length")
    assert [row.metrics["loops"].value for row in decodecli.report([ended, endless]).profiles] == [100, 100]
