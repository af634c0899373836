"""Nothing that the tree holds is read twice, and what it holds never shows in a result."""

import pytest

from decodecli import Workbench
from tests.support import tiny
from tests.support.table import EVERY_STRATEGY, essence, markov, table

CHAIN = markov(7, 3)
HEAD = "abcdefg" * 6
TAILS = ["aa", "bb", "ccc", "dd"]


def cached(outputs):
    return [output.timing.cached_tokens for output in outputs]


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends"])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_prompts_that_start_alike_read_their_head_once(resumes, batch_size):
    bench = table(CHAIN, resumes=resumes, batch_size=batch_size)
    found = cached(bench.generate([HEAD + tail for tail in TAILS], max_new_tokens=1))
    # A recurrent model that reads prompts in turn has no state at the head's end: it saves one only where a feed ends.
    shared = 0 if (resumes, batch_size) == ("at_ends", 1) else len(HEAD)
    assert found == [0, shared, shared, shared]
    assert bench._model.runner.tokens_read == 4 * len(HEAD) + len("".join(TAILS)) - 3 * shared


def test_a_model_with_no_cache_claims_none_and_still_batches():
    bench = table(CHAIN, resumes="never")
    assert cached(bench.generate([HEAD + tail for tail in TAILS], max_new_tokens=1)) == [0] * 4
    assert len(bench._model.runner.passes) == 1


def test_a_prompt_inside_another_costs_no_pass_of_its_own():
    bench = table(CHAIN)
    prompts = [HEAD[:length] for length in range(1, 20)]
    alone = [next(table(CHAIN).generate(prompt, max_new_tokens=1)) for prompt in prompts]
    assert essence(bench.generate(prompts, max_new_tokens=1)) == essence(alone)
    assert (len(bench._model.runner.passes), bench._model.runner.tokens_read) == (1, 19)


@pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
def test_a_warm_workbench_repeats_explains_and_branches_without_reading_again(profile):
    bench = table(CHAIN)
    [output] = bench.generate(HEAD, profile, max_new_tokens=40)
    before = bench.usage
    [again] = bench.generate(HEAD, profile, max_new_tokens=40)
    assert (essence([again]), cached([again])) == (essence([output]), [len(HEAD)])
    assert bench.explain(output, 38).reproduced
    assert bench.usage.since(before).passes == 0
    other = next(letter for letter in "abc" if letter != output.token_at(38).text)
    assert bench.branch(output, 38, other).text[:38] == output.text[:37] + other
    assert bench.usage.since(before).passes <= 4


def test_a_cold_workbench_reads_given_tokens_in_chunks():
    [output] = table(CHAIN).generate("a", "top_p", seed=1, max_new_tokens=300)
    for work in (
        lambda bench: bench.explain(output, 300),
        lambda bench: bench.branch(output, 300, "a"),
        lambda bench: next(bench.score({"prompt": "a", "reference": output.text})),
        lambda bench: next(bench.generate("a", prefix=output.text, max_new_tokens=300)),
    ):
        bench = table(CHAIN, cache_size=0)
        work(bench)
        rows = [sum(len(feed.logits_at) for feed in feeds) for feeds in bench._model.runner.passes]
        assert (len(rows), max(rows)) == (3, 128)


def test_many_texts_to_score_take_turns():
    bench = table(CHAIN)
    texts = [{"prompt": first + second, "reference": "abc" * 40} for first in "abc" for second in "abc"]
    assert not any(output.error for output in bench.score(texts))
    assert max(sum(len(feed.logits_at) for feed in feeds) for feeds in bench._model.runner.passes) == 240


def test_contrastive_search_gets_hidden_states_for_a_prefix_that_was_read_without_them():
    bench = tiny.tiny_bench("llama")
    list(bench.generate("w4 w5 w6 w7", max_new_tokens=2))
    [warm] = bench.generate("w4 w5 w6 w7 w8", "contrastive", max_new_tokens=8)
    [cold] = tiny.tiny_bench("llama").generate("w4 w5 w6 w7 w8", "contrastive", max_new_tokens=8)
    assert [token.terms for token in warm.tokens] == [pytest.approx(token.terms, abs=1e-5) for token in cold.tokens]
    assert cached(bench.generate("w4 w5 w6 w7 w9", "contrastive", max_new_tokens=2)) == [4]


def test_a_search_that_waits_for_room_finds_the_hidden_states_kept_for_it():
    bench = table(CHAIN, batch_size=1)
    assert cached(bench.generate(HEAD, ["greedy", "contrastive"], max_new_tokens=2)) == [0, len(HEAD)]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_shares_only_on_an_equal_source(family):
    bench = tiny.tiny_bench(family)
    assert cached(bench.generate(["w4 w5 w6", "w4 w5 w7", "w4 w5 w6"], max_new_tokens=3)) == [0, 0, 3]
    assert cached(bench.generate("w4 w5 w7", "beam", max_new_tokens=3)) == [3]


@pytest.mark.parametrize("family", ["gemma2", "bloom", "mamba", "rwkv", "phi3-longrope", "t5"])
@pytest.mark.parametrize("cache_size", [30_000, None])
def test_reuse_on_the_generic_runner_changes_only_rounding(family, cache_size):
    model = tiny.tiny_model(family, "generic")
    bench = Workbench(model, cache_size=cache_size)
    head = "w4 w5 w6 w7 w8 w9 w10 w11 "
    for prompts in ([head + "w12", head + "w13 w14 w15", head], [head + "w13 w14 w16 w17 w18 w19 w20", head + "w12"]):
        for output in bench.generate(prompts, ["greedy", "beam"], min_new_tokens=6, max_new_tokens=6):
            tokens = output.token_ids
            plain = [
                tiny.teacher_forced(tiny.reference(family), output.prompt_ids, tokens[:end])[-1] for end in (1, 3, 6)
            ]
            assert [output.token_at(end).logprob for end in (1, 3, 6)] == pytest.approx(plain, abs=1e-3)


def test_isolate_reuses_nothing():
    bench = table(CHAIN)
    list(bench.generate(HEAD))
    before = bench._model.runner.tokens_read
    assert cached(bench.generate(HEAD, ["greedy", "top_k,top_k=1"], isolate=True, max_new_tokens=5)) == [0, 0]
    assert bench._model.runner.tokens_read - before == 2 * (len(HEAD) + 4)
