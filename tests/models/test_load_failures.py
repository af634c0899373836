"""A failure at load gives its true cause, and advice only if that advice would help."""

import argparse
import errno
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from decodecli import DecodeError
from decodecli.models import hub
from tests.support import tiny
from tests.support.adapters import adapted, fresh, saved

FAULT = RuntimeError("CUDA error: no kernel image is available")
NO_MEMORY = [
    MemoryError(),
    torch.OutOfMemoryError("Tried to allocate 2 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
]
# For each way to load a model, a function that it calls.
STEPS = {
    "fast": "decodecli.models.runners.fast.weights.FileTensors.read",
    "reading": "decodecli.models.runners.generic.pretrained.load_state_dict",
    "generic": "transformers.AutoModelForCausalLM.from_pretrained",
    "packing": "decodecli.models.runners.generic.build.move_to_kernel",
    "first pass": "decodecli.models.runners.generic.wrapper.ModelWrapper.call",
    "adapter": "peft.PeftModel.from_pretrained",
    "merging": "decodecli.models.adapters.probe_logits",
    "in memory": "decodecli.models.in_memory.copy",
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return saved(adapted("llama"), tmp_path_factory.mktemp("adapter"))


def refusal(source, *arguments, **options):
    with pytest.raises(DecodeError) as caught:
        tiny.load(source, *arguments, **options)
    return caught.value


def refusal_at(step, error, adapter, **options):
    source = adapter if step in ("adapter", "merging") else tiny.folder("llama")
    if step == "in memory":
        options["tokenizer"] = transformers.AutoTokenizer.from_pretrained(source)
        source = fresh("llama")
    with mock.patch(STEPS[step], mock.Mock(side_effect=error, **{"deepcopy.side_effect": error})):
        return refusal(source, "fast" if step == "fast" else "generic", **options)


@pytest.mark.parametrize("step", STEPS)
def test_a_fault_of_the_device_is_blamed_neither_on_memory_nor_on_the_base(step, adapter):
    error = refusal_at(step, FAULT, adapter)
    assert (str(FAULT) in error.cause, error.kind) == (True, "model")
    assert not any(words in str(error) for words in ("does not fit", "smaller", "trained on", "damaged"))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("raised", NO_MEMORY, ids=repr)
def test_a_lack_of_memory_is_named_at_every_step(step, raised, adapter):
    error = refusal_at(step, raised, adapter)
    assert ("does not fit on cpu" in error.cause, error.kind) == (True, "memory")
    assert error.hint == "try dtype='bfloat16', or try a smaller model"


def test_a_narrower_type_is_not_suggested_twice(adapter):
    assert refusal_at("generic", MemoryError(), adapter, dtype="bfloat16").hint == "try a smaller model"


def test_a_pool_is_called_too_large_only_if_it_is():
    with mock.patch("decodecli.models.runners.fast.runner.FastRunner.set_pool_size", side_effect=FAULT):
        error = refusal(tiny.folder("llama"), pool_size=1 << 20)
    assert (error.cause, error.hint) == (f"cannot allocate the KV cache on cpu: {FAULT}", None)


@pytest.mark.parametrize("runner", ["fast", "generic"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_may_not_be_read_is_not_called_damaged(monkeypatch, runner, name):
    def guarded(path, *arguments, original=Path.open, **options):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, *arguments, **options)

    folder = tiny.folder("llama")
    monkeypatch.setattr(Path, "open", guarded)
    assert str(refusal(folder, runner)) == f"cannot read {name} of {folder}: Permission denied"


def test_a_pickle_with_objects_is_not_called_damaged(tmp_path):
    weights = tiny.copy_of("llama", tmp_path) / "model.safetensors"
    torch.save(load_file(weights) | {"arguments": argparse.Namespace()}, weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert "holds Python objects" in refusal(weights.parent).cause


def test_an_adapter_of_an_unknown_kind_is_not_called_damaged(tmp_path):
    tiny.edit_json(saved(adapted("llama"), tmp_path) / "adapter_config.json", peft_type="NEWER")
    error = refusal(tmp_path)
    assert ("NEWER" in error.cause, "damaged" in error.cause, "upgrade peft" in error.hint) == (True, False, True)


def test_a_bad_value_in_an_adapters_config_is_not_blamed_on_the_base(tmp_path):
    tiny.edit_json(saved(adapted("llama"), tmp_path) / "adapter_config.json", r=0)
    error = refusal(tmp_path)
    assert ("positive integer" in error.cause, error.hint) == (True, None)


def test_a_failed_conversion_does_not_point_to_a_report_that_was_never_shown(tmp_path):
    config = transformers.AutoConfig.for_model("mixtral", **tiny.FAMILIES["llama"][1], vocab_size=67)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert "cannot convert the weights" in refusal(tmp_path).cause


def test_trusted_code_that_fails_is_not_met_with_advice_to_trust_it():
    failure = TypeError("unexpected keyword argument 'trust_remote_code'")
    with mock.patch(STEPS["generic"], side_effect=failure):
        assert str(failure) in refusal(tiny.folder("bloom"), trust_remote_code=True).cause


@pytest.mark.parametrize(
    ("raised", "words", "hint"),
    [
        (OSError(errno.EROFS, "Read-only file system"), "Read-only", "set HF_HOME to another folder"),
        (OSError(errno.ENOSPC, "No space left"), "No space", "free some space, or set HF_HOME to another folder"),
        (ValueError("the reply is not JSON"), "not JSON", "check the network, or give a folder"),
    ],
)
def test_a_failed_download_gets_the_advice_that_fits(monkeypatch, raised, words, hint):
    monkeypatch.setattr(hub, "_fetch", mock.Mock(side_effect=raised))
    error = refusal("own/tiny")
    assert (words in error.cause, error.hint) == (True, hint)
