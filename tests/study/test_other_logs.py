"""`report --field`, and the files of lm-evaluation-harness's `--log_samples`."""

import json
import shlex

import pytest

import decodecli
from tests.support.command import decode


def row(*arguments):
    result = decode("report", *arguments, "--format", "json")
    found = json.loads(result.out)["profiles"][0]
    return found | {"accuracy": found["metrics"]["accuracy"]["value"], "notes": result.err}


@pytest.fixture
def log(save):
    return save([{"n": n, "Gold": n, "reply": {"choices": [{"text": "1"}]}, "tries": ["1", "2"]} for n in (1, 2, 3, 4)])


def test_fields_are_mapped_by_paths(log):
    flags = "--field", "reference=gold", "--field", "id=n", "--grade", "number"
    assert row(log, *flags, "--field", "text=reply.choices[0].text")["accuracy"] == 25
    samples = row(log, *flags, "--field", "text=tries")
    assert (samples["prompts"], samples["outputs"], samples["metrics"]["pass_at_2"]["value"]) == (4, 8, 50)


def test_python_takes_a_mapping():
    report = decodecli.report([{"out": "1", "gold": 1}], field={"text": "out", "reference": "gold"}, grade="number")
    assert report.profiles[0].metrics["accuracy"].value == 100


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ([], ["needs `text`", "--field text=NAME"]),
        (["text=answer"], ["r.jsonl:1", "finds nothing", "reply"]),
        (["text=reply"], ["r.jsonl:1", "should be a string"]),
        (["text=tries"], ["r.jsonl:1", "--field id=NAME"]),
        (["text=tries[0]", "reference=glod"], ["reference=glod finds nothing in any record"]),
        (["tries=text"], ["did you mean text=tries"]),
        (["text"], ["NAME=SOURCE"]),
        (["text=a", "text=b"], ["twice"]),
    ],
)
def test_a_bad_mapping_is_refused(log, fields, words):
    decode("report", log, *(f"--field={one}" for one in fields)).refused(*words)


def sample(doc_id, target, requests, resps, **more):
    """A line as the harness saves it, with every response and the target turned into strings."""
    arguments = {f"gen_args_{at}": {f"arg_{n}": one for n, one in enumerate(own)} for at, own in enumerate(requests)}
    return {"doc_id": doc_id, "doc": {}, "target": str(target), "arguments": arguments, "resps": resps, **more}


def generated(doc_id, text, target, **more):
    return sample(doc_id, target, [(f"Question: {doc_id}?\nAnswer:", {"until": ["\n"]})], [[text]], **more)


def scored(doc_id, choices, logprobs, target, contexts=None, **more):
    requests = [(context, f" {one}") for context, one in zip(contexts or ["Q"] * len(choices), choices, strict=True)]
    return sample(doc_id, target, requests, [[[str(one), "False"]] for one in logprobs], filter="none", **more)


def test_a_generative_task_is_read_once_for_each_document(save):
    filters = {"strict-match": 0, "flexible-extract": 1}
    save(
        generated(n, f"So it is {min(n, 2)}.", f"Add.\n#### {n}", filter=name, exact_match=score)
        for name, score in filters.items()
        for n in range(4)
    )
    found = row("r.jsonl", "--grade", "number")
    assert (found["outputs"], found["accuracy"], "only those of strict-match" in found["notes"]) == (4, 75, True)

    flags = shlex.split(found["notes"].splitlines()[0].partition("as with ")[2])
    assert row("r.jsonl", "--grade", "number", *flags)["metrics"] == found["metrics"]
    by_filter = decodecli.report("r.jsonl", field="profile=filter", grade="field:exact_match").profiles
    assert {one.name: one.metrics["accuracy"].value / 100 for one in by_filter[:2]} == filters


def test_older_releases_saved_lists_and_numbers(save):
    text = generated(0, "7", 7) | {"arguments": [["Q", {"until": []}]], "target": 7}
    assert row(save([text]), "--grade", "number")["accuracy"] == 100
    choices = {"doc_id": 0, "target": 1, "arguments": [["Q", " a"], ["Q", " b"]], "resps": [[[-2, 0]], [[-1, 1]]]}
    assert row(save([choices]))["accuracy"] == 100


def test_a_printed_list_of_targets_is_a_list_unless_the_document_has_that_text(save):
    records = [generated(0, "NYC", ["New York", "NYC"]), generated(1, "2", "[1, 2]")]
    records.append(generated(2, "a", "['a', 'b']") | {"doc": {"answer": "['a', 'b']"}})
    wrong = row(save(records), "--grade", "exact", "--wrong")["wrong"]
    assert [miss["id"] for miss in wrong] == ["1", "2"]


def test_multiple_choice_is_graded_by_label_as_the_harness_grades_it(save):
    records = [
        scored(0, ["1", "2", "0"], [-1, -2, -3], 0, acc=1.0),  # The target is an index, though it is also a text.
        scored(1, ["1", "2", "0"], [-2, -1, -3], "2", acc=1.0),  # Here it can only be a text.
        scored(2, "ABC", [-1, -2, -3], "B", acc=0.0),
        scored(3, "ABAB", [-2, -1, -0.5, -9], [1], contexts=["Q", "Q", "", ""], acc=1.0),
    ]
    found = row(save(records))
    assert (found["accuracy"], "brier" in found["metrics"]) == (75, True)


def test_requests_keep_their_order_when_keys_are_sorted(save):
    record = scored(0, "ABCDEFGHIJKL", [-1 if at == 10 else -5 for at in range(12)], "K", acc=1.0)
    assert row(save([json.loads(json.dumps(record, sort_keys=True))]))["accuracy"] == 100


def test_log_likelihoods_are_never_graded_as_text(save):
    save([scored(0, "AB", [-1, -2], -1, acc=0.0, acc_norm=1.0)], "unknown.jsonl")
    save([scored(0, "AB", [-1, -2], 0, acc=1.0)], "choices.jsonl")
    save([scored(0, "xx", [-1, -2], "x", contexts="PQ", acc=0.0)], "contexts.jsonl")
    save([sample(0, "a text", [("a text",)], [["-12.5"]])], "perplexity.jsonl")
    decode("report", "choices.jsonl", "--grade", "number").refused("log-likelihoods", "--grade exact")
    decode("report", "choices.jsonl", "--field", "text=resps[0][0][0]").refused("log-likelihoods")
    decode("report", "perplexity.jsonl", "--grade", "number").refused("neither generated texts nor")
    for name in ("unknown.jsonl", "contexts.jsonl"):
        decode("report", name, "--grade", "exact").refused("log-likelihoods", "--grade field:acc")
    assert row("unknown.jsonl", "--grade", "field:acc_norm")["accuracy"] == 100


def test_the_harnesss_folders_make_a_table_of_models_against_tasks(save):
    files = []
    for day, (model, answer) in enumerate({"small": 0, "large": 1}.items(), 1):
        end = f"2025-01-0{day}T10-00-00.123456.jsonl"
        files.append(save([generated(0, str(answer), 1)], f"{model}/samples_sums_{end}"))
        files.append(save([scored(0, "AB", [-1, -2], 0)], f"{model}/samples_quiz_{end}"))
    *rows, _references = decodecli.report(files, by="file").profiles
    found = {one.name: {task: part.metrics["accuracy"].value for task, part in one.by.items()} for one in rows}
    assert found == {"small": {"quiz": 100, "sums": 0}, "large": {"quiz": 100, "sums": 100}}
