"""`--grade math`, which runs math-verify in a process of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import decodecli
from decodecli.decoding.answers import equivalence
from tests.support.command import decode

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rule():
    return equivalence.math_rule()


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        (r"So \boxed{\dfrac{\sqrt2}{2}} after 3 steps.", r"\frac{1}{\sqrt{2}}", True),
        ("The answer is x^2 + 2x + 1.", "(x+1)^2", True),
        ("The answer is 2ab + c.", "$c+2ab$", True),
        (r"The roots are $x = 1$ and $x = -2$.", "-2, 1", True),
        (r"\boxed{1} or \boxed{-2}", "-2, 1", True),
        (r"\boxed{1}. No, the answer is **\(\frac12\)**.", r"We halve it to get \boxed{0.5}.", True),
        ("The answer is 3√2.", r"\sqrt{18}", True),
        ("-1 + sqrt(3)", r"\sqrt3 - 1", True),
        ("The answer is 2 1/2 cups.", r"\frac52", True),
        (r"\boxed{12\,500}", "12500", True),
        (r"\boxed{\textbf{(C)}\ 42}", "42", True),
        ("The answer is 74°.", r"74^\circ", True),
        ("He paid $900 + $270 = $1,170.", "1170", True),
        ("The answer is 25%.", r"\frac14", True),
        ("She earns **$96** over 4 days.", "96 dollars", True),
        ("She makes 9 * 2 = $<<9*2=18>>18 a day", "A: 18", True),
        ("The answer is 5 (2 + 3).", "5", True),
        ("The answer is Evelyn.", r"\text{Evelyn}", True),
        (r"\boxed{2x + 1 = 5}", "5", True),
        (r"\boxed{5}", "2x + 1 = 5", False),
        (r"\boxed{2}", "2ab", False),
        ("It is 2.", r"3\sqrt{2}", False),
        ("It is 3.", r"3\sqrt{2}", False),
        ("The answer is (2, 1).", "(1, 2)", False),
        ("The answer is 3 or 4.", "3", False),
        (r"\boxed{2, 100}", "2100", False),
        (r"\boxed{\frac{3}{@} 4}", "4", False),
        (r"\boxed{6.6 \times 10^{-34}}", r"1.6 \times 10^{-19}", False),
    ],
)
def test_equal_formulas_match_in_any_notation(rule, text, reference, is_right):
    assert rule.matches(rule.find(text), rule.expected(reference)) == is_right


def test_only_different_statements_are_ambiguous(rule):
    texts = [
        r"\boxed{x + \dfrac12}. The answer is $x+\frac{1}{2}$.",
        r"\boxed{x}. The answer is $y$.",
        "It is 3 in 4 days.",
    ]
    assert [rule.extract(text).is_ambiguous for text in texts] == [False, True, True]


def test_a_timeout_is_named_and_the_rest_are_graded_on_any_thread(monkeypatch, caplog, capfd):
    """The three ways of writing a quarter also make one majority, against the two equal wrong answers."""
    monkeypatch.setattr(equivalence, "MATH_SECONDS", 1.0)
    formulas = ["3", "3", "9^{9^{9^{9}}} - 9^{9^{9^{8}}}", "0.25", r"\frac14", "2^{-2}"]
    records = [
        {"id": 1, "index": at, "text": rf"\boxed{{{one}}}", "reference": "1/4"} for at, one in enumerate(formulas)
    ]
    with ThreadPoolExecutor() as pool:
        metrics = pool.submit(decodecli.report, records, grade="math").result().profiles[0].metrics
    assert (metrics["accuracy"].value, metrics["majority_at_6"].value) == (50, 100)
    assert "count as wrong; their records are record 3" in caplog.text
    assert capfd.readouterr().out == ""


def test_a_sweep_without_math_verify_is_refused_before_it_decodes(save, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    prompts = save([{"prompt": "w1", "reference": 1}])
    decode("sweep", "--prompts", prompts, "-m", model, "--grade", "math", "-o", "out.jsonl").refused("decodecli[math]")
    assert not Path("out.jsonl").exists()
