"""A budget for thinking, and the end of a loop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decodecli
from decodecli.decoding.history import ends_in_a_loop
from tests.support.table import EVERY_STRATEGY, one, pieces_table, table

PIECES = ["<think>", "</think>", " 7", " 3", "<|end|>", "q"]


def thinker(pieces=PIECES, special=(4,)):
    """It opens a thought after `q`, and never closes it. Once that is done for it, it answers 3."""
    following = {5: 0, 0: 2, 2: 2, 1: 3, 3: 4, 6: 2, 7: 3}
    return pieces_table(
        pieces, lambda tokens: 30.0 * np.eye(len(pieces))[following.get(tokens[-1], 2)], special=special
    )


@pytest.mark.parametrize("profile", ["greedy", "top_p", "beam", "contrastive,penalty_alpha=0.1"])
@pytest.mark.parametrize("prompt", ["q", "q<think>"])
def test_the_tag_is_forced_after_the_budget(profile, prompt):
    bench = thinker()
    [output] = bench.generate(prompt, profile, thinking_budget=3, stop_token_ids=[4])
    assert output.text.removeprefix("<think>") == " 7 7 7</think> 3"
    assert [token.id for token in output.tokens if token.forced] == [1]
    assert [output.extra[name] for name in ("thinking", "thinking_tokens", "after_thinking")] == [" 7 7 7", 3, " 3"]
    assert bench.explain(output, len(output.tokens) - 2).reproduced


def test_tags_that_are_special_tokens():
    output = one(thinker(special=(0, 1, 4)), "q", thinking_budget=2, stop_token_ids=[4])
    assert (output.text, output.extra["thinking"], output.answer) == (" 7 7 3", " 7 7", " 3")


def test_a_tag_of_several_tokens():
    bench = thinker([*PIECES, "[/", "t]"])
    output = one(bench, "q", thinking_budget=1, thinking_tags=["<think>", "[/t]"], stop_token_ids=[4])
    assert (output.text, output.extra["thinking_tokens"]) == ("<think> 7[/t] 3", 1)


def test_a_tag_in_an_earlier_turn_opens_nothing():
    assert one(thinker(), "<think><|end|>", thinking_budget=1, max_new_tokens=4).text == " 7" * 4


def test_grading_reads_what_follows_the_thought():
    def accuracy(reference, **keys):
        found = thinker().generate({"prompt": "q", "reference": reference}, stop_token_ids=[4], **keys)
        return decodecli.report(found, grade="exact").profiles[0].metrics["accuracy"].value

    assert accuracy("3", thinking_budget=2) == 100
    unfinished = thinker().generate({"prompt": "q", "reference": "7"}, thinking_budget=99, max_new_tokens=5)
    assert decodecli.report(unfinished, grade="number").profiles[0].metrics["accuracy"].value == 0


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
