import json
from pathlib import Path

import pytest

from decodecli.profiles.grid import read_grid
from decodecli.profiles.resolve import from_mapping, resolve
from tests.support.command import decode, on_terminal


def names(profiles, *grid, **flags):
    return [profile.name for profile in resolve(profiles, from_mapping(flags, "flag"), read_grid(grid))]


def test_a_range_includes_its_end_exactly():
    cells = resolve("top_p", {}, read_grid(["top_p=0.5,0.9", "temperature=0.7:1.3:0.3"]))
    assert [(cell.settings["top_p"], cell.settings["temperature"]) for cell in cells] == [
        (top_p, temperature) for top_p in (0.5, 0.9) for temperature in (0.7, 1.0, 1.3)
    ]
    assert all(resolve(cell.name)[0].settings == cell.settings for cell in cells)


def test_a_key_multiplies_only_the_profiles_that_take_it():
    assert names(["greedy", "top_k", "contrastive"], "top_k=2,3") == [
        "greedy",
        "top_k,top_k=2",
        "top_k,top_k=3",
        "contrastive",
    ]
    assert names("contrastive", "top_k=2,3") == ["contrastive,top_k=2", "contrastive,top_k=3"]


def test_a_cell_that_cannot_vary_gets_one_sample():
    cells = resolve("sample", from_mapping({"num_return_sequences": 3}, "-n"), read_grid(["temperature=0,1"]))
    assert [cell.outputs for cell in cells] == [1, 3]


def test_values_that_differ_only_by_quotes_are_different_cells():
    cells = resolve("sample", {}, read_grid(['stop_strings=[a,b],"[a,b]"', 'prefix="null",null']))
    assert [resolve(cell.name)[0].settings for cell in cells] == [cell.settings for cell in cells]
    assert len(cells) == 4


def test_a_grid_file(write):
    write("grid.yaml", "num_beams: 2:6:4\nstop_strings: [[no, '.'], null]")
    cells = resolve("beam", {}, read_grid(["grid.yaml"]))
    assert [(cell.settings["num_beams"], cell.settings["stop_strings"]) for cell in cells] == [
        (beams, stops) for beams in (2, 6) for stops in (["no", "."], [])
    ]


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        (["top_p="], ["empty"]),
        (["top_p=0.9:0.1:0.1"], ["empty"]),
        (["empty.yaml"], ["empty"]),
        (["top_p=0:1:0"], ["step"]),
        (["top_p=0:1:1e-999"], ["limit of 10,000"]),
        (["top_k=1:200:1", "temperature=1:200:1"], ["40,000", "limit of 10,000"]),
        (["top_p=0.5,2"], ["top_p", "1"]),
        (["top_p=0.5,0.5"], ["twice"]),
        (["top_p=0.5", "top_p=0.6"], ["twice"]),
        (["num_beams=2"], ["none of these profiles takes num_beams"]),
        (["topp=1"], ["did you mean top_p"]),
        (["name=a,b"], ["cannot be swept"]),
    ],
)
def test_bad_grids(write, grid, words):
    write("empty.yaml", "{}")
    decode("sweep", "a", "-p", "top_p", "--dry-run", *(f"--grid={one}" for one in grid)).refused(*words)


def test_a_dry_run_counts_the_work_without_a_model(write):
    command = "sweep --prompts p.txt -m ./missing -p top_p -p greedy --grid top_p=.5,.9 -n 3 --dry-run -o out.jsonl"
    write("p.txt", "a\nb\n")
    assert "3 cells on 2 prompts: 14 records, at most 896 new tokens" in decode(*command.split()).out
    assert not Path("out.jsonl").exists()


def test_a_sweep_has_one_seed_ordinary_records_and_a_report(model, write):
    write("p.txt", "w4\nw5 w6\n")
    result = decode(
        "sweep", "--prompts", "p.txt", "-m", model, "-p", "top_p", "--grid", "top_p=.5,.9", "-n", 2, "-o", "r.jsonl"
    )
    records = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    [seed] = {record["seed"] for record in records}
    assert (result.status, len(records), result.err) == (0, 8, f"note: seed {seed}\n")
    assert result.out == decode("report", "r.jsonl").out
    alone = decode(
        "run", "w5 w6", "-m", model, "-p", records[-1]["profile"], "-n", 2, "--seed", seed, "--format", "jsonl"
    )
    assert alone.records[-1]["token_ids"] == records[-1]["token_ids"]


def test_piped_records_leave_the_report_to_standard_error(model):
    result = decode("sweep", "w4", "-m", model)
    assert (len(result.records), "diversity" in result.err) == (6, True)


def test_a_terminal_shows_progress_with_time_left(model, write):
    shown = on_terminal("sweep", "--prompts", write("p.txt", "w4\nw5\n"), "-m", model, "-o", "r.jsonl").out
    assert all(word in shown for word in ("/12", "-:--:--", "diversity"))
