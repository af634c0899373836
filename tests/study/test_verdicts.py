"""What a graded report says, and how it is laid out."""

import csv
import io
import json
from itertools import combinations
from pathlib import Path

import pytest

import decodecli
from decodecli.render import plots
from tests.support import tiny
from tests.support.browser import opened
from tests.support.command import decode


def cell(name, right, prompts=40, tokens=3, **more):
    """The records of a cell that gets its first `right` prompts right."""
    own = {"profile": name, "reference": 1, "token_ids": [7] * tokens, "finish_reason": "eos", **more}
    return [
        {"id": at, "prompt": f"sum {at}", "text": "1" if at < right else "2", "fields": {"odd": at % 2}, **own}
        for at in range(prompts)
    ]


def grid(models=("lab/ferry-135M-chat",)):
    """Ten cells, the last of them best."""
    records = []
    for at in range(10):
        model = models[at % len(models)]
        settings = {"top_p": [0.5, 0.8, 0.9, 0.95, 1.0][at // 2], "temperature": [0.7, 1.3][at % 2]}
        name = ",".join(["top_p", *(f"{key}={value}" for key, value in settings.items())])
        records += cell(name, 10 + at, tokens=20 + at % 3, model=model, settings=settings, timing={"rows": 30 + at})
    return records


def shown(*arguments, **more):
    result = decode("report", "r.jsonl", "--grade", "number", *arguments, **more)
    assert result.status == 0
    return result.out


@pytest.mark.parametrize("models", [["lab/ferry-135M-chat"], ["lab/ferry-135M-chat", "lab/ferry-360M-chat"]])
@pytest.mark.parametrize("flags", [[], ["--baseline", "top_p,top_p=0.5,temperature=0.7"]])
def test_ten_cells_fit_one_screen_best_first(save, models, flags):
    save(grid(models))
    lines = shown(*flags, columns=80).splitlines()
    assert len(lines) <= 24
    assert lines[0].startswith("top_p,top_p=1.0,temperature=1.3 has the highest accuracy, 47.5%")
    assert all(model in " ".join(lines) for model in models)
    rows = lines[next(at for at, line in enumerate(lines) if line.startswith("─")) + 1 :][:10]
    assert [f"{100 * (19 - at) / 40:.1f}" in row for at, row in enumerate(rows)] == [True] * 10
    assert ["★" in row for row in rows] == [True] + [False] * 9
    assert ("360M" in rows[0]) == (len(models) == 2)


def test_constant_columns_are_left_out_and_the_star_follows_the_metric(save):
    save(cell("cheap", 10) + cell("good", 30, tokens=9))
    assert ("good ★" in shown(), "tokens/prompt" in shown(), "answered" in shown()) == (True, True, False)
    assert "cheap ★" in shown("--sort", "tokens/prompt")
    assert "answered" in shown("--metrics", "accuracy,answered")
    assert "diversity" not in shown("--metrics", "accuracy")


def test_rows_per_prompt_is_shown_only_on_request_but_always_saved(save):
    save(grid())
    assert "rows" not in shown(columns=200)
    assert "rows/prompt" in shown("--metrics", "accuracy,rows/prompt")
    assert "rows_per_prompt" in shown("--format", "csv")


def test_a_tie_has_no_star_and_saves_nothing(save):
    save(cell("a", 10) + cell("b", 10))
    result = decode("report", "r.jsonl", "--grade", "number", "--save", "best.yaml")
    assert (result.status, "★" in result.out, Path("best.yaml").exists()) == (1, False, False)


def test_the_verdict_also_compares_the_best_with_the_baseline():
    report = decodecli.report(cell("a", 2) + cell("b", 29) + cell("c", 30), grade="number", baseline="a")
    assert "over b, 2.5 points" in report.verdict.sentence
    assert report.verdict.sentence.endswith("is beyond noise.")


def test_python_gives_what_the_command_prints_and_shows_in_a_notebook(save):
    records = cell("<b>", 10) + cell("b", 30)
    save(records)
    report = decodecli.report(records, grade="number", baseline="b", by="odd", wrong=True)
    assert report.to_dict() == json.loads(shown("--baseline", "b", "--by", "odd", "--wrong", "--format", "json"))
    assert ("&lt;b&gt;" in report._repr_html_(), "<b>" in report._repr_html_()) == (True, False)


def test_by_breaks_the_result_down():
    [row, _] = decodecli.report(cell("a", 3, prompts=8), grade="number", by="odd").profiles
    assert {value: (part.prompts, part.metrics["accuracy"].value) for value, part in row.by.items()} == {
        "0": (4, 50),
        "1": (4, 25),
    }


def test_wrong_lists_misses_or_disagreements(save):
    save(cell("a", 2, prompts=5) + cell("b", 4, prompts=5))

    def listed(*flags):
        rows = csv.DictReader(io.StringIO(shown("--wrong", "--format", "csv", *flags)))
        return [(row["profile"], row["prompt"], row["answer"]) for row in rows]

    assert listed() == [("a", "sum 2", "2"), ("a", "sum 3", "2"), ("a", "sum 4", "2"), ("b", "sum 4", "2")]
    assert listed("--baseline", "a") == [("b", "sum 2", "1"), ("b", "sum 3", "1")]
    assert "b against a: worse on 0, better on 2" in shown("--wrong", "--baseline", "a")


def test_each_swept_key_has_a_column(save):
    save(grid())
    *_, last = csv.DictReader(io.StringIO(shown("--format", "csv", "--metrics", "answered")))
    found = json.loads(shown("--format", "json"))
    assert found["profiles"][1]["settings"] == {"top_p": 0.5, "temperature": 1.3}
    assert (last["top_p"], last["temperature"]) == ("1.0", "1.3")


def test_markdown_and_latex_keep_names_as_text(save):
    save(cell("a|b_c & 5% *x*", 30) + cell("d", 10))
    shown("-o", "r.md")
    shown("-o", "r.tex")
    assert r"| a\|b_c \& 5% \*x\* ★ | 75.0 |" in Path("r.md").read_text()
    assert r"a\textbar{}b\_c \& 5\% {*}x{*} $\star$ & 75.0 &" in Path("r.tex").read_text()


@pytest.mark.parametrize(("ending", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_a_figure_has_the_format_of_its_ending(save, ending, start):
    save(cell("a", 10) + cell("b", 30, tokens=9))
    shown("-o", f"figure.{ending}")
    assert Path(f"figure.{ending}").read_bytes().startswith(start)


def test_an_ending_that_cannot_be_written_is_refused(save):
    decode("report", save(cell("a", 1)), "-o", "figure.docx").refused(".docx", ".pdf")
    assert not Path("figure.docx").exists()


def test_labels_do_not_collide():
    records = [record for at in range(10) for record in cell(f"top_p,top_p=0.{at}", 20 + at % 2, tokens=5 + at // 9)]
    _, figure = next(plots._figures(decodecli.report(records, grade="number"), linked=False))
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert len(boxes) == 10
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_one_profile_under_two_models_is_two_cells():
    records = cell("greedy", 10, model="lab/small") + cell("greedy", 30, model="lab/large")
    report = decodecli.report(records, grade="number", baseline="greedy,model=small")
    assert [row.name for row in report.profiles[:2]] == ["greedy,model=lab/small", "greedy,model=lab/large"]
    assert (report.swept, report.profiles[1].differences["accuracy"].value) == (["model"], 50)


def test_a_local_model_is_known_by_its_files():
    def records(first, second):
        return [{"id": at, "text": "a", "runtime": runtime} for at, runtime in enumerate((first, second))]

    here = {"model": "m", "fingerprint": "1"}
    assert len(decodecli.report(records(here, here | {"model": "./m/"})).profiles) == 1
    with pytest.raises(decodecli.DecodeError, match="other weights"):
        decodecli.report(records(here, here | {"fingerprint": "2"}))


def test_under_a_swept_template_an_id_has_a_prompt_in_each_cell():
    records = [
        {"id": 1, "profile": name, "template": f"{name}: {{prompt}}", "prompt": f"{name}: sum", "text": "2"}
        for name in "QP"
    ]
    report = decodecli.report([record | {"reference": 1} for record in records], grade="number", wrong=True)
    assert (report.swept, [row.wrong[0].prompt for row in report.profiles[:2]]) == (["template"], ["Q: sum", "P: sum"])


@pytest.mark.parametrize("key", ["prefix", "chat", "seed", "tools", "chat_template_kwargs"])
def test_a_setting_that_varies_by_prompt_leaves_a_cell_whole(key):
    records = [{"id": at, "text": "a", "settings": {key: value}} for at, value in enumerate([None, [{"a": 1}], True])]
    assert [(row.name, row.prompts) for row in decodecli.report(records).profiles] == [("outputs", 3)]


def test_a_killed_jobs_file_names_resume(model, write):
    record = decode("run", "w4", "-m", model, "--format", "jsonl").out
    decode("report", write("r.jsonl", record + record[:50])).refused("--resume")


def test_costs_count_the_candidates_that_a_vote_threw_away():
    bench = decodecli.Workbench(tiny.folder("gpt2"))
    keys = {"extends": "sample", "num_return_sequences": 4, "max_new_tokens": 5, "seed": 0}
    samples = list(bench.generate("w4", keys, isolate=True))
    voted = list(bench.generate("w4", keys, select="vote", isolate=True))
    spent = [sum(len(one.tokens) for one in samples), pytest.approx(sum(one.timing.rows for one in samples))]
    for outputs in (samples, voted):
        metrics = decodecli.report(outputs).profiles[0].metrics
        assert [metrics["tokens_per_prompt"].value, metrics["rows_per_prompt"].value] == spent


@pytest.fixture
def job(model, save):
    prompts = save([{"prompt": f"w{n}", "reference": "w5"} for n in range(4, 8)], "p.jsonl")
    return ["sweep", "--prompts", prompts, "-m", model, "-p", "greedy", "-p", "top_p", "--max-new-tokens", 4]


def test_a_graded_sweep_ends_with_the_graded_report(job):
    assert decode(*job, "--grade", "number", "-o", "r.jsonl").out == shown()


def test_a_sweeps_page_leads_with_the_report(job):
    assert decode(*job, "--grade", "contains", "-o", "r.html").status == 0
    with opened(Path("r.html")) as page:
        assert "accuracy" in page.locator("main > p").first.inner_text()
        assert page.locator("article").count() == 8
        assert page.locator(".chart").first.bounding_box()["y"] < page.locator("article").first.bounding_box()["y"]


def test_a_sweep_loses_no_record_to_its_grader(job):
    for name in ("r.jsonl", "r.html"):
        decode(*job, "--grade", "command:exit 3", "-o", name).refused("status 3", status=1)
    assert len(list(decodecli.load("r.jsonl"))) == Path("r.html").read_text().count("<article>") == 8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--grade", "numbr"], ["did you mean number"]),
        (["--grade", "number", "--field", "reference="], ["no prompt has a reference"]),
        (["--baseline", "gredy"], ["did you mean greedy"]),
        (["--sort", "diverse"], ["did you mean diversity"]),
        (["--metrics", "pass@2"], ["needs --grade"]),
        (["--wrong"], ["needs --grade"]),
    ],
)
def test_a_sweep_refuses_a_typo_before_the_model_loads(job, flags, words):
    job[4] = "./missing"
    decode(*job, *flags).refused(*words)
