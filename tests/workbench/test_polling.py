"""Calls that are polled, by hand or on the engine thread."""

import asyncio
import threading
from contextlib import aclosing, closing

import pytest

from decodecli import DecodeError, EngineThread
from tests.support.table import EVERY_STRATEGY, essence, markov, one, table

CHAIN = markov(5, 1)


def polled(bench, call):
    results = []
    while not call.ended:
        results += call.poll()
        bench.step()
    return results


@pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
@pytest.mark.parametrize("force", ["c", None, "same"])
def test_a_polled_branch_and_explanation_equal_the_blocking_ones(profile, force):
    bench = table(CHAIN)
    output = one(bench, max_new_tokens=6, **profile)
    force = output.token_ids[2:3] if force == "same" else force
    assert essence(polled(bench, bench.start_branch(output, 3, force))) == essence([bench.branch(output, 3, force)])
    assert polled(bench, bench.start_explain(output)) == bench.explain_all(output)


def test_a_branch_shows_its_progress_and_can_be_cancelled():
    bench = table(CHAIN, cache_size=0)
    call = bench.start_branch(one(bench, max_new_tokens=40), 2, "c")
    for _ in range(4):
        assert call.poll() == []
        bench.step()
    [partial] = call.partials()
    assert (partial.text[1], partial.length) == ("c", 6)
    call.close()
    passes = bench.usage.passes
    bench.step()
    assert (bench.usage.passes, call.ended, list(call)) == (passes, True, [])


def generating(bench, prompt, tokens, log=None):
    try:
        with closing(bench.generate(prompt, max_new_tokens=tokens)) as call:
            while not call.ended:
                yield call.poll() or None
    finally:
        if log is not None:
            log.append(threading.current_thread().name)


async def collected(thread, work):
    return [output async for outputs in thread.stream(work) for output in outputs]


def test_work_on_the_engine_thread_shares_passes_and_gives_the_same_outputs():
    bench = table(CHAIN)
    queued = threading.Event()

    async def both(thread):
        tasks = [thread.call(queued.wait), *(collected(thread, generating(bench, text, 30)) for text in "ab")]
        asyncio.get_running_loop().call_later(0, queued.set)
        return await asyncio.gather(*tasks)

    with EngineThread(bench) as thread:
        _, first, second = asyncio.run(both(thread))
    assert essence(first + second) == essence(table(CHAIN).generate(["a", "b"], max_new_tokens=30))
    assert bench.usage.passes <= 31


def test_leaving_a_stream_closes_its_work_on_the_engine_thread():
    bench = table(CHAIN)
    closed_on = []

    def endless():
        yield "started"
        yield from generating(bench, "a", 2**30, closed_on)

    async def leave(thread):
        async with aclosing(thread.stream(endless())) as updates:
            assert await anext(updates) == "started"
            while not await thread.call(lambda: bench.usage.passes):
                pass
        await thread.call(list)
        return await thread.call(closed_on.copy)

    with EngineThread(bench) as thread:
        assert asyncio.run(leave(thread)) == ["decode"]


@pytest.mark.parametrize(("raised", "seen"), [(DecodeError("no"), DecodeError), (SystemExit(), RuntimeError)])
def test_an_exception_reaches_only_its_own_work_and_the_thread_lives_on(raised, seen):
    bench = table(CHAIN)

    def fail():
        raise raised

    async def run(thread):
        other = asyncio.ensure_future(collected(thread, generating(bench, "a", 20)))
        with pytest.raises(seen):
            await thread.call(fail)
        return await other

    with EngineThread(bench) as thread:
        assert len(asyncio.run(run(thread))[0].tokens) == 20
    with pytest.raises(DecodeError, match="not running"):
        asyncio.run(thread.call(list))
