"""One engine serves every call. They may be read in turn, cancelled or broken, and the others never notice."""

import itertools
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.stages.top_k import TopK
from tests.support import tiny
from tests.support.table import EVERY_STRATEGY, essence, markov, table

CHAIN = markov(7, 3)
PROFILES = {
    **EVERY_STRATEGY,
    "penalised": {"strategy": "sample", "seed": 2, "repetition_penalty": 1.5, "prefix": "w5 w4", "top_k": 2},
    "samples": {"strategy": "sample", "seed": 3, "num_return_sequences": 3},
}

prompts = st.lists(st.sampled_from([4, 5]), min_size=1, max_size=9).map(tuple)
calls = st.tuples(
    st.sampled_from(["generate", "generate", "score", "branch"]),
    st.lists(prompts, min_size=1, max_size=3).map(tuple),
    st.sampled_from(list(PROFILES)),
)
actions = st.one_of(
    st.tuples(st.just("call"), calls),
    st.tuples(st.sampled_from(["read", "read", "read", "cancel"]), st.integers(0, 5)),
    st.tuples(st.just("evict"), st.integers(0, 40_000)),
)


@cache
def own_model():
    """No other test's workbench holds slots of this one."""
    return tiny.load(tiny.folder("qwen3"))


def call(bench, kind, some_prompts, profile):
    if kind == "score":
        return bench.score([{"prompt_ids": ids, "reference": "w4 w5 w5 w4"} for ids in some_prompts], PROFILES[profile])
    outputs = bench.generate(list(some_prompts), PROFILES[profile], min_new_tokens=5, max_new_tokens=5)
    return outputs if kind == "generate" else branches(bench, outputs)


def branches(bench, outputs):
    try:
        for output in outputs:
            assert bench.explain(output, 4).token == output.token_at(4)
            yield bench.branch(output, 3, "w4")
    finally:
        outputs.close()


@cache
def alone(kind, prompt, profile):
    return essence(call(tiny.tiny_bench("qwen3"), kind, [prompt], profile))


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@settings(max_examples=settings().max_examples // 2)
@given(
    first=calls,
    script=st.lists(actions, min_size=6, max_size=20),
    cache_size=st.sampled_from([0, 3_000, 20_000, 100_000, None]),
    batch_size=st.integers(1, 12),
)
def test_any_order_of_calls_cancellations_and_evictions_gives_the_bits_of_each_alone(
    first, script, cache_size, batch_size
):
    bench = Workbench(own_model(), cache_size=cache_size, batch_size=batch_size)
    engine = bench._engine
    reading = []  # Each open call, with the outputs that it still owes.
    for action, detail in [("call", first), *script]:
        if action == "call":
            kind, some_prompts, profile = detail
            owed = [one for prompt in some_prompts for one in alone(kind, prompt, profile)]
            reading.append((call(bench, *detail), owed))
        elif action == "evict":
            engine.cache.evict(detail, engine._pinned())
        elif action == "cancel" and reading:
            reading.pop(detail % len(reading))[0].close()
        elif reading:
            outputs, owed = reading[detail % len(reading)]
            assert essence(itertools.islice(outputs, 1)) == owed[:1]
            del owed[:1]
    for outputs, owed in reading:
        assert essence(outputs) == owed

    assert bench.usage.cache_bytes <= engine.budget.cache_size
    engine.cache.evict(0, engine._pinned())
    assert (own_model().runner.pool.in_use, engine.cache.size, engine.cache.droppable_size) == (0, 0, 0)


def test_two_calls_read_in_turn_share_passes():
    bench = table(CHAIN)
    one = bench.generate("a", ["greedy,max_new_tokens=1", "top_k,max_new_tokens=30,seed=1"])
    other = bench.generate("f", "top_p", max_new_tokens=30, seed=2)
    assert [len(next(call).tokens) for call in (one, other, one)] == [1, 30, 30]
    assert bench.usage.passes <= 31


def test_a_call_that_is_not_being_read_does_not_hold_up_another():
    bench = table(CHAIN, batch_size=4)
    many = bench.generate("a", "sample", num_return_sequences=50_000, max_new_tokens=5, seed=0)
    next(many)
    assert len(next(bench.generate("b", max_new_tokens=5)).tokens) == 5
    assert bench.usage.passes <= 15


def test_a_cancelled_call_costs_no_more_rows():
    bench = table(CHAIN)
    dropped = bench.generate("a", ["greedy,max_new_tokens=1", "beam,max_new_tokens=500"])
    kept = bench.generate("f", ["greedy,max_new_tokens=1", "top_p,max_new_tokens=20,seed=1"])
    next(dropped), next(kept)
    dropped.close()
    before = bench.usage
    assert len(next(kept).tokens) == 20
    assert bench.usage.since(before).rows == 19


def break_top_k(monkeypatch, error, *, at):
    """It raises `error` once, after that many tokens."""
    apply = TopK.apply
    errors = [error]

    def broken(self, options, branch):
        if branch.length == at and errors:
            raise errors.pop()
        return apply(self, options, branch)

    monkeypatch.setattr(TopK, "apply", broken)


def test_running_out_of_memory_while_choosing_fails_those_outputs_only(monkeypatch):
    break_top_k(monkeypatch, MemoryError(), at=3)
    before, failed, after = table(CHAIN).generate("a", ["greedy", "top_k", "beam"], max_new_tokens=6)
    assert ("step 4: out of memory" in failed.error, len(failed.tokens)) == (True, 3)
    assert [len(output.tokens) for output in (before, after)] == [6, 6]


def test_a_bug_in_a_stage_is_raised_in_its_own_call(monkeypatch):
    break_top_k(monkeypatch, ZeroDivisionError(), at=3)
    bench = table(CHAIN)
    broken = bench.generate("a", ["greedy,max_new_tokens=1", "top_k"])
    next(broken)
    assert next(bench.generate("b")).error is None
    with pytest.raises(ZeroDivisionError):
        next(broken)


def test_ctrl_c_in_one_call_leaves_another_whole(monkeypatch):
    profiles = ["greedy,max_new_tokens=1", "top_k,seed=1"]
    expected = essence(table(CHAIN).generate("a", profiles))
    break_top_k(monkeypatch, KeyboardInterrupt(), at=3)
    bench = table(CHAIN)
    paused = bench.generate("a", profiles)
    first = next(paused)
    with pytest.raises(KeyboardInterrupt):
        next(bench.generate("b"))
    assert essence([first, *paused]) == expected


def test_ctrl_c_raises_at_once_and_leaves_finished_outputs_to_poll(monkeypatch):
    break_top_k(monkeypatch, KeyboardInterrupt(), at=3)
    call = table(CHAIN).generate("a", ["top_k,seed=1", "greedy,max_new_tokens=1"])
    with pytest.raises(KeyboardInterrupt):
        next(call)
    assert ([output.profile for output in call.poll()], call.ended) == (["greedy,max_new_tokens=1"], True)


def test_a_polled_call_that_is_dropped_stops_decoding():
    bench = table(CHAIN)
    call = bench.generate("a", max_new_tokens=50)
    assert call.poll() == []
    bench.step()
    del call
    bench.step()
    assert bench.usage.passes == 1
