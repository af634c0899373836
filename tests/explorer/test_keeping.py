"""Notches, names, deletion, saving in place and reopening, and what the command line hands to the screen."""

import fcntl
import gzip
import json
import re
import shutil
import time
from pathlib import Path

import pytest

import decodecli
from tests.support import table, tiny
from tests.support.command import decode
from tests.support.explorer import command, exploring, piloted

pytestmark = pytest.mark.slow

SHORT = "--max-new-tokens", 6, "--set", "min_new_tokens=6"
FORK = "right", "down", "enter"


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def without_state(record):
    return {name: value for name, value in record.items() if name != "explorer"}


@pytest.fixture
def records(model, write):
    """A file with two prompts' records, as a released explorer saves them, and another model's between them."""
    runs = [("w4", model), ("w5", tiny.folder("llama")), ("w6", model)]
    found = [decode("run", prompt, "-m", one, *SHORT, "--format", "jsonl").records[0] for prompt, one in runs]
    found = [record | {"id": str(number), "mine": [number]} for number, record in enumerate(found, 1)]
    write("r.jsonl", "".join(json.dumps(record) + "\n" for record in found))
    return found


@piloted
async def test_consecutive_notches_are_one_branch(bench):
    async with exploring(bench, "w4", "top_p", max_new_tokens=3, num_return_sequences=2) as app:
        await app.press("t", "down", "right", "right", "down", "left")
        turned = "top_p,temperature=1.2,top_p=0.85"
        assert app.names == ["top_p [0]", "top_p [1]", f"{turned} [0]", f"{turned} [1]"]
        await app.press("p", "left", "left")
        assert app.names[4:] == [f"top_p,temperature=1.2,top_p=0.75 [{index}]" for index in (0, 1)]
        await app.press("right", "right")
        assert len(app.names) == 4
        await app.press("right", "right", "right", "right")
        assert "top_p cannot go above 1.0" in app.screen


@piloted
async def test_branches_are_named_and_deleted_with_undo(bench, write):
    async with exploring(bench, out="b.jsonl", max_new_tokens=4) as app:
        await app.press("x")
        assert "this is the only branch" in app.screen
        await app.press(*FORK)
        await app.answer("R", "greedy")
        assert "another branch of this prompt is named greedy" in app.screen
        await app.press("escape")
        await app.answer("R", "the odd one")
        await app.press("p", *FORK, "s", "u", "x")
        assert (app.names, app.session.pinned) == (["greedy", "the odd one@3"], [])
        await app.press("q")
        assert "1 deletion is unsaved" in app.screen
        await app.press("n", "s")
        assert [record["profile"] for record in lines("b.jsonl")] == app.names
        await app.press("z")
        assert app.session.pinned == [app.session.current] == [app.session.branches[2].parent]
        await app.press("z", "s")
        assert [record["profile"] for record in lines("b.jsonl")] == ["greedy", "the odd one@3", "greedy@2"]


@piloted
async def test_saving_in_place_keeps_the_records_of_others(records):
    async with command("--from", "r.jsonl") as app:
        assert "warning: leaving out 1 record" in app.screen
        late = records[0] | {"id": "late"}
        with Path("r.jsonl").open("a") as file:
            file.write(json.dumps(late) + "\n")
        await app.press(*FORK, "s", "s")
        assert "saved 3 records to r.jsonl, which keeps 2 other records" in app.screen
        first, fork, *rest = map(without_state, lines("r.jsonl"))
        assert ([first, *rest], fork["profile"]) == ([*records, late], "greedy@2")
        await app.press("u", "x", "s")
    assert list(map(without_state, lines("r.jsonl"))) == [fork, *records[1:], late]


@pytest.mark.parametrize("obstacle", ["lock", "damage", "full disk"])
@piloted
async def test_a_save_that_cannot_be_made_leaves_the_file_alone(records, monkeypatch, obstacle):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    async with command("--from", "r.jsonl", "-o", "r.jsonl") as app:
        with Path("r.jsonl").open("a") as file:
            if obstacle == "lock":
                fcntl.flock(file, fcntl.LOCK_EX)
            elif obstacle == "damage":
                print('{"schema": 1, "id', file=file, flush=True)
            else:
                monkeypatch.setattr("os.fsync", fail)
            before = Path("r.jsonl").read_bytes()
            await app.press(*FORK, "q", "s")
        assert "press S to save to another file" in " ".join(app.screen.split())
        assert (Path("r.jsonl").read_bytes(), app.app.return_code, len(app.session.unsaved)) == (before, None, 1)
        assert [path.name for path in Path().iterdir()] == ["r.jsonl"]


@piloted
async def test_a_job_s_file_and_a_compressed_one_are_not_changed_unasked(model, write):
    decode("run", "w4", "-m", model, *SHORT, "-o", "job.jsonl")
    write("job.jsonl.gz", gzip.compress(Path("job.jsonl").read_bytes()))
    async with command("--from", "job.jsonl.gz") as app:
        await app.press("s", "enter")
        assert "saved 1 record to branches.jsonl" in app.screen
    async with command("--from", "job.jsonl") as app:
        await app.press(*FORK, "s")
        assert ("cannot --resume" in app.screen, len(lines("job.jsonl"))) == (True, 1)
        await app.press("enter")
    assert ["job" in record for record in lines("job.jsonl")] == [True, False]


@pytest.mark.parametrize("name", ["b.jsonl", "b.json"])
@piloted
async def test_a_file_reopens_with_its_panes_its_cursor_and_its_second_model(model, write, name):
    second = shutil.copytree(tiny.folder("llama"), "second")
    async with command("w4", "-m", model, "-m", second, *SHORT, "-o", name) as app:
        await app.press("end", "left", "down", "enter", "p", "u", "p", "home", "down", "enter", "right", "right", "s")
        await app.press("c", "c", "c", "c")
        before = app.screen
        assert len(app.session.in_view) == 3
    async with command("--from", name) as app:
        assert app.screen == before
        await app.press("u")
        assert app.output.profile == "greedy"
    shutil.rmtree(second)
    async with command("--from", name, "-p", "greedy@5", "--step", 2) as app:
        assert (app.output.profile, app.session.current.step) == ("greedy@5", 2)
        assert "going on without the second model" in app.screen


@pytest.mark.parametrize(("flags", "wanted"), [(["--last"], "third"), (["--id", "sec"], "second")])
@piloted
async def test_the_first_record_is_picked_as_in_other_commands(records, write, flags, wanted):
    write("r.jsonl", "\n".join(json.dumps(records[0] | {"id": name}) for name in ("first", "second", "third")))
    async with command("--from", "r.jsonl", *flags) as app:
        assert app.output.id == wanted


@piloted
async def test_a_damaged_view_state_costs_only_the_view(records, write):
    write("r.jsonl", json.dumps(records[0] | {"explorer": {"cursor": "far"}}))
    async with command("--from", "r.jsonl") as app:
        assert ("field explorer is damaged" in app.screen, app.output.text) == (True, records[0]["text"])


@piloted
async def test_the_page_has_the_tree_and_says_what_removed_each_forced_token(write):
    bench = table.table(table.log([0.5, 0.3, 0.15, 0.05]))
    async with exploring(bench, "a", "greedy,name=<i>", "top_k,top_k=2", max_new_tokens=3) as app:
        await app.answer("i", "ba")
        await app.press("tab", "tab")
        await app.answer("i", "d")
        await app.answer("h", "page.html")
    tree, cards = Path("page.html").read_text().split("<h2>Prompt 1")
    rows = [re.findall(r">([^<>]+)</t[hd]>", row) for row in tree.split("<tr>")[2:]]
    assert rows == [
        ["&lt;i&gt;@1", "1", "b", "30.0%", "2", "greedy"],
        ["&lt;i&gt;@1", "2", "a", "50.0%", "1", "nothing"],
        ["top_k,top_k=2@1", "1", "d", "5.0%", "4", "top_k"],
    ]
    assert (tree.count("●"), "<i>" in tree + cards, "4 kept" in tree + cards) == (4, False, False)


@piloted
async def test_a_base_model_s_prompt_is_joined_to_its_output_and_a_chat_s_is_not(bench, chat_bench):
    async with exploring(bench, "w66 " * 120 + "w4 w5", max_new_tokens=2, size=(80, 24)) as app:
        assert (f"w66 w4 w5{app.output.text}" in " ".join(app.screen.split()), "prompt" in app.screen) == (True, False)
    async with exploring(chat_bench, max_new_tokens=2) as app:
        assert app.app.main.text_panel.rows[1].plain.split() == app.output.text.split()


@piloted
async def test_each_pane_of_a_chat_keeps_its_own_history(chat_bench):
    async with exploring(chat_bench, "w4", "greedy", "sample", max_new_tokens=3) as app:
        replies = [branch.output.text for branch in app.session.in_view]
        assert replies[0] != replies[1]
        await app.answer("a", "w7")
        await app.answer("e", "w8")
        histories = [[message["content"] for message in one.output.prompt] for one in app.session.in_view]
        assert histories == [["w4", reply, "w8"] for reply in replies]


@piloted
async def test_a_message_is_sent_in_the_background_once_the_reply_has_ended(chat_bench, monkeypatch):
    monkeypatch.setattr(chat_bench, "step", lambda: time.sleep(0.01))  # The model stalls.
    async with exploring(chat_bench, "w4", max_new_tokens=9, min_new_tokens=9, waits=False) as app:
        await app.pilot.press("a", "w", "7", "enter")
        assert (app.app.screen, "sending your message once" in app.screen) == (app.app.main, True)
        monkeypatch.undo()
        await app.settle()
        assert [len(message["content"].split()) for message in app.output.prompt] == [1, 9, 1]


@piloted
async def test_a_profile_opened_later_keeps_the_command_line_s_overrides(model):
    async with command("w4", "-m", model, "-p", "top_p", "--temperature", 0.5, *SHORT) as app:
        await app.answer("o", "min_p,min_p=0.2")
        assert [app.output.settings[key] for key in ("temperature", "max_new_tokens", "min_p")] == [0.5, 6, 0.2]
        await app.answer("o", "beam")
        assert (len(app.output.tokens), "beam does not take the command line's temperature" in app.screen) == (6, True)
        await app.answer("o", "top_k,max_new_tokens=7")
        assert app.output.settings["max_new_tokens"] == 7


@piloted
async def test_notes_from_before_the_screen_opened_are_shown_on_it(model, capsys):
    opening = command("-m", model, *SHORT)
    assert capsys.readouterr().err == ""
    async with opening as app:
        assert "note: no prompt given" in app.screen
        await app.press("right")
        assert "note:" not in app.screen
        await app.press("exclamation_mark")
        assert all(note in app.screen for note in ("no prompt given", "cannot spell part of the prompt"))


@pytest.mark.real
@piloted
async def test_the_records_of_a_release_reopen_and_are_saved_whole(write):
    released = Path(shutil.copy(Path(__file__).parents[1] / "released/records-1.jsonl", "r.jsonl"))
    before = lines(released)
    async with command("--from", released) as app:
        await app.press("s", "enter")
        assert "saved" in app.screen
    assert list(map(without_state, lines(released))) == before
    assert len(list(decodecli.load(released))) == len(before)


@piloted
async def test_a_new_prompt_does_not_take_the_id_of_a_record_that_was_left_out(records):
    async with command("--from", "r.jsonl") as app:
        await app.answer("e", "w9")
        await app.press("s")
    assert sorted(record["id"] for record in lines("r.jsonl")) == ["1", "2", "3", "4"]


@piloted
async def test_a_server_s_log_is_not_changed_and_a_branch_of_it_is_no_traffic(records, write):
    log = json.dumps(records[0] | {"id": f"cmpl-{0:024x}"})
    async with command("--from", write("log.jsonl", log)) as app:
        await app.press(*FORK, "s", "enter")
    assert (Path("log.jsonl").read_text(), len(lines("branches.jsonl"))) == (log, 2)
    assert (decodecli.report("log.jsonl").traffic.outputs, decodecli.report("branches.jsonl").traffic) == (1, None)


@piloted
async def test_a_file_that_appeared_after_the_start_is_not_replaced(bench, write):
    async with exploring(bench, out="b.jsonl", max_new_tokens=2) as app:
        write("b.jsonl", "theirs")
        await app.press("s")
        assert "something else has written b.jsonl" in " ".join(app.screen.split())
    assert Path("b.jsonl").read_text() == "theirs"


@piloted
async def test_turning_a_setting_back_leaves_the_root_without_a_parent(bench):
    async with exploring(bench, "w4", "top_p", max_new_tokens=3) as app:
        await app.press("t", "down", "right", "escape", "t", "left")
        root, child = app.session.branches
        assert (app.session.current, root.parent, child.parent) == (root, None, root)


@piloted
async def test_a_bar_never_shrinks_while_its_probability_grows():
    async with exploring(table.table(table.log([0.12] + [0.04] * 22)), "a", max_new_tokens=1) as app:
        await app.press("t", "down")
        lengths = []
        for _ in range(7):
            await app.press("left")
            first = next(line for line in app.screen.splitlines() if "12.0%" in line and "█" in line)
            lengths.append(first.count("█"))
        assert (lengths == sorted(lengths), lengths[0] < lengths[-1], "▶" in first) == (True, True, True)
