"""A limited pool, as a GPU has, tried on a CPU."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from decodecli import DecodeError, Workbench
from decodecli.decoding import memory_estimate
from decodecli.engine.budget import Budget
from decodecli.models import devices
from decodecli.models import memory as room
from decodecli.models.runners.contract import ModelShape
from tests.support import tiny
from tests.support.command import decode
from tests.support.table import essence

TOKEN_BYTES = 384  # Of the tiny Llama.
PROMPTS = [[token] * 30 for token in range(4, 24)]


def pooled(tokens, runner="auto", **more):
    return Workbench(tiny.folder("llama"), pool_size=tokens * TOKEN_BYTES, runner=runner, **more)


def test_work_takes_turns_in_a_small_pool_that_never_moves():
    bench = pooled(150)
    runner = bench._model.runner
    caches = list(runner._caches)
    held = []
    found = list(bench.generate(PROMPTS, "beam", max_new_tokens=8, watch=lambda _: held.append(runner.pool.in_use)))
    expected = tiny.tiny_bench("llama").generate(PROMPTS, "beam", max_new_tokens=8)
    assert [output.token_ids for output in found] == [output.token_ids for output in expected]
    assert 60 < max(held) <= 150
    assert all(now is before for now, before in zip(runner._caches, caches, strict=True))


def test_what_is_kept_gives_way_to_work_that_needs_the_whole_pool():
    bench = pooled(120)
    list(bench.generate(PROMPTS[:1], max_new_tokens=2))
    keys = {"min_new_tokens": 21, "max_new_tokens": 21}
    [found], [expected] = (one.generate([[9] * 100], **keys) for one in (bench, tiny.tiny_bench("llama")))
    assert (found.error, found.token_ids) == (None, expected.token_ids)


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_a_prompt_that_cannot_fit_is_refused_and_the_rest_run(runner):
    long, short = pooled(50, runner).generate([[4] * 60, [4] * 5], max_new_tokens=3)
    assert "raise pool_size, or shorten the prompt" in long.error
    assert short.error is None


def test_long_outputs_that_fit_only_in_turn(monkeypatch):
    monkeypatch.setattr(memory_estimate, "_PLANNED_TOKENS", 10)
    outputs = pooled(70).generate([[4], [5]], min_new_tokens=50, max_new_tokens=50)
    assert [(output.error, len(output.tokens)) for output in outputs] == [(None, 50)] * 2


def test_a_kept_prompt_of_waiting_work_gives_way():
    bench = pooled(100)
    list(bench.generate([[5] * 12], max_new_tokens=1))
    outputs = bench.generate([[4] * 85, [5] * 12], min_new_tokens=10, max_new_tokens=10)
    assert [output.error for output in outputs] == [None, None]


def test_an_encoders_attention_is_not_charged_to_the_pool():
    [output] = Workbench(tiny.folder("t5"), pool_size=100_000).generate([[4] * 120], max_new_tokens=2)
    assert output.error is None


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_an_output_that_outgrows_the_pool_keeps_its_tokens(runner):
    [output] = pooled(20, runner).generate([[4] * 10], min_new_tokens=30, max_new_tokens=30)
    assert (len(output.tokens), "pool is full; raise pool_size" in output.error) == (11, True)


def test_a_draft_has_a_pool_of_its_own():
    bench = pooled(60)
    profile = {"strategy": "greedy", "draft_model": str(tiny.folder("llama3")), "max_new_tokens": 10}
    [found], [expected] = (one.generate([[4] * 40], profile) for one in (bench, tiny.tiny_bench("llama")))
    assert essence([found]) == essence([expected])
    assert [model.runner.shape.pool_bytes for model in bench._auxiliary.loaded.values()] == [60 * TOKEN_BYTES]


def test_the_cache_follows_the_pool_and_not_the_host(caplog):
    assert Budget(8 << 30, lambda: 6e9, pool_bytes=40 << 30).cache_size == 8 << 30
    assert not caplog.text
    with caplog.at_level(logging.WARNING):
        assert Budget(8 << 30, lambda: 1e12, pool_bytes=2 << 30).cache_size == 1 << 30
    assert "half of --pool-size" in caplog.text


@pytest.mark.parametrize(
    ("free", "window", "expected"),
    [(80e9, 1024, 1000 << 17), (80e9, 1 << 20, 1000 << 21), (1e8, 1024, 5e7), (80e9, None, 1000 << 17)],
)
def test_a_devices_default_pool(monkeypatch, free, window, expected):
    monkeypatch.setattr(room, "available_on_device", lambda device: free)
    runner = mock.Mock(device="cuda", shape=replace(ModelShape(10, 1, window), token_bytes=1000))
    room.size_kv_pool(runner, None)
    runner.set_pool_size.assert_called_once_with(expected)


def test_a_devices_default_pool_grows_with_the_work_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(room, "available_on_device", lambda device: 2 * 1500 * TOKEN_BYTES)
    bench = Workbench(tiny.folder("llama"))
    runner = bench._model.runner
    assert (runner.shape.pool_bytes, runner._caches) == (1500 * TOKEN_BYTES, [None, None])
    slots = []
    prompts = [[token] * 100 for token in range(4, 44)]
    for part in (prompts[:1], prompts):
        found, expected = (one.generate(part, max_new_tokens=4) for one in (bench, tiny.tiny_bench("llama")))
        assert [output.token_ids for output in found] == [output.token_ids for output in expected]
        slots.append({cache.shape[2] for cache in runner._caches})
    assert slots == [{512}, {1501}]  # One slot is for padding.


@pytest.mark.parametrize("device", ["cpu", "xpu:0"])
def test_other_devices_have_no_default_pool(device):
    runner = mock.Mock(device=device)
    room.size_kv_pool(runner, None)
    runner.set_pool_size.assert_not_called()


def test_mps_has_a_budget(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 9000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 2000)
    assert devices.available_on_device("mps") == 7000
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: mock.Mock(available=5000))
    assert devices.available_on_device("mps") == 5000


@pytest.mark.parametrize("size", [1 << 50, 1 << 80])
def test_a_pool_that_does_not_fit(size):
    with pytest.raises(DecodeError, match=r"does not fit on cpu .*lower pool_size"):
        Workbench(tiny.folder("llama"), pool_size=size)


def test_the_flag(model):
    assert decode("run", "w4 w5", "-m", model, "--pool-size", "1MB", "--format", "jsonl").records[0]["token_ids"]
    decode("run", "w4", "-m", model, "--pool-size", "lots").refused("--pool-size", "500MB")
    decode("run", "w4", "-m", model, "--pool-size", "0").refused("--pool-size 0", "--cache-size 0")
