"""Results that would mislead: doubtful grades, texts that no model wrote, and answers that never vary."""

import csv
import io
import json
from pathlib import Path

import pytest

import decodecli
from decodecli.profiles.resolve import resolve
from decodecli.study.grading import Grade, Grader
from tests.support.command import decode, process

LABELS = ["billing", "bug", "refund", "login"]


class LastWord(Grader):
    """The answer is the last word. It is ambiguous after `or`, and there is none in a question."""

    extracts_answers = True

    def grade(self, record):
        text = record.fields["text"]
        answer = None if text.endswith("?") else text.split()[-1]
        return Grade(float(answer == "yes"), answer, ("yes",), text, " or " in text)


@pytest.fixture
def doubtful(save, monkeypatch):
    monkeypatch.setattr("decodecli.study.graders.grader_for", lambda rule, timeout: LastWord(rule))
    texts = ["yes or no"] * 3 + ["what?"] * 5 + ["yes"] * 12
    reasons = ["length"] * 4 + ["context"] * 2 + ["MAX_TOKENS"] + ["eos"] * 13
    records = [{"profile": "a", "text": text, "finish_reason": why} for text, why in zip(texts, reasons, strict=True)]
    records += [{"profile": "b", "text": "surely yes", "finish_reason": "eos"}] * 20
    return lambda *flags, **more: decode("report", save(records), "--grade", "last", *flags, **more).out


@pytest.mark.parametrize(
    ("output_format", "words"),
    [
        ("table", "ambiguous cut off no answer"),
        ("table", "3 7 5"),
        ("json", '"counts": { "ambiguous": 3, "cut_off": 7, "no_answer": 5 }'),
        ("csv", "ambiguous,cut_off,no_answer"),
        ("csv", ",3,7,5"),
        ("markdown", "| 3 | 7 | 5 |"),
        ("latex", "& 3 & 7 & 5"),
        ("html", '>3</td><td class="number ">7</td><td class="number ">5<'),
        ("svg", "a: 3 ambiguous · 7 cut off · 5 no answer"),
    ],
)
def test_every_format_counts_each_cells_doubtful_outputs(doubtful, output_format, words):
    assert words in " ".join(doubtful("--format", output_format, "--metrics", "accuracy", columns=50).split())


def test_the_totals_are_given_even_if_zero_but_not_if_unknown(save):
    save([{"text": "1", "reference": 1}])
    assert "of 1 output: 0 ambiguous, 0 no answer" in decode("report", "r.jsonl", "--grade", "number").out


def test_an_empty_text_is_no_answer_under_a_rule_that_extracts_none():
    records = [{"text": text, "reference": "a"} for text in ("a", "b", " ", "<think>a")]
    assert decodecli.report(records, grade="contains").profiles[0].counts.no_answer == 2


@pytest.mark.parametrize("output_format", ["table", "json", "csv", "markdown", "latex", "html"])
def test_wrong_shows_the_passages(doubtful, output_format):
    assert "yes or no" in doubtful("--wrong", "--format", output_format).partition("Outputs:")[0]
    against = doubtful("--wrong", "--baseline", "b", "--format", output_format).partition("Outputs:")[0]
    assert ("yes or no" in against, "surely yes" in against) == (True, True)


def test_the_baselines_result_has_a_line_of_its_own(doubtful):
    shown = doubtful("--wrong", "--baseline", "b", "--format", "markdown")
    assert "| id | cell | right | answer | reference | passage |" in shown
    assert "| 1 | this | 0% | no | yes | yes or no |\n|  | baseline | 100% | yes |  | surely yes |" in shown


@pytest.fixture
def scored(model, save):
    save([{"prompt": f"w{n}", "reference": " w5 w6"} for n in range(4, 8)], "p.jsonl")
    assert decode("score", "--prompts", "p.jsonl", "-m", model, "-o", "r.jsonl").status == 0


@pytest.mark.parametrize(
    "flags",
    ["--grade exact", "--grade contains", "--grade command:cat", "--metrics chrf", "--sort BLEU", "--best exact_match"],
)
def test_scored_texts_are_not_compared_with_themselves(scored, flags):
    decode("report", "r.jsonl", *flags.split()).refused("decode score", "the reference itself")


def test_scored_texts_are_ranked_by_likelihood(scored):
    found = json.loads(decode("report", "r.jsonl", "--format", "json").out)
    assert (found["metric"], {"chrf", "exact_match"} & found["better"].keys()) == ("mean_logprob", set())
    with pytest.raises(decodecli.DecodeError, match="decode score"):
        decodecli.report("r.jsonl", grade=lambda text, reference: text == reference)


def test_a_prefix_or_a_branch_that_gives_the_answer_away(model, save):
    bench = decodecli.Workbench(model)

    def reported(*outputs):
        return decode("report", save(output.to_dict() for output in outputs), "--grade", "contains")

    def generated(prefix, tokens):
        prompt = {"prompt": "w4", "reference": "w50 w51"}
        return next(bench.generate(prompt, prefix=prefix, max_new_tokens=tokens, min_new_tokens=tokens))

    assert reported(generated(" w9", 4)).err == ""
    for prefix in (" w9 w50 w51", " w50"):
        assert "a prefix or a branch gave" in reported(generated(prefix, 5)).err
    assert "a prefix or a branch gave" in reported(bench.branch(generated(None, 5), 2, " w50 w51")).err
    reported(generated(" w50 w51", 2)).refused("the model wrote none")


def tickets(profile, text="billing", **more):
    own = {"profile": profile, "settings": resolve("greedy")[0].settings, **more}
    return [{"id": at, "text": text or LABELS[at % 3], "reference": LABELS[at % 4], **own} for at in range(40)]


def test_outputs_that_are_all_the_same_get_a_note(save):
    save([record for name in "abcdef" for record in tickets(name)])
    result = decode("report", "r.jsonl", "--grade", "exact", "--save", "best.yaml")
    assert (result.status, Path("best.yaml").exists()) == (1, False)
    assert result.err.count("note: every answer is the same, 'billing'") == 1
    assert "Every answer that they give is the same: 'billing'." in result.out


@pytest.mark.parametrize("best", ["accuracy", "mean_logprob", "b"])
def test_a_winner_that_always_gives_one_answer_is_saved_with_a_word(save, best):
    records = tickets("a", "other", token_ids=[1], logprob=-2) + tickets("b", token_ids=[1], logprob=-1)
    result = decode("report", save(records), "--grade", "exact", "--best", best, "--save", "best.yaml")
    assert (result.status, "it answers 'billing' to every prompt" in result.err) == (0, True)
    assert "is the same: 'billing'" in Path("best.yaml").read_text()


def test_only_a_cell_whose_answers_never_vary_is_named(save):
    result = decode("report", save(tickets("stuck") + tickets("varied", None)), "--grade", "exact", "--format", "csv")
    assert ("in stuck, every answer is the same" in result.err, "varied" in result.err) == (True, False)
    assert next(csv.DictReader(io.StringIO(result.out)))["value"] == "25.0"
    assert decode("report", save(tickets("right", reference="billing")), "--grade", "exact").err == ""


def test_the_note_about_a_tie_is_printed_once(save):
    """This needs a real process, because pytest's own logging handlers would hide the repeat."""
    result = process("report", save(tickets("a", None) + tickets("b", None)), "--best", "chrf")
    assert result.err == "note: there is no winner: both cells tie on chrF\n"


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("length", "b has the highest mean length, 4.0 tokens. Its lead over a, 2.0 tokens ("),
        ("words:min", "a has the lowest mean length, 2.0 words."),
        ("finish_length", "b has the highest cut-off rate, 100.0%."),
    ],
)
def test_the_verdict_names_a_metric_with_a_noun(metric, words):
    records = [
        {"profile": name, "id": at, "text": f"{at} " * size, "token_ids": [1] * size, "finish_reason": reason}
        for name, size, reason in (("a", 2, "eos"), ("b", 4, "length"))
        for at in range(8)
    ]
    assert decodecli.report(records, sort=metric).verdict.sentence.startswith(words)
