import json

import pytest

from tests.support.command import decode, process

SMALL = ("--top-k", 3, "--max-new-tokens", 3)
RULE = ("--grade", r"regex:\d+$")


def results(*arguments):
    done = decode("outcomes", *arguments, "--format", "json")
    assert done.status == 0, done
    return json.loads(done.out)


def shown(*arguments):
    done = decode("outcomes", *arguments)
    assert done.status == 0, done
    return done.out


@pytest.fixture
def saved(model, write):
    """A file with one sampled output, and a reference that some other outputs end with."""
    assert decode("run", "w4", "-m", model, "-p", "sample", *SMALL, "--seed", 1, "-o", "r.jsonl").status == 0
    [found] = results("w4", "-m", model, *SMALL, *RULE)
    [record] = decode("show", "r.jsonl", "--format", "jsonl").records
    return "r.jsonl", next(one["answer"] for one in found["answers"] if not record["text"].endswith(one["answer"]))


def test_json_has_the_fields_of_the_contract(model):
    [found] = results("w4", "-m", model, *SMALL, "--top", 4)
    assert len(found["outcomes"]) == 4
    assert found["outcomes"][0].keys() >= {"text", "finish_reason", "probability"}
    assert (found["covered"], found["answers"], found["correct"]) == (pytest.approx(1), None, None)
    assert (found["settings"]["strategy"], found["settings"]["temperature"]) == ("sample", 1)

    [plain] = results("w4", "-m", model, *SMALL, *RULE)
    [graded] = results("w4", "-m", model, *SMALL, *RULE, "--reference", plain["answers"][0]["answer"])
    assert plain["answers"][0].keys() >= {"answer", "probability", "low", "high"}
    for field in ("probability", "low", "high", "at_least", "at_most"):
        assert graded["correct"][field] == pytest.approx(plain["answers"][0]["probability"])


def test_a_file_gives_each_prompt_its_own_reference_and_error(model, write):
    rows = [{"id": "a", "prompt": "w4", "reference": "w5"}, {"id": "b", "prompt": "w6"}, {"id": "c", "prompt": "w7"}]
    rows[2]["reference"] = "w8"
    prompts = write("p.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    done = decode("outcomes", "--prompts", prompts, "-m", model, *SMALL, "--grade", "contains", "--format", "jsonl")
    assert (done.status, "give one with --reference" in done.err) == (1, True)
    assert [(one["id"], one["correct"] is None) for one in done.records] == [("a", False), ("b", True), ("c", False)]


def test_prompts_may_come_through_a_pipe(model):
    done = process("outcomes", "--prompts", "-", "-m", model, *SMALL, "--format", "jsonl", stdin=b"w4\nw5\n")
    assert (done.status, [one["prompt"] for one in done.records]) == (0, ["w4", "w5"])


def test_the_bars_and_the_tree_show_the_same_outputs(model):
    [found] = results("w4", "-m", model, *SMALL, "--top", 2)
    bars, tree = (shown("w4", "-m", model, *SMALL, "--top", 2, *more) for more in ((), ("--tree",)))
    for rank, one in enumerate(found["outcomes"], 1):
        assert [one["text"].strip() in bars, f"#{rank} {one['probability']:.1%}" in tree] == [True, True]
    assert "The search found every output" in bars


def test_a_budget_too_small_for_any_output_is_explained(model):
    done = decode("outcomes", "w4", "-m", model, "--budget", 1, "--set", "min_new_tokens=5", *RULE, "--reference", 5)
    assert (done.status, "the budget of 1 finished no output; raise it" in done.err) == (0, True)
    assert "could not be estimated. It is certainly between 0% and 100%" in done.out


def test_a_saved_output_gets_its_turning_point(saved):
    path, reference = saved
    [found] = results("--from", path, *RULE, "--reference", reference)
    chances = [one["probability"] for one in found["steps"]]
    assert ([one["step"] for one in found["steps"]], chances[-1]) == ([0, 1, 2, 3], 0)
    assert found["turning_point"] == max((1, 2, 3), key=lambda step: chances[step - 1] - chances[step])
    text = shown("--from", path, *RULE, "--reference", reference)
    assert f"The output is wrong. The turning point is step {found['turning_point']}" in text
    assert found["alternatives"][0]["text"].strip() in text.partition("instead")[2]


def test_pages_keep_outside_text_as_text(model, saved):
    path, reference = saved
    page = shown("w4 <b>&", "-m", model, *SMALL, *RULE, "--format", "html")
    assert ["w4 &lt;b&gt;&amp;" in page, "● #1" in page, page.rstrip().endswith("</html>")] == [True] * 3
    page = shown("--from", path, *RULE, "--reference", reference, "--format", "html")
    assert (page.count(' diverges"'), "chance of ending right after step 3" in page) == (1, True)


def test_run_branches_several_times_without_forced_text(saved):
    path, _ = saved
    [record] = decode("show", path, "--format", "jsonl").records
    done = decode("run", "--from", path, "--step", 2, "-n", 6, "--format", "jsonl")
    assert (done.status, [one["index"] for one in done.records]) == (0, list(range(6)))
    assert {one["token_ids"][0] for one in done.records} == {record["token_ids"][0]}
    assert len({one["text"] for one in done.records}) > 1

    done = decode("run", "--from", path, "--step", 2, "-n", 2, "--force", " w9", "--force", " w8", "--format", "jsonl")
    assert (done.status, [one["tokens"][1]["text"] for one in done.records]) == (0, [" w9", " w9", " w8", " w8"])
    done = decode("run", "--from", path, "--step", 2, "--format", "jsonl")
    assert (done.status, done.records[0]["text"], "repeats the record" in done.err) == (0, record["text"], True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("w4 -p beam", ["strategy beam", "not the product"]),
        ("w4 -p sample -p top_p", ["one profile"]),
        ("w4 -n 3", ["-n", "--top"]),
        ("w4 --reference 5", ["--reference needs a rule"]),
        ("w4 --grade nuber", ["did you mean number"]),
        ("w4 --id 3", ["--from"]),
        ("w4 --budget 0", ["--budget"]),
        ("w4 -o table.csv", ["not csv"]),
        ("w4 --tree --format json", ["--tree"]),
        ("--from r.jsonl", ["--from needs a rule"]),
        ("w4 --from r.jsonl --grade exact", ["remove other inputs"]),
        ("--from r.jsonl --grade exact --id 9", ["no record"]),
        ("--from r.jsonl --grade exact --prefix w5", ["--prefix"]),
        ("--from r.jsonl --grade exact -o r.jsonl --overwrite", ["r.jsonl"]),
    ],
)
def test_bad_input_is_refused(model, saved, arguments, words):
    decode("outcomes", *arguments.split(), "-m", model).refused(*words)
