"""A large call cannot keep a small one waiting. Waiting is counted in steps and tokens, and never timed."""

import numpy as np
import pytest

from decodecli import Workbench
from decodecli.engine import engine
from decodecli.engine.budget import Budget
from decodecli.models import kernel
from decodecli.models.runners.contract import ModelShape
from tests.support import tiny
from tests.support.table import essence, markov, one, table

CHAIN = markov(7, 3)
LONG = np.random.default_rng(0).integers(0, 7, 3000).tolist()
HEAVY = {
    "samples": lambda bench: bench.generate("a", "sample", num_return_sequences=128, max_new_tokens=4096),
    "best of": lambda bench: bench.generate("a", "sample,select=logprob", num_return_sequences=128, max_new_tokens=999),
    "beams": lambda bench: bench.generate("a", "beam", num_beams=64, max_new_tokens=4096),
    "long prompt": lambda bench: bench.generate([LONG]),
    "long prompts": lambda bench: bench.generate([[first, *LONG] for first in range(7)]),
    "hidden states": lambda bench: bench.generate([LONG], "contrastive"),
    "second context": lambda bench: bench.generate("a", guidance_scale=2, negative_prompt="abc" * 1000),
    "scoring": lambda bench: bench.score({"prompt_ids": [0], "reference_ids": LONG}),
}


def run_until(bench, call, *others):
    """Poll the calls as a server does. Returns the results of the first, and the number of steps."""
    results, steps = [], 0
    while results.extend(call.poll()) or not call.ended:
        for other in others:
            other.poll()
        bench.step()
        steps += 1
    return results, steps


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends"])
@pytest.mark.parametrize("heavy", HEAVY)
def test_a_small_call_is_answered_within_a_few_short_steps(heavy, resumes):
    bench = table(CHAIN, batch_size=32, resumes=resumes)
    runner = bench._model.runner
    large = HEAVY[heavy](bench)
    for _ in range(4):
        large.poll()
        bench.step()
    assert max(sum(len(feed.tokens) for feed in feeds) for feeds in runner.passes) <= 130

    before = runner.tokens_read
    [output], steps = run_until(bench, bench.generate("gf", max_new_tokens=4), large)
    assert output.tokens == one(table(CHAIN), "gf", max_new_tokens=4).tokens
    assert steps <= 8
    assert runner.tokens_read - before <= 66 * steps


def test_two_large_calls_get_equal_shares_of_a_full_batch():
    bench = table(CHAIN, batch_size=8)
    calls = []
    for prompt in "ab":
        calls.append(bench.generate(prompt, "sample", num_return_sequences=20, max_new_tokens=999, seed=0))
        for _ in range(10):
            calls[-1].poll()
            bench.step()
    before, passes = [sum(one.length for one in call.partials()) for call in calls], bench.usage.passes
    for _ in range(20):
        bench.step()
    assert [sum(one.length for one in call.partials()) for call in calls] == [length + 80 for length in before]
    assert bench.usage.passes - passes == 20


def test_more_calls_than_rows_all_advance():
    bench = table(CHAIN, batch_size=2)
    calls = [bench.generate(prompt, max_new_tokens=99) for prompt in "abcdef"]
    for _ in range(12):
        for call in calls:
            call.poll()
        bench.step()
    assert [next(call.partials()).length for call in calls] == [4] * 6


def test_a_call_that_holds_all_the_memory_is_preempted_and_loses_nothing():
    def sampled(bench):
        return bench.generate("a", "sample", num_return_sequences=8, max_new_tokens=60, seed=0)

    bench = with_memory_for(4 * 91)  # Four of the samples fit, and nothing beside them.
    large = sampled(bench)
    for _ in range(10):
        large.poll()
        bench.step()
    assert len(bench._engine._running) == 4
    _, steps = run_until(bench, bench.generate("g", max_new_tokens=4), large)
    assert steps == 4
    assert essence(run_until(bench, large)[0]) == essence(sampled(table(CHAIN)))


@pytest.mark.parametrize("texts", [1, 2, 8])
@pytest.mark.parametrize(("length", "most_steps"), [(4, 2), (100, 10)])
def test_scoring_calls_take_turns(texts, length, most_steps):
    bench = table(CHAIN, batch_size=32)
    large = bench.score([{"prompt_ids": [at % 7, at // 7], "reference_ids": LONG} for at in range(texts)])
    for _ in range(3):
        large.poll()
        bench.step()
    _, steps = run_until(bench, bench.score({"prompt_ids": [3], "reference_ids": LONG[-length:]}), large)
    assert steps <= most_steps


def test_a_prompt_that_a_large_call_also_has_does_not_wait_for_it():
    bench = table(CHAIN, batch_size=32)
    large = bench.generate([*([first, *LONG] for first in range(6)), LONG[-20:]])
    large.poll()
    assert run_until(bench, bench.generate([LONG[-20:]], max_new_tokens=4), large)[1] == 4


def with_memory_for(tokens):
    bench = table(CHAIN)
    bench._model.runner.shape = ModelShape(7, 1, None, token_bytes=1000)
    bench._engine.budget = Budget(0, lambda: tokens * 1000 / 0.9)
    bench._engine.budget.note_cache_size = lambda size: None
    return bench


@pytest.mark.parametrize("length", [4, 50, 200])
def test_a_large_job_ends_beside_an_endless_stream_of_small_calls(length):
    bench = with_memory_for(1000)
    small, found, large = [], [], None
    for step in range(3000):
        if step % (length // 2) == 0 and len(small) < 3:
            small.append(bench.generate([LONG[step : step + 4]], max_new_tokens=length))
        small = [call for call in small if not call.poll()]
        large = large or bench.generate("a", "sample", max_new_tokens=960, seed=0)
        if found := large.poll():
            break
        bench.step()
    assert essence(found) == essence(table(CHAIN).generate("a", "sample", max_new_tokens=960, seed=0))


def test_a_small_call_preempts_one_job_that_fills_the_memory():
    bench = with_memory_for(1000)
    large = bench.generate("a", "sample", max_new_tokens=960, seed=0)
    for _ in range(10):
        large.poll()
        bench.step()
    assert run_until(bench, bench.generate("g", max_new_tokens=4), large)[1] == 4
    assert essence(run_until(bench, large)[0]) == essence(
        table(CHAIN).generate("a", "sample", max_new_tokens=960, seed=0)
    )


def test_a_small_call_overtakes_a_waiting_job_that_it_does_not_delay():
    bench = with_memory_for(1000)
    large = [bench.generate(prompt, max_new_tokens=600) for prompt in "ab"]
    for _ in range(100):
        for call in large:
            call.poll()
        bench.step()
    assert run_until(bench, bench.generate("g", max_new_tokens=4), *large)[1] == 4
    assert [next(call.partials()).length for call in large] == [104, 0]


def test_an_owner_whose_stages_are_slow_finishes_its_step_later(monkeypatch):
    monkeypatch.setattr(engine, "_MAX_OWNER_SECONDS", 1e-12)
    bench = table(CHAIN)
    large = bench.generate("a", "sample", num_return_sequences=6, max_new_tokens=9, seed=0)
    _, steps = run_until(bench, bench.generate("g", max_new_tokens=4), large)
    assert (steps, sum(one.length > 0 for one in large.partials())) == (4, 4)
    alone = table(CHAIN).generate("a", "sample", num_return_sequences=6, max_new_tokens=9, seed=0)
    assert essence(run_until(bench, large)[0]) == essence(alone)


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends", "never"])
def test_chunks_compute_each_token_once_and_are_all_charged(resumes):
    bench = table(CHAIN, batch_size=8, resumes=resumes, cache_size=0)
    found, _ = run_until(bench, bench.generate([LONG], "sample", num_return_sequences=3, max_new_tokens=1))
    assert bench._model.runner.tokens_read == len(LONG)
    assert [output.timing.cached_tokens for output in found] == [0, len(LONG), len(LONG)]


def test_an_error_in_a_chunk_fails_its_prompt():
    def logits(tokens):
        if len(tokens) > 200:
            raise ValueError("too long")
        return CHAIN[0]

    bench = table(logits)
    [output], _ = run_until(bench, bench.generate([LONG]))
    assert "too long" in output.error


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@pytest.mark.parametrize("profile", ["greedy", "contrastive", "score"])
def test_chunks_change_no_bit(profile, monkeypatch):
    monkeypatch.setattr(engine, "_SMALLEST_CHUNK", 1)
    ids = [4 + token for token in LONG[:30]]

    def start(bench):
        if profile == "score":
            return bench.score({"prompt_ids": ids[:9], "reference_ids": ids[9:]})
        return bench.generate([ids], profile, max_new_tokens=3)

    model = tiny.load(tiny.folder("qwen3"))
    bench = Workbench(model, batch_size=1)
    chunked, steps = run_until(bench, start(bench))
    assert steps > 5
    assert essence(chunked) == essence(start(Workbench(model)))
