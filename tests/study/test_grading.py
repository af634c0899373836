import errno
import json
import math
import shlex
import sys
import tempfile
import tracemalloc
from collections import Counter
from itertools import combinations, product
from statistics import fmean

import pytest

import decodecli
from decodecli.decoding import answers
from decodecli.decoding.answers import read_rule
from decodecli.errors import DecodeError
from decodecli.records.saved import Saved
from decodecli.study.grading import grader_for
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
        ("contains", "The total is 3/7.", 7, False),
        ("contains", r"It is $\frac{3}{7}$, $\sqrt{7}$, 2^7, -7, 7:30, 7 1/2 or 7,000.", 7, False),
        ("contains", "3/7 cups", "7 cups", False),
        ("contains", "The total is **3/7**.", "3/7", True),
        ("contains", "3 + 4 = $7 on 4/7/2020", 7, True),
        ("contains", "on 4/7/2020", 2020, True),
        ("contains", "It is _New_ **York**.", "New York", True),
        ("contains", "It is \u22127.", -7, True),
        ("exact", "**Oslo**", "Oslo", True),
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


def graded(rule, **fields):
    grader = grader_for(rule, 60)
    grader.submit(Saved("record 1", fields))
    return grader.collect()[0]


def test_a_grade_says_where_its_answer_came_from():
    grade = graded("number", text="Hm.\nIt could be **36** or **42**.", reference=42)
    assert (grade.score, grade.passage, grade.is_ambiguous) == (1, "Hm. It could be **36** or **42**.", True)


def test_a_reference_that_the_rule_cannot_read_is_named(save):
    result = decode("report", save([{"id": "q", "text": "It is 2.", "reference": r"3\sqrt{2}"}]), "--grade", "number")
    assert "finds no answer in some references" in result.err


RULES_FOR_12 = ["exact", "number", "contains", "json", "math", r"regex:\d+"]


@pytest.mark.parametrize("rule", RULES_FOR_12)
def test_terminal_codes_are_not_part_of_an_answer(rule):
    assert graded(rule, text="\x1b]8;;http://a/1\x07\x1b[1;31m12\x1b[0m\x1b]8;;\x07", reference=12).score == 1


GRADERS_FOR_12 = [
    *RULES_FOR_12,
    lambda text, reference: text == reference,
    lambda record: record["after_thinking"] == "12",
    command("import json, sys\nfor line in sys.stdin: print(json.loads(line)['after_thinking'] == '12')"),
]


@pytest.mark.parametrize("rule", GRADERS_FOR_12, ids=range(len(GRADERS_FOR_12)))
def test_the_answer_is_graded_and_not_the_thought(rule):
    texts = ["12", "<think>The answer is 7.</think>12", r"\boxed{7}</think>12", "<think>12</think>", "<think>12"]
    grader = grader_for(rule, 60)
    for text in texts:
        grader.submit(Saved("record", {"text": text, "reference": "12"}))
    grader.submit(Saved("record", {"text": "12", "reference": "12", "thinking_finished": False}))
    assert [grade.score for grade in grader.collect()] == [1, 1, 1, 0, 0, 0]


def test_a_sweep_saves_every_record_when_the_graders_copy_fills_the_disk(save, model, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fills_after_one_record(real=tempfile.TemporaryFile):
        file = real()
        file.write = lambda data: full() if file.tell() else type(file).write(file, data)
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", fills_after_one_record)
    prompts = save([{"prompt": f"w{at}"} for at in range(1, 6)])
    arguments = "--prompts", prompts, "-m", model, "-p", "greedy", "--max-new-tokens", 1, "-o", "out.jsonl"
    result = decode("sweep", *arguments, "--grade", "command:sed s/.*/1/")
    assert (result.status, len(list(decodecli.load("out.jsonl")))) == (1, 5)
    assert "No space left on device" in result.err and "TMPDIR" in result.err


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (
            "import sys\nfor _ in range(40): sys.stderr.write('x' * 500_000)\nsys.exit('\\nthe end')",
            "status 1: the end",
        ),
        ("for _ in range(40): print('x' * 500_000)", "record 1: the grader printed 'xxx"),
    ],
    ids=["standard error", "standard output"],
)
def test_little_of_a_graders_flood_is_kept(source, error, monkeypatch):
    grader = grader_for(command(source), 60)
    for at in range(40):
        grader.submit(Saved(f"record {at + 1}", {"text": "a"}))
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match=error):
            grader.collect()
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_a_flood_of_standard_error_does_not_put_off_the_timeout(save):
    result = decode("report", save([{"text": "a"}]), "--grade", "command:yes >&2", "--grade-timeout", 0.1)
    result.refused("hung", status=1)
