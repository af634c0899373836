"""What is kept stays within one budget, and work that does not fit waits or is refused."""

import gc
import itertools
from unittest import mock

import numpy as np
import pytest

from decodecli import DecodeError, Workbench
from decodecli.decoding.branch import Branch
from decodecli.engine.budget import Budget
from decodecli.models import devices
from tests.support import tiny
from tests.support.command import decode
from tests.support.table import essence, markov, table

CHAIN = markov(7, 3)


def cramp(bench, free):
    bench._engine.budget = Budget(0, lambda: free)
    bench._engine.budget.note_cache_size = lambda size: None
    return bench


@pytest.mark.parametrize("family", ["llama", "mamba", "t5"])
def test_memory_over_unrelated_prompts_levels_off(family):
    bench = Workbench(tiny.load(tiny.folder(family)), cache_size=100_000, batch_size=4)
    prompts = np.random.default_rng(0).integers(4, 67, (40, 12)).tolist()
    sizes = []
    for start in range(0, 40, 4):
        assert not any(output.error for output in bench.generate(prompts[start : start + 4], max_new_tokens=2))
        sizes.append(bench.usage.cache_bytes)
    assert 70_000 < min(sizes[5:]) <= max(sizes) <= 100_000


def test_the_least_recently_used_path_goes_first():
    bench = table(CHAIN, cache_size=700 * 75)  # Each token takes about 700 bytes, so three prompts fit.

    def cached(letter):
        return next(bench.generate(letter * 20, max_new_tokens=1)).timing.cached_tokens

    assert [cached(letter) for letter in "abcad"] == [0, 0, 0, 20, 0]
    assert [cached(letter) for letter in "acd"] == [20, 20, 20]
    assert cached("b") < 15


def test_a_cache_size_of_zero_keeps_nothing():
    bench = table(CHAIN, cache_size=0)
    found = [next(bench.generate("abc", "beam")).timing.cached_tokens for _ in range(2)]
    assert (found, bench.usage.cache_bytes) == ([0, 0], 0)


def test_a_recurrent_model_does_not_hold_a_state_for_every_token_of_a_live_output():
    bench = Workbench(tiny.tiny_model("mamba"), cache_size=0)
    held = []
    list(
        bench.generate(
            "w4", min_new_tokens=20, max_new_tokens=20, watch=lambda _: held.append(bench._engine.cache.droppable_size)
        )
    )
    assert len(set(held[1:-1])) == 1


def test_a_kept_row_of_logits_does_not_pin_its_pass():
    bench = table(CHAIN)
    list(bench.generate(list("abc"), max_new_tokens=2))
    assert {node.logits.values.base is None for node in bench._engine.cache._with_droppable} == {True}


def test_the_budget_is_held_to_the_memory_that_is_available(caplog):
    assert Budget(None, lambda: 1e12).cache_size == 1 << 30
    assert Budget(None, lambda: 1e8).cache_size == 45e6
    assert not caplog.text
    assert Budget(1 << 40, lambda: 1e9).cache_size == 45e7
    assert "held to 429 MiB" in caplog.text


def test_available_memory_counts_other_processes_and_a_container(tmp_path, monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: mock.Mock(available=5000))
    monkeypatch.setattr(devices, "_CGROUPS", [(tmp_path, "memory.max", "memory.current", "inactive_file")])
    assert devices.available_on_host() == 5000
    for name, text in {"max": "4000\n", "current": "3000\n", "stat": "anon 7\ninactive_file 500\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert devices.available_on_host() == 1500


def test_what_is_kept_gives_way_when_an_allocation_fails(monkeypatch):
    bench = Workbench(tiny.load(tiny.folder("llama")))
    prompts = [[token] * 100 for token in range(4, 14)]
    expected = [output.token_ids for output in tiny.tiny_bench("llama").generate(prompts, max_new_tokens=2)]
    list(bench.generate("w4", max_new_tokens=1))
    monkeypatch.setattr(bench._model.runner.ops, "new_cache", mock.Mock(side_effect=MemoryError))
    assert [next(bench.generate([prompt], max_new_tokens=2)).token_ids for prompt in prompts] == expected


def test_a_search_too_wide_for_memory_names_the_setting():
    wide, narrow = cramp(tiny.tiny_bench("gpt2"), 1e6).generate("w4", ["beam,num_beams=4000", "beam"])
    assert ("GB is free; lower num_beams" in wide.error, narrow.error) == (True, None)


def test_jobs_that_do_not_fit_together_take_turns():
    bench = cramp(table(markov(50, 0)), 2000)  # A row takes 800 bytes.
    prompts = list("abcdef")
    assert essence(bench.generate(prompts)) == essence(table(markov(50, 0)).generate(prompts))
    assert max(map(len, bench._model.runner.passes)) == 2


def test_finished_samples_are_not_kept():
    outputs = table(markov(5, 0)).generate("a", "sample", num_return_sequences=1000, max_new_tokens=10)
    assert [output.index for output in itertools.islice(outputs, 900)][-1] == 899
    gc.collect()
    assert sum(type(one) is Branch and one.job.rules.outputs == 1000 for one in gc.get_objects()) < 2000


@pytest.mark.parametrize(("size", "kept"), [("0", 0), ("500MB", 3), ("1.5 GiB", 3), ("2g", 3), ("100", 0)])
def test_the_flag(model, write, size, kept):
    prompts = write("p.txt", "w4 w5 w6 w7\nw9\nw4 w5 w6 w8\n")
    flags = "--batch-size", 1, "--cache-size", size, "--format", "jsonl"
    assert decode("run", "--prompts", prompts, "-m", model, *flags).records[-1]["timing"]["cached_tokens"] == kept


@pytest.mark.parametrize("size", ["-1", "lots", "1,5GB", "1.2.3", "5 bits"])
def test_a_bad_size(size):
    decode("run", "w4", "--cache-size", size).refused("--cache-size", "500MB")


def test_a_bad_size_from_python():
    with pytest.raises(DecodeError, match="cache_size should be a whole number"):
        table(CHAIN, cache_size="1GB")
