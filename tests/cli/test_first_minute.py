"""What a newcomer sees: the screen that `compare` leaves, each profile's settings, and tables that fold."""

import re
import shutil

import pytest

from decodecli.profiles.files import MAIN_SIX
from tests.support import tiny
from tests.support.command import decode, final_screen


@pytest.fixture
def chat_model(tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "chat")
    tiny.save_tokenizer(folder, chat_template="w9 {{ messages[0].content }} w8")
    return folder


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (200, 50), (60, 8)])
def test_compare_leaves_its_tables_and_notes_and_nothing_of_the_live_view(chat_model, columns, lines):
    command = "compare", "w4 w5", "-m", chat_model, "--seed", 1, "--max-new-tokens", 40
    piped = decode(*command, "--format", "table", columns=columns)
    screen = final_screen(*command, columns=columns, lines=lines)

    def words(text):
        return re.sub(r"probability ≥50%.*?another\s*output|total.*", "", text, flags=re.DOTALL).split()

    note = piped.err.split()
    assert "chat template" in piped.err
    on_screen = words("\n".join(screen))
    assert "".join(on_screen) == "".join(note + words(piped.out))


def test_compare_says_what_sets_each_profile_apart(model):
    shown = decode("compare", "w4", "-m", model, "--format", "table", columns=400).out
    assert all(name in shown for name in MAIN_SIX)
    for setting in ("top_p=0.9", "num_beams=", "penalty_alpha=", "The likeliest token at every step"):
        assert setting in shown
    assert shown.count("max_new_tokens=64") == 1


def test_a_changed_profile_loses_the_description_that_is_no_longer_true(model):
    shown = decode("compare", "w4", "-m", model, "-p", "top_p", "--top-p", 0.5, "--format", "table", columns=200).out
    assert ("top_p=0.5" in shown, "90%" in shown) == (True, False)


def test_full_shows_the_prompt_as_the_model_saw_it(chat_model):
    command = "run", "w4 w5", "-m", chat_model, "--max-new-tokens", 2
    assert "w9 w4 w5 w8" in decode(*command, "--format", "table", "--full").out
    assert "w9 w4 w5 w8" not in decode(*command, "--format", "table").out
    assert decode(*command, "--format", "jsonl").records[0]["rendered_prompt"] == "w9 w4 w5 w8"


def test_a_long_token_table_keeps_its_most_surprising_steps(model):
    command = "run", "w4", "-m", model, "-p", "sample", "--seed", 1, "--set", "min_new_tokens=50"
    command += "--max-new-tokens", 50
    [record] = decode(*command, "--format", "jsonl").records
    least_likely = sorted(range(50), key=lambda at: record["tokens"][at]["logprob"])[:16]

    def steps(*flags):
        shown = decode(*command, "--format", "table", *flags).out
        return [int(step) for step in re.findall(r"^ *(\d+) +\S+ +[<\d.]+%", shown, re.MULTILINE)]

    assert steps() == sorted({at + 1 for at in least_likely} | {50})
    assert steps("--full") == list(range(1, 51))
