"""A model in memory gives its own tokens, and is left as it was."""

import copy

import pytest
import torch
import transformers

from decodecli import DecodeError, Workbench
from tests.support import tiny
from tests.support.adapters import adapted, assert_same_tokens, fresh

both_runners = pytest.mark.parametrize("runner", ["fast", "generic"])


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tiny.folder("llama"))


def bench(model, tokenizer, **options):
    return Workbench(model, tokenizer=tokenizer, **options)


def state(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {
        "tensors": [(name, id(one), one.dtype, one.requires_grad, one.tolist()) for name, one in tensors],
        "modules": [(name, id(one), one.training, len(one._forward_hooks)) for name, one in model.named_modules()],
        "configs": copy.deepcopy([vars(model.config), vars(model.generation_config)]),
    }


@pytest.mark.parametrize("family", [*tiny.FAST, "bloom", "bart"])
def test_a_model_in_memory_gives_its_own_tokens_on_the_fast_runner_where_it_can(family, tokenizer):
    model = fresh(family)
    runtime = assert_same_tokens(bench(model, tokenizer), model)
    assert runtime["runner"] == ("fast" if family in tiny.FAST else "generic")
    assert (runtime["model"], runtime["in_memory"]) == (str(tiny.folder(family)), True)


@both_runners
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_model_in_training_is_left_as_it_was(tokenizer, runner, dtype, with_adapter):
    model = fresh("gpt2", dtype=dtype)
    if with_adapter:
        model = adapted("gpt2", base=model, lora_dropout=0.5, modules_to_save=["lm_head"])
    before = state(model.train())
    assert_same_tokens(bench(model, tokenizer, runner=runner), copy.deepcopy(model).float().eval())
    assert state(model) == before


def test_the_tokenizer_is_left_as_it_was(tokenizer):
    tokenizer.backend_tokenizer.enable_truncation(2)
    assert next(bench(fresh("llama"), tokenizer).generate("w4 w5 w6", max_new_tokens=1)).prompt_ids == [4, 5, 6]
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2


def steer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 0.5)


def swap_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()


def edit_config(model):
    model.config.rms_norm_eps = 0.5  # The layers keep the value that they were built with.


@pytest.mark.parametrize("change", [steer, swap_activation, edit_config])
def test_a_model_that_was_changed_by_hand_runs_as_changed(tokenizer, change):
    model = fresh("llama")
    change(model)
    assert assert_same_tokens(bench(model, tokenizer), model)["runner"] == "generic"


def test_the_fingerprint_follows_the_weights(tokenizer):
    model = fresh("llama")
    before = tiny.load(model, tokenizer=tokenizer).runtime["fingerprint"]
    assert tiny.load(fresh("llama"), tokenizer=tokenizer).runtime["fingerprint"] == before
    model.model.norm.weight.data += 1
    assert tiny.load(model, tokenizer=tokenizer).runtime["fingerprint"] != before


def train_on(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1


@pytest.mark.parametrize(("runner", "with_adapter"), [("fast", False), ("fast", True), ("generic", True)])
def test_a_workbench_with_weights_of_its_own_warns_that_the_model_has_changed(tokenizer, runner, with_adapter, caplog):
    model = adapted("llama") if with_adapter else fresh("llama")
    before = copy.deepcopy(model)
    made = bench(model, tokenizer, runner=runner)
    train_on(model)
    assert_same_tokens(made, before)
    assert "keeps its earlier weights" in caplog.text
    assert_same_tokens(bench(model, tokenizer, runner=runner), model)


def test_a_workbench_that_shares_the_weights_refuses_once_they_change(tokenizer):
    model = fresh("bloom")
    made = bench(model, tokenizer)
    train_on(model)
    with pytest.raises(DecodeError, match="make a new one"):
        made.generate("w4")


def test_what_is_no_model_or_no_tokenizer_is_refused(tokenizer):
    model = fresh("llama")
    for given, own, cause in [
        (model, None, "needs its tokenizer"),
        (model, "gpt2", "should be a transformers tokenizer"),
        (model.model, tokenizer, "AutoModelForCausalLM"),
        (torch.nn.Linear(1, 1), tokenizer, "not Linear"),
    ]:
        with pytest.raises(DecodeError, match=cause):
            Workbench(given, tokenizer=own)
