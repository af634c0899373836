"""The list of loaders, the kinds of their errors, and the capabilities that each runner declares."""

import numpy as np
import pytest
import transformers

from decodecli.errors import DecodeError, as_flag
from decodecli.models import hub, kernel, loading
from decodecli.models.loading import Loader, LoadOptions, load_model
from decodecli.models.logits import LogitsSpec
from decodecli.models.runners.contract import ForwardInput
from tests.support import tiny
from tests.support.adapters import fresh

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8, "vocab_size": 67}
_GEMMA3N = {"intermediate_size": 48, "vocab_size_per_layer_input": 67, "num_kv_shared_layers": 0}
_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}


def in_memory(module):
    return tiny.load(module, "generic", tokenizer=transformers.AutoTokenizer.from_pretrained(tiny.folder("llama")))


def test_a_new_kind_of_model_needs_only_one_more_loader(monkeypatch):
    new = Loader(lambda source: source.value == "new:model", lambda source: tiny.load(tiny.folder("gpt2")))
    with pytest.raises(DecodeError, match="neither a model's folder nor a Hub name"):
        load_model("new:model", LoadOptions())
    monkeypatch.setattr(loading, "LOADERS", [new, *loading.LOADERS])
    model = load_model("new:model", LoadOptions(pool_size=1 << 20))
    assert (model.runtime["model"], model.runner.shape.pool_bytes) == (str(tiny.folder("gpt2")), 1 << 20)
    assert load_model(tiny.folder("llama"), LoadOptions()).runtime["model"] == str(tiny.folder("llama"))


@pytest.mark.parametrize("option", ["runner", "dtype", "device"])
def test_a_bad_option_is_refused_before_the_model_is_looked_for(monkeypatch, option):
    monkeypatch.setattr(hub, "locate", lambda *_: pytest.fail("the model was looked for"))
    with pytest.raises(DecodeError, match=f"unknown {option} 'wrong'") as caught:
        load_model("own/tiny", LoadOptions(**{option: "wrong"}))
    assert caught.value.kind == "setting"


def test_an_error_has_a_kind_and_a_hint_for_each_front_end():
    with pytest.raises(DecodeError) as missing:
        tiny.load("./no/such/folder")
    assert missing.value.kind == "model"
    with pytest.raises(DecodeError) as too_large:
        tiny.load(tiny.folder("llama"), pool_size=1 << 80)
    assert (too_large.value.kind, too_large.value.hint) == ("memory", "lower pool_size")
    with pytest.raises(DecodeError) as unsupported:
        tiny.load(tiny.folder("bloom"), "fast")
    assert unsupported.value.hint == "use runner='auto'"
    assert unsupported.value.describe(as_flag).endswith("; use --runner auto")


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@pytest.mark.parametrize(
    ("family", "runner", "dtype", "batch_size"),
    [
        ("llama", "fast", "float32", 32),
        ("t5", "fast", "float32", 128),
        ("llama", "fast", "bfloat16", 128),
        ("llama", "generic", "float32", 128),
    ],
)
def test_the_default_batch_size_comes_from_the_back_end(family, runner, dtype, batch_size):
    assert tiny.load(tiny.folder(family), runner, dtype=dtype).runner.capabilities.batch_size == batch_size


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("runner", ["auto", "generic"])
def test_the_lm_head_works_on_every_layer_exactly_when_that_is_declared(family, runner):
    loaded = tiny.tiny_model(family, runner).runner
    source = (5, 6) if loaded.shape.encoder_decoder else ()
    layers = frozenset(range(loaded.shape.layers + 1))
    seq = ForwardInput((4, 9), source=source, layers=layers, logits_at=(-2, -1), spec=LogitsSpec(exits=layers))
    assert (loaded.capabilities.hidden_states, loaded.capabilities.lm_head) == ("all", family != "opt-projected")
    if family == "opt-projected":
        with pytest.raises((RuntimeError, ValueError)):
            loaded.forward([seq])
        return
    [output] = loaded.forward([seq])
    weights = tiny.reference(family).get_output_embeddings().state_dict()
    for layer, states in output.hidden.items():
        expected = states @ weights["weight"].numpy().T + np.asarray(weights.get("bias", 0))
        found = [row.exits[layer] for row in output.logits]
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("kind", "sizes", "hidden_states", "lm_head"),
    [("gemma3n_text", _GEMMA3N, "none", False), ("deepseek_v4", _EXPERTS, "last", True)],
)
def test_hidden_states_with_several_residual_streams_are_not_offered(kind, sizes, hidden_states, lm_head):
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **sizes)
    runner = in_memory(transformers.AutoModelForCausalLM.from_config(config)).runner
    assert (runner.capabilities.hidden_states, runner.capabilities.lm_head) == (hidden_states, lm_head)
    [output] = runner.forward([ForwardInput((4, 5, 6), layers=frozenset([0, -1]))])
    assert [output.hidden[layer].shape == (3, 32) for layer in (0, -1)] == [False, hidden_states == "last"]


def test_a_model_that_returns_no_hidden_states_declares_that():
    module = fresh("llama")
    module.register_forward_hook(lambda _, __, result: type(result)(logits=result.logits))
    capabilities = in_memory(module).runner.capabilities
    assert (capabilities.hidden_states, capabilities.lm_head) == ("none", False)


def test_a_model_without_output_embeddings_declares_no_lm_head():
    module = fresh("llama")
    module.get_output_embeddings = lambda: None
    capabilities = in_memory(module).runner.capabilities
    assert (capabilities.hidden_states, capabilities.lm_head) == ("all", False)
