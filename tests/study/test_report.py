import csv
import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from decodecli.profiles.resolve import resolve
from tests.support import tiny
from tests.support.browser import opened
from tests.support.command import decode

MARKUP = "<img src=x onerror=alert(1)>$\\bad{$</svg>"


@pytest.fixture
def report(write):
    def report(records, *flags):
        write("r.jsonl", "".join(json.dumps(record) + "\n" for record in records))
        result = decode("report", "r.jsonl", "--format", "json", *flags)
        assert result.status == 0, result.err
        return {row["name"]: row for row in json.loads(result.out)["profiles"]}

    return report


@pytest.fixture
def swept(model, write):
    write(
        "p.jsonl", "".join(json.dumps({"prompt": f"w{n} {MARKUP}", "reference": "w5 w6"}) + "\n" for n in range(4, 9))
    )
    write("own.yaml", f"extends: top_k\nname: {json.dumps(MARKUP)}")
    flags = "-p own.yaml -p greedy --grid temperature=0.3,1,3 --max-new-tokens 20 --seed 0 -o r.jsonl"
    assert decode("sweep", "--prompts", "p.jsonl", "-m", model, *flags.split()).status == 0
    return [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]


def values(row):
    return {name: metric["value"] for name, metric in row["metrics"].items()}


def test_repetition_is_counted_within_texts_and_summed(report):
    # Bigrams: 3 of 5 and 0 of 2 repeat. Trigrams: 2 of 4 and 0 of 1. 4-grams: 1 of 3.
    found = values(report([{"text": "a b a b a b"}, {"text": " a\nb c"}, {"text": ""}])["r"])
    assert [found[f"rep_{n}"] for n in (2, 3, 4)] == pytest.approx([300 / 7, 40, 100 / 3])
    assert (found["diversity"], found["words"]) == (pytest.approx(100 * 4 / 7 * 3 / 5 * 2 / 3), 3)
    assert "mean_logprob" not in found


def test_distinct_is_counted_across_a_prompts_samples(report):
    found = values(report([{"id": 1, "text": "a b c"}, {"id": 1, "text": "a b d"}, {"id": 2, "text": "a b"}])["r"])
    assert (found["distinct_1"], found["distinct_2"]) == (100 * 6 / 8, 100 * 4 / 5)


def test_reference_metrics_are_the_libraries(report):
    texts = ["the cat sat on the mat today", "a dog barked at the old red door", " it rains "]
    references = ["the cat sat on a mat today", "the dog barked at the old door", "it rains"]
    rows = report({"text": text, "reference": reference} for text, reference in zip(texts, references, strict=True))
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(references, texts, strict=True)]
    expected = [scorer(texts, [references]).score for scorer in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)]
    found = [values(rows["r"])[name] for name in ("bleu", "chrf", "rouge_l", "exact_match")]
    assert found == pytest.approx([*expected, 100 * np.mean(rouge), 100 / 3])
    assert values(rows["references"])["words"] == pytest.approx(16 / 3)


def test_references_can_be_cut_to_the_outputs_length(report):
    rows = report([{"text": "a b", "reference": "a b c d"}], "--cut-references")
    assert (values(rows["references"])["words"], values(rows["r"])["exact_match"]) == (2, 100)


def test_without_the_extra_the_other_metrics_still_come(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    result = decode("report", write("r.jsonl", '{"text": "a", "reference": "a"}'))
    assert ("exact match" in result.out, "decodecli[metrics]" in result.err) == (True, True)


def test_intervals_are_over_prompts_seeded_and_of_the_right_width(report):
    lengths = np.random.default_rng(0).integers(1, 40, 300)
    records = [{"id": at, "text": "a " * length} for at, length in enumerate(lengths.tolist())]
    words = report(records)["r"]["metrics"]["words"]
    assert words["high"] - words["low"] == pytest.approx(2 * 1.96 * lengths.std() / 300**0.5, rel=0.1)
    assert (
        report([one | {"index": index} for index in range(4) for one in records[::-1]])["r"]["metrics"]["words"]
        == words
    )
    assert report(records, "--seed", 1)["r"]["metrics"]["words"] != words


def test_differences_are_paired(report):
    records = [
        {"id": at, "profile": name, "text": "a " * (5 * at + more)}
        for at in range(30)
        for name, more in (("base", 2), ("longer", 3), ("noisy", 1 + at % 2 * 2))
    ]
    rows = report([*records, {"id": "only here", "profile": "longer", "text": "a"}], "--baseline", "base")
    assert rows["longer"]["differences"]["words"] == pytest.approx(
        {"value": 1, "low": 1, "high": 1, "within_noise": False}
    )
    assert rows["noisy"]["differences"]["words"]["within_noise"]
    assert "≈" in decode("report", "r.jsonl", "--baseline", "base").out


def test_our_own_records(swept, report):
    row, own = report(swept)["greedy"], [record for record in swept if record["profile"] == "greedy"]
    tokens = sum(len(record["tokens"]) for record in own)
    mean = sum(record["logprob"] for record in own) / tokens
    found = [values(row)[name] for name in ("length", "mean_logprob", "perplexity")]
    assert found == pytest.approx([tokens / 5, mean, math.exp(-mean)])
    assert (sum(row["finish_reasons"].values()), row["best_trade_off"]) == (5, True)
    assert all(one["low"] <= one["value"] <= one["high"] for one in row["metrics"].values())


def test_a_failed_output_counts_only_as_a_failure(report):
    records = [{"text": "a b c", "finish_reason": "eos"}, {"text": "", "finish_reason": "error", "error": "too long"}]
    found = values(report(records)["r"])
    assert (found["words"], found["finish_error"]) == (3, 50)


def test_the_judge_scores_each_output_after_its_prompt(report):
    records = [{"prompt": "w4", "text": "w5 w6"}, {"prompt": "w7 w8", "text": "w9"}]
    found = values(report(records, "--judge", tiny.folder("llama"))["r"])
    each = [tiny.teacher_forced(tiny.reference("llama"), *pair) for pair in (([4], [5, 6]), ([7, 8], [9]))]
    assert found["coherence"] == pytest.approx(np.mean([np.mean(one) for one in each]), abs=1e-4)


def test_the_judge_reads_a_continuation_without_its_chat_template(report, tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    tiny.save_tokenizer(folder, chat_template="w9 {{ messages[0].content }} w9")
    record = decode("run", "w4", "-m", folder, "--no-chat", "--max-new-tokens", 4, "--format", "jsonl").records[0]
    found = values(report([record], "--judge", folder)["greedy"])
    assert found["coherence"] == pytest.approx(found["mean_logprob"], abs=1e-4)
    report([record | {"prompt": None}])
    decode("report", "r.jsonl", "--judge", folder).refused("given as ids")


def test_files_with_one_name_stay_apart(write):
    shown = decode("report", write("a/out.jsonl", '{"text": "a"}'), write("b/out.jsonl", '{"text": "b"}')).out
    assert ("a/out.jsonl" in shown, "b/out.jsonl" in shown, "diversity" in shown) == (True, True, False)


def test_the_winner_is_saved_as_a_profile(swept, model):
    result = decode("report", "r.jsonl", "--best", "distinct_1", "--save", "best.yaml")
    [best] = resolve("best.yaml")
    assert "temperature=3" in result.err
    assert (best.settings["temperature"], best.settings["top_k"], best.common.seed, best.about.model) == (
        3,
        40,
        None,
        str(model),
    )


def test_csv(write):
    write("r.jsonl", '{"profile": "=cmd", "text": "a b"}\n{"profile": "=cmd", "text": "c d"}')
    first, *_ = csv.DictReader(io.StringIO(decode("report", "r.jsonl", "--format", "csv").out))
    assert first == {"profile": "'=cmd", "metric": "words", "value": "2.0", "low": "2.0", "high": "2.0"}


def test_the_page_leads_from_a_point_to_its_outputs(swept):
    assert decode("report", "r.jsonl", "-o", "report.html").status == 0
    with opened(Path("report.html")) as page:
        assert page.locator("img").count() == 0
        assert page.locator(".chart").count() == 2
        assert "temperature" in page.locator(".chart").last.text_content()
        assert not page.locator("#profile-2").is_visible()
        page.locator(".chart").last.locator('a[*|href="#profile-2"] use').first.click()
        assert page.locator("#profile-2 h3").inner_text() == f"{MARKUP},temperature=3"
        assert page.locator("#profile-2 .output").nth(1).text_content() == swept[2]["text"]


@pytest.mark.parametrize(
    ("lines", "flags", "words"),
    [
        (['{"text": "a", "id": 1, "index": 0}'] * 2, [], ["r.jsonl:2", "duplicate", "`profile`"]),
        (['{"text": "a"}', '{"text": "b', '{"text": "c"}'], [], ["r.jsonl:2", "JSON"]),
        (['{"text": "a", "id": 1}'] * 2, [], ["r.jsonl:2", "duplicate", "index", "`profile`"]),
        (['{"text": "a", "logprob": NaN}'], [], ["r.jsonl:1", "finite"]),
        (['{"output": "a"}'], [], ["needs `text`", "output"]),
        (['{"text": null}'], [], ["r.jsonl:1", "text"]),
        ([], [], ["no records"]),
        (['{"text": "a", "settings": {"top_k": 1}}', '{"text": "a", "settings": {"top_k": 2}}'], [], ["another top_k"]),
        (['{"text": "a"}'], ["r.jsonl"], ["twice"]),
        (['{"text": "a"}'], ["--baseline", "other"], ["no profile is named", "there are r"]),
        (['{"text": "a b"}'], ["--best", "words"], ["diversity"]),
    ],
)
def test_bad_input(write, lines, flags, words):
    decode("report", write("r.jsonl", "\n".join(lines)), *flags).refused(*words)
