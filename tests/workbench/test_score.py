import math

import numpy as np
import pytest

from decodecli import DecodeError
from decodecli.plugin import Stage
from tests.support import tiny
from tests.support.command import decode
from tests.support.real import DISTILGPT2, GPT2, SMOL, T5, real_bench
from tests.support.table import log, markov, table

HALVING = log([0.5, 0.25, 0.15, 0.1])


def scored(bench, text, profile=None, prompt="a", **more):
    [output] = bench.score({"prompt": prompt, "reference": text}, profile, **more)
    return output


def logprobs(output):
    return [token.logprob for token in output.tokens]


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "mamba", "t5", "bart"])
def test_scores_equal_a_plain_forward_pass(family):
    prompts = [{"prompt": "w4 w5 w6", "reference": "w7 w8 w9 w10 w11 w12"}, {"prompt": "w9", "reference": "w4"}]
    for output, ids in zip(tiny.tiny_bench(family).score(prompts), ([7, 8, 9, 10, 11, 12], [4]), strict=True):
        expected = tiny.teacher_forced(tiny.reference(family), output.prompt_ids, ids)
        assert (output.token_ids, logprobs(output)) == (ids, pytest.approx(expected, abs=1e-4))
        assert output.to_dict()["perplexity"] == pytest.approx(math.exp(-sum(expected) / len(ids)), rel=1e-3)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "prompt"), [(GPT2, "The cat"), (SMOL, "Say hello."), (T5, "translate English to German: Thank you")]
)
def test_scoring_an_output_gives_back_its_log_probabilities(name, prompt):
    [made] = real_bench(name).generate(prompt, "beam", max_new_tokens=12)
    output = scored(real_bench(name), made.text, prompt=prompt, eos=made.finish_reason == "eos")
    assert (output.token_ids, output.text) == (made.token_ids, made.text)
    assert logprobs(output) == pytest.approx(logprobs(made), abs=1e-3)


def test_any_number_of_profiles_costs_one_row_of_one_pass():
    bench = table(markov(4, 0))
    assert len(list(bench.score({"prompt": "ab", "reference": "cdab"}, ["top_p", "beam", "contrastive"]))) == 3
    assert [len(feeds) for feeds in bench._model.runner.passes] == [1]


@pytest.mark.parametrize(
    ("profile", "removers", "share"),
    [
        ({"strategy": "sample", "top_k": 3, "top_p": 0.8}, [None, "top_p", "top_k", None], 0.5),
        ({"strategy": "beam", "no_repeat_ngram_size": 1}, [None, None, None, "no_repeat_ngram_size"], 0.75),
        ({"strategy": "contrastive", "top_k": 2}, [None, "top_k", "top_k", None], 0.5),
        ({"strategy": "stratified", "special_token": 3, "top_k": 1}, ["top_k", "top_k", None, None], 0.5),
        ({"strategy": "greedy", "max_new_tokens": 1, "stop_strings": "c"}, [None] * 4, 0.25),
    ],
)
def test_each_token_names_the_stage_that_would_remove_it(profile, removers, share):
    record = scored(table(HALVING), "bcda", profile).to_dict()
    assert [token["removed_by"] for token in record["tokens"]] == removers
    assert (record["possible_share"], record["text"]) == (share, "bcda")


@pytest.mark.parametrize("seed", range(5))
def test_the_smallest_settings_admit_all_and_nothing_smaller_does(seed):
    bench = table(markov(20, seed))
    summary = scored(bench, "bcd").extra
    for key, step in (("top_k", 1), ("top_p", 2e-6)):
        least = summary[f"smallest_{key}"]
        shares = [scored(bench, "bcd", {"strategy": key, key: value}).extra for value in (least, least - step)]
        assert [share["possible_share"] == 1 for share in shares] == [True, False]


def test_prompt_and_text_must_fit_the_window_together():
    bench = table(markov(4, 0), window=8)
    assert "9 tokens, but the model's window holds 8" in scored(bench, "bcd", prompt="aaaaab").error
    assert scored(bench, "bcd", prompt="aaaaab", truncate="left").prompt_ids == [0, 0, 0, 0, 1]


def test_a_prompt_without_a_reference_fails_alone(model, write):
    write("p.jsonl", '{"prompt": "w4"}\n{"prompt": "w4", "reference": "w5"}\n{"prompt": "w4", "reference_ids": [5]}')
    result = decode("score", "--prompts", "p.jsonl", "-m", model, "--format", "jsonl")
    assert (result.status, [record["token_ids"] for record in result.records]) == (1, [[], [5], [5]])
    assert "reference" in result.err


def test_the_summary(model):
    shown = decode("score", "--prompt", "w4", "--text", " w5 w6", "-m", model, "-p", "top_k,top_k=1", "-p", "beam").out
    assert all(word in shown for word in ("perplexity", "could produce", "✗ top_k", "top_k ≥", "top_p ≥", "tokenised"))
    assert "perplexity" in decode("score", "w4", "--text", "w5", "-m", model, "--format", "csv").out
    decode("score", "w4", "-m", model).refused("--text")


def test_the_text_is_scored_after_a_prefix():
    bench = tiny.tiny_bench("llama")
    [output] = bench.score({"prompt": "w4", "prefix": "w5 w6", "reference": "w7 w8"})
    expected = tiny.teacher_forced(tiny.reference("llama"), [4, 5, 6], [7, 8])
    assert (output.token_ids, logprobs(output)) == ([7, 8], pytest.approx(expected, abs=1e-4))
    assert bench.explain(output, 2).reproduced


def strided_loop(model, ids, window, stride):
    """The log-probability of every token but the first, from the first window that holds it."""
    found = []
    for start in range(0, len(ids), stride):
        part = ids[start : start + window]
        logprobs = tiny.teacher_forced(model, part[:1], part[1:])
        found += logprobs[len(found) - start :]
        if start + window >= len(ids):
            break
    return found


@pytest.mark.parametrize("runner", ["fast", "generic"])
@pytest.mark.parametrize("stride", [1, 5, 8, 15])
def test_a_strided_text_equals_a_plain_loop_over_windows(runner, stride):
    ids = np.random.default_rng(stride).integers(4, 67, 60).tolist()
    bench = tiny.tiny_bench("gpt2-16", runner)
    [output] = bench.score({"prompt_ids": ids[:3], "reference_ids": ids[3:]}, stride=stride)
    expected = strided_loop(tiny.reference("gpt2-16"), ids, 16, stride)[2:]
    assert logprobs(output) == pytest.approx(expected, abs=1e-4)
    assert output.extra["perplexity"] == pytest.approx(math.exp(-sum(expected) / 57), rel=1e-4)
    assert bench.explain(output, 40).reproduced


def test_a_stride_scores_whole_documents(write):
    write("texts/one.txt", " ".join(f"w{4 + number}" for number in range(40)))
    command = "score", "--prompts", "texts", "-m", tiny.folder("gpt2-16"), "--format", "jsonl"
    [record] = decode(*command, "--stride", 8).records
    expected = strided_loop(tiny.reference("gpt2-16"), [tiny.BOS, *range(4, 44)], 16, 8)
    assert [token["logprob"] for token in record["tokens"]] == pytest.approx(expected, abs=1e-4)
    decode(*command, "--stride", 16).refused("no overlap", "try --stride 8")


def test_a_text_longer_than_the_window_names_the_stride():
    assert "stride=4" in scored(table(markov(4, 0), window=8), "bcd" * 3).error
    with pytest.raises(DecodeError, match="encoder-decoder"):
        tiny.tiny_bench("t5").score("w4", stride=4)


def test_a_long_text_never_holds_all_its_logits():
    bench = table(markov(4, 0))
    assert len(scored(bench, "bcd" * 400).tokens) == 1200
    assert max(len(feed.logits_at) for feeds in bench._model.runner.passes for feed in feeds) == 128


@pytest.mark.parametrize(("text", "noted"), [("Bern", True), (" Bern", False), (".", False)])
@pytest.mark.real
def test_text_that_runs_into_the_word_before_gets_a_note(text, noted):
    bench = real_bench(DISTILGPT2)
    [output] = bench.generate("The capital of Switzerland is", max_new_tokens=3)
    [prefixed] = bench.generate("The capital of Switzerland is", max_new_tokens=3, prefix=text)
    for result in (bench.branch(output, 1, text), prefixed, scored(bench, text, prompt=output.prompt)):
        assert result.text.startswith(text)
        assert any("start it with a space" in note for note in result.notes) == noted


@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_last_token_of_a_scored_text_is_never_run(length):
    bench = table(markov(4, 0))
    scored(bench, "b" * length)
    assert bench.usage.rows == length


def test_a_text_that_fails_midway_is_shown_with_its_error_and_no_perplexity(model, write, register):
    @register
    class FailAt(Stage):
        key = "fail_at"
        order = 45
        fail_at: int = 0

        def apply(self, options, branch):
            if branch.length == self.fail_at:
                branch.job.fail(branch, "no more")
            return options

    write("p.jsonl", '{"prompt": "w4", "reference": " w5 w6 w7"}\n{"prompt": "w4", "reference": " w5"}\n')
    result = decode("score", "--prompts", "p.jsonl", "-m", model, "-p", "sample,fail_at=2")
    failed, scored = result.out.split("prompt 2")
    assert (result.status, "step 3: no more" in failed) == (1, True)
    assert ("perplexity" in failed, "perplexity" in scored) == (False, True)
