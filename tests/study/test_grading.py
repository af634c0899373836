import json
import math
import shlex
import sys
from collections import Counter
from itertools import combinations, product
from statistics import fmean

import pytest

import decodecli
from decodecli.decoding import answers
from decodecli.decoding.answers import read_rule
from decodecli.errors import DecodeError
from tests.support.command import decode


def values(records, **options):
    row = decodecli.report(records, **options).profiles[0]
    return {name: estimate.value for name, estimate in row.metrics.items()}


def command(source):
    return f"command:{shlex.quote(sys.executable)} -S -c {shlex.quote(source)}"


@pytest.mark.parametrize(
    ("rule", "text", "answer"),
    [
        ("exact", "  Paris.\n", "paris"),
        ("exact", "STRASSE!", "strasse"),
        ("exact", "Cafe\u0301", "caf\xe9"),
        ("exact", "东京。", "东京"),
        ("exact", " ", None),
        ("number", "It costs $1,200.00.", "1200"),
        ("number", "pages 3-4", "4"),
        ("number", "It fell to -4 degrees", "-4"),
        ("number", "a loss of -$5.50", "-5.5"),
        ("number", "7 - 2 = <<7-2=5>>5\nA: 5", "5"),
        ("number", "1,2,3", "3"),
        ("number", "about .5 or 3/4", "0.75"),
        ("number", r"\frac{1}{2}", "0.5"),
        ("number", "1e3", "1000"),
        ("number", "-0.0", "0"),
        ("number", "12345678901234567890123456789012345", "12345678901234567890123456789012345"),
        ("number", "none at all", None),
        ("choice", "b", "B"),
        ("choice", "C) the moon", "C"),
        ("choice", "A ferry cannot fly, so the answer is (D).", "D"),
        ("choice", "I think it is B", "B"),
        ("choice", "Either B or C", None),
        ("choice", "A ferry left.", None),
        ("boxed", r"\boxed{1} or rather \boxed{\frac{x}{y + 1}}", r"\frac{x}{y+1}"),
        ("boxed", r"\boxed{\$1,000}", "1000"),
        ("boxed", r"\boxed{never closed", None),
        (r"regex:Answer: (\w+)", "Answer: no. Answer: yes", "yes"),
        (r"regex:\d*", "at 12 noon", "12"),
        ("json", '{"b": 1.0, "a": [true]}', '{"a": [true], "b": 1}'),
        ("json", "Here:\n```json\n[1]\n```", "[1]"),
        ("json", '{"a": ', None),
    ],
)
def test_a_rule_takes_the_answer(rule, text, answer):
    assert read_rule(rule).find(text) == answer


@pytest.mark.parametrize(
    ("rule", "text", "reference", "right"),
    [
        ("number", "So she has 18 left.", "9 * 2 = 18\n#### 18", True),
        ("number", "51", 51.0, True),
        ("number", "0", 0, True),
        ("number", "no idea", "unknown", False),
        ("exact", "bombay", ["Mumbai", "Bombay"], True),
        ("exact", "It is Paris", "Paris", False),
        ("contains", "It is PARIS, I think", "Paris.", True),
        ("contains", "a Parisian", "Paris", False),
        ("contains", "It is 3.5", 3, False),
        ("contains", "首都是北京市", "北京", True),
        ("boxed", r"\boxed{ x+1 }", "x + 1", True),
        (r"regex:is (\w+)", "It is red", "red", True),
        ("json", '{"a": 1, "b": 2}', {"b": 2, "a": 1}, True),
        ("json", "[1, 2]", [1, 2], True),
        ("json", "true", 1, False),
    ],
)
def test_an_output_is_compared_with_its_references(rule, text, reference, right):
    assert values([{"text": text, "reference": reference}], grade=rule)["accuracy"] == 100 * right


def test_failed_and_unanswered_outputs_are_wrong():
    records = [{"text": "1"}, {"text": "2"}, {"text": "hm"}, {"text": "1", "error": "out of memory"}]
    found = values([record | {"reference": 1} for record in records], grade="number")
    assert (found["accuracy"], found["answered"]) == (25, 50)


def test_every_prompt_weighs_the_same():
    records = [{"id": "a", "index": index, "text": "1", "reference": 1} for index in range(3)]
    assert values([*records, {"id": "b", "text": "2", "reference": 1}], grade="number")["accuracy"] == 50


def vote(texts):
    votes = Counter(text for text in texts if text != "hm")
    commonest = [text for text, count in votes.items() if count == max(votes.values())]
    return commonest.count("1") / max(len(commonest), 1)


@pytest.mark.parametrize("outputs", [2, 3, 5])
def test_pass_and_majority_equal_enumeration(outputs):
    every = sorted({tuple(sorted(texts)) for texts in product(["1", "2", "3", "hm"], repeat=outputs)})
    records = [
        {"profile": " ".join(texts), "id": 1, "index": index, "text": text, "reference": 1}
        for texts in every
        for index, text in enumerate(texts)
    ]
    sizes = sorted({size for size in (2, 4, outputs) if size <= outputs})
    names = [f"{family}_at_{size}" for family in ("pass", "majority") for size in sizes]
    rows = decodecli.report(records, grade="number", metrics=names).profiles
    for (texts, row), size in product(zip(every, rows, strict=False), sizes):
        subsets = list(combinations(texts, size))
        assert row.metrics[f"pass_at_{size}"].value == pytest.approx(100 * fmean("1" in one for one in subsets))
        assert row.metrics[f"majority_at_{size}"].value == pytest.approx(100 * fmean(map(vote, subsets)))


def test_a_majority_among_very_many_subsets_is_seeded_and_close():
    records = [{"id": 1, "index": index, "text": "1" if index < 20 else "2", "reference": 1} for index in range(32)]
    chances = [math.comb(20, right) * math.comb(12, 8 - right) / math.comb(32, 8) for right in range(9)]
    first, again, other = (values(records, grade="number", seed=seed)["majority_at_8"] for seed in (0, 0, 1))
    assert first == again != other
    assert first == pytest.approx(100 * (sum(chances[5:]) + chances[4] / 2), abs=4)


def test_a_field_or_a_function_grades():
    records = [
        {"text": "a", "reference": "a", "ok": True, "fields": {"judge": {"score": 0.5}}},
        {"text": "b", "reference": "c", "ok": False, "fields": {"judge": {"score": 0}}},
    ]
    grades = ["field:ok", "field:judge.score", lambda record: record["ok"], lambda text, reference: text == reference]
    assert [values(records, grade=grade)["accuracy"] for grade in grades] == [50, 25, 50, 50]


def test_a_function_that_fails_names_the_record():
    with pytest.raises(DecodeError, match=r"record 1: .*KeyError"):
        decodecli.report([{"text": "a"}], grade=lambda record: record["missing"])
    with pytest.raises(DecodeError, match="returned None"):
        decodecli.report([{"text": "a"}], grade=lambda record: None)


def test_a_command_reads_every_record_in_one_process():
    source = "import json, sys\nfor at, line in enumerate(sys.stdin): print(json.loads(line)['text'] == str(at))"
    records = [{"text": str(at if at % 4 else -1), "padding": "x" * 1000} for at in range(200)]
    assert values(records, grade=command(source))["accuracy"] == 75


@pytest.mark.parametrize(
    ("grade", "words", "status"),
    [
        ("numbr", ["did you mean number"], 2),
        ("regex:(", ["not a valid pattern"], 2),
        ("regex:", ["needs a pattern"], 2),
        ("number", ["no record has a reference"], 2),
        ("field:corect", ["r.jsonl:1", "did you mean correct"], 2),
        ("field:correct", ["r.jsonl:1", "from 0 to 1"], 2),
        ("command:echo broken >&2; exit 3", ["status 3", "broken"], 1),
        ("command:echo 1", ["1 lines for 2 records"], 1),
        ("command:yes 1", ["more lines"], 1),
        ("command:echo 1; echo maybe", ["r.jsonl:2", "'maybe'"], 2),
    ],
)
def test_a_bad_grader_is_named(save, grade, words, status):
    records = save([{"text": "a", "correct": 7}, {"text": "b", "correct": 1}])
    decode("report", records, "--grade", grade).refused(*words, status=status)


def test_a_grader_that_hangs_is_ended(save):
    result = decode("report", save([{"text": "a"}]), "--grade", "command:sleep 600", "--grade-timeout", 0.1)
    result.refused("hung", "--grade-timeout", status=1)


def test_a_pattern_that_backtracks_for_ever_is_ended(save, monkeypatch):
    monkeypatch.setattr(answers, "PATTERN_SECONDS", 0.05)
    records = save([{"text": "a" * 60 + "b", "reference": "a"}])
    decode("report", records, "--grade", "regex:(a|aa)+$").refused("simplify")


def test_outputs_without_a_reference_are_named_and_not_graded(save):
    records = save([{"id": "a", "text": "1", "reference": 1}, {"id": "lacking", "text": "1"}])
    result = decode("report", records, "--grade", "number", "--format", "json")
    assert json.loads(result.out)["profiles"][0]["metrics"]["accuracy"]["value"] == 100
    assert "not graded; their prompts are lacking" in result.err
