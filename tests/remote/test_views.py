"""Views, formats and reports of records in which a server has left fields null."""

import csv
import json
import re
from pathlib import Path

import pytest

import decodecli
from decodecli.study.names import distinguishing_parts, short_names
from tests.remote.conftest import Raw, answer, prompt_in
from tests.support.command import decode

NOTHING = re.compile(r"\bNone\b|\bnan\b|\binf\b")


@pytest.fixture
def models(serve, model):
    """A local model, and servers that give ids and scores, scores alone, and text alone."""
    bare = serve("openai")
    bare.intercept = answer({"content": "A heron", "reasoning_content": "Hmm"})
    ollama = serve("ollama")
    ollama.intercept = lambda body, _: prompt_in(body) == "w6" and Raw(400, "no")
    return {"local": str(model), "ids": serve().url, "scores": ollama.url, "bare": bare.url}


def flags(models):
    return [word for name in models.values() for word in ("-m", name)]


@pytest.mark.parametrize("view", ["table", "table --full", "table --tree", "table --isolate", "csv", "html", "text"])
def test_every_view_of_a_comparison(models, write, view):
    job = "compare", "--prompts", write("p.txt", "w4\nw6\n"), "-p", "sample", "-n", 2, "--max-new-tokens", 5
    result = decode(*job, *flags(models), "--format", *view.split(), columns=200)
    assert (result.status, result.err.count("error:"), "heron" in result.out) == (1, 2, True)
    assert not NOTHING.search(result.out)


@pytest.mark.parametrize("kind", ["ids", "scores", "bare"])
def test_every_view_of_one_record(models, write, kind):
    outs = [decode("run", "Hi", "-m", models[kind], "--format", "table", "--full").out]
    outs += [decode("run", "Hi", "-p", "sample", "-n", 2, "-m", models[kind], "--format", "table").out]
    assert decode("run", "Hi", "-m", models[kind], "-o", "out.jsonl").status == 0
    [output] = decodecli.load("out.jsonl")
    outs += [decode("show", "out.jsonl", *more).out for more in ([], ["--tree"], ["--full"])] + [output._repr_html_()]
    assert output.to_dict() == json.loads(Path("out.jsonl").read_text())
    for out in outs:
        assert "heron" in out
        assert not NOTHING.search(out)
        assert not re.search("entropy|kept|first token  ", out)
        assert kind != "bare" or not re.search(r"logprob|\d tokens?\b|\d%", out)
    [row] = csv.DictReader(decode("show", "out.jsonl", "--format", "csv").out.splitlines())
    assert (row["length"], row["logprob"]) == {"ids": ("4", "-2.0"), "scores": ("4", "-1.5"), "bare": ("", "")}[kind]


def test_one_report_has_local_models_and_servers_and_no_made_up_number(models, write):
    prompts = write("p.csv", "prompt,reference\nw4,A heron\nw5,A heron\n")
    job = "sweep", "--prompts", prompts, "-p", "greedy", "--max-new-tokens", 5, "--grade", "exact", *flags(models)
    result = decode(*job, "-o", "out.jsonl")
    assert (result.status, models["ids"].split("/")[2] in result.out, "=http" in result.out) == (0, True, False)
    report = decodecli.report("out.jsonl", grade="exact")
    rows = {row.model: {name: one.value for name, one in row.metrics.items()} for row in report.profiles}
    names = "accuracy", "length", "mean_logprob"
    assert [[rows[models[kind]].get(name) for name in names] for kind in ("ids", "scores", "bare")] == [
        [0, 4, -0.5],
        [0, 4, -0.5],
        [100, None, None],
    ]
    assert ["rows_per_prompt" in rows[name] for name in models.values()] == [True, False, False, False]
    for output_format in ("table", "html", "csv"):
        assert "None" not in decode("report", "out.jsonl", "--grade", "exact", "--format", output_format).out


def test_a_winner_on_a_server_is_saved_without_the_url_as_its_model(models, write):
    assert decode("run", "Hi", "-m", models["ids"], "-o", "out.jsonl").status == 0
    assert decode("report", "out.jsonl", "--best", "greedy", "--save", "best.yaml").status == 0
    assert not re.search("^model:", Path("best.yaml").read_text(), re.MULTILINE)
    assert decode("run", "Hi", "-p", "best.yaml", "-m", models["ids"]).out == "A grey heron\n"


def test_a_local_record_with_a_null_score_is_still_damaged(model, write):
    [record] = decode("run", "w4", "-m", model, "--max-new-tokens", 1, "--format", "jsonl").records
    record["tokens"][0]["rank"] = None
    decode("show", write("out.jsonl", json.dumps(record))).refused("damaged record")


def test_long_paths_and_urls_are_shortened_in_labels():
    files = ["/data/models/smollm2-Q4_0.gguf", "/data/models/smollm2-Q8_0.gguf"]
    every = [*files, "Own/Smol", "http://localhost:8080/v1", "https://host/api/v1#own/big:8b"]
    short = ["smollm2-Q4_0.gguf", "smollm2-Q8_0.gguf", "Smol", "localhost:8080", "host#big:8b"]
    assert list(distinguishing_parts(files).values()) == ["Q4_0", "Q8_0"]
    assert list(distinguishing_parts(every).values()) == short
    assert list(short_names(f"a,model={one},x=1" for one in every).values()) == [f"a,model={one},x=1" for one in short]
    assert list(distinguishing_parts(["/a/x/m.gguf", "/a/y/m.gguf"]).values()) == ["x", "y"]
