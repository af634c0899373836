"""Long lists of stops, bans and words are indexed once."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodecli.decoding.string_index import MatchState
from tests.support.real import GPT2, real_bench
from tests.support.table import Letters, markov, one, table


@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=6), st.text("abc", max_size=20))
def test_the_automaton_finds_what_a_plain_search_finds(strings, text):
    state = MatchState.start(strings)
    for end, character in enumerate(text, 1):
        state = state.after(character)
        seen = text[:end]
        assert list(state.matches) == sorted({len(one) for one in strings if seen.endswith(one)}, reverse=True)
        assert state.depth == max(n for n in range(end + 1) if any(one.startswith(seen[end - n :]) for one in strings))


@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=4), max_size=5), st.integers(0, 20))
def test_no_bad_word_is_completed_and_nothing_else_is_removed(words, seed):
    output = one(table(markov(5, seed)), (1, 2, 1), "sample", bad_words=words, max_new_tokens=8, seed=seed)
    history = [1, 2, 1]
    for token in output.tokens:
        removed = {word[-1] for word in words if history[1 - len(word) :] == word[:-1]}
        assert (token.id in removed, token.kept) == (False, 5 - len(removed))
        history.append(token.id)


class Counting(Letters):
    calls = 0

    def encode(self, text):
        self.calls += 1
        return super().encode(text)


@pytest.mark.parametrize("key", ["bad_words", "logit_bias"])
def test_a_list_is_not_tokenized_again_at_every_step(key):
    rng = random.Random(0)
    value = ["".join(rng.choices("abcdef", k=9)) for _ in range(5000)] if key == "bad_words" else {"a": 1, "b": -1}
    calls = []
    for length in (2, 12):
        letters = Counting(6, ())
        one(table(markov(6, 0), letters=letters), "a", "beam", max_new_tokens=length, **{key: value})
        calls.append(letters.calls)
    assert calls[1] - calls[0] <= 6  # Each of the six tokens may be labelled once.


@pytest.mark.real
@pytest.mark.parametrize("key", ["choices", "grammar"])
def test_thousands_of_alternatives(key):
    names = [f" item{number}" for number in range(3000)]
    value = names if key == "choices" else "start: " + " | ".join(f'"{name}"' for name in names)
    assert one(real_bench(GPT2), "Pick", **{key: value}).text in names
