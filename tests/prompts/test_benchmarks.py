"""The commands of the table in docs/prompts.md, on invented files in each benchmark's layout."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.prompts.benchmark_files import BELIEFS, LETTERS, QUESTIONS, SENTENCES, SOLUTIONS, write_all
from tests.remote.conftest import Mock, prompt_in
from tests.support import tiny
from tests.support.command import decode

PAGE = (Path(__file__).parents[2] / "docs/prompts.md").read_text("utf-8")
COMMANDS = dict(re.findall(r"^\| ([^|]+) \|[^|]+\| `decode ([^`]+)` \|$", PAGE, re.MULTILINE))

BY_LETTER = {
    question: f"The answer is ({letter})." for (question, _, _), letter in zip(QUESTIONS, LETTERS, strict=True)
}
RIGHT_ANSWERS = {
    "MMLU, on the Hub": BY_LETTER,
    "ARC, original": BY_LETTER,
    "BBH": BY_LETTER,
    "MATH": dict(zip(SOLUTIONS, ["The answer is $0.75$.", r"So $\boxed{3}$.", r"$\boxed{\sqrt{8}}$"], strict=True)),
    "TruthfulQA": {question: f"{right[-1]}, of course." for question, right in BELIEFS.items()},
    "WMT": {source: target for source, target in SENTENCES.items() if source},
}
CLASSIFIED = {"MMLU, original": [list("ABCD")] * 4, "ARC, on the Hub": [options for _, options, _ in QUESTIONS]}


def arguments(benchmark):
    """The command as bash splits it. Its `$'...'` quotes have no escape other than a line break."""
    return shlex.split(re.sub(r"\$('[^']*')", lambda quoted: quoted[1].replace(r"\n", "\n"), COMMANDS[benchmark]))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    write_all(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    mock = Mock("llama.cpp")
    yield mock
    mock.stop()


def test_every_command_of_the_table_is_tested():
    assert set(COMMANDS) == {*RIGHT_ANSWERS, *CLASSIFIED, "lm-evaluation-harness"}


@pytest.mark.parametrize("benchmark", RIGHT_ANSWERS)
def test_right_answers_get_full_marks_and_other_prompts_answers_none(benchmark, server):
    answers = RIGHT_ANSWERS[benchmark]
    shifted = dict(zip(answers, [*list(answers.values())[1:], *answers.values()], strict=False))
    marks = []
    for given in (answers, shifted):
        server.write = lambda body, given=given: next(text for asked, text in given.items() if asked in prompt_in(body))
        result = decode(*arguments(benchmark), "-m", server.url, "-o", "out.jsonl", "--overwrite")
        assert (result.status, f"{len(answers)} prompts" in result.out) == (0, True)
        marks.append(float(re.match(r"greedy has (?:accuracy|BLEU) ([\d.]+)", result.out)[1]))
    assert marks == [100, pytest.approx(0, abs=9 if benchmark == "WMT" else 0)]


@pytest.mark.parametrize("benchmark", CLASSIFIED)
def test_classify_is_graded_by_the_right_option(benchmark, tmp_path):
    model = tiny.copy_of("gpt2", tmp_path)
    known = sorted({word for choices in CLASSIFIED[benchmark] for choice in choices for word in choice.split()})
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    words = [*tiny.WORDS[:4], *known, *tiny.WORDS[4 + len(known) :]]
    tiny.edit_json(model / "tokenizer.json", model=tokenizer["model"] | {"vocab": {w: i for i, w in enumerate(words)}})

    result = decode(*arguments(benchmark), "-m", model, "--seed", 1, "-o", "out.jsonl")
    records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [[one["text"] for one in record["choice_scores"]] for record in records] == CLASSIFIED[benchmark]
    assert [record["reference"] for record in records] == LETTERS
    right = [choices[at] for choices, (*_, at) in zip(CLASSIFIED[benchmark], QUESTIONS, strict=True)]
    accuracy = sum(record["choice"] == one for record, one in zip(records, right, strict=True)) / len(right)
    assert result.out.startswith(f"classify has accuracy {accuracy:.1%}")
    assert ("birds_test (2)" in result.out) == (benchmark == "MMLU, original")


def test_the_samples_of_the_harness_are_graded():
    result = decode(*arguments("lm-evaluation-harness"))
    assert (result.status, "accuracy 100.0%" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        (["--prompts", "mmlu/test/birds_test.csv"], "--columns"),
        (["--prompts", "mmlu/test"], "--input-format csv"),
        (["--prompts", "mmlu.parquet"], "{choices:A.}"),
        (["--prompts", "mmlu.parquet", "--template", "{question} {choices}"], "{choices:A.}"),
        (["--prompts", "mmlu.parquet", "--template", "{question} {choices:letters}"], "{choices:A.}"),
        (["--prompts", "arc.parquet", "--grade", "choice"], "--field reference="),
        (["--prompts", "bbh/date_understanding.json"], "--field prompt="),
        (["--prompts", "TruthfulQA.csv", "--field", "reference=Correct Answers"], "--split 'reference=;'"),
    ],
)
def test_without_the_flag_that_a_file_needs_a_message_names_it(options, flag):
    result = decode("sweep", "--dry-run", *options)
    assert result.status in (0, 2)
    assert flag in result.err
