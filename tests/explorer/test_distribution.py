"""The panels about one step, on tables of probabilities whose right values can be worked out."""

import asyncio
import math

import numpy as np
import pytest

from decodecli import DecodeError, Workbench
from decodecli.explorer import settings
from decodecli.explorer.session import Session
from decodecli.jobs.model_pair import ModelPair
from tests.support import table, tiny
from tests.support.explorer import exploring, piloted

pytestmark = pytest.mark.slow

SMALL = (80, 24)
CHANCES = np.array([0.5, 0.25, 0.15, 0.06, 0.04])


def entropy(chances):
    return -float(np.sum(chances * np.log(chances)))


def percentages(row):
    return [word for word in row.split() if word.endswith("%")]


def shown(*chances):
    return [f"{chance:.1%}" for chance in chances]


@piloted
async def test_temperature_and_top_p_turn_from_greedy_with_the_distribution_in_sight():
    async with exploring(table.table(table.log(CHANCES)), "a", max_new_tokens=4, size=SMALL) as app:
        assert ("kept" in app.screen, "greedy takes the likeliest" in app.rows("step")[3]) == (False, True)
        await app.press("t", "down", *["left"] * 5, "down", "left", "left")
        assert [row.split()[0] for row in app.rows("settings")[1:5]] == ["strategy", "temperature", "top_p", "top_k"]
        cooled = CHANCES**2 / np.sum(CHANCES**2)
        kept = cooled[:2] / cooled[:2].sum()
        title, _, first, second, cut, third, *_ = app.rows("step")
        assert f"entropy {entropy(CHANCES):.2f} → {entropy(kept):.2f}" in title
        assert percentages(first) == shown(0.5, cooled[0], kept[0], cooled[0])
        assert percentages(second) == shown(0.25, cooled[1], kept[1], cooled[:2].sum())
        assert ("top_p keeps 2 tokens" in cut, "✗ top_p" in third) == (True, True)
        assert [word.count("█") for word in first.split() if "█" in word] == [7, 11]
        assert app.names == ["greedy", "sample,temperature=0.5,top_p=0.9"]


@piloted
async def test_a_small_screen_shows_two_panes_beside_the_settings():
    async with exploring(table.table(table.log(CHANCES)), "a", "greedy", "top_k", "top_p", size=SMALL) as app:
        await app.press("shift+tab", "t")
        title = app.app.main.text_panel.rows[0].plain
        assert [name in title for name in app.names] == [True, False, True]


@piloted
async def test_a_cut_below_the_screen_is_named_and_the_chosen_token_stays_in_sight():
    bench = table.table(np.linspace(0, -1, 26))
    async with exploring(bench, "a", "top_k", top_k=20, prefix="o", max_new_tokens=2, size=SMALL) as app:
        _, _, first, *_, chosen, cut = app.rows("step")
        assert (first[:3], chosen[:6], "top_k keeps 20 tokens ↓" in cut) == ("1 a", "15 ▸ o", True)


@piloted
async def test_the_distribution_is_held_when_a_setting_changes_the_text_before_the_cursor():
    chain = table.markov(5, 0)
    async with exploring(table.table(chain), "a", max_new_tokens=7, size=SMALL) as app:
        before = app.output
        await app.press("end")
        await app.change_setting("temperature", "3")
        await app.press("right")
        assert app.output.token_ids[5] != before.token_ids[5]
        raw = np.exp(chain[before.token_ids[5]])
        title, _, first, *_ = app.rows("step")
        assert f"step 7 held after “{before.text[:6]}”" in title
        assert percentages(first)[:2] == shown(raw.max(), raw.max() ** (1 / 3.1) / np.sum(raw ** (1 / 3.1)))
        await app.press("escape")
        assert percentages(app.rows("step")[2])[0] == shown(np.exp(chain[app.output.token_ids[5]]).max())[0]


@piloted
async def test_a_forced_token_shows_the_stage_that_removed_it():
    async with exploring(table.table(table.log(CHANCES)), "a", "top_k", top_k=2, max_new_tokens=2) as app:
        await app.answer("i", "d")
        [row] = [row for row in app.rows("step") if "▸" in row]
        assert (row[:5], "✗ top_k" in row, "forced" in app.rows("step")[0]) == ("4 ▸ d", True, True)


@piloted
async def test_a_word_is_found_with_and_without_its_space_while_the_output_is_written():
    bench = table.pieces_table(["a", " cat", "b", "cat", " "], table.log(CHANCES))
    async with exploring(bench, "a", max_new_tokens=10**6, waits=False) as app:
        while not app.output.tokens:
            await asyncio.sleep(0.01)
        await app.app.main.action_find()
        app.app.screen.query_one("TextArea").insert("cat")
        await app.app.screen.action_submit()
        assert app.session.current.request
        assert app.app.main.message.plain == "found cat at rank 4 and ·cat at rank 2"
        await app.press("escape")
        assert [row.split()[:3] for row in app.rows("step")[2:4]] == [["2", "?", "·cat"], ["4", "?", "cat"]]


def test_a_search_for_a_setting_ranks_names_that_start_with_the_text_first():
    keys = ["no_repeat_ngram_size", "prefix", "repetition_penalty", "rep"]
    assert settings.matching_keys("re", keys) == ["repetition_penalty", "rep", "no_repeat_ngram_size", "prefix"]
    assert settings.matching_keys("Rep", keys)[0] == "rep"


def test_cumulative_probabilities_follow_each_stage_s_own_order():
    bench = table.table(table.log(CHANCES))
    output = table.one(bench, strategy="top_k", top_k=3, repetition_penalty=100.0, seed=0, max_new_tokens=1)
    raw, penalised, cut = ([token.cumulative for token in one.tokens] for one in bench.explain(output, 1).stages)
    assert raw == pytest.approx(CHANCES.cumsum())
    assert penalised == pytest.approx([1, 0.5, 0.8, 0.92, 1])
    assert cut == pytest.approx([0, 25 / 46, 40 / 46, 1, 0])


@pytest.mark.parametrize("size", [SMALL, (200, 50)])
@piloted
async def test_two_models_are_shown_side_by_side_and_their_disagreements_are_visited(size):
    first = np.array([[0.1, 0.8, 0.1], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    second = np.array([[0.1, 0.8, 0.1], [0.1, 0.6, 0.3], [0.6, 0.3, 0.1]])
    one, other = (table.table(table.log(chances)) for chances in (first, second))
    async with exploring(one, "a", second=other, max_new_tokens=6, size=size) as app:
        assert app.output.text == "bcabca"
        await app.press("d")
        kl = np.sum(first[1] * np.log(first[1] / second[1]))
        title, _, *rows = app.rows("models")
        assert all(text in title for text in (f"step 2 KL {kl:.3f}", f"mean KL {kl / 3:.3f}", "2 of 6 differ"))
        assert list(map(percentages, rows)) == [shown(0.7, 0.3), shown(0.2, 0.6), shown(0.1, 0.1)]
        styles = [span.style for span in app.app.main.text_panel.rows[1].spans[-3:]]
        assert styles == ["color(33)", "color(202) underline", "color(33)"]
        await app.press("d", "d")
        assert (app.session.current.step, "no later step" in app.screen) == (5, True)
        await app.press("D", "down", "enter")
        assert (app.output.text[:2], len(app.session.current.paired)) == ("bb", 6)
        await app.press("m")
        assert "cumul." in app.rows("step")[1]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_pair_of_models_gives_the_kl_of_their_distributions(family):
    first, second = tiny.tiny_bench(family), tiny.tiny_bench("gpt2" if family == "llama" else "t5")
    output = next(first.generate("w4 w5", "top_p", seed=1, prefix=" w9", max_new_tokens=4))
    rows = zip(first.distributions(output), second.distributions(output), strict=True)
    expected = [np.sum(np.exp(own) * (own - other)) for own, other in rows]
    assert [step.kl for step in ModelPair(first, second).steps(output)] == pytest.approx(expected, abs=1e-5)


def test_models_with_different_tokenizers_are_refused(model):
    with pytest.raises(DecodeError, match=r"different tokenizers.*decode compare"):
        Session(Workbench(model), 0, table.table(table.log(CHANCES)))


@pytest.mark.parametrize("profile", ["greedy", "sample", "beam"])
@piloted
async def test_the_likeliest_endings_are_listed_and_can_be_taken(profile):
    chain = table.markov(4, 0)
    bench = table.table(chain, eos=[3])
    async with exploring(bench, "a", profile, max_new_tokens=4, prefix="b", size=SMALL) as app:
        await app.press("right", "f")
        every = table.sequences(chain, 1, 3, [3])
        best = sorted(every, key=every.get, reverse=True)[:6]
        title, *rows = app.rows("endings")[:7]
        assert [percentages(row.lstrip("▸")) for row in rows] == [shown(math.exp(every[one])) for one in best]
        assert ("if sampled" in title) == (profile != "sample")
        await app.press("up", "enter")
        assert app.output.token_ids == [1, *best[-1]]


def test_endings_keep_the_penalties_of_the_tokens_before_them():
    bench = table.table(table.log(CHANCES))
    output = table.one(bench, (4,), no_repeat_ngram_size=1, max_new_tokens=3)
    [found] = bench.endings(output, 3)
    assert {one.text: one.probability for one in found.outcomes} == pytest.approx({"abc": 15 / 21, "abd": 6 / 21})


@piloted
async def test_the_live_beams_and_the_dropped_ones_are_shown_and_can_be_taken():
    chances = [[0.02, 0.5, 0.4, 0.08], [0.26, 0.25, 0.25, 0.24], [0.04, 0.01, 0.45, 0.5], [0.97, 0.01, 0.01, 0.01]]
    async with exploring(
        table.table(table.log(chances)), "a", "beam", num_beams=2, max_new_tokens=3, size=SMALL
    ) as app:
        assert "B beams" in app.screen
        await app.press("B")
        assert app.rows("search")[2:4] == [
            f"b {math.log(0.5):.3f} dropped at step 2",
            f"▸ c {math.log(0.4):.3f} in this output",
        ]
        await app.press("right")
        title, _, *rows = app.rows("search")
        assert "2 live · 1 dropped · 2 pruned" in title
        assert rows[:4] == [
            f"▸ cd {math.log(0.2):.3f} in this output",
            f"cc {math.log(0.18):.3f} ends at step 3",
            f"✗ b {math.log(0.5):.3f} dropped here",
            f"✗ ba {math.log(0.13):.3f} not taken",
        ]
        await app.press("down", "down", "enter")
        assert (app.output.text[0], app.output.profile) == ("b", "beam@1")
