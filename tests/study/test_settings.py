"""Wherever cells are compared, the settings in which they differ are shown."""

import csv
import io
import json

import pytest

import decodecli
from decodecli.profiles.resolve import resolve
from tests.support.command import decode

FORMATS = ["table", "json", "csv", "markdown", "latex", "html", "svg"]
LONG = "You are a careful assistant who checks every step of the work, and then answers "


def cell(spec, right, name=None, runtime=(), own=lambda at: {}, **more):
    """A cell's records with a profile's real settings. `own` gives the settings that a prompt has for itself."""
    [profile] = resolve(spec)
    shared = {"profile": name or profile.name, "runtime": {"model": "m", "dtype": "float32", **dict(runtime)}, **more}
    return [
        {"id": at, "text": str(at if at < right else -1), "reference": at, "settings": profile.settings | own(at)}
        | shared
        for at in range(8)
    ]


@pytest.mark.parametrize("output_format", FORMATS)
def test_every_format_shows_the_temperature_that_a_profile_ships_with(save, output_format):
    save(cell("top_p", 2) + cell("min_p", 7) + cell("sample,temperature=0.37", 1, "cold"))
    shown = decode("report", "r.jsonl", "--grade", "number", "--format", output_format).out
    if output_format == "csv":
        found = {row["profile"]: row["temperature"] for row in csv.DictReader(io.StringIO(shown))}
        assert (found["top_p"], found["min_p"], found["cold"]) == ("1.0", "1.2", "0.37")
    elif output_format == "json":
        assert [row["settings"]["temperature"] for row in json.loads(shown)["profiles"]][:3] == [1, 1.2, 0.37]
    else:
        assert all(f"temperature={value}" in shown for value in (1.0, 1.2, 0.37))


def test_a_sweep_and_its_dry_run_show_it(model, write):
    command = "sweep", "--prompts", write("p.txt", "w4\nw5\n"), "-m", model, "-p", "top_p", "-p", "min_p"
    assert "temperature=1.2" in decode(*command, "--dry-run").out
    assert "temperature=1.2" in decode(*command, "--max-new-tokens", 3, "--seed", 0, "-o", "r.jsonl").out


def test_the_winner_comes_with_its_settings_and_its_doubt(save):
    result = decode("report", save(cell("top_p", 6) + cell("min_p", 7)), "--grade", "number", "--best", "accuracy")
    assert "temperature=1.2 top_p=1.0 min_p=0.1); its lead is within noise" in result.err


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"spec": "min_p"}, {"spec": "top_p"}, "temperature (1.2 against 1.0)"),
        ({"spec": "sample,temperature=0.5"}, {"spec": "greedy"}, "temperature (0.5 against unset)"),
        ({"spec": "beam"}, {}, "num_beams (4 against unset)"),
        ({"spec": "greedy,max_new_tokens=9"}, {}, "in max_new_tokens (9 against 64)."),
        ({"spec": "greedy,system=Be brief"}, {}, 'in system ("Be brief" against unset).'),
        (
            {"runtime": {"model": "large", "revision": "1"}},
            {"runtime": {"revision": "2"}},
            "in model (large against m).",
        ),
        ({"runtime": {"dtype": "bfloat16"}}, {}, "in dtype (bfloat16 against float32)."),
        ({"runtime": {"revision": "1"}}, {"runtime": {"revision": "2"}}, "in revision (1 against 2)."),
        ({"template": "Q: {prompt}"}, {}, 'in template ("Q: {prompt}" against unset).'),
        ({"spec": "greedy,chat=false"}, {"spec": "greedy,chat=true"}, "in chat (false against true)."),
        ({"spec": "greedy,prefix=So"}, {}, "in prefix (So against unset)."),
        ({"spec": "sample,seed=1"}, {"spec": "sample,seed=2"}, "in seed (1 against 2)."),
        ({"own": lambda at: {"chat_template_kwargs": {"think": False}}}, {}, '({"think": false} against unset).'),
        ({"own": lambda at: {"prefix": f"a{at}"}}, {"own": lambda at: {"prefix": f"b{at}"}}, "in prefix (varies by"),
        ({"own": lambda at: {"watermark": 4}}, {}, "in watermark (4 against unset)."),
        ({"own": lambda at: {"system": f"{LONG}briefly"}}, {"own": lambda at: {"system": f"{LONG}fully"}}, "s briefly"),
    ],
)
def test_the_verdict_names_each_kind_of_difference(first, second, words):
    records = cell(**{"spec": "greedy"} | first, right=7, name="a") + cell(
        **{"spec": "greedy"} | second, right=2, name="b"
    )
    assert words in decodecli.report(records, grade="number").verdict.sentence


def test_what_is_alike_is_no_difference():
    def own(seed):
        return lambda at: {"prefix": f"p{at}", "seed": seed + at}

    records = cell("sample", 7, "a", own=own(0)) + cell("sample", 2, "b", own=own(100))
    for record in records[8:]:
        del record["settings"]["smoothing_curve"]  # An earlier release did not have this key.
        record["settings"]["temperature"] = 1
    report = decodecli.report(records, grade="number")
    assert (report.swept, "differs" in report.verdict.sentence) == ([], False)


def test_a_tie_names_the_keys():
    verdict = decodecli.report(cell("sample", 3) + cell("min_p", 3), grade="number").verdict
    assert verdict.sentence == "No cell wins: both tie, with accuracy 37.5%. They differ in temperature and min_p."


def test_a_setting_does_not_take_the_name_of_a_csv_column(save):
    save(cell("greedy", 3) + cell("sample,num_return_sequences=2,select=vote,answer=number", 5))
    heading = (
        decode("report", "r.jsonl", "--grade", "number", "--wrong", "--format", "csv").out.splitlines()[0].split(",")
    )
    assert (len(set(heading)), "settings.answer" in heading) == (len(heading), True)


def test_a_cell_that_mixes_dtypes_gets_a_note(save):
    records = cell("greedy", 3)[:4] + cell("greedy", 3, runtime={"dtype": "float16"})[4:]
    assert decode("report", save(records)).err.count("greedy had another dtype") == 1
