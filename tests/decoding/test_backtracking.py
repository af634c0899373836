"""Banned strings and token healing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.real import GPT2, SMOL, T5, real_bench
from tests.support.table import EVERY_STRATEGY, log, markov, one, pieces_table, sequences, table

PIECES = ["a", "b", "A", "ab", "Ba", " ", " a", "bab"]
PROFILES = [*EVERY_STRATEGY.values(), *({"strategy": name} for name in ("arithmetic", "mirostat", "stochastic_beam"))]


@given(
    st.sampled_from(PROFILES),
    st.lists(st.text("aB ", min_size=2, max_size=4), min_size=1, max_size=3),
    st.integers(0, 50),
)
def test_a_ban_never_appears_is_never_streamed_and_otherwise_changes_nothing(profile, banned, seed):
    bench = pieces_table(PIECES, markov(len(PIECES), seed))
    profile = profile | {"seed": seed, "max_new_tokens": 8}
    shown = []
    [plain] = bench.generate("a", profile)
    [output] = bench.generate("a", profile, banned_strings=banned, watch=lambda found: shown.append(next(found).text))

    def holds(text):
        return any(one.lower() in text.lower() for one in banned)

    assert not holds(output.text)
    if output.error:
        assert "no token is left after banned_strings" in output.error
    elif profile["strategy"] not in ("beam", "contrastive", "stochastic_beam"):
        assert all(output.text.startswith(text) for text in shown)
        assert holds(plain.text) or output.tokens == plain.tokens
        assert bench.branch(output, 4, output.token_ids[3:4]).token_ids == output.token_ids
    assert output.error or bench.explain(output, 1).reproduced


def test_it_goes_back_to_where_the_match_began_and_bans_that_token_there_alone():
    chain = log([[0, 0.9, 0.1, 0], [0, 0, 0.9, 0.1], [0, 0.1, 0, 0.9], [0.1, 0.9, 0, 0]])
    bench = table(chain)
    output = one(bench, "a", banned_strings=["BCD"], max_new_tokens=4)
    assert (one(bench, "a", max_new_tokens=4).text, output.text) == ("bcdb", "cdbc")
    explanation = bench.explain(output, 1)
    assert explanation.token.terms["taken_back"] == ["bcd"]
    assert [token.removed_by for token in explanation.tokens if token.text == "b"] == ["banned_strings"]
    assert one(bench, "a", banned_strings=["bcd"], prefix="b", max_new_tokens=3).text == "bdb"
    [scored] = bench.score({"prompt": "a", "reference": "bcd"}, "greedy,banned_strings=bcd")
    assert [token.terms["removed_by"] for token in scored.tokens] == [None, None, "banned_strings"]


def test_a_beam_drops_the_hypothesis():
    chain = markov(3, 4)
    possible = sequences(chain, 0, 4, ())
    best = max(possible, key=possible.get)
    banned = "".join("abc"[token] for token in best[1:3])
    allowed = [tokens for tokens in possible if banned not in "".join("abc"[token] for token in tokens)]
    output = one(table(chain), "a", "beam", num_beams=81, banned_strings=[banned], max_new_tokens=4)
    assert tuple(output.token_ids) == max(allowed, key=possible.get)


def test_bans_that_leave_nothing_end_with_an_error():
    assert "no token is left after banned_strings" in one(table(markov(3, 0)), banned_strings=list("abc")).error
    pairs = [first + second for first in "abc" for second in "abc"]
    assert "no token is left after banned_strings" in one(table(markov(3, 0)), banned_strings=pairs).error


def test_a_ban_in_the_prefix_is_noted():
    assert "in text that was given" in one(table(markov(3, 0)), banned_strings=["ab"], prefix="ab").notes[-1]


WORDS = ["x", " Fran", " France", " F", "ran", "ce", " Paris", "k"]
CHANCES = log([0.3, 0.01, 0.1, 0.02, 0.01, 0.05, 0.5, 0.01])


@pytest.mark.parametrize("profile", PROFILES, ids=str)
def test_a_healed_output_spells_the_token_and_holds_only_what_is_new(profile):
    bench = pieces_table(WORDS, CHANCES)
    [output] = bench.generate("x Fran", profile, token_healing=True, max_new_tokens=4, seed=3)
    assert (output.prompt_ids, output.extra["healed"][0]["text"]) == ([0], " Fran")
    assert "".join(token.label for token in output.tokens) == " Fran" + output.text
    assert bench.explain(output, 1).reproduced


def test_healing_a_prefix_a_forced_text_and_scored_text():
    bench = pieces_table(WORDS, CHANCES)
    output = one(bench, "x", prefix="x Fran", token_healing=True, max_new_tokens=3)
    assert (output.text, [token.forced for token in output.tokens]) == ("x France Paris", [True, False, False])
    fork = bench.branch(output, 3, " Fran")
    assert (fork.text, bench.explain(fork, 3).reproduced) == ("x France France", True)

    healed = one(bench, "x Fran", token_healing=True, max_new_tokens=3)
    assert bench.branch(healed, 1, "kx", max_new_tokens=4).text == "kx Paris"
    [scored] = bench.score({"prompt": "x Fran", "reference": "ce"}, token_healing=True)
    assert (scored.token_ids, scored.text) == ([2], "ce")


@pytest.mark.real
def test_france():
    bench = real_bench(GPT2)
    assert one(bench, "The capital of Fran", token_healing=True, max_new_tokens=1).text == "ce"
    assert one(bench, "The capital of Fran", token_healing=True, choices=["ce", "kfurt"]).text == "ce"


@pytest.mark.real
@pytest.mark.parametrize("strategy", ["greedy", "beam"])
@pytest.mark.parametrize(
    ("name", "prompt", "banned"),
    [
        (GPT2, "日本語 日本語 日本語 日", "本語"),
        (SMOL, "Name the capital of France.", "PARIS"),
        (T5, "translate English to German: The house", "das h"),
    ],
)
def test_bans_on_real_tokenizers(name, prompt, banned, strategy):
    bench = real_bench(name)
    assert banned.lower() in one(bench, prompt, strategy, max_new_tokens=16).text.lower()
    output = one(bench, prompt, strategy, max_new_tokens=16, banned_strings=[banned])
    assert (banned.lower() in output.text.lower(), output.error) == (False, None)
