"""What decode does about the faults and limits of particular devices, and of particular versions of torch."""

import importlib.util
from unittest import mock

import pytest
import torch
from torch.backends import cuda

from decodecli import DecodeError, Workbench
from decodecli.models import devices, kernel
from decodecli.models.runners.cudnn import without_cudnn_attention
from decodecli.models.runners.fast import runner as fast_runner
from decodecli.models.runners.fast import torch_ops
from decodecli.models.runners.generic import kernel_attention, kernel_linear, lazy_tensor
from decodecli.models.runners.generic import runner as generic_runner
from tests.support import tiny


@pytest.mark.parametrize(
    ("capability", "asked", "stored", "expected", "has_note"),
    [
        ((7, 5), "auto", "bfloat16", "float32", True),
        ((7, 5), "auto", "float16", "float16", False),
        ((7, 5), "bfloat16", "bfloat16", "bfloat16", False),
        ((8, 0), "auto", "bfloat16", "bfloat16", False),
    ],
)
def test_a_card_without_bfloat16_computes_in_float32(
    monkeypatch, caplog, capability, asked, stored, expected, has_note
):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"cuda:1": capability}.get)
    assert devices.choose_dtype(asked, "cuda:1", stored) == expected
    assert ("cuda:1 has no bfloat16" in caplog.text) == has_note


@pytest.mark.parametrize(
    ("size", "device", "version", "is_refused"),
    [
        (2**31 + 1, "mps", "2.13.0", True),
        (2**31, "mps", "2.13.0", False),
        (2**31 + 1, "mps", "2.14.0a0+git1", False),
        (2**31 + 1, "cuda", "2.13.0", False),
    ],
)
def test_an_embedding_table_that_mps_would_misread_is_refused(monkeypatch, size, device, version, is_refused):
    monkeypatch.setattr(torch, "__version__", version)
    if is_refused:
        with pytest.raises(DecodeError, match=r"install torch 2\.14 or later"):
            devices.check_embedding(size, device)
    else:
        assert devices.check_embedding(size, device) is None


@pytest.mark.parametrize(("kind", "module"), [("fast", torch_ops), ("generic", generic_runner)])
def test_both_runners_check_their_embeddings(monkeypatch, kind, module):
    monkeypatch.setattr(kernel, "native", None)
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    embeddings = len(tiny.WORDS) * 48

    def as_if_huge(size, device):
        devices.check_embedding(2**32 if size == embeddings else size, "mps")

    monkeypatch.setattr(module, "check_embedding", as_if_huge)
    with pytest.raises(DecodeError, match=r"embedding table .* install torch 2\.14 or later"):
        Workbench(tiny.folder("llama"), runner=kind)


@pytest.fixture
def attention_settings():
    before = cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()
    cuda.enable_cudnn_sdp(True)
    yield
    cuda.enable_cudnn_sdp(before[0])
    cuda.enable_math_sdp(before[1])


@pytest.mark.parametrize("kind", ["fast", "generic"])
@pytest.mark.parametrize("users_setting", [True, False])
def test_cudnn_attention_is_off_only_during_a_pass(monkeypatch, attention_settings, kind, users_setting):
    monkeypatch.setattr(kernel, "native", None)
    monkeypatch.setattr(fast_runner, "release_unused", lambda device: None)
    bench = Workbench(tiny.folder("llama"), runner=kind)
    bench._model.runner.device = "cuda"
    seen = set()
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(*given, **more):
        seen.add(cuda.cudnn_sdp_enabled())
        return attend(*given, **more)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    cuda.enable_cudnn_sdp(users_setting)
    list(bench.generate("w4 w5", max_new_tokens=2))
    assert (seen, cuda.cudnn_sdp_enabled()) == ({False}, users_setting)


def test_cudnn_attention_returns_after_the_last_of_overlapping_passes_even_if_it_fails(attention_settings):
    first = without_cudnn_attention("cuda:0")
    first.__enter__()
    with pytest.raises(RuntimeError), without_cudnn_attention("cuda:1"):
        first.__exit__(None, None, None)
        assert not cuda.cudnn_sdp_enabled()
        raise RuntimeError
    assert cuda.cudnn_sdp_enabled()


def test_cudnn_attention_stays_if_nothing_else_might_take_a_call(attention_settings):
    cuda.enable_math_sdp(False)
    with without_cudnn_attention("cuda"):
        assert cuda.cudnn_sdp_enabled()


@pytest.fixture
def unchecked():
    if not kernel.native:
        pytest.skip(kernel.CPU_BACKEND)
    lazy_tensor.passes_check.cache_clear()
    yield
    lazy_tensor.passes_check.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "broken", "parts"),
    [
        (None, "", None, []),
        (torch.Tensor, "_make_wrapper_subclass", None, ["matrix multiplication", "attention"]),
        (lazy_tensor.LazyTensor, "__torch_function__", None, ["matrix multiplication", "attention"]),
        (kernel_linear.PackedWeight, "unpack", lambda weight: torch.zeros(weight.shape), ["matrix multiplication"]),
        (kernel_attention, "_attend", lambda query, *_, **__: query, ["attention"]),
    ],
)
def test_the_generic_runner_leaves_the_kernel_if_torchs_private_names_fail(
    monkeypatch, caplog, unchecked, owner, name, broken, parts
):
    [expected] = tiny.tiny_bench("llama").generate("w4 w5", "beam", max_new_tokens=5)
    if owner:
        monkeypatch.setattr(owner, name, broken)
    bench = Workbench(tiny.folder("llama"), runner="generic")
    assert [record.args[0] for record in caplog.records if "cannot use the CPU kernel" in record.msg] == parts
    assert ("on the kernel" in bench.runtime["backend"]) == ("matrix multiplication" not in parts)
    [found] = bench.generate("w4 w5", "beam", max_new_tokens=5)
    assert (found.token_ids, found.logprob) == (expected.token_ids, pytest.approx(expected.logprob, abs=1e-4))


def test_the_check_leaves_torchs_random_numbers_alone(unchecked):
    before = torch.get_rng_state()
    assert kernel_attention.attends_on_kernel("cpu", "float32")
    assert torch.equal(before, torch.get_rng_state())


def test_a_missing_private_name_does_not_break_the_import():
    spec = importlib.util.spec_from_file_location("copy_of_lazy_tensor", lazy_tensor.__file__)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(torch, "_C", object()):
        spec.loader.exec_module(module)
    assert module.LazyTensor.__torch_function__ is None
