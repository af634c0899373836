"""The contract that every runner meets: any tree of inputs gives the logits of a plain, uncached forward pass."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.generic.build import _TESTED
from decodecli.models.runners.generic.native import NativeCacheRunner
from decodecli.models.runners.generic.runner import UncachedRunner
from decodecli.models.runners.generic.slotted import longrope_threshold
from tests.support import tiny
from tests.support.table import EVERY_STRATEGY

DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
]


def check_contract(runner, family, tolerance=2e-4):
    """Run random prompts, forks and extensions of unequal length in mixed batches, dropping states at random."""
    chance = random.Random(0)
    model = tiny.reference(family)
    alive = []  # The tokens and source of each state that may be extended.

    def words(least, most):
        return tuple(chance.choices(range(len(tiny.WORDS)), k=chance.randint(least, most)))

    def ask(before, source, state):
        new = words(1, chance.choice([1, 5])) if before else words(1, 3 if source else 11)
        layers = frozenset(chance.sample([-1, 0, 1], chance.randint(0, 2)))
        logits_at = tuple(sorted(chance.sample(range(-len(new), 0), chance.randint(0, len(new)))))
        if state is None:
            return before + new, source, ForwardInput(before + new, None, source, layers, logits_at)
        return before + new, source, ForwardInput(new, state, (), layers, logits_at)

    for _ in range(7):
        sources = [words(1, 11) if model.config.is_encoder_decoder else () for _ in range(chance.randint(1, 2))]
        asked = [ask((), source, None) for source in sources]
        asked += [ask(*earlier) for earlier in chance.choices(alive, k=chance.randint(2, 5) if alive else 0)]
        chance.shuffle(asked)
        for (tokens, source, seq), output in zip(asked, runner.forward([seq for *_, seq in asked]), strict=True):
            check_output(output, seq, expected(model, tokens, source), tolerance)
            ends = range(len(tokens) - len(seq.tokens) + 1, len(tokens) + 1)
            saved = [(tokens[:end], source, state) for end, state in zip(ends, output.states, strict=True)]
            if output.encoded is not None:
                saved.insert(0, ((), source, output.encoded))
            assert (saved[-1][2] is None) == (runner.capabilities.resumes == "never")
            alive += [saved[-1], chance.choice(saved)]
        alive = chance.sample(alive[-10:], min(len(alive), 6))


def expected(model, tokens, source):
    """Logits [tokens, vocabulary] and hidden states, where each position depends only on the tokens up to it."""
    threshold = longrope_threshold(model.config)
    logits, hidden = tiny.plain_forward(model, tokens, source)
    if threshold and len(tokens) > threshold:
        early_logits, early_hidden = tiny.plain_forward(model, tokens[:threshold])
        logits = torch.cat([early_logits, logits[threshold:]])
        hidden = [torch.cat([early, late[threshold:]]) for early, late in zip(early_hidden, hidden, strict=True)]
    return logits, hidden


def check_output(output, seq, plain, tolerance):
    logits, hidden = plain
    for row, offset in zip(output.logits, seq.logits_at, strict=True):
        assert row.values.dtype == np.float32
        np.testing.assert_allclose(row.values, logits[offset], atol=tolerance * float(logits.abs().max()))
    for layer in seq.layers:
        states = hidden[layer][-len(seq.tokens) :]
        np.testing.assert_allclose(output.hidden[layer], states, atol=tolerance * float(states.abs().max()))


def check_and_free(runner, family, **more):
    """Check the contract, and that an attention model's runner frees every slot once its states are dropped."""
    check_contract(runner, family, **more)
    if family not in ("mamba", "rwkv"):
        assert runner.pool.in_use == 0
        assert runner.name == "fast" or runner._cross.pool.in_use == 0


def test_a_recurrent_model_that_resumes_one_token_at_a_time():
    bulk = tiny.tiny_model("mamba", "generic").runner
    check_contract(NativeCacheRunner(bulk.model, one_at_a_time=True), "mamba")


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_no_cache(family):
    cached = tiny.tiny_model(family, "generic").runner
    check_contract(UncachedRunner(cached.model), family)


@pytest.mark.parametrize(("family", "caching"), [("opt", "shared"), ("gpt_neox", "shared"), ("mamba", "own")])
def test_the_trial_at_loading_passes_a_runner_that_is_right(family, caching):
    assert caching in tiny.tiny_model(family, "generic").runner.backend


@pytest.mark.parametrize(
    ("runner", "module"),
    [("fast", "decodecli.models.runners.fast.runner"), ("generic", "decodecli.models.runners.generic.kv_cache")],
)
def test_a_failed_growth_of_the_cache_leaves_the_runner_working(runner, module, monkeypatch):
    def cramped(size):
        if size > 512:
            raise MemoryError
        return 512

    monkeypatch.setattr(f"{module}.capacity_for", cramped)
    loaded = tiny.load(tiny.folder("llama"), runner).runner
    with pytest.raises(MemoryError):
        loaded.forward([ForwardInput((4,) * 100) for _ in range(6)])
    check_and_free(loaded, "llama")


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "gpt2-16"])
def test_generic_runner(family):
    check_and_free(tiny.load(tiny.folder(family), "generic").runner, family)


@pytest.mark.parametrize("family", ["llama", "gemma3", "mamba", "rwkv", "phi3-longrope", "t5", "bart"])
def test_generic_runner_as_on_a_device(family, monkeypatch):
    monkeypatch.setattr(kernel, "native", None)
    runner = tiny.load(tiny.folder(family), "generic").runner
    runner.device = "elsewhere"
    runner.track_tokens([tiny.EOS])
    check_and_free(runner, family)


def test_the_generic_runner_loads_straight_to_its_device():
    loader = transformers.AutoModelForCausalLM
    with mock.patch.object(loader, "from_pretrained", wraps=loader.from_pretrained) as loading:
        tiny.load(tiny.folder("llama"), "generic")
    assert loading.call_args.kwargs["device_map"] == "cpu"


def test_every_family_that_skips_the_trial_at_loading_is_tested_here():
    assert set(_TESTED) <= {kind for kind, _ in tiny.FAMILIES.values()}


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@pytest.mark.parametrize("family", tiny.FAST)
def test_fast_runner_on_the_kernel(family):
    runner = tiny.load(tiny.folder(family)).runner
    assert runner.backend.startswith("kernel")
    check_and_free(runner, family)


@pytest.mark.parametrize("family", tiny.FAST)
def test_fast_runner_on_torch(family, monkeypatch):
    monkeypatch.setattr(kernel, "native", None)
    runner = tiny.load(tiny.folder(family)).runner
    assert (runner.name, runner.backend) == ("fast", "torch")
    check_and_free(runner, family)


@pytest.mark.parametrize("runner", ["fast", "generic"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_narrow_arithmetic(runner, dtype, tolerance):
    loaded = tiny.load(tiny.folder("llama"), runner, dtype=dtype).runner
    assert loaded.dtype == dtype
    check_and_free(loaded, "llama", tolerance=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "runner"), [("gpt2", "fast"), ("qwen3", "fast"), ("t5", "auto"), ("t5", "generic")])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 0.02), ("bfloat16", 0.1)])
def test_devices(device, family, runner, dtype, tolerance):
    model = tiny.load(tiny.folder(family), runner, device, dtype, pool_size=1 << 26)
    check_and_free(model.runner, family, tolerance=tolerance)
    assert not any(output.error for output in Workbench(model).generate("w4 w5", EVERY_STRATEGY.values()))


@pytest.mark.parametrize(("family", "runner"), [("llama3", "fast"), ("gpt2", "fast"), ("gpt2", "generic")])
def test_nothing_that_mps_lacks_is_used(family, runner, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    used = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            used.add(getattr(result, "dtype", None))
            return result

    monkeypatch.setattr(kernel, "native", None)
    bench = Workbench(tiny.load(tiny.folder(family), runner))
    with Spy():
        outputs = list(bench.generate("w4 w5", EVERY_STRATEGY.values(), max_new_tokens=3))
    assert {output.error for output in outputs} == {None}
    assert torch.float32 in used
    assert torch.float64 not in used


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "mamba"])
def test_beams_are_the_same_with_and_without_a_cache(family):
    from dataclasses import replace

    cached = tiny.tiny_model(family, "generic")
    uncached = replace(cached, runner=UncachedRunner(cached.runner.model))
    profile = {"strategy": "beam", "num_return_sequences": 4, "max_new_tokens": 8}
    ours, theirs = (list(Workbench(model).generate(["w4 w5 w6", "w9"], profile)) for model in (cached, uncached))
    assert [output.error for output in ours] == [None] * 8
    assert [output.token_ids for output in ours] == [output.token_ids for output in theirs]
    assert [output.score for output in ours] == pytest.approx([output.score for output in theirs], abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "bloom", "t5", "bart"])
def test_prompts_of_different_lengths_share_one_call_of_the_model(family):
    bench, calls = tiny.tiny_bench(family, "generic"), []
    with bench._model.runner.model.module.register_forward_hook(lambda *_: calls.append(1)):
        list(bench.generate(["w4", "w5 w6 w7", "w8 w9"], ["greedy", "beam"], min_new_tokens=6, max_new_tokens=6))
    assert len(calls) == 6


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "mamba", "t5", "bart"])
@pytest.mark.parametrize(
    "keys",
    [
        {"repetition_penalty": 1.3},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"num_beams": 4, "length_penalty": 0.5, "early_stopping": True, "repetition_penalty": 1.2},
    ],
)
def test_tokens_equal_transformers_generate(family, keys):
    profile = {"strategy": "beam" if "num_beams" in keys else "greedy", "max_new_tokens": 10, **keys}
    [output] = tiny.tiny_bench(family).generate("w4 w30 w7 w7 w50", profile)
    ids = torch.tensor([output.prompt_ids])
    expected = tiny.reference(family).generate(ids, max_new_tokens=10, forced_eos_token_id=None, **keys)[0]
    assert output.token_ids == expected[1 if family in ("t5", "bart") else 5 :].tolist()
