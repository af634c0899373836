"""Multilingual translators are told their languages as transformers tells them."""

import io
import json
from functools import cache

import pytest
import torch
import transformers

from decodecli import DecodeError, Workbench
from tests.support import tiny
from tests.support.command import decode

TEXT = "the ferry left"
# The tokenizer's class, the model's family, and the codes of French and German.
KINDS = {
    "nllb": ("NllbTokenizer", "m2m_100", "fra_Latn", "deu_Latn"),
    "m2m100": ("M2M100Tokenizer", "m2m_100", "fr", "de"),
    "mbart": ("MBartTokenizer", "mbart", "fr_XX", "de_DE"),
    "mbart50": ("MBart50Tokenizer", "mbart", "fr_XX", "de_DE"),
}
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
PIECES = ["▁", *"thefryl"]

every_kind = pytest.mark.parametrize("kind", KINDS)


def build_tokenizer(name, folder):
    kind = getattr(transformers, name)
    ids = {piece: at for at, piece in enumerate([*SPECIALS, *PIECES])}
    if name == "NllbTokenizer":
        return kind(vocab=ids, merges=[], extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"])
    if name != "M2M100Tokenizer":
        return kind(vocab=[(piece, -1.0) for piece in ids])
    sentencepiece = pytest.importorskip("sentencepiece")
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]), model_writer=pieces, model_type="char", minloglevel=3
    )
    (folder / "sentencepiece.bpe.model").write_bytes(pieces.getvalue())
    (folder / "vocab.json").write_text(json.dumps(ids))
    return kind(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"))


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    @cache
    def translator(kind):
        """The translator's folder, its transformers model, and the profile keys for French to German."""
        name, family, source, target = KINDS[kind]
        folder = tmp_path_factory.mktemp(kind)
        build_tokenizer(name, folder).save_pretrained(folder)
        sizes = tiny.FAMILIES["bart"][1]
        config = transformers.AutoConfig.for_model(family, vocab_size=130, decoder_start_token_id=2, **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
        model.save_pretrained(folder)
        return folder, model, {"src_lang": source, "tgt_lang": target}

    return translator


def language_id(tokenizer, code):
    return tokenizer.get_lang_id(code) if hasattr(tokenizer, "get_lang_id") else tokenizer.convert_tokens_to_ids(code)


@every_kind
def test_languages_give_the_ids_and_scores_of_transformers(translator, kind):
    folder, model, languages = translator(kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **languages)
    target = language_id(tokenizer, languages["tgt_lang"])
    start, forced = (target, []) if kind == "mbart" else (2, [target])

    for bench in (Workbench(folder), Workbench(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder))):
        [output] = bench.generate(TEXT, max_new_tokens=5, min_new_tokens=5, **languages)
        assert (output.prompt_ids, output.notes) == (tokenizer(TEXT).input_ids, [])
        assert [token.id for token in output.tokens if token.forced] == forced
        assert not any(token.text for token in output.tokens if token.forced)
        logits, _ = tiny.plain_forward(model, [start, *output.token_ids[:-1]], output.prompt_ids)
        expected = logits.log_softmax(-1)[range(5), output.token_ids].tolist()
        assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)


@every_kind
def test_a_translation_is_scored_explained_and_branched_in_its_language(translator, kind):
    folder, _, languages = translator(kind)
    bench = Workbench(folder)
    [scored] = bench.score({"prompt": TEXT, "reference": "fell"}, **languages)
    [prefixed] = bench.generate(TEXT, prefix="fell", max_new_tokens=8, **languages)
    assert (scored.text, "possible_share" in scored.extra) == ("fell", False)
    begun = prefixed.tokens[: len(scored.tokens)]
    assert [token.logprob for token in scored.tokens] == pytest.approx([token.logprob for token in begun], abs=1e-4)
    assert Workbench(folder).explain(prefixed, 3).reproduced
    assert bench.branch(prefixed, 3, prefixed.tokens[2].label).token_ids == prefixed.token_ids
    with pytest.raises(DecodeError, match="tgt_lang cannot change a branch"):
        bench.branch(prefixed, 3, "e", tgt_lang=languages["src_lang"])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["nllb", "mbart"])
def test_a_cut_keeps_the_source_language(translator, kind, side):
    folder, _, languages = translator(kind)
    long = " ".join([TEXT] * 20)
    [output] = Workbench(folder).generate(long, max_new_tokens=2, truncate=side, **languages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side, **languages)
    assert output.prompt_ids == tokenizer(long, truncation=True, max_length=128).input_ids


def test_languages_that_are_not_set_get_a_note(translator):
    [output] = Workbench(translator("nllb")[0]).generate(TEXT, max_new_tokens=2)
    assert ["taken to be in eng_Latn" in output.notes[0], "tgt_lang is not set" in output.notes[1]] == [True, True]


@pytest.mark.parametrize("key", ["src_lang", "tgt_lang"])
def test_a_language_that_the_model_lacks_is_refused(translator, key):
    decode("run", TEXT, "-m", translator("nllb")[0], "--set", f"{key}=de").refused(key, "use a code such as deu_Latn")
    decode("run", "w4", "-m", tiny.folder("t5"), "--set", f"{key}=de").refused(key, "this model has none")
