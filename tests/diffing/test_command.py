import json

import pytest

from tests.remote.conftest import untouched  # noqa: F401
from tests.support import exports
from tests.support.command import decode
from tests.support.exports import TEMPLATE, export, original


def diff(*arguments):
    return decode("diff", original(), *arguments, "--tokens", 48, "--runner", "fast")


@pytest.fixture
def quantised(tmp_path):
    return export(tmp_path / "q4.gguf", kind="Q4_0")


def test_json_has_the_fixed_fields(quantised):
    [found] = json.loads(diff(quantised, "--format", "json").out)
    assert list(found["checks"]) == [
        "template",
        "tokenizer",
        "stop_tokens",
        "weights",
        "arithmetic",
        "sampler",
        "answers",
    ]
    assert found["candidate"] == str(quantised)
    assert found["kl_low"] < found["kl"] == found["checks"]["weights"]["kl"] < found["kl_high"]
    assert found["divergence"]["after_sampler"]["profile"] == "top_p"


def test_only_check_turns_a_finding_into_a_status(quantised, tmp_path):
    changed = export(
        tmp_path / "b.gguf", {"tokenizer.chat_template": TEMPLATE.replace("assistant:", "assistant:\u200b \x1b")}
    )
    shown = diff(changed)
    assert (shown.status, "assistant:\\u200b·\\x1b" in shown.out, "\x1b" in shown.out) == (0, True, False)
    assert diff(changed, "--check").status == 1
    assert [diff(quantised, "--check", *limit).status for limit in ((), ("--max-kl", 1), ("--max-kl", 1e-5))] == [
        0,
        0,
        1,
    ]


def test_explain_opens_the_worst_token_under_both_models(quantised, tmp_path):
    saved = tmp_path / "worst.jsonl"
    worst = json.loads(diff(quantised, "--save", saved, "--format", "json").out)[0]["worst"][0]
    for profile, side in (("reference", "reference"), ("q4.gguf", "candidate")):
        shown = decode(
            "explain", saved, "--id", worst["id"], "-p", profile, "--step", worst["step"], "--format", "json"
        )
        explanation = json.loads(shown.out)
        assert explanation["reproduced"]
        assert explanation["stages"][0]["tokens"][0]["probability"] == pytest.approx(worst[side][0][1], 1e-4)


def test_several_graded_candidates_give_a_table_and_a_page(quantised, tmp_path):
    questions = [f"question {number}" for number in range(8)]
    (tmp_path / "q.txt").write_text("\n".join(questions))
    answers = decode(
        "run", "-m", original(), "--prompts", tmp_path / "q.txt", "--max-new-tokens", 6, "--format", "jsonl"
    )
    rows = [{"prompt": one["prompt"], "reference": one["text"]} for one in answers.records]
    (tmp_path / "q.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    other = export(tmp_path / "<b>.gguf", seed=1)
    arguments = exports.copy(tmp_path / "copy"), other, "--prompts", tmp_path / "q.jsonl", "--grade", "exact"
    arguments += ("-p", "greedy,max_new_tokens=6")
    same, worse = (one["checks"]["answers"] for one in json.loads(diff(*arguments, "--format", "json").out))
    assert (same["status"], same["difference"], worse["status"], worse["accuracy"]) == ("same", 0, "differs", 0)
    assert len(worse["flipped"]) == 8 * worse["reference_accuracy"] / 100 > 0
    assert "accuracy" in diff(*arguments).out.splitlines()[0]
    page = diff(*arguments, "--format", "html").out
    assert "<svg" in page and "&lt;b&gt;.gguf" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--max-kl", 1], "--check"),
        (["--grade", "exact"], "--prompts"),
        (["--request", "request.json"], "only for a server"),
        (["missing.gguf"], "missing.gguf"),
        (["-o", "a.csv"], ".csv"),
    ],
)
def test_bad_input_is_refused(arguments, words, quantised):
    diff(quantised, *arguments).refused(words)


def test_a_candidate_cannot_be_overwritten(quantised):
    diff(quantised, "-o", quantised, "--overwrite", "--format", "json").refused("also an input")


def test_a_server_cannot_be_the_reference(quantised, untouched):  # noqa: F811
    decode("diff", untouched, quantised).refused("the reference needs")
