"""Results that are ready to paste: models against tasks, templates' labels, short prompts, and no false winner."""

import json

import numpy as np
import pytest

import decodecli
from decodecli.profiles.resolve import resolve
from decodecli.records.saved import Saved
from decodecli.study import intervals
from decodecli.study.names import split_name
from decodecli.study.study import Study
from decodecli.study.tuning import Tuning
from tests.support.command import decode


def sweep(spec, answers, references, **more):
    """The records of one profile. `answers` has each model's answers."""
    [profile] = resolve(spec)
    return [
        {"id": at, "profile": f"{profile.strategy.key},model={model}", "model": model, "settings": profile.settings}
        | {"prompt": f"{references} {at}", "text": str(text), "reference": reference, **more}
        for model, own in answers.items()
        for at, (text, reference) in enumerate(zip(own, references, strict=True))
    ]


@pytest.fixture
def tasks(save):
    quiz = sweep("greedy,max_new_tokens=4", {"small": ["A) a", "A) a"], "large": ["A) a", "B) b"]}, "AB")
    sums = sweep("greedy", {"small": ["So 1.", 0, 0, 0], "large": ["So 1.", 2, 3, 0]}, [1, 2, 3, 4])
    return save(quiz, "mmlu.jsonl"), save(sums, "gsm.jsonl")


def table(shown, heading):
    return [line.split() for line in shown.partition(heading)[2].split("\n\n")[0].splitlines()[3:]]


@pytest.mark.parametrize("rules", ["", "--grade mmlu=choice --grade gsm=number", "--grade number --grade mmlu=choice"])
def test_files_are_tasks_with_their_own_ids_settings_and_rules(tasks, rules):
    result = decode("report", *tasks, "--by", "file", *rules.split())
    large, small, *_ = table(result.out, "accuracy by file")
    assert (large[:5], small[:4]) == (
        ["greedy,model=large", "★", "75.0", "100.0", "87.5"],
        ["greedy,model=small", "25.0", "50.0", "37.5"],
    )
    assert ("--grade mmlu=choice --grade gsm=number" in result.err) == (not rules)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["--by file"]),
        ("--grade gsm=number", ["add --by file"]),
        ("--by file --grade gsm=number", ["no rule for mmlu", "--grade mmlu=RULE"]),
        ("--by file --grade number --grade mlu=choice", ["did you mean mmlu"]),
        ("--by file --grade mmlu=choise", ["did you mean choice"]),
    ],
)
def test_a_task_is_never_graded_by_a_guess(tasks, flags, words):
    decode("report", *tasks, *flags.split()).refused(*words)


def test_a_records_own_file_wins_over_that_of_the_records(save, tasks):
    save(sweep("greedy", {"small": [1], "large": [1]}, [1], fields={"file": "svamp"}), "more.jsonl")
    row, _, _references = decodecli.report([*tasks, "more.jsonl"], by="file").profiles
    assert list(row.by) == ["gsm", "mmlu", "svamp"]


def test_a_model_has_one_line_though_its_tasks_have_different_profiles(save, tasks):
    scores = [{"text": text, "logprob": -1, "probability": share} for text, share in (("x", 0.2), ("y", 0.8))]
    save(sweep("classify,choices=[x,y]", {"small": "yy", "large": "yy"}, "AB", choice_scores=scores), "quiz.jsonl")
    row, _, _references = decodecli.report(["quiz.jsonl", "gsm.jsonl"], by="file").profiles
    assert (row.name, row.by_mean["accuracy"].value, row.labels) == ("classify+greedy,model=small", 37.5, None)


def test_a_cell_that_lacks_a_value_has_no_mean():
    records = [
        {"profile": name, "id": kind, "kind": kind, "text": "1", "reference": 1} for name, kind in ("a1", "a2", "b1")
    ]
    both, one, _references = decodecli.report(records, grade="number", by="kind").profiles
    assert (both.by_mean["accuracy"].value, one.by_mean) == (100, None)


def test_the_interval_of_a_mean_over_tasks_covers_the_true_mean():
    rng = np.random.default_rng(0)
    tasks = {8: 0.9, 30: 0.5, 100: 0.1}  # Each size's true accuracy.
    draws = ([intervals.proportion(1.0 * (rng.random(n) < p)) for n, p in tasks.items()] for _ in range(400))
    assert np.mean([mean.low <= 0.5 <= mean.high for mean in map(intervals.mean_of, draws)]) >= 0.95


TEMPLATES = ["Be brief, x=1, and answer.\n{prompt}", "{prompt} Think first."]


@pytest.fixture
def templated(save):
    names = [*(f"greedy,template={json.dumps(text)}" for text in TEMPLATES), "greedy,template=plain"]
    cells = zip(names, [*TEMPLATES, "Say: {prompt}"], strict=True)
    return save(
        {"profile": name, "template": text, "id": at, "text": str(at if at < right else -1), "reference": at}
        for right, (name, text) in enumerate(cells)
        for at in range(3)
    )


def test_a_quoted_value_is_one_override():
    assert split_name('a,template="x, b=1 \\" ,c=2",top_p=0.5') == (
        "a",
        {"template": '"x, b=1 \\" ,c=2"', "top_p": "0.5"},
    )


@pytest.mark.parametrize("output_format", ["table", "markdown", "latex", "html"])
def test_templates_have_labels_and_a_legend(templated, output_format):
    flags = "--grade", "number", "--baseline", "greedy,template=T2", "--wrong", "--format", output_format
    shown = decode("report", templated, *flags).out
    assert "greedy,template=T1 against greedy,template=T2" in shown
    assert all(text in shown for text in ("Be brief, x=1, and answer.", "Think first.", "Say: "))


def test_json_keeps_the_templates_in_the_names(templated):
    report = decodecli.report(templated, grade="number", baseline="greedy,template=T2").to_dict()
    assert report["baseline"] == report["profiles"][1]["name"] == 'greedy,template="{prompt} Think first."'
    assert ("over greedy,template=T2" in report["verdict"]["sentence"], "Think" in str(report["verdict"]["best"])) == (
        True,
        False,
    )


def with_examples(question, examples):
    return "".join(f"Question: {one}\nAnswer: yes\n\n" for one in examples) + f"Question: {question}\nAnswer:"


QUESTIONS = ["Is it red?", "Can owls fly?", "Does tin melt?", "Are bees small?"]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda question: question,
        lambda question: f"You are a careful assistant. Answer this question {question}\nReply with one word.",
        lambda question: with_examples(question, ["One?", "Two?"]),
        lambda question: with_examples(question, [one for one in QUESTIONS if one != question][:2]),
        lambda question: with_examples(question, [f"Not {question}"]),
        lambda question: [
            {"role": role, "content": text}
            for role, text in zip(
                ["system", "user", "assistant", "user"], ["Be brief.", "One?", "yes", question], strict=True
            )
        ],
    ],
)
def test_wrong_shows_the_part_of_a_prompt_that_varies(save, prompt):
    save({"prompt": prompt(question), "text": "1", "reference": 2} for question in QUESTIONS)
    lines = table(decode("report", "r.jsonl", "--grade", "number", "--wrong").out, "missed 4")
    assert [" ".join(line[4:]) for line in lines] == QUESTIONS
    assert decodecli.report("r.jsonl", grade="number", wrong=True).profiles[0].wrong[0].prompt == prompt(QUESTIONS[0])


def test_without_a_grade_or_a_reference_no_cell_wins(save):
    texts = {"loops": "a b a b a b a b", "noise": "a b c d e f g h"}
    save({"profile": name, "id": at, "text": text} for name, text in texts.items() for at in range(30))
    verdict = decodecli.report("r.jsonl").verdict
    assert (verdict.best, verdict.lead, "to 100.00 for noise" in verdict.sentence) == ([], None, True)
    shown = decode("report", "r.jsonl").out
    assert ("★" in shown, "--sort METRIC picks a winner" in " ".join(shown.split())) == (False, True)
    assert decodecli.report("r.jsonl", sort="diversity").verdict.best == ["noise"]


def test_choices_need_no_rule_for_wrong_or_for_tuning():
    scores = [{"text": text, "logprob": -1, "probability": share} for text, share in (("x", 0.2), ("y", 0.8))]
    records = sweep("classify,choices=[x,y]", {"m": "yy"}, "xy", choice_scores=scores)
    assert [miss.id for miss in decodecli.report(records, wrong=True).profiles[0].wrong] == ["0"]

    study = Study(wrong=True)
    study.expect(resolve("classify,choices=[x,y]"))
    Tuning(study, [records[0]["profile"], "other"], seed=0)
    for record in records:
        study.add(Saved("a record", record))
    assert (study.needs_references, study.report().metric) == (True, "accuracy")
