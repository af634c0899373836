"""Reports on outputs that think before they answer."""

import pytest

import decodecli
from tests.support import tiny
from tests.support.command import decode

ANSWER = "the ferry leaves the north pier at seven"


def thought(tokens, answer=ANSWER, *, finished=True, **more):
    """One of decode's own records, whose thought has this many tokens."""
    thinking = " hm" * tokens
    fields = {"thinking": thinking, "thinking_tokens": tokens, "after_thinking": answer, "thinking_finished": finished}
    return plain(thinking + f"</think>{answer}" * finished, **fields, **more)


def plain(text=ANSWER, **more):
    return {"schema": 1, "runtime": {"model": "m"}, "text": text, "reference": ANSWER, **more}


def values(records, **options):
    rows = decodecli.report(records, **options).profiles
    return {row.name: {name: one.value for name, one in row.metrics.items()} for row in rows}


@pytest.mark.parametrize(
    "record",
    [
        thought(9),
        {"text": f"Easy.</think>{ANSWER}", "reference": ANSWER},
        {"text": f"<think>so so so so so</think>\n\n{ANSWER}", "reference": ANSWER},
        {"text": f"Easy.</think>{ANSWER}", "reference": ANSWER, "after_thinking": None, "thinking_finished": None},
        plain(f"Easy.</think>{ANSWER}", settings={}, rendered_prompt="Where?<think>\n"),
    ],
)
def test_overlap_and_repetition_are_those_of_the_answer(record):
    found = values([record])["outputs"]
    names = ("exact_match", "chrf", "bleu", "rouge_l", "diversity", "words")
    assert [found[name] for name in names] == pytest.approx([100, 100, 100, 100, 100, 8])


def test_an_unfinished_thought_matches_nothing():
    found = values([{"text": f"<think>{ANSWER}", "reference": ANSWER}])["outputs"]
    assert (found["chrf"], found["rouge_l"], found["unfinished_thinking"]) == (0, 0, 100)


def test_references_are_cut_to_the_length_of_finished_answers():
    records = [thought(50, "the ferry", id=1, index=0), thought(50, "", finished=False, id=1, index=1)]
    assert values(records, cut_references=True)["references"]["words"] == 2


def test_the_judge_scores_the_answer():
    judge = decodecli.Workbench(tiny.folder("llama"))
    records = [{"prompt": "w4", "profile": text, "text": text} for text in ("w5 w6", "w9 w9</think> w5 w6")]
    first, second = (own["coherence"] for own in values(records, judge=judge).values())
    assert first == pytest.approx(second)


def test_an_output_without_a_thought_counts_as_no_tokens():
    found = values([thought(10), thought(20, "", finished=False), plain(), plain(), plain(profile="direct")])
    assert [(found[name]["thinking_tokens"], found[name]["unfinished_thinking"]) for name in ("outputs", "direct")] == [
        (7.5, 25),
        (0, 0),
    ]
    assert "unfinished_thinking" not in values([plain()])["outputs"]


def test_a_thought_without_a_token_count_is_counted_in_words():
    found = values([{"text": "a b c d</think>e"}, {"text": "e"}])["outputs"]
    assert ("thinking_tokens" in found, found["thinking_words"]) == (False, 2)


@pytest.mark.parametrize("output_format", ["table", "json", "csv", "markdown", "latex", "html", "svg"])
def test_every_format_gives_the_thinking_unasked(save, output_format):
    save([thought(37, profile=name) for name in "aabb"])
    result = decode("report", "r.jsonl", "--grade", "exact", "--format", output_format, columns=40)
    shown = result.out.replace("_", " ")
    assert ("thinking tokens" in shown, "37.0" in shown, "unfinished" in shown, result.err) == (True, True, True, "")


def test_a_winner_by_thinking_tokens_needs_a_direction(save):
    save([thought(3, profile="brief"), thought(9, profile="long")])
    decode("report", "r.jsonl", "--best", "thinking_tokens").refused("thinking_tokens:min")
    assert decodecli.report("r.jsonl", best="thinking tokens:min").winner == "brief"


def test_damaged_tokens_are_refused(save):
    decode("report", save([plain(settings={}, tokens=[1])])).refused("r.jsonl:1", "damaged")


@pytest.mark.parametrize("grade", ["exact", "contains", lambda text, reference: text == reference])
@pytest.mark.parametrize("reference", ["<think>Bergen?</think>Oslo", "Bergen?</think>\n\nOslo"])
def test_a_reference_is_compared_without_its_thought(grade, reference):
    found = values([{"text": "Oslo", "reference": reference}], grade=grade)["outputs"]
    assert (found["accuracy"], values([{"text": "Oslo", "reference": [reference]}])["outputs"]["chrf"]) == (100, 100)


def test_a_reference_is_split_at_its_records_own_tags():
    records = [
        plain("Oslo", id=1, reference="[a]Oslo", settings={"thinking_tags": ["[", "]"]}),
        plain("a</think>b", id=2, reference="a</think>b", settings={"thinking_tags": []}),
    ]
    assert [values([record], grade="exact")["outputs"]["accuracy"] for record in records] == [100, 100]


@pytest.mark.parametrize("grade", ["exact", "contains", "command:sed s/.*/1/"])
def test_the_list_of_wrong_outputs_says_which_never_finished_thinking(save, grade):
    save([thought(3, "", finished=False, id=1), thought(3, "no", id=2), plain("", id=3, error="NaN logits")])
    shown = decode("report", "r.jsonl", "--grade", grade, "--wrong", "--format", "table", columns=200).out
    assert (shown.count("(never finished thinking)"), shown.count("(the output failed)")) == (1, 1)
