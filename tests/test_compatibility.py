"""What a release offered stays. Add to the files in tests/released; never change or remove what they hold."""

import json
import tomllib
from pathlib import Path

import pytest

from decodecli import load
from decodecli.profiles.resolve import resolve
from decodecli.records import saved
from tests.support.command import decode
from tests.support.real import GPT2
from tests.surface import surface

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/released"
RECORDS = list(saved.read(str(RELEASED / "records-1.jsonl")))


def test_no_public_name_is_removed_and_every_new_one_is_listed():
    listed = {name for path in RELEASED.glob("surface*.txt") for name in path.read_text().splitlines()}
    assert listed == set(surface())


def test_a_released_profile_means_what_it_did():
    [profile] = resolve(RELEASED / "profile-1.yaml")
    then = next(record.fields["settings"] for record in RECORDS if record.fields["profile"] == "profile-1")
    assert {key: profile.settings[key] for key in then} == then


def test_released_records_open_whole():
    assert [saved.to_output(record).to_dict() for record in RECORDS] == [record.fields for record in RECORDS]
    report = json.loads(decode("report", RELEASED / "records-1.jsonl", "--format", "json").out)
    assert sum(row["outputs"] for row in report["profiles"] if row["name"] != "references") == len(RECORDS)


@pytest.mark.real
@pytest.mark.parametrize(
    "fields", [record.fields for record in RECORDS if record.fields["index"] == 0], ids=lambda one: one["profile"]
)
def test_released_records_replay(fields):
    which = "--profile", fields["profile"], "--index", 0, "--step", 1, "--device", "cpu", "--format", "json"
    assert json.loads(decode("explain", RELEASED / "records-1.jsonl", *which).out)["reproduced"]


@pytest.mark.real
def test_a_sweep_that_a_release_left_half_done_resumes(write):
    whole = (RELEASED / "sweep-1.jsonl").read_text("utf-8").splitlines(keepends=True)
    write("sweep.jsonl", "".join(whole[:5]) + whole[5][:300])
    write("p.txt", "Name a bird.\nName a river.\nName a town.\nName a tool.\n")
    cells = "-p", "top_p", "-p", "beam", "--grid", "temperature=0.7,1.3", "--max-new-tokens", 6, "--seed", 5
    job = "--prompts", "p.txt", "-m", GPT2, "--device", "cpu", "--alternatives", 0, "-o", "sweep.jsonl", "--resume"
    assert decode("sweep", *cells, *job).status == 0
    then = [(one["id"], one["profile"], one["token_ids"]) for one in map(json.loads, whole)]
    assert [(one.id, one.profile, one.token_ids) for one in load("sweep.jsonl")] == then


def test_the_wheel_takes_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "decodecli").rglob("__init__.py")}
    assert set(listed) == {*found, "decodecli.configs"}
