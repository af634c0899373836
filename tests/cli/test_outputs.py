"""No command destroys what it reads, and a write that fails says what is left."""

import errno
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.command import decode, start
from tests.support.tiny import copy_of


@pytest.fixture
def inputs(model, write):
    write("p.txt", "w4\nw5\n")
    write("docs/a.txt", "w4")
    write("base.yaml", "strategy: top_p\ntop_p: 0.5\n")
    write("own.yaml", "extends: base.yaml\n")
    write("grid.yaml", "top_p: [0.5, 0.9]\n")
    write("schema.json", '{"type": "integer"}')
    write("engine.json", '{"temperature": 0.5}')
    write("elsewhere.txt", "w6")
    Path("docs/b.txt").symlink_to("../elsewhere.txt")
    Path("soft.txt").symlink_to("p.txt")
    Path("hard.txt").hardlink_to("p.txt")
    Path("folder").symlink_to("docs")
    Path("dangling.txt").symlink_to("docs/new.txt")
    decode("run", "w4", "-m", model, "-o", "r.jsonl")
    return model


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(f"run --prompts p.txt -m MODEL -o {name}" for name in ("p.txt", "docs/../p.txt", "soft.txt", "hard.txt")),
        "run --prompts elsewhere.txt --prompts soft.txt -m MODEL -o p.txt",
        *(f"compare --prompts docs -m MODEL -o {name}" for name in ("docs/a.txt", "docs/new.txt", "folder/new.txt")),
        *(f"run --prompts folder -m MODEL -o {name}" for name in ("docs/new.txt", "dangling.txt", "elsewhere.txt")),
        "score --prompts p.txt -m MODEL -o p.txt",
        "run w4 -p own.yaml -m MODEL -o own.yaml",
        "run w4 -p own.yaml -m MODEL -o base.yaml",
        "run w4 --set json_schema=schema.json -m MODEL -o schema.json",
        "sweep w4 -p top_p --grid grid.yaml -m MODEL -o grid.yaml",
        "run --from r.jsonl --step 1 --force w5 -o r.jsonl",
        "explain r.jsonl --step 1 -o r.jsonl",
        "profile export own.yaml --to vllm -o base.yaml",
        "profile import engine.json --from vllm -o engine.json",
    ],
)
def test_an_output_that_is_an_input_is_refused(inputs, command):
    before = contents()
    decode(*command.replace("MODEL", str(inputs)).split(), "--overwrite").refused("an input")
    assert contents() == before


def test_a_report_is_not_written_over_a_link_to_its_records(inputs):
    Path("report.json").hardlink_to("r.jsonl")
    before = contents()
    decode("report", "r.jsonl", "-o", "report.json", "--overwrite").refused("an input")
    assert contents() == before


def test_the_refusal_does_not_advise_overwriting(inputs):
    assert "--overwrite" not in decode("run", "--prompts", "p.txt", "-m", inputs, "-o", "p.txt").refused("an input")


def test_a_path_that_only_passes_through_an_input_is_written(inputs):
    assert decode("run", "--prompts", "docs", "-m", inputs, "-o", "docs/../docs.jsonl").status == 0


def test_a_models_folder_takes_results_but_keeps_its_own_files(tmp_path):
    folder = copy_of("gpt2", tmp_path)
    decode("run", "w4", "-m", folder, "-o", folder / "config.json", "--overwrite").refused("an input")
    assert decode("run", "w4", "-m", folder, "-o", folder / "results.json").status == 0


@pytest.mark.parametrize(("flags", "stream"), [("- -o p.txt --overwrite", "stdin"), ("p.txt", "stdout")])
def test_redirections_are_guarded_too(inputs, flags, stream):
    with Path("p.txt").open("r+") as file:
        streams = {"stdin": subprocess.DEVNULL, stream: file}
        with start("run", "-m", inputs, "--prompts", *flags.split(), **streams) as child:
            assert "an input" in child.communicate()[1]
    assert (child.returncode, Path("p.txt").read_text()) == (2, "w4\nw5\n")


@pytest.fixture
def fail_after(model, write, monkeypatch):
    """Run two prompts onto a disk that fills up in the middle of a write, after a given number of whole writes."""
    write("p.txt", "w4\nw5\n")
    real_write = os.write

    def run(writes, name):
        done = []

        def filling(descriptor, data):
            done.append(data)
            if len(done) > writes + 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real_write(descriptor, data if len(done) <= writes else data[:1])

        with monkeypatch.context() as patch:
            patch.setattr(os, "write", filling)
            result = decode("run", "--prompts", "p.txt", "-m", model, "-o", name)
        return result.refused(f"cannot write to {name}: No space left", status=1)

    return run


@pytest.mark.parametrize("writes", [1, 2])
def test_a_full_disk_under_json_names_the_fix(fail_after, writes):
    assert "not valid JSON until a closing ] is added" in fail_after(writes, "x.json")
    assert len(json.loads(Path("x.json").read_text() + "]")) == writes


@pytest.mark.parametrize(
    ("name", "words", "lines"), [("x.jsonl", "whole record", 1), ("x.csv", "whole row", 2), ("x.txt", "whole line", 1)]
)
def test_a_full_disk_leaves_whole_lines(fail_after, name, words, lines):
    assert words in fail_after(1, name)
    text = Path(name).read_text()
    assert (text.count("\n"), text[-1]) == (lines, "\n")


def test_a_full_disk_under_a_page_or_at_once(fail_after):
    assert "the file is incomplete" in fail_after(1, "x.html")
    assert "nothing was saved" in fail_after(0, "x.json")
    assert not Path("x.json").exists()


@pytest.mark.parametrize("command", ["run w4 -m MODEL", "show r.jsonl --format text"])
def test_full_says_when_it_has_no_effect(inputs, command):
    words = command.replace("MODEL", str(inputs)).split()
    note = "note: --full has no effect on the format text; add --format table\n"
    assert decode(*words, "--full") == (0, decode(*words).out, note)
    assert decode(*words, "--full", "--format", "table").err.count("--full") == 0
