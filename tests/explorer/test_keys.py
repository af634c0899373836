"""Each feature of the explorer, driven by its keys. The screen must show what the workbench gives."""

import json
from pathlib import Path

import pytest
from pydantic import Field

import decodecli
from decodecli.plugin import Stage
from decodecli.profiles import catalog
from decodecli.profiles.files import MAIN_SIX
from tests.support import table, tiny
from tests.support.command import decode
from tests.support.explorer import SEED, exploring, piloted
from tests.support.thinker import TEXT_TAG, reciting

pytestmark = pytest.mark.slow

SHORT = {"max_new_tokens": 12, "min_new_tokens": 12}
PROMPT = "w4 w5"


def made(bench, profile="top_p", prompt=PROMPT, **keys):
    return next(bench.generate([prompt], profile, **{"seed": SEED, **SHORT, **keys}))


@pytest.mark.parametrize("profile", MAIN_SIX)
@piloted
async def test_reading_and_branching_under_each_strategy(bench, profile):
    whole = made(bench, profile)
    async with exploring(bench, PROMPT, profile, **SHORT) as app:
        app.shows(whole)
        await app.press("right", "right")
        explanation = bench.explain(whole, 3, alternatives=16)
        assert all(word in app.screen for word in ["step 3", *(stage.name[:7] for stage in explanation.stages)])
        ids = [token.id for token in explanation.tokens]
        await app.press("down", "enter")
        app.shows(bench.branch(whole, 3, [ids[(ids.index(whole.token_ids[2]) + 1) % len(ids)]]))
        await app.press("u")
        app.shows(whole)


@piloted
async def test_a_candidates_terms_are_shown_under_the_table(bench):
    [chosen] = [one for one in bench.explain(made(bench, "contrastive"), 1).candidates if one.chosen]
    async with exploring(bench, PROMPT, "contrastive", size=(130, 24), **SHORT) as app:
        assert f"most like {chosen.terms['resembles_context']}[{chosen.terms['resembles_text']}]" in app.screen


@piloted
async def test_an_encoder_decoder():
    bench = decodecli.Workbench(tiny.folder("t5"))
    async with exploring(bench, PROMPT, "beam", **SHORT) as app:
        await app.answer("i", "w9")
        app.shows(bench.branch(made(bench, "beam"), 1, "w9"))


@piloted
async def test_the_cursor_goes_by_key_by_mouse_and_to_surprises(bench):
    async with exploring(bench, PROMPT, "sample", **SHORT) as app:
        tokens = app.output.tokens
        await app.press("end", "right", "left")
        assert "step 11 " in app.screen
        await app.answer("g", "7")
        assert "step 7 " in app.screen
        await app.pilot.click(app.app.main.text_panel, (len(PROMPT + tokens[0].text + tokens[1].text) + 1, 1))
        assert app.session.current.step == 3
        await app.press("c", "n")
        assert "rank ≤1" in app.screen
        assert app.session.current.step == next(at for at, one in enumerate(tokens, 1) if at > 3 and one.rank > 10)


@piloted
async def test_a_removed_token_is_looked_up_and_taken(bench):
    whole = made(bench, "top_k", top_k=2)
    last = bench.explain(whole, 1, alternatives=1000).tokens[-1]
    async with exploring(bench, PROMPT, "top_k", top_k=2, **SHORT) as app:
        await app.answer("slash", last.text)
        [row] = [row for row in app.screen.splitlines() if row.split()[:1] == [str(last.rank)]]
        assert "✗ top_k" in row
        await app.press("enter")
        app.shows(bench.branch(whole, 1, [last.id]))


@piloted
async def test_typing_resampling_and_extending(bench):
    async with exploring(bench, PROMPT, "top_p", **SHORT) as app:
        await app.press("right")
        await app.answer("i", " w9 w8")
        typed = bench.branch(made(bench), 2, " w9 w8")
        app.shows(typed)
        await app.press("right", "right", "right", "r")
        assert app.output.seed != SEED
        again = bench.branch(typed, 5, None, seed=app.output.seed)
        app.shows(again)
        await app.press("w")
        app.shows(bench.branch(again, 13, None, max_new_tokens=76))


@piloted
async def test_text_that_passes_the_limit_raises_it(bench):
    async with exploring(bench, PROMPT, **SHORT) as app:
        await app.press("end")
        await app.answer("i", " w9 w8 w7")
        assert app.output.token_ids[11:14] == [9, 8, 7]


@piloted
async def test_the_text_follows_a_setting_with_its_first_change_marked(bench):
    async with exploring(bench, PROMPT, "top_p", **SHORT) as app:
        await app.change_setting("temperature", "0.3")
        before, after = made(bench), made(bench, temperature=0.3)
        app.shows(after)
        first = next(at for at in range(12) if before.token_ids[at] != after.token_ids[at])
        unmarked = app.app.main.text_panel.rows[1].plain.split("▸")[0]
        assert unmarked.split() == PROMPT.split() + after.text.split()[:first]
        await app.press("right")
        app.shows(made(bench, temperature=0.4))
        await app.press("left")
        assert app.names == ["top_p", "top_p,temperature=0.3"]

        await app.change_setting("strategy", "beam")
        app.shows(made(bench, "beam"))
        assert "dropped temperature, top_p until you switch back to top_p" in app.screen
        await app.change_setting("strategy", "top_p")
        assert "temperature" in app.session.current.settings
        await app.change_setting("seed", "3")
        await app.change_setting("temperature", "")
        app.shows(made(bench, seed=3))


@piloted
async def test_a_branch_keeps_its_start_under_other_settings(bench):
    async with exploring(bench, PROMPT, "top_p", **SHORT) as app:
        await app.press("right")
        await app.answer("i", " w9")
        await app.change_setting("strategy", "greedy")
        app.shows(made(bench, "greedy", prefix=made(bench).tokens[0].text + " w9"))
        await app.change_setting("prefix", '" w8"')
        app.shows(made(bench, "greedy", prefix=" w8"))
        assert "starts from the prompt" in app.screen


@piloted
async def test_a_plug_ins_key_is_offered_with_its_help(bench, monkeypatch):
    class Only(Stage):
        key = "only_token"
        order = 1
        only_token: int = Field(0, description="Keeps this id alone.")

        def apply(self, options, branch):
            return options.keep(options.ids == self.only_token)

    monkeypatch.setattr(catalog, "_registered", {})
    decodecli.register(Only)
    try:
        async with exploring(bench, PROMPT, **SHORT) as app:
            await app.change_setting("only_token", "9")
            assert (app.output.token_ids, "Keeps this id alone." in app.screen) == ([9] * 12, True)
    finally:
        monkeypatch.undo()
        catalog.forget()


@piloted
async def test_pinned_profiles_stand_together_and_follow_the_prompt(bench):
    async with exploring(bench, PROMPT, "greedy", "top_p", size=(200, 50), **SHORT) as app:
        await app.answer("o", "beam,max_new_tokens=12,min_new_tokens=12")
        await app.answer("e", "w6")
        expected = [made(bench, name, "w6") for name in ("greedy", "top_p", "beam")]
        assert [branch.output.token_ids for branch in app.session.in_view] == [one.token_ids for one in expected]
        assert all(" ".join(one.text.split()[:6]) in app.screen.replace("▸", "") for one in expected)
        await app.press("tab")
        assert (app.output.profile, app.output.id) == ("greedy", "2")


@piloted
async def test_the_tree_leads_back_to_every_branch(bench):
    async with exploring(bench, PROMPT, **SHORT) as app:
        await app.press("right", "down", "enter", "right", "right", "down", "enter", "b")
        assert (app.screen.count("@2 "), app.screen.count("@4 ")) >= (2, 2)
        seen = []
        for _ in range(3):
            await app.press("down")
            seen.append(app.output.profile)
        assert sorted(seen) == ["greedy", "greedy@2", "greedy@2@4"]


@piloted
async def test_several_outputs_are_several_branches(bench):
    async with exploring(bench, PROMPT, "beam", num_return_sequences=3, **SHORT) as app:
        expected = bench.generate(PROMPT, "beam", num_return_sequences=3, **SHORT)
        assert [branch.output.tokens for branch in app.session.branches] == [one.tokens for one in expected]


@piloted
async def test_a_new_turn_hits_the_prefix_cache(chat_bench):
    async with exploring(chat_bench, PROMPT, **SHORT) as app:
        first = app.output
        await app.answer("a", "w7")
        messages = [
            {"role": "user", "content": PROMPT},
            {"role": "assistant", "content": first.text},
            {"role": "user", "content": "w7"},
        ]
        assert app.output.timing.cached_tokens >= len(first.prompt_ids)
        app.shows(made(chat_bench, "greedy", messages))
        await app.answer("e", "w8")
        assert app.output.prompt == [*messages[:2], {"role": "user", "content": "w8"}]


@piloted
async def test_what_is_saved_is_explained_and_reopened_as_the_same_tree(bench, write):
    async with exploring(bench, PROMPT, "top_p", out="b.jsonl", **SHORT) as app:
        await app.press("right", "down", "enter", "right", "r", "w")
        await app.change_setting("strategy", "beam")
        await app.press("s", "b")
        tree = [row.plain for row in app.app.main.lists["tree"].rows]
        outputs = [branch.output for branch in app.session.branches]
    records = list(decodecli.load("b.jsonl"))
    assert [{**record.to_dict(), "explorer": None} for record in records] == [
        {**output.to_dict(), "explorer": None} for output in outputs
    ]
    for record in records:
        explained = decode("explain", "b.jsonl", "-p", record.profile, "--step", 5, "--format", "json")
        assert json.loads(explained.out)["reproduced"]
    async with exploring(bench, records, step=4) as app:
        assert "step 4 " in app.screen
        await app.press("b")
        assert [row.plain for row in app.app.main.lists["tree"].rows] == tree


@piloted
async def test_a_profile_and_a_page_are_written_and_no_file_is_replaced(bench, write):
    async with exploring(bench, PROMPT, "top_p", **SHORT) as app:
        await app.change_setting("top_p", "0.5")
        await app.answer("y", write("mine.yaml", "precious"))
        assert ("mine.yaml exists" in app.screen, Path("mine.yaml").read_text()) == (True, "precious")
        await app.press("escape")
        await app.answer("y", "new.yaml")
        assert decode("run", "-p", "new.yaml").out == app.output.text + "\n"
        await app.answer("h", "page.html")
        assert Path("page.html").read_text().count("<article>") == 2


@pytest.mark.parametrize(("answer", "stays", "saves"), [("n", True, False), ("y", False, False), ("s", False, True)])
@piloted
async def test_quitting_with_unsaved_branches_asks_first(bench, write, answer, stays, saves):
    async with exploring(bench, PROMPT, out="b.jsonl", **SHORT) as app:
        await app.press("down", "enter", "q", "q")
        assert "1 branch is unsaved" in app.screen
        await app.press(answer)
        assert (app.app.return_code is None, Path("b.jsonl").exists()) == (stays, saves)


@piloted
async def test_each_pane_shows_the_settings_in_which_it_differs(bench):
    async with exploring(bench, PROMPT, "top_p", "min_p", size=(120, 30), **SHORT) as app:
        panel = app.app.main.text_panel
        assert " ".join(panel.rows[1].plain.split()) == (
            "strategy=top_p top_p=0.9 temperature=1.0 min_p=0.0 strategy=sample temperature=1.2 min_p=0.1 top_p=1.0"
        )
        await app.pilot.click(panel, (len(PROMPT + app.output.tokens[0].text) + 2, 2))
        assert app.session.current.step == 2


@piloted
async def test_the_thought_is_dim_and_an_unfinished_one_says_so():
    async with exploring(reciting(["Hm", " easy", *TEXT_TAG, "Oslo"]), "<think>", max_new_tokens=6) as app:
        title, *rows = app.app.main.text_panel.rows[:3]
        assert "thought for 2 tokens" in title.plain
        assert [(row.plain, "dim" in row.spans[-1].style) for row in rows] == [
            ("<think>Hm easy</think>", True),
            ("Oslo", False),
        ]
        await app.change_setting("max_new_tokens", "2")
        assert "never finished thinking" in app.screen


@piloted
async def test_an_earlier_thought_goes_into_the_chat_as_reasoning(chat_bench):
    keys = {"prefix": "w5 w6 w7 w8", "thinking_tags": ["w5", "w7"], "thinking_budget": 9, "max_new_tokens": 4}
    async with exploring(chat_bench, "w4", **keys) as app:
        await app.answer("a", "w10")
        assert app.output.prompt[1] == {"role": "assistant", "content": " w8", "reasoning_content": " w6 "}


@piloted
async def test_a_paste_keeps_all_its_lines_and_its_backslashes(write):
    bench = table.pieces_table(["a", "b", "\n", "\\", "n"], table.markov(5, 0))
    async with exploring(bench, "a", max_new_tokens=9) as app:
        await app.paste("i", "a\nb\\n\nb\n")
        assert app.output.text.startswith("a\nb\\n\nb\n")
        await app.answer("i", "b\\nb")
        assert app.output.text.startswith("b\nb")
        await app.paste("e", "b\nb")
        assert app.output.prompt == "ab\nb"
        await app.change_setting("prefix", "a")
        await app.paste("enter", "b\n\na\n")
        assert app.output.settings["prefix"] == "b\n\na"
        await app.paste("S", "one.jsonl\ntwo.jsonl")
        assert ("several lines" in app.screen, list(Path().iterdir())) == (True, [])


@pytest.mark.parametrize(("key", "name"), [("s", "branches{}.jsonl"), ("y", "profile{}.yaml")])
@piloted
async def test_the_suggested_file_name_is_free(bench, write, key, name):
    write(name.format(""), "precious")
    async with exploring(bench, PROMPT, **SHORT) as app:
        await app.press(key, "enter")
    assert (Path(name.format("")).read_text(), Path(name.format("-2")).exists()) == ("precious", True)
