"""`--format latex`, compiled with pdflatex."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.render.reports import BASELINE, cell, crowded, lines, samplers
from tests.support.command import decode

AWKWARD = "[x] \\input{no} $a_b^c$ #1 & 5% ~ <|> \"q\" `t` ''u'' -- ^^M é e\u0301 ą þ α 中 😀 \x1b"  # noqa: RUF001


@pytest.fixture
def latex(write):
    def run(records, *flags):
        result = decode("report", write("r.jsonl", lines(records)), *flags, "--format", "latex")
        assert result.status == 0
        return result.out

    return run


def complaints(tables, size):
    if not shutil.which("pdflatex"):
        pytest.skip("no pdflatex on PATH")
    preamble = rf"\documentclass[{size}]{{article}}\usepackage{{booktabs}}"
    Path("paper.tex").write_text(f"{preamble}\\begin{{document}}\n{tables}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "paper.tex"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    log = Path("paper.log").read_text(errors="replace")
    return done.returncode, re.findall(r"(?m)^(?:!|Overfull|Missing character|.*(?:too large|multiply)).*", log)


@pytest.mark.parametrize("size", ["10pt", "12pt"])
def test_crowded_tables_of_awkward_text_compile_and_fit_the_page(latex, size):
    flags = "--grade", "number", "--baseline", BASELINE, "--by", "topic", "--wrong", "--metrics", "accuracy,perplexity"
    assert complaints(latex(crowded(AWKWARD), *flags), size) == (0, [])


def test_awkward_names_and_extreme_numbers_compile(latex):
    records = samplers() + cell(AWKWARD, logprob=-20, settings={}) + cell("W" * 90)
    tables = latex(records, "--metrics", "all", "--baseline", "greedy")
    assert re.search(r"4\.85\$\\times10\^\{8\}\$", tables)
    assert complaints(tables, "11pt") == (0, [])


def test_a_table_has_minus_signs_a_label_and_a_plain_caption(latex):
    tables = latex(cell("top-5", logprob=-2, model="m") + cell("b", model="m"), "--metrics", "mean_logprob,words")
    assert re.search(r"\ntop-5.* & \$-\$2\.00 & \[\$-\$2\.\d\d, \$-\$1\.\d\d\] & 5\.0 & ", tables)
    assert "\\caption{Results for m, 3 prompts. Brackets are 95\\% confidence intervals." in tables
    assert "\\label{tab:mean-logprob}" in tables


def test_labels_are_distinct(latex):
    labels = re.findall(r"\\label\{(.*)\}", latex(crowded(), "--grade", "number", "--wrong"))
    assert len(labels) == len(set(labels)) == 9
    assert all(re.fullmatch("tab:[a-z0-9-]+", label) for label in labels)


def test_the_engines_metrics_come_only_when_asked_for(latex, write):
    records = [*cell("a", timing={"rows": 3, "decode_seconds": 1}), *cell("b", timing={"rows": 9, "decode_seconds": 2})]
    assert "tokens/s" in decode("report", write("r.jsonl", lines(records))).out
    assert not re.search("tokens/s|rows|needs", latex(records, "--baseline", "a"))
    assert "tokens/s & " in latex(records, "--metrics", "tokens/s")


def test_text_is_escaped_and_a_missing_character_is_not_dropped(latex):
    assert r"\textbackslash{}input\{a\} -{}- é {[}U+4E2D] " in latex(cell("\\input{a} -- é 中"))


def test_only_the_references_lose_an_empty_row(latex):
    records = [*cell("a", reference="w0 w1"), {"profile": "server", "text": "w0"}]
    assert "\nreferences & " in latex(records, "--metrics", "mean_logprob,words")
    tables = latex(records, "--metrics", "mean_logprob", "--x", "words", "--y", "diversity")
    assert ("\nserver & " in tables, "\nreferences & " in tables) == (True, False)


def test_a_printed_name_does_not_repeat_its_profile(latex):
    names = "top_p,top_p=0.5", "min_p,seed=1,min_p=0.1", "sample,top_k=3"
    tables = latex([record for name in names for record in cell(name)])
    for name in r"top\_p=0.5", r"min\_p=0.1,seed=1", r"sample,top\_k=3":
        assert f"\n{name} & " in tables
