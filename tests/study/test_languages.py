"""Metrics outside English, and with several references."""

import unicodedata

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

import decodecli
from tests.support.command import decode

FERRY = "渡轮今天早上准时离开了港口。"


def value(metric, *pairs, **options):
    records = [{"text": text, "reference": reference} for text, reference in pairs]
    return decodecli.report(records, metrics=metric, **options).profiles[0].metrics[metric].value


@pytest.mark.parametrize(
    ("metric", "text", "reference", "expected"),
    [
        ("rouge_l", "Паром вышел из порта рано утром.", "Паром вышел из порта рано утром.", 100),
        ("rouge_l", "Кошка съела 3 рыбы.", "Паром опоздал на 3 часа.", 22.2),
        ("rouge_l", FERRY, FERRY, 100),
        ("rouge_l", "नाव सुबह चली", "नाव शाम चली", 66.7),
        ("rouge_l", "Il a été là", "Il a ôté le", 50),
        ("bleu", FERRY, FERRY, 100),
        ("bleu", "フェリーはけさみなとをでました。", "フェリーはけさみなとをでました。", 100),
        ("bleu", "เรือออกจากท่าเมื่อเช้านี้", "เรือออกจากท่าเมื่อเช้านี้", 100),
    ],
)
def test_overlap_sees_every_script(metric, text, reference, expected):
    assert value(metric, (text, reference)) == pytest.approx(expected, abs=0.05)


def test_the_report_names_the_tokenizer_and_a_flag_sets_it(save):
    records = save([{"text": FERRY, "reference": FERRY}])
    assert "BLEU tokenizer zh" in decode("report", records).out
    assert "BLEU tokenizer char" in decode("report", records, "--tokenize", "char").out
    assert value("bleu", (FERRY, FERRY), tokenize="13a") == 0
    decode("report", records, "--tokenize", "klingon").refused("13a")


def test_repetition_is_seen_without_spaces():
    assert value("diversity", ("好的" * 10, None)) < 1
    assert value("diversity", (FERRY, None)) == 100


@pytest.mark.parametrize("metric", ["chrf", "bleu", "rouge_l", "exact_match"])
def test_the_form_of_an_accent_does_not_matter(metric):
    text = "Le ferry a déjà quitté le port"
    decomposed = unicodedata.normalize("NFD", text)
    assert [value(metric, (text, decomposed)), value(metric, (decomposed, text))] == pytest.approx([100, 100])


def test_english_with_a_foreign_word_keeps_the_published_figures():
    text = "The café near the harbour opens at nine, and the ferry to 東京 leaves soon after."
    reference = "The cafe by the harbour opens at nine; the ferry leaves soon after that."
    assert value("rouge_l", (text, reference)) == 100 * RougeScorer(["rougeL"]).score(reference, text)["rougeL"][2]
    assert value("bleu", (text, reference)) == pytest.approx(sacrebleu.corpus_bleu([text], [[reference]]).score)
    assert value("words", (text, None)) == len(text.split())


def test_several_references_are_read_as_sacrebleu_reads_them():
    texts = ["the ferry left the port at dawn", "a gull sat on the old mast", "it rains a lot here"]
    first = ["the ferry left port at dawn today", "a bird sat on the mast", "it rains a lot"]
    second = ["at dawn the boat left the port", "the gull sat on the old mast there", None]
    pairs = [(text, list(filter(None, both))) for text, *both in zip(texts, first, second, strict=True)]
    assert value("bleu", *pairs) == pytest.approx(sacrebleu.corpus_bleu(texts, [first, second]).score)
    assert value("chrf", *pairs) == pytest.approx(sacrebleu.corpus_chrf(texts, [first, second]).score)
    assert value("rouge_l", ("a b", ["c", "a b"])) == value("exact_match", ("a b", ["c", "a b"])) == 100
