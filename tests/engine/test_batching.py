"""Jobs share passes, and nothing about their neighbours shows in their results."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodecli import DecodeError, Workbench
from tests.support.table import EVERY_STRATEGY, essence, markov, table
from tests.support.tiny import folder, load

CHAIN = markov(7, 3)
PROFILES = list(EVERY_STRATEGY.values())


def test_a_prompt_is_prefilled_once_and_a_token_costs_one_pass():
    bench = table(CHAIN)
    profiles = [*PROFILES, {"strategy": "sample", "num_return_sequences": 5}]
    assert len(list(bench.generate("abcde", profiles, max_new_tokens=10))) == 12
    passes = bench._model.runner.passes
    assert [feed.tokens for feed in passes[0]] == [(0, 1, 2, 3, 4)]
    assert all(len(feed.tokens) == 1 for feeds in passes[1:] for feed in feeds)
    assert len(passes) == 11  # contrastive search reads its last candidates too


def test_jobs_that_wait_for_room_still_share_the_prefill():
    bench = table(CHAIN, batch_size=2)
    list(bench.generate("abc", {"strategy": "sample", "num_return_sequences": 9, "max_new_tokens": 3}, seed=0))
    feeds = [feed for feeds in bench._model.runner.passes for feed in feeds]
    assert sum(feed.state is None for feed in feeds) == 1
    assert max(map(len, bench._model.runner.passes)) == 2


def test_equal_edges_are_one_row():
    bench = table(CHAIN)
    list(bench.generate("a", ["greedy", "top_k,top_k=1", "top_p,temperature=0"]))
    assert {len(feeds) for feeds in bench._model.runner.passes} == {1}


@pytest.mark.parametrize(("strategy", "rows"), [("greedy", 1), ("beam", 3), ("contrastive", 3)])
def test_a_waiting_job_joins_as_soon_as_another_leaves(strategy, rows):
    bench = table(CHAIN, batch_size=2 * rows, window=40)
    prompts = ["a" * 10, *(letter * 36 for letter in "bcde")]  # room for 30 tokens, then for 4 each
    assert [len(output.tokens) for output in bench.generate(prompts, EVERY_STRATEGY[strategy])] == [30, 4, 4, 4, 4]
    assert len(bench._model.runner.passes) == 30 + (strategy == "contrastive")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_seed_survives_batching(batch_size):
    def run(size):
        profile = {"strategy": "sample", "num_return_sequences": 4, "seed": 0, "max_new_tokens": 12}
        return essence(table(CHAIN, eos=[6], batch_size=size).generate(["a", "bc", "def", "c", "eeee"], profile))

    assert run(batch_size) == run(20)
    assert len({len(tokens) for tokens, _, _ in run(20)}) > 3


@given(
    prompts=st.lists(st.text("abcdef", min_size=1, max_size=6), min_size=1, max_size=4),
    profiles=st.lists(st.sampled_from(PROFILES), min_size=1, max_size=4),
    batch_size=st.integers(1, 12),
    keys=st.fixed_dictionaries({"max_new_tokens": st.integers(1, 8)}, optional={"stop_strings": st.just(["ab"])}),
)
def test_any_mix_equals_each_job_alone(prompts, profiles, batch_size, keys):
    together = table(CHAIN, eos=[6], batch_size=batch_size).generate(prompts, profiles, **keys)
    alone = [next(table(CHAIN, eos=[6]).generate(a, b, **keys)) for a in prompts for b in profiles]
    assert essence(together) == essence(alone)


def test_prompts_are_read_lazily_and_outputs_come_in_order():
    numbers = itertools.count()
    found = table(CHAIN, batch_size=4).generate(("a" for _ in numbers), ["greedy", "beam,num_return_sequences=2"])
    keys = [(output.id, output.profile[:4], output.index) for output in itertools.islice(found, 4)]
    assert keys == [("1", "gree", 0), ("1", "beam", 0), ("1", "beam", 1), ("2", "gree", 0)]
    assert next(numbers) < 5


def test_a_bad_prompt_costs_no_other():
    prompts = ["a", [99], {"text": "a"}, 5, {"id": "1", "prompt": "a"}, "b"]
    assert [bool(output.error) for output in table(CHAIN).generate(prompts)] == [0, 1, 1, 1, 1, 0]


def test_a_pass_that_runs_out_of_memory_is_retried_with_fewer_rows(monkeypatch):
    bench, prompts = table(CHAIN, cache_size=0), list("abcdef")
    expected, forward = essence(bench.generate(prompts, "beam")), bench._model.runner.forward

    def cramped(feeds):
        if len(feeds) > 3:
            raise RuntimeError("CUDA out of memory")
        return forward(feeds)

    monkeypatch.setattr(bench._model.runner, "forward", cramped)
    assert essence(bench.generate(prompts, "beam")) == expected


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_abandoning_a_run_frees_its_cache(runner):
    bench = Workbench(load(folder("llama"), runner), cache_size=0)
    prompts = [f"w{number}" + " w5" * number for number in range(4, 30)]
    before = [output.token_ids for output in bench.generate(prompts[:2], PROFILES, max_new_tokens=6)]
    outputs = bench.generate(prompts, PROFILES, max_new_tokens=6)
    next(outputs)
    assert bench._model.runner.pool.in_use > 0
    del outputs
    assert bench._model.runner.pool.in_use == 0
    assert [output.token_ids for output in bench.generate(prompts[:2], PROFILES, max_new_tokens=6)] == before


def test_a_lone_list_of_ids_is_one_prompt():
    assert [output.prompt_ids for output in table(CHAIN).generate([3, 4])] == [[3, 4]]


def test_bad_settings_raise_at_the_call():
    with pytest.raises(DecodeError, match="did you mean temperature"):
        table(CHAIN).generate("a", "top_p", temprature=2)
