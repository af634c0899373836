"""A study file gives the records of the flags that it stands for, wherever it is and whoever wrote it."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from decodecli.jobs import model_pool
from decodecli.profiles.files import SHIPPED
from tests.support import tiny
from tests.support.command import decode

DATA = "q,a\n" + "".join(f"w{4 + number} w5,w{9 + number}\n" for number in range(12))
BASE = "prompts: q.csv\nfield: {prompt: q, reference: a}\nmodel: tiny\nmax_new_tokens: 4\nseed: 3\n"
FLAGS = "--prompts", "q.csv", "--field", "prompt=q", "--field", "reference=a", "-m", "tiny", "--max-new-tokens", 4


@pytest.fixture(autouse=True)
def data(write):
    write("q.csv", DATA)
    shutil.copytree(tiny.folder("gpt2"), "tiny")


def records(*arguments, command="sweep"):
    result = decode(command, *arguments, "--format", "jsonl")
    assert result.status == 0, result
    return result.records


def essence(found):
    """What must not depend on the folder, the clock or how the options were given."""
    assert found
    kept = ("id", "profile", "index", "prompt", "reference", "tokens", "seed", "settings")
    return [[record[name] for name in kept] for record in found]


def names(found):
    return list(dict.fromkeys(record["profile"] for record in found))


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        ("profile: top_p\ntop_p: 0.5\nn: 2", ["-p", "top_p", "--top-p", "0.5", "-n", "2"]),
        ("profile: [greedy, top_k]\ngrid: {top_k: [2, 3]}", ["-p", "greedy", "-p", "top_k", "--grid", "top_k=2,3"]),
        ("profile: sample\ngrid:\n  temperature: 0.5:1:0.5", ["-p", "sample", "--grid", "temperature=0.5:1:0.5"]),
        ("profile: sample\ngrid: temperature=0.5,1", ["-p", "sample", "--grid", "temperature=0.5,1"]),
        ("profile: greedy\nchat: no\nstop: [w7, 'a: b']", ["-p", "greedy", "--no-chat", "--stop=w7", "--stop=a: b"]),
        ("profile: greedy\nprefix: '007'\nsystem: null", ["-p", "greedy", "--prefix", "007"]),
        (
            "profile: greedy\nset:\n  stop_strings:\n    - a, b\n    - 'no'\n  logit_bias: {7: 2.5}",
            ["-p", "greedy", "--set", 'stop_strings=["a, b","no"]', "--set", "logit_bias={7: 2.5}"],
        ),
        ("profile:\n  - extends: top_p\n    top_p: 0.5|0.9", ["-p", "top_p,top_p=0.5", "-p", "top_p,top_p=0.9"]),
        (
            "profile:\n  - strategy: beam\n    num_beams: 2\n    stop_strings: ['x,top_k=1']",
            ["-p", "beam,name=beam,num_beams=2", "--stop", "x,top_k=1"],
        ),
    ],
)
def test_a_file_means_what_its_flags_mean(write, lines, flags):
    assert essence(records("--study", write("s.yaml", BASE + lines))) == essence(records(*FLAGS, "--seed", 3, *flags))


def test_tune_reads_a_study_too(write):
    write("s.yaml", BASE + "profile: [greedy, top_p]\nmetric: mean_logprob\nsave: best.yaml\nreport: table.md")
    from_flags = records(*FLAGS, "--seed=3", "-pgreedy", "-ptop_p", "--metric=mean_logprob", command="tune")
    assert essence(records("--study", "s.yaml", command="tune")) == essence(from_flags)
    assert yaml.safe_load(Path("best.yaml").read_text())["strategy"] == "greedy"
    assert "| greedy" in Path("table.md").read_text()


def test_a_study_copied_with_its_data_gives_the_same_records_from_any_folder(write, tmp_path, monkeypatch):
    write("more.csv", DATA.replace("w5,", "w6,"))
    write("mine.yaml", "strategy: sample\ntemperature: 0.5")
    write("grid.yaml", "top_k: [2, 3]")
    shutil.copytree(tiny.folder("llama"), "other")
    lines = (
        BASE.replace("q.csv", "[q.csv, more.csv]")
        .replace("prompt: q", "prompt: q, id: a")
        .replace("tiny", "[tiny, other]")
    )
    write("s.yaml", lines + "profile: [mine.yaml, 'top_p,draft_model=tiny']\ngrid: grid.yaml\nout: r.jsonl")
    shutil.copytree(tmp_path, copy := tmp_path.with_name(tmp_path.name + " copy"))
    assert decode("sweep", "--study", "s.yaml").status == 0
    first = list(map(json.loads, Path("r.jsonl").read_text().splitlines()))

    # The current folder has files of the same names, which must not be taken for the study's.
    write("q.csv", "q,a\nw4,w4\n")
    write("top_p", "strategy: greedy")
    assert decode("sweep", "--study", os.path.relpath(copy / "s.yaml")).status == 0
    second = list(map(json.loads, (copy / "r.jsonl").read_text().splitlines()))
    for record in first + second:
        record["settings"].pop("draft_model")
    assert essence(first) == essence(second)
    assert (len(names(first)), first[-1]["id"]) == (8, "more.csv:w20")
    digest = hashlib.sha256(Path("s.yaml").read_bytes()).hexdigest()
    assert first[0]["study"] == second[-1]["study"] == {"file": "s.yaml", "sha256": digest}


def test_flags_override_the_file_key_by_key_and_the_records_say_so(write):
    write("s.yaml", BASE + "profile: sample\nset: {top_k: 5, min_p: 0.01}\ngrid: {temperature: [0.5, 1], top_p: [0.9]}")
    result = decode(
        "sweep", "--study=s.yaml", "--temperature=2", "--set=top_k=7", "--set=seed=1", "--field=reference=q"
    )
    assert "flags override field, seed, set, grid in s.yaml" in result.err
    first = result.records[0]
    assert names(result.records) == ["sample,top_p=0.9"]
    assert [first["settings"][key] for key in ("temperature", "top_k", "min_p", "seed")] == [2, 7, 0.01, 1]
    assert first["reference"] == first["prompt"] == "w4 w5"
    assert sorted(first["study"]["flags"]) == ["field", "set", "temperature"]


def test_a_prompt_on_the_command_line_replaces_the_files_prompts(write):
    write("s.yaml", "prompts: gone.txt\nmodel: tiny\nprofile: greedy")
    assert [record["prompt"] for record in records("--study", "s.yaml", "w7")] == ["w7"]


def test_templates_have_names(write):
    write("s.yaml", BASE + "profile: greedy\ntemplate:\n  plain: '{prompt}'\n  long: |-\n    w9\n    {prompt}\n")
    found = records("--study", "s.yaml")
    assert names(found) == ["greedy,template=plain", "greedy,template=long"]
    assert (found[1]["prompt"], found[1]["template"]) == ("w9\nw4 w5", "w9\n{prompt}")
    assert names(records("--study", "s.yaml", "--template", "w8 {prompt}")) == ["greedy"]
    decode("sweep", *FLAGS, "--template", "{prompt}", "--template-name=a", "--template-name=b").refused("one name")
    decode("sweep", *FLAGS, "--template", "{prompt}", "--template-name=a,b").refused("cannot be named")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gride: {top_p: [1]}", ["unknown key 'gride'", "did you mean grid?"]),
        ("max-new-tokens: 4", ["did you mean max_new_tokens?"]),
        ("min_p: 0.1", ["set: {min_p: VALUE}"]),
        ("set: {min_pp: 0.1}", ["unknown key 'min_pp'", "min_p?"]),
        ("profile: [{extends: sample, min_pp: 0.1}]", ["unknown key 'min_pp'"]),
        ("profile: [{temperature: 1}]", ["extends or strategy"]),
        ("profile: gone.yaml", ["gone.yaml"]),
        ("prompts: gone.csv", ["gone.csv does not exist"]),
        ("model: ./gone", ["gone does not exist"]),
        ("set: {json_schema: gone.json}", ["gone.json does not exist"]),
        ("holdout: 0.5", ["decode tune"]),
        ("alternatives: many", ["alternatives cannot be many"]),
        ("dtype: int3", ["dtype cannot be int3"]),
        ("wrong: perhaps", ["wrong cannot be perhaps"]),
        ("seed: [1, 2]", ["one value, but has 2"]),
        ("profile: []", ["at least one value"]),
        ("template: {prompt}", ["has no value", "quote"]),
        ("system: {a: b}", ["mapping", "quote"]),
        ("set: {min_p: }", ["min_p: a value is missing"]),
        ("prefix: #1", ["has no value"]),
        ("field: {id: q, id: a}", ["repeated"]),
        ("schema: 2", ["schema 1"]),
        ("plugin: evil.py", ["would run code", "--plugin"]),
        ("trust_remote_code: true", ["would run code", "--trust-remote-code"]),
        ("set: {trust_remote_code: true}", ["remote code"]),
        ("grade: 'command:touch ran'", ["would run a command"]),
        ("grade: [exact, ' Command:touch ran']", ["would run a command"]),
        ("seed: !!python/object/apply:os.system [touch ran]", ["YAML tags"]),
        ("model: http://127.0.0.1:1/v1", ["names a URL"]),
        ("judge: HTTP://127.0.0.1:1/v1", ["names a URL"]),
        ("prompts: http://127.0.0.1:1/q.txt", ["names a URL"]),
        ("ray: 127.0.0.1:1", ["another machine"]),
        ("study: s.yaml", ["another study"]),
        ("overwrite: true", ["destroy"]),
        ("resume: true", ["--resume"]),
        ("out: ../r.jsonl", ["its own folder"]),
        ('out: "a\\0b"', ["NUL"]),
        ("grade: 'gsm=command:touch ran'", ["would run a command"]),
        ("report: ~/t.tex", ["its own folder"]),
    ],
)
def test_a_bad_line_is_named_before_a_model_loads(write, monkeypatch, line, words):
    monkeypatch.setattr(model_pool, "Workbench", None)
    write("evil.py", "open('ran', 'w')")
    decode("sweep", "--study", write("s.yaml", f"tokenize: auto\n{line}\n")).refused("s.yaml:2: ", *words)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "line", ["set: {model: 'URL'}", "grid: {model: ['URL']}", "profile: 'greedy,model=URL'", "set: {draft_model: URL}"]
)
def test_no_profile_key_lets_a_file_name_a_server(write, monkeypatch, line):
    monkeypatch.setattr(model_pool, "Workbench", None)
    write("s.yaml", f"prompt: w4\n{line.replace('URL', 'http://127.0.0.1:1/v1')}")
    decode("sweep", "--study", "s.yaml").refused("server")


def test_misaligned_references_are_refused_before_a_model_loads(write, monkeypatch):
    monkeypatch.setattr(model_pool, "Workbench", None)
    write("d/source.txt", "w4\nw5\nw6\n")
    write("d/target.txt", "w7\nw8\n")
    write("d/s.yaml", "prompts: source.txt\nreferences: target.txt")
    decode("sweep", "--study", "d/s.yaml").refused("d/target.txt ends at line 2", "needs 3")


def test_a_file_reads_a_benchmark_as_the_flags_do(write):
    write("d/t.csv", "".join(f"w{4 + number},w8;w9\n" for number in range(6)))
    lines = "prompts: t.csv\ncolumns: [prompt, reference]\nsplit: {reference: ;}\nshots: 1\nshots_from: t.csv\nlimit: 3"
    found = records("--study", write("d/s.yaml", f"{lines}\nmodel: ../tiny\nprofile: top_p\nseed: 5"))
    flags = "--columns=prompt,reference", "--split=reference=;", "--shots=1", "--shots-from=d/t.csv", "--limit=3"
    assert essence(found) == essence(records("--prompts=d/t.csv", *flags, "-mtiny", "-ptop_p", "--seed=5"))
    assert (len(found), found[0]["reference"]) == (3, ["w8", "w9"])


def test_a_missing_or_empty_study_and_one_that_would_be_overwritten(write):
    decode("sweep", "--study", "gone.yaml").refused("gone.yaml")
    decode("sweep", "--study", "tiny").refused("not a regular file")
    decode("sweep", "--study", write("s.yaml", "# Nothing.\n")).refused("is empty")
    decode("sweep", "--study", write("s.yaml", BASE), "--save-study", "s.yaml", "--overwrite").refused("also an input")
    assert Path("s.yaml").read_text() == BASE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it(write, encoding):
    text = BASE + "profile: greedy\nstop: café crème\ntemplate: |-\n  w9\n  {prompt}\n"
    clean = records("--study", write("s.yaml", text))
    assert essence(records("--study", write("s.yaml", text.replace("\n", "\r\n").encode(encoding)))) == essence(clean)


@pytest.mark.parametrize(
    "flags",
    [
        ["-p", "top_p,top_p=0.5|0.9", "-p", "mine.yaml,top_k=3", "--grid", "temperature=0.5,2", "-n", "2"],
        ["-p", "sample", "--template", "w9 {prompt}", "--template=#: {prompt}\n", "--no-chat", "--stop", "null"],
        ["-p", "sample", "--template", "{prompt}", "--template-name", "1", "--set", 'stop_strings=["a,b"]'],
        ["-p", "sample", "--prefix", "", "--alternatives", "0", "--grade", "exact", "--wrong", "--dtype", "float32"],
    ],
)
def test_a_saved_study_repeats_the_run_with_its_picked_seed(write, monkeypatch, flags):
    write("mine.yaml", "strategy: sample")
    Path("studies").mkdir()
    first = records(*FLAGS, *flags, "--save-study", "studies/s.yaml")
    monkeypatch.chdir("studies")
    again = records("--study", "s.yaml")
    assert essence(first) == essence(again)
    assert first[0]["study"] == again[0]["study"]
    records("--study", "s.yaml", "--save-study", "again.yaml")
    assert yaml.safe_load(Path("again.yaml").read_text()) == yaml.safe_load(Path("s.yaml").read_text())


def test_what_a_file_cannot_hold_is_left_in_its_first_comment(register):
    shutil.copy(Path(__file__).parents[1] / "released/plugin_1.py", "p.py")
    flags = "--plugin", "p.py", "--grade", "command:cat\n", "--dry-run", "--save-study", "s.yaml"
    assert "cannot hold" in decode("sweep", *FLAGS, *flags).err
    comment, *lines = Path("s.yaml").read_text().splitlines()
    assert comment.endswith(r"decode sweep --study s.yaml --grade 'command:cat\n' --plugin p.py")
    assert set(yaml.safe_load("\n".join(lines))) == {"schema", "prompts", "field", "model", "max_new_tokens", "seed"}


def test_each_model_has_its_own_revision_and_a_saved_study_pins_it(monkeypatch, write):
    asked = {}

    def load(name, revision, **_):
        asked[name] = revision
        bench = tiny.tiny_bench("gpt2")
        monkeypatch.setitem(bench.runtime, "model", name)
        monkeypatch.setitem(bench.runtime, "revision", "0123")
        return bench

    monkeypatch.setattr(model_pool, "Workbench", load)
    monkeypatch.setattr(model_pool, "bytes_to_load", lambda *_: 0)
    records("w4", "-p", "greedy", "-m", "own/a", "--save-study", "s.yaml")
    records("--study", "s.yaml")
    assert asked == {"own/a": "0123"}

    write("s.yaml", "prompt: w4\nprofile: greedy\nmodel: [own/a, own/b, own/c]\nrevision: {own/a: v1, own/b: v2}")
    records("--study", "s.yaml")
    assert asked == {"own/a": "v1", "own/b": "v2", "own/c": None}
    records("--study", "s.yaml", "-m", "own/b", "-m", "own/d")
    assert (asked["own/b"], asked["own/d"]) == ("v2", None)
    records("--study", "s.yaml", "--grid", "model=own/a,own/e")
    assert (asked["own/a"], asked["own/e"]) == (None, None)

    write("s.yaml", "prompt: w4\nprofile: greedy\nmodel: own/a\nrevision: v3")
    for name in "own/a", "own/b":
        records("--study", "s.yaml", "-m", name)
    assert (asked["own/a"], asked["own/b"]) == ("v3", None)
    decode("compare", "w4", "-m", "own/a", "--revision", "own/b=v1").refused("MODEL=REVISION")


def test_a_study_resumes_and_then_writes_its_reports_again(write):
    write("s.yaml", BASE + "profile: top_p\nout: r.jsonl\nreport: [t.tex, t.json]")
    assert decode("sweep", "--study", "s.yaml").status == 0
    whole, table = Path("r.jsonl").read_text().splitlines(), Path("t.tex").read_text()
    assert r"\toprule" in table
    assert json.loads(Path("t.json").read_text())["profiles"][0]["outputs"] == 12
    decode("sweep", "--study", "s.yaml").refused("t.tex exists")
    write("r.jsonl", "\n".join(whole[:5]))
    write("t.tex", "old")
    assert decode("sweep", "--study", "s.yaml", "--resume").status == 0
    assert essence(list(map(json.loads, Path("r.jsonl").read_text().splitlines()))) == essence(
        list(map(json.loads, whole))
    )
    assert r"\toprule" in Path("t.tex").read_text()


@pytest.mark.parametrize("flag", ["--report", "--save-study"])
def test_resuming_replaces_no_file_that_the_job_did_not_begin_with(write, flag):
    command = "sweep", *FLAGS, "-pgreedy", "-o", "r.jsonl", "--resume"
    assert decode(*command).status == 0
    decode(*command, flag, write("notes.md", "mine")).refused("notes.md exists", "delete it")
    assert Path("notes.md").read_text() == "mine"


def test_resuming_refuses_a_reference_that_is_another_object(write):
    command = "sweep", "--prompts=j.jsonl", "-mtiny", "-pgreedy", "--grade=json", "-o", "r.jsonl", "--resume"
    write("j.jsonl", '{"prompt": "w4", "reference": {"a": 1}}')
    assert decode(*command).status == decode(*command).status == 0
    write("j.jsonl", '{"prompt": "w4", "reference": {"a": 2}}')
    decode(*command).refused("or its reference, differs")


def test_a_dry_run_checks_and_counts_what_a_run_would(write):
    command = "sweep", *FLAGS, "-ptop_p", "-pgreedy", "--dry-run"
    assert "--format" not in decode(*command, "--report=x.foo").refused(".foo", ".tex")
    decode(*command, "--revision=other=v1").refused("MODEL=REVISION")
    assert "4 cells on 12 prompts: 48 records" in decode(*command, "--match=entropy=1,2,3").out
    assert decode("sweep", "--study", write("s.yaml", BASE + "grade: 'regex:Command: (.*)'"), "--dry-run").status == 0


def test_options_that_the_model_never_sees_lettered_keep_their_references(write):
    choices = {"text": ["w5", "w6", "w7"], "label": ["1", "2", "3"]}
    rows = [{"prompt": f"w{10 + at}", "choices": choices, "reference": one} for at, one in enumerate(["w6", "w7", "1"])]
    write("c.jsonl", "\n".join(map(json.dumps, rows)))
    for shots in 0, 1:
        result = decode("sweep", "--prompts=c.jsonl", "-mtiny", "-pclassify", f"--shots={shots}")
        assert [record["reference"] for record in result.records] == ["w6", "w7", "A"]
        assert "becomes its letter" in result.err


def test_examples_read_an_index_as_the_grader_does(write):
    rows = [{"prompt": f"w{10 + at}", "choices": ["w5", "w6", "w7"], "reference": at} for at in (1, 2, 3)]
    write("c.jsonl", "\n".join(map(json.dumps, rows)))
    last = records("--prompts=c.jsonl", "-mtiny", "-pclassify", "--shots=2")[-1]
    assert "w11 w6" in last["rendered_prompt"]


def test_a_study_of_the_first_release_still_runs():
    shutil.copy(Path(__file__).parents[1] / "released/study-1.yaml", "s.yaml")
    assert names(records("--study", "s.yaml"))[:3] == [
        "greedy,template=plain",
        "greedy,template=framed",
        "top_p,top_p=0.5,temperature=0.7,template=plain",
    ]


@pytest.mark.real
@pytest.mark.parametrize("example", sorted((SHIPPED / "studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_examples_run_as_typed(example, monkeypatch):
    [command] = [line.split()[2:] for line in example.read_text().splitlines() if line.startswith("#   decode")]
    monkeypatch.chdir(SHIPPED.parent)
    found = records(*command[1:], "--max-new-tokens", 3, command=command[0])
    assert len(names(found)) > 1
    assert not any(record["error"] for record in found)


def test_a_report_says_that_one_cell_had_examples(write):
    for name, shots in ("plain", 0), ("taught", 2):
        assert decode("sweep", *FLAGS, f"-pgreedy,name={name}", "--shots", shots, "-o", f"{name}.jsonl").status == 0
    result = decode("report", "plain.jsonl", "taught.jsonl", "--best=taught", "--save=best.yaml", "--format=json")
    assert [cell["settings"]["shots"] for cell in json.loads(result.out)["profiles"][:2]] == [None, 2]
    assert "# - the 2 examples of --shots" in Path("best.yaml").read_text()


def test_a_sweep_says_what_its_figure_lacks(model):
    axes = *FLAGS, "-ptop_p", "--x=entropy"
    assert "add --report FILE.svg" in decode("sweep", *axes, "--y=diversity").err
    decode("sweep", *axes, "--y=coherence").refused("--judge")
    result = decode("sweep", *axes, "--y=coherence", "--judge", model, "--report=f.svg")
    assert "none is written" not in result.err
    assert "coherence" in Path("f.svg").read_text()


def test_a_winner_whose_required_key_is_off_is_saved_as_a_valid_profile():
    assert decode("sweep", *FLAGS, "-p", "top_p,top_p=1.0", "-o", "r.jsonl").status == 0
    assert decode("report", "r.jsonl", "--best=top_p,top_p=1.0", "--save=best.yaml").status == 0
    assert records("w4", "-p", "best.yaml", command="run")[0]["settings"]["top_p"] == 1


def test_classify_is_tuned_and_lists_its_mistakes_without_a_rule(write):
    write("c.csv", "prompt,reference\n" + "".join(f"w{10 + number},w{5 + number % 2}\n" for number in range(20)))
    write("s.yaml", "prompts: c.csv\nmodel: tiny\nprofile: classify\nset: {choices: [w5, w6]}\nwrong: true\nseed: 0")
    assert "missed" in decode("sweep", "--study=s.yaml").err
    assert "accuracy" in decode("tune", "--study=s.yaml", "--grid=choice_length=none,tokens").out
