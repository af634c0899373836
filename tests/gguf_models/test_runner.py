"""The libllama runner's contract: any state can be extended, whatever has happened to libllama's sequences."""

import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest

from decodecli import DecodeError
from decodecli.errors import PoolFull
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.libllama import runner as runner_module
from decodecli.models.runners.libllama.context import Context
from decodecli.profiles.files import MAIN_SIX
from tests.support.gguf_files import BYTE_LEVEL, KINDS, WINDOW, bench, load, tiny_file, write

TOLERANCE = 0.01  # As a share of the largest value. libllama keeps keys and values in 16 bits.

each_kind = pytest.mark.parametrize("architecture", KINDS.values(), ids=KINDS)


def assert_close(values, expected):
    assert np.abs(values - expected).max() <= TOLERANCE * np.abs(expected).max()


class Unshared:
    """Runs each sequence whole and alone, in a context of its own, with none of the runner's bookkeeping."""

    def __init__(self, runner):
        self.context = Context(runner.context.model, WINDOW, 1)

    def __call__(self, tokens, hidden=False):
        self.context.clear()
        every = list(range(len(tokens)))
        assert self.context.decode(tokens, every, [0] * len(tokens), every, hidden=hidden)
        return (self.context.hidden_states if hidden else self.context.logits)(len(tokens)).copy()


def count_calls(monkeypatch, counts, owner, name, counted=lambda result: True):
    original = getattr(owner, name)

    def counting(*arguments):
        result = original(*arguments)
        counts[name] += bool(counted(result))
        return result

    monkeypatch.setattr(owner, name, counting)


def fork_at_random(runner, forks, seed, checked_share=1.0, failures=()):
    """Extend random states, drop others, and compare the results with those of unshared runs."""
    chance = random.Random(seed)
    unshared = Unshared(runner)
    alive = [((), None)]
    while forks > 0:
        asked = []
        for before, state in chance.choices(alive + alive[-4:] * 8, k=chance.randint(1, 9)):
            if len(before) > 80:
                before, state = (), None
            new = tuple(chance.choices(range(len(BYTE_LEVEL)), k=chance.choice([1, 1, 1, 2, 5, 24])))
            logits_at = tuple(sorted(chance.sample(range(-len(new), 0), chance.randint(0, min(len(new), 2)))))
            layers = frozenset([-1] if chance.random() < 0.05 else [])
            asked.append((before + new, ForwardInput(new, state, (), layers, logits_at)))
        try:
            outputs = runner.forward([seq for _, seq in asked])
        except failures:
            continue
        forks -= len(asked)
        for (tokens, seq), output in zip(asked, outputs, strict=True):
            if chance.random() < checked_share:
                logits = unshared(tokens)
                for row, offset in zip(output.logits, seq.logits_at, strict=True):
                    assert_close(row.values, logits[offset])
                for layer in seq.layers:
                    assert_close(output.hidden[layer], unshared(tokens, hidden=True)[-len(seq.tokens) :])
            ends = range(len(tokens) - len(seq.tokens) + 1, len(tokens) + 1)
            saved = [(tokens[:end], state) for end, state in zip(ends, output.states, strict=True) if state]
            assert len(saved) == (len(seq.tokens) if runner.capabilities.resumes == "anywhere" else 1)
            alive += [chance.choice(saved), saved[-1]]
        while len(alive) > 60:
            del alive[chance.randrange(1, len(alive))]


@each_kind
def test_the_contract_holds_while_the_cache_grows(architecture, monkeypatch):
    monkeypatch.setattr(runner_module, "FIRST_CELLS", 256)
    monkeypatch.setattr(runner_module, "FIRST_SEQUENCES", 18)
    runner = load(tiny_file(architecture)).runner
    assert runner.capabilities.resumes == ("at_ends" if architecture in ("lfm2", "mamba") else "anywhere")
    fork_at_random(runner, 400, seed=0)
    assert (runner.context.cells > 256, runner.context.sequences) == (architecture != "mamba", 256)
    runner.pool.release_dropped()
    assert runner.pool.paths == {}


@pytest.mark.slow
@each_kind
def test_ten_thousand_forks_with_evictions_and_interruptions(architecture, monkeypatch):
    counts = Counter()
    count_calls(monkeypatch, counts, runner_module.SequencePool, "evict")
    count_calls(monkeypatch, counts, runner_module.LlamaRunner, "_recompute")
    monkeypatch.setattr(runner_module, "MAX_SEQUENCES", 24)
    runner = load(tiny_file(architecture)).runner
    runner.set_pool_size(256 * runner.shape.token_bytes + 24 * runner.shape.state_bytes)
    chance = random.Random(1)

    def interrupted(*arguments, **named):
        has_room = Context.decode(runner.context, *arguments, **named)
        if chance.random() < 0.01:
            counts["interrupted"] += 1
            raise KeyboardInterrupt
        return has_room

    runner.context.decode = interrupted
    fork_at_random(runner, 10_000, seed=2, checked_share=0.05, failures=(KeyboardInterrupt, PoolFull))
    assert min(counts["_recompute"], counts["interrupted"]) > 10
    assert counts["evict"] > 10 or not runner.shape.token_bytes  # A model with no attention has no cells to fill.


def test_a_fork_far_back_is_right_after_libllama_has_reused_the_cells_of_its_window(monkeypatch):
    counts = Counter()
    count_calls(monkeypatch, counts, Context, "truncate", lambda can_go_on: not can_go_on)
    runner = load(tiny_file("gemma3")).runner
    tokens = tuple(range(10, 50))
    filler, long = runner.forward([ForwardInput((5,)), ForwardInput(tokens)])
    del filler  # libllama now looks for cells from the start, and takes those that have left the window.
    [longer] = runner.forward([ForwardInput(tuple(range(60, 80)), long.states[-1])])
    [fork] = runner.forward([ForwardInput((7,), long.states[8])])
    assert (counts["truncate"], len(longer.states)) == (1, 20)
    assert_close(fork.logits[0].values, Unshared(runner)((*tokens[:9], 7))[-1])


def test_a_prompt_longer_than_a_pass_is_split(tmp_path):
    runner = load(write(tmp_path / "long.gguf", keys={"llama.context_length": 2048})).runner
    floats = load(tmp_path / "long.gguf", "fast").runner
    tokens = tuple(random.Random(0).choices(range(200), k=1100))
    for layers in (frozenset(), frozenset([-1])):
        seq = ForwardInput(tokens, layers=layers, logits_at=(-1000, -589, -588, -1))
        [output], [expected] = runner.forward([seq]), floats.forward([seq])
        assert_close(*(np.stack([row.values for row in one.logits]) for one in (output, expected)))
    assert_close(output.hidden[-1], expected.hidden[-1])


@each_kind
def test_strategies_in_one_batch_with_cancellations_score_as_alone(architecture):
    workbench = bench(tiny_file(architecture), cache_size=200_000)
    unshared = Unshared(workbench._model.runner)
    profiles = [*MAIN_SIX, "speculative"]
    for seed in range(3):
        cancelled = workbench.generate(["the rain in", "a river"], profiles, seed=seed, max_new_tokens=30)
        for _ in range(5):
            cancelled.poll()
            workbench.step()
        cancelled.close()
        for output in workbench.generate("the rain in the", profiles, seed=seed, max_new_tokens=12):
            assert output.error is None
            logits = unshared(output.prompt_ids + output.token_ids[:-1])[len(output.prompt_ids) - 1 :]
            logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
            expected = logprobs[range(len(logits)), output.token_ids]
            np.testing.assert_allclose([token.logprob for token in output.tokens], expected, atol=0.03)


def test_a_search_may_be_wider_than_libllama_has_sequences():
    profile = {"strategy": "beam", "num_beams": 300, "max_new_tokens": 3, "min_new_tokens": 3}
    [ours], [floats] = (
        list(bench(tiny_file(), runner, batch_size=512).generate("the", profile)) for runner in ("llama.cpp", "fast")
    )
    assert ours.token_ids == floats.token_ids


@pytest.mark.parametrize(
    "seq",
    [
        ForwardInput(()),
        ForwardInput((-1,)),
        ForwardInput((len(BYTE_LEVEL),)),
        ForwardInput((4,) * (WINDOW + 1)),
        ForwardInput((4,), layers=frozenset([0])),
    ],
)
def test_a_bad_input_never_reaches_libllama(seq):
    runner = load(tiny_file("gpt2")).runner  # A position past GPT-2's table would abort the process.
    with pytest.raises(IndexError):
        runner.forward([seq])
    assert len(runner.forward([ForwardInput((4,) * WINDOW)])[0].states) == WINDOW


def test_a_full_context_is_an_error_of_that_prompt():
    long, short = bench(tiny_file("gpt2")).generate(["x" * 200, "x" * 120], max_new_tokens=50, min_new_tokens=50)
    assert "200 tokens" in long.error and "128" in long.error
    assert (short.error, len(short.prompt_ids + short.token_ids)) == (None, WINDOW)


def test_a_full_pool_says_which_option_to_raise(tmp_path):
    path = write(tmp_path / "long.gguf", keys={"llama.context_length": 2048})
    workbench = bench(path, pool_size=256 * load(path).runner.shape.token_bytes)
    [full] = workbench.generate("x" * 250, max_new_tokens=50, min_new_tokens=50)
    assert "pool is full" in full.error
    assert next(workbench.generate("x" * 20, max_new_tokens=5)).error is None
    with pytest.raises(DecodeError, match="does not fit on cpu"):
        bench(path, pool_size=1 << 50)


def test_a_dropped_model_is_freed():
    workbench = bench(tiny_file())
    list(workbench.generate("the", max_new_tokens=2))
    weights = weakref.ref(workbench._model.runner.context.model)
    del workbench
    gc.collect()
    assert weights() is None
