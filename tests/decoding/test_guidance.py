"""Guidance and DoLa: against enumeration on a table, and plain forward passes of tiny models."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from pydantic import Field

import decodecli
from decodecli import DecodeError, Workbench
from decodecli.models.shared_tokens import conflict
from decodecli.plugin import Stage
from decodecli.profiles import catalog
from tests.support import tiny
from tests.support.added_tokens import ADDED, larger
from tests.support.command import decode
from tests.support.table import EVERY_STRATEGY, log, markov, one, outputs, table

PROMPT = [4, 5, 6, 7]
FIXED = {"max_new_tokens": 6, "suppress_tokens": [2]}


def test_guided_beam_search_equals_enumeration():
    chains = {0: markov(3, 1), 1: markov(3, 2)}  # By a context's first token.
    bench = table(lambda tokens: chains[tokens[0]][tokens[-1]])
    keys = {"guidance_scale": 1.8, "negative_prompt": "b", "num_beams": 27, "length_penalty": 0, "max_new_tokens": 3}

    def total(tokens):
        own, other = (sum(chains[start][pair] for pair in itertools.pairwise((start, *tokens))) for start in chains)
        return other + 1.8 * (own - other)

    best = sorted(itertools.product(range(3), repeat=3), key=total, reverse=True)[:5]
    found = outputs(bench, "a", "beam", num_return_sequences=5, **keys)
    assert [tuple(output.token_ids) for output in found] == best
    assert [output.score for output in found] == pytest.approx(list(map(total, best)), abs=1e-4)


def next_logprobs(family, prompt, tokens):
    model = tiny.reference(family)
    start, source = ([model.generation_config.decoder_start_token_id], prompt) if family == "t5" else (prompt, ())
    return tiny.plain_forward(model, [*start, *tokens], source)[0][-1].log_softmax(-1).numpy()


@pytest.mark.parametrize(
    ("family", "amateur", "negative", "other"),
    [
        ("llama", None, None, [7]),
        ("llama", None, "w9 w8", [9, 8]),
        ("llama", "gpt2", None, PROMPT),
        ("gemma2", "mamba", "w9", [9]),
        ("t5", None, "w9 w8", [9, 8]),
    ],
)
def test_greedy_follows_the_formula(family, amateur, negative, other):
    keys = {"negative_prompt": negative, "amateur_model": amateur and str(tiny.folder(amateur))}
    output = one(tiny.tiny_bench(family), PROMPT, guidance_scale=2.0, plausibility=0.1, max_new_tokens=6, **keys)
    for at, token in enumerate(output.tokens):
        own = next_logprobs(family, PROMPT, output.token_ids[:at])
        theirs = next_logprobs(amateur or family, other, output.token_ids[:at])
        values = np.where(own >= own.max() + np.log(0.1), theirs + 2 * (own - theirs), -np.inf)
        assert (token.id, token.logprob) == (values[: len(tiny.WORDS)].argmax(), pytest.approx(own[token.id], abs=1e-3))


@pytest.mark.parametrize("spare_ids", [False, True])
def test_an_amateur_that_agrees_on_the_tokens_that_it_has_steers_nothing(spare_ids):
    bench = Workbench(larger("llama"))
    amateur = larger("llama", spare_only=True) if spare_ids else str(tiny.folder("llama"))
    text = {"prompt_ids": PROMPT, "reference_ids": [8, 9, ADDED[0]]}
    [output] = bench.score(text, {"strategy": "sample", "guidance_scale": 3, "amateur_model": amateur})
    assert [token.final_logprob for token in output.tokens] == pytest.approx(
        [t.logprob for t in output.tokens], abs=1e-4
    )
    assert output.notes == ["amateur_model lacks 3 of the model's tokens, so guidance does not steer those"]


def test_an_amateur_gets_a_stand_in_for_a_token_that_it_lacks():
    keys = {"guidance_scale": 2, "amateur_model": str(tiny.folder("gpt2")), "suppress_tokens": list(ADDED)}
    output = one(Workbench(larger("llama")), "w4 new1", max_new_tokens=1, **keys)
    own = tiny.plain_forward(transformers.AutoModelForCausalLM.from_pretrained(larger("llama")), [4, ADDED[1]])[0][-1]
    shared = own.softmax(-1)[: ADDED.start].sum().log().item()
    expected = next_logprobs("gpt2", [4, tiny.WORDS.index("<unk>")], [])[output.token_ids[0]] + shared
    assert output.tokens[0].terms["other_logprob"] == pytest.approx(expected, abs=1e-4)
    assert output.notes[-1] == "amateur_model was fed '<unk>' in place of each token that it lacks"


def test_an_amateur_may_add_tokens():
    keys = {"guidance_scale": 2, "max_new_tokens": 6}
    plain, with_more = (
        one(tiny.tiny_bench("gpt2"), PROMPT, amateur_model=str(amateur), **keys)
        for amateur in (tiny.folder("llama"), larger("llama"))
    )
    assert (with_more.token_ids, with_more.notes) == (plain.token_ids, [])


def test_two_models_that_add_different_tokens_are_refused(tmp_path):
    other = Path(shutil.copytree(larger("gpt2"), tmp_path / "other"))
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("new2", "else"))
    with pytest.raises(DecodeError, match="token 69 is 'else' there and 'new2' here"):
        one(Workbench(larger("llama")), PROMPT, draft_model=str(other))
    assert conflict(["a", None, "c"], ["a", "b"]) == "each has tokens that the other lacks"


@pytest.mark.parametrize("runner", ["fast", "generic"])
@pytest.mark.parametrize(("layers", "expected"), [([0, 1], [0, 1]), (1, [1]), ("low", [0]), ("high", [1])])
def test_dola_follows_the_formula(runner, layers, expected):
    model = tiny.reference("llama")
    output = one(tiny.tiny_bench("llama", runner), PROMPT, dola_layers=layers, max_new_tokens=6)
    for at, token in enumerate(output.tokens):
        logits, hidden = tiny.plain_forward(model, [*PROMPT, *output.token_ids[:at]])
        p = logits[-1].log_softmax(-1)
        with torch.inference_mode():
            early = {layer: model.lm_head(hidden[layer][-1]).log_softmax(-1) for layer in expected}
        means = {layer: (p.exp() + q.exp()) / 2 for layer, q in early.items()}
        layer = max(early, key=lambda one: (means[one] * (2 * means[one].log() - p - early[one])).sum())
        values = (p - early[layer]).where(p >= p.max() + np.log(0.1), -np.inf)
        assert (token.id, token.terms["dola_layer"]) == (values[: len(tiny.WORDS)].argmax(), layer)


@pytest.mark.parametrize("method", [{"guidance_scale": 1.5, "negative_prompt": "w9"}, {"dola_layers": [0, 1]}], ids=str)
@pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
def test_each_is_explained_branched_and_scored_under_every_strategy(profile, method):
    bench = tiny.tiny_bench("llama")
    [output] = bench.generate([PROMPT], profile | method | FIXED)
    explanation = bench.explain(output, 3)
    assert (explanation.reproduced, explanation.stages[1].name) == (True, next(iter(method)))
    assert bench.branch(output, 3, output.token_ids[2:3]).token_ids == output.token_ids
    [scored] = bench.score({"prompt_ids": PROMPT, "reference_ids": output.token_ids}, profile | method | FIXED)
    assert (scored.extra["possible_share"], bench.explain(scored, 3).reproduced) == (1, True)


def test_a_constraint_that_allows_only_implausible_tokens_goes_first():
    bench = table(log([0.97, 0.01, 0.01, 0.01]), eos=[3])
    output = one(bench, "a", guidance_scale=1.5, plausibility=0.5, choices=["bc"])
    assert (output.text, [stage.name for stage in bench.explain(output, 1).stages][1]) == ("bc", "choices")


def test_a_prompts_own_negative_prompt_is_used_recorded_and_resumed(model, write):
    def job(negative):
        write("p.jsonl", json.dumps({"prompt": "w4", "away": negative}) + '\n{"prompt": "w5"}\n')
        cells = "-p", "greedy,guidance_scale=3,negative_prompt=w6", "-p", "greedy", "--max-new-tokens", 5
        flags = "--field", "negative_prompt=away", "-m", model, "-o", "r.jsonl", "--resume"
        return decode("compare", "--prompts", "p.jsonl", *cells, *flags)

    job("w9")
    records = list(decodecli.load("r.jsonl"))
    assert [record.settings["negative_prompt"] for record in records] == ["w9", None, "w6", None]
    assert (
        records[0].tokens
        == one(Workbench(model), "w4", guidance_scale=3, negative_prompt="w9", max_new_tokens=5).tokens
    )
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().splitlines(keepends=True)[0])
    job("w8").refused("negative_prompt of prompt 1")
    assert job("w9").status == 0


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("llama", {"dola_layers": [0, 2]}, "earlier layers are 0 to 1"),
        ("t5", {"dola_layers": "low"}, "causal models"),
        ("llama", {"negative_prompt": "w4"}, "ignored without guidance_scale"),
        ("llama", {"guidance_scale": 2, "amateur_model": "t5"}, "encoder-decoder"),
        ("llama", {"guidance_scale": 2, "amateur_model": "renamed"}, "amateur_model: .* another vocabulary"),
        ("llama", {"draft_model": "renamed"}, "draft_model: .*token 9 is 'nine' there and 'w9' here"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, family, keys, words):
    renamed = tiny.copy_of("gpt2", tmp_path)
    (renamed / "tokenizer.json").write_text((renamed / "tokenizer.json").read_text().replace('"w9"', '"nine"'))
    folders = {"renamed": str(renamed), "t5": str(tiny.folder("t5"))}
    keys = {key: folders[value] if key.endswith("_model") else value for key, value in keys.items()}
    with pytest.raises(DecodeError, match=words):
        one(tiny.tiny_bench(family), PROMPT, **keys)


def test_a_plug_in_keeps_a_key_that_a_later_release_took(monkeypatch):
    class Mine(Stage):
        key = "p_less"
        order = 1
        p_less: int = Field(0, description="Keeps this id alone.")

        def apply(self, options, branch):
            return options.keep(options.ids == self.p_less)

    monkeypatch.setattr(catalog, "_registered", {})
    decodecli.register(Mine)
    try:
        assert one(table(markov(4, 0)), "a", "sample", p_less=2, max_new_tokens=3).text == "ccc"
    finally:
        monkeypatch.undo()
        catalog.forget()
