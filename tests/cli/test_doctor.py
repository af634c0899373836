import pytest
import torch

from decodecli.cli.commands import doctor
from decodecli.models import kernel, tiny_models
from decodecli.models.runners.fast import torch_ops
from tests.support.command import decode


@pytest.mark.slow
def test_a_sound_device_passes():
    result = decode("doctor", "--device", "cpu")
    assert (result.status, result.out.count("| ok |"), "torch 2." in result.out) == (0, 26, True)


def test_attention_that_sees_the_future_is_caught_in_the_narrowest_type(monkeypatch):
    sound = torch_ops._attention
    monkeypatch.setattr(torch_ops, "_attention", lambda q, k, v, mask, *rest: sound(q, k, v, mask | True, *rest))
    monkeypatch.setattr(tiny_models, "SIZES", {"llama": tiny_models.SIZES["llama"]})
    monkeypatch.setattr(doctor, "_TOLERANCES", {"bfloat16": doctor._TOLERANCES["bfloat16"]})
    result = decode("doctor", "--device", "cpu")
    assert (result.status, result.out.count("| wrong: "), result.out.count("| ok |")) == (1, 1, 1)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", lambda keys, mask: mask | (keys.shape[3] == 128)),
        ("gpt2", lambda keys, mask: mask & (torch.arange(keys.shape[2]) < 1024)),
        ("mistral", lambda keys, mask: mask.flip(-1).cumsum(-1).flip(-1) > 0),
    ],
    ids=["wide heads", "keys beyond 1,024", "the sliding window"],
)
def test_a_fault_in_the_attention_of_real_models_is_caught(monkeypatch, family, fault):
    sound = torch_ops._attention
    monkeypatch.setattr(kernel, "native", None)
    monkeypatch.setattr(torch_ops, "_attention", lambda q, k, v, mask, *rest: sound(q, k, v, fault(k, mask), *rest))
    monkeypatch.setattr(tiny_models, "SIZES", {family: tiny_models.SIZES[family]})
    monkeypatch.setattr(doctor, "_TOLERANCES", {"float32": doctor._TOLERANCES["float32"]})
    result = decode("doctor", "--device", "cpu")
    assert (result.status, result.out.count("| wrong: "), result.out.count("| ok |")) == (1, 1, 1)


def test_a_device_that_is_not_there_is_refused():
    decode("doctor", "--device", "cuda:99").refused("not available")
