"""A step's work does not grow with the output. The benchmark times it; here the lines that run are counted."""

import sys

import pytest

from tests.support.table import markov, outputs, table

SETTINGS = [
    {},
    {"repetition_penalty": 1.2},
    {"repetition_penalty": 1.2, "repetition_window": 16},
    {"frequency_penalty": 0.01, "presence_penalty": 0.1, "count_window": 32},
    {"no_repeat_ngram_size": 6},
    {"dry_multiplier": 0.8},
    {"bad_words": ["abc"], "stop_strings": "aaaaaaaaaa", "stop_token_ids": [[1] * 12]},
    {"regex": "[a-j]+"},
    {"strategy": "stochastic_beam", "num_return_sequences": 2},
    {"strategy": "beam", "num_beams": 2, "do_sample": True, "repetition_penalty": 1.2},
    {"strategy": "beam", "num_beams": 2, "regex": "[a-j]+"},
    {"strategy": "mirostat"},
]


def lines_run(length, keys):
    bench = table(markov(12, 0, spread=0.5), eos=[11])
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        found = outputs(bench, **{"strategy": "sample", **keys}, seed=0, min_new_tokens=length, max_new_tokens=length)
    finally:
        sys.settrace(None)
    assert len(found[0].tokens) == length
    return count


@pytest.mark.parametrize("keys", SETTINGS, ids=lambda keys: "-".join(keys))
@pytest.mark.slow
def test_each_token_takes_as_many_lines_as_the_one_before(keys):
    lines_run(2, keys)  # Caches and imports are paid for here.
    short, middle, long = (lines_run(length, keys) for length in (50, 100, 250))
    assert (long - middle) / 150 < 1.15 * (middle - short) / 50
