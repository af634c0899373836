"""Models with recurrent or convolution layers: many rows share a pass, and few states are kept."""

import logging
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from decodecli import Workbench
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.generic import build
from decodecli.models.runners.generic.hybrid import HybridRunner
from decodecli.models.runners.generic.native import NativeCacheRunner
from decodecli.models.runners.generic.runner import UncachedRunner
from decodecli.models.runners.generic.slotted import SlotCacheRunner
from decodecli.models.runners.generic.trial import Trial
from tests.models.test_runners import check_contract
from tests.support import shrunk, tiny
from tests.support.table import EVERY_STRATEGY, essence, markov, table

_ATTENTION = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LFM2 = {
    **_ATTENTION,
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "block_multiple_of": 8,
}
_MAMBA2 = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
HYBRIDS = {
    "qwen3.5": (
        "qwen3_5_text",
        {**_ATTENTION, **_DELTA, "head_dim": 32, "num_hidden_layers": 2}
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "lfm2": ("lfm2", _LFM2),
    "lfm2-biased": ("lfm2", {**_LFM2, "conv_bias": True}),  # The bias turns masked padding into something again.
    "falcon_h1": ("falcon_h1", {**_ATTENTION, **_MAMBA2, "num_hidden_layers": 2}),
    "mamba": tiny.FAMILIES["mamba"],
}
PROMPTS = [" ".join(f"w{4 + (7 * row + at) % 60}" for at in range(2 + row)) for row in range(16)]
FOUR = {"min_new_tokens": 4, "max_new_tokens": 4}


@pytest.fixture(autouse=True)
def families(monkeypatch):
    monkeypatch.setattr(tiny, "FAMILIES", tiny.FAMILIES | HYBRIDS)


@cache
def wrapped(family):
    return tiny.tiny_model(family, "generic").runner.model


def calls_of(bench, work):
    """The shape of the ids in each call of the model."""
    calls = []
    module = bench._model.runner.model.module
    with module.register_forward_pre_hook(
        lambda _, __, kw: calls.append(tuple(kw["input_ids"].shape)), with_kwargs=True
    ):
        return list(work), calls


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_contract(family, caplog):
    runner = tiny.load(tiny.folder(family)).runner
    assert (type(runner), runner._pads_prompts, caplog.messages) == (HybridRunner, family != "lfm2-biased", [])
    check_contract(runner, family)
    assert runner.pool.in_use == 0


def test_the_contract_one_token_at_a_time():
    check_contract(HybridRunner(wrapped("lfm2"), pads_prompts=True, one_at_a_time=True), "lfm2")


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "mamba"])
def test_sixteen_prompts_share_each_pass(family):
    bench = tiny.tiny_bench(family)
    outputs, calls = calls_of(bench, bench.generate(PROMPTS, "greedy", **FOUR))
    assert (calls, bench.usage.passes) == ([(16, 17), (16, 1), (16, 1), (16, 1)], 4)
    for output in outputs:
        expected = tiny.teacher_forced(tiny.reference(family), output.prompt_ids, output.token_ids)
        assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
def test_all_strategies_fork_from_one_prefill(family):
    bench = tiny.tiny_bench(family)
    outputs, calls = calls_of(bench, bench.generate(PROMPTS[6], EVERY_STRATEGY.values(), seed=0, **FOUR))
    assert [length for _, length in calls] == [8, 1, 1, 1, 1]  # Contrastive search looks one token ahead.
    for output in outputs:
        expected = tiny.teacher_forced(tiny.reference(family), output.prompt_ids, output.token_ids)
        assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)


def test_a_shared_head_runs_once_and_tails_of_many_lengths_take_few_passes():
    bench = tiny.tiny_bench("lfm2")
    prompts = [f"{'w66 ' * 30}{tail}" for tail in PROMPTS]
    outputs, calls = calls_of(bench, bench.generate(prompts, "greedy", max_new_tokens=1))
    assert ([length for _, length in calls], bench.usage.passes) == ([30, 16, 8, 4, 2, 1], 6)
    assert sum(rows * length for rows, length in calls) == 30 + sum(range(2, 18))
    for output in outputs:
        expected = tiny.teacher_forced(tiny.reference("lfm2"), output.prompt_ids, output.token_ids)
        assert [output.tokens[0].logprob] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("head", "lengths"), [(4, [21]), (5, [5, 16, 8, 4, 2, 1])])
def test_a_head_of_a_few_tokens_is_repeated_to_save_passes(head, lengths):
    bench = tiny.tiny_bench("lfm2")
    outputs, calls = calls_of(bench, bench.generate(["w66 " * head + tail for tail in PROMPTS], max_new_tokens=1))
    assert [length for _, length in calls] == lengths
    for output in outputs:
        expected = tiny.teacher_forced(tiny.reference("lfm2"), output.prompt_ids, output.token_ids)
        assert [output.tokens[0].logprob] == pytest.approx(expected, abs=1e-4)


def test_the_passes_of_a_model_that_cannot_batch_are_all_counted():
    model = tiny.tiny_model("lfm2")
    bench = Workbench(replace(model, runner=NativeCacheRunner(model.runner.model, one_at_a_time=False)))
    _, calls = calls_of(bench, bench.generate(PROMPTS, "greedy", **FOUR))
    assert len(calls) == bench.usage.passes == 64


def test_sizes_are_measured():
    runner = tiny.tiny_model("qwen3.5").runner
    conv, recurrent, one_attention_layer = (2 * 16 + 32) * 4, 4 * 8 * 8, 2 * 2 * 32
    assert (runner.shape.state_bytes, runner.shape.token_bytes) == (4 * (conv + recurrent), 4 * one_attention_layer)
    [output] = runner.forward([ForwardInput((4, 5, 6))])
    assert output.states[-1].size == runner.shape.state_bytes + 3 * runner.shape.token_bytes


def depths_with_a_state(bench):
    nodes, depths = list(bench._engine.cache._top_nodes.values()), []
    for node in nodes:
        nodes += node.children.values()
        depths += [node.depth] * (node.state is not None)
    return sorted(depths)


@pytest.mark.parametrize(("profile", "ends"), [("greedy", [24]), ("beam", [24] * 4), ("contrastive", [25] * 4)])
def test_states_are_kept_only_after_the_prompt_and_where_outputs_ended(profile, ends):
    bench = table(markov(7, 3), resumes="at_ends")
    list(bench.generate("abcde", profile, max_new_tokens=20))
    assert depths_with_a_state(bench) == [5, *ends]
    assert bench._model.runner.tokens_read <= 5 + 20 * len(ends)


def test_a_next_turn_and_a_branch_resume_from_the_kept_states():
    bench = table(markov(7, 3), resumes="at_ends")
    [output] = bench.generate("abcde", "greedy", max_new_tokens=20)
    [later] = bench.generate(f"abcde{output.text}gg", "greedy", max_new_tokens=1)
    assert later.timing.cached_tokens == 24

    before = bench._model.runner.tokens_read
    other = next(letter for letter in "ab" if letter != output.token_at(11).text)
    branch = bench.branch(output, 11, other)
    assert bench._model.runner.tokens_read - before == 19
    assert essence([branch]) == essence([table(markov(7, 3)).branch(output, 11, other)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_trial_allows_for_a_deep_models_rounding_but_not_for_wrong_positions(dtype, monkeypatch):
    config = transformers.AutoConfig.for_model(
        "olmo", vocab_size=67, eos_token_id=2, num_hidden_layers=12, **_ATTENTION
    )
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in module.parameters():
        parameter += torch.randn_like(parameter) * 0.15
    runner = build.generic_from_module("deep", module.to(getattr(torch, dtype)))
    assert (type(runner), runner.pads) == (SlotCacheRunner, True)

    trial, call = Trial(UncachedRunner(runner.model)), runner.model.call

    def all_at_position_zero(*arguments, positions=None, **more):
        return call(*arguments, positions=None if positions is None else positions * 0, **more)

    monkeypatch.setattr(runner.model, "call", all_at_position_zero)
    assert trial.passing(lambda: runner) is None


@pytest.mark.parametrize("family", ["mamba", "jamba", "zamba", "dory", "qwen3_5_text", "led"])
def test_an_error_below_the_rounding_of_bfloat16_is_still_found(family):
    def way_of_caching(module):
        runner = build.generic_from_module(family, module)
        return type(runner), getattr(runner, "_one_at_a_time", None)

    module = shrunk.build(shrunk.tiny_config(family))
    exact = way_of_caching(module)
    assert way_of_caching(module.to(torch.bfloat16)) == exact


@pytest.mark.parametrize(
    ("broken", "drawback"),
    [
        ([HybridRunner], "different prompts cannot share a forward pass"),
        ([HybridRunner, NativeCacheRunner], "it runs with no KV cache, which is slow"),
    ],
)
def test_a_fallback_is_never_silent(broken, drawback, monkeypatch, caplog):
    for runner in broken:
        monkeypatch.setattr(runner, "run_batch", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING):
        [output] = Workbench(tiny.folder("lfm2")).generate("w4 w5", "greedy", **FOUR)
    assert caplog.messages == [f"{tiny.folder('lfm2')} failed the check of a faster KV cache, so {drawback}"]
    assert len(output.tokens) == 4


@pytest.mark.parametrize("family", ["lfm2", "qwen3.5"])
def test_the_contract_with_the_models_own_cache(family):
    check_contract(NativeCacheRunner(wrapped(family), one_at_a_time=False), family)
