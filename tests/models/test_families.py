"""Configs as they were written before transformers 5, and the generic runner's linear layers on the kernel."""

import json

import numpy as np
import pytest
import torch
import transformers

from decodecli.models import kernel
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.fast.kernel_ops import KernelOps
from decodecli.models.runners.generic.kernel_linear import PackedWeight
from tests.support import tiny

TOKENS = tuple(range(4, 24))
needs_kernel = pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)


@pytest.mark.parametrize(
    ("family", "older", "runner"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}, "fast"),
        ("gpt_neox", {"rotary_pct": 0.5, "partial_rotary_factor": 0.5, "rope_theta": 10000}, "fast"),
        ("gpt_neox", {"rotary_pct": 0.5, "hidden_act": "relu"}, "generic"),
        ("gemma2-capped", {"rope_theta": 50.0, "hidden_act": "gelu_pytorch_tanh"}, "fast"),
        ("gemma3", {"rope_theta": 50.0, "rope_local_base_freq": 9.0, "sliding_window_pattern": 2}, "fast"),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}, "fast"),
        ("phi3", {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "attention_bias": False}, "fast"),
        ("smollm3", {"no_rope_layers": [0, 1], "pretraining_tp": 2}, "fast"),
        ("olmo2", {"rope_theta": 50.0}, "fast"),
        ("granite", {"init_method": "mup"}, "fast"),
        ("granite", {"is_causal": True}, "generic"),
    ],
)
def test_an_older_config_means_what_it_does_to_transformers(tmp_path, family, older, runner):
    folder = tiny.copy_of(family, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    newer = ("rope_parameters", "layer_types", "_sliding_window_pattern", "partial_rotary_factor")
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(newer)} | older))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    loaded = tiny.load(folder).runner
    assert loaded.name == runner
    [output] = loaded.forward([ForwardInput(TOKENS)])
    np.testing.assert_allclose(output.logits[0].values, tiny.plain_forward(theirs, TOKENS)[0][-1], atol=5e-4)


@needs_kernel
def test_float16_weights_stay_narrow_and_give_the_bits_of_their_widened_form():
    ops = KernelOps()
    chance = np.random.default_rng(0)
    weights = chance.normal(size=(37, 20)).astype(np.float16)
    x = chance.normal(size=(7, 20)).astype(np.float32)
    narrow, wide = ops.matrix(weights), ops.matrix(weights.astype(np.float32))
    assert 2 * narrow.panels.nbytes == wide.panels.nbytes
    assert np.array_equal(ops.linear(x, narrow), ops.linear(x, wide))
    assert np.array_equal(ops.embed(narrow, np.arange(37)), weights)


@needs_kernel
def test_exact_gelu():
    x = np.linspace(-30, 30, 6001, dtype=np.float32)[None]
    np.testing.assert_allclose(
        KernelOps().activate("exact_gelu", x), torch.nn.functional.gelu(torch.tensor(x).double()), atol=3e-6
    )


@needs_kernel
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "bloom", "t5", "bart"])
def test_the_generic_runner_holds_its_matrices_once_on_the_kernel(family):
    runner = tiny.load(tiny.folder(family), "generic").runner
    runner.forward([ForwardInput((4,), source=(5, 6) if runner.shape.encoder_decoder else ())])
    model = runner.model.module
    packed = [one.weight for one in model.modules() if isinstance(getattr(one, "weight", None), PackedWeight)]
    assert runner.backend.startswith("transformers on the kernel")
    packed[0].sum()  # This unpacks one weight on purpose, to show that unpacking is detected.
    assert [weight is packed[0] for weight in packed] == ["unpacked" in vars(weight) for weight in packed]
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == runner.shape.tied


@needs_kernel
@pytest.mark.parametrize(("prompt_tokens", "expected"), [(511, 1), (512, 3)])
def test_torch_has_one_thread_only_during_a_short_pass_on_the_kernel(prompt_tokens, expected):
    runner = tiny.load(tiny.folder("bloom"), "generic").runner
    during = []
    runner.model.module.register_forward_hook(lambda *_: during.append(torch.get_num_threads()))
    before = torch.get_num_threads()
    torch.set_num_threads(3)  # `make test` gives torch one thread, which would hide any change.
    try:
        runner.forward([ForwardInput((4,) * prompt_tokens)])
        assert (during, torch.get_num_threads()) == ([expected], 3)
    finally:
        torch.set_num_threads(before)
