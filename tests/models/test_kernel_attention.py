"""The generic runner's attention on the kernel, which reads the KV cache without gathering it."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.runners.generic.kernel_attention import SlotView, attends_on_kernel, cached_width
from tests.support import tiny

pytestmark = pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)


@pytest.fixture
def gathers(monkeypatch):
    """The number of heads in each tensor that was gathered."""
    assert attends_on_kernel("cpu", "float32")  # The first call in a process gathers, to check the kernel.
    found = []
    gathered = SlotView.gather
    monkeypatch.setattr(SlotView, "gather", lambda *given: found.append(len(given[1])) or gathered(*given))
    return found


def masks(rows, heads, queries, columns):
    padded = torch.arange(columns) >= torch.tensor([0, columns // 2, columns - 1])[:rows, None]
    padded = padded[:, None, None]
    return {
        "none": None,
        "padding": padded,
        "infinite": torch.where(padded, 0, -torch.inf),
        "positions": torch.where(padded, torch.randn(1, heads, queries, columns) * 3, torch.finfo().min),
        "two axes": torch.randn(columns, queries).T,
    }


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 1), (6, 2, 40), (4, 4, 64)])
@pytest.mark.parametrize(("queries", "columns"), [(1, 1), (1, 300), (3, 9)])
@pytest.mark.parametrize("mask", masks(3, 1, 1, 1))
def test_the_kernel_equals_torchs_attention(gathers, heads, kv_heads, width, queries, columns, mask):
    torch.manual_seed(0)
    with torch.inference_mode():
        query = torch.randn(3, heads, queries, width)
        stored = torch.zeros(2, kv_heads, 50, cached_width(query))
        stored[..., :width] = torch.randn(2, kv_heads, 50, width)
        view = SlotView(torch.randint(50, (3, columns)))
        settings = {"attn_mask": masks(3, heads, queries, columns)[mask], "scale": 0.3, "enable_gqa": True}
        found = scaled_dot_product_attention(query, *(view.select(one, width) for one in stored), **settings)
        assert not gathers
        expected = scaled_dot_product_attention(query, *(view.gather(one, width) for one in stored), **settings)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


def test_any_other_use_sees_the_gathered_tensor():
    with torch.inference_mode():
        stored = torch.randn(2, 9, 32)
        view = SlotView(torch.tensor([[1, 2, 3], [8, 0, 3]]))
        expected = stored[:, view.slots, :5].transpose(0, 1)
        assert torch.equal(view.select(stored, 5).view(4, 15) * 2, expected.reshape(4, 15) * 2)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "opt", "t5", "bart"])
def test_a_step_gathers_no_keys_or_values(gathers, family):
    bench = Workbench(tiny.tiny_model(family, "generic"))
    steps = []
    prompts = ["w4 w5 w6 w7 w8 w9", "w10"]
    call = bench.generate(prompts, "beam", min_new_tokens=9, max_new_tokens=9, watch=lambda _: steps.append([*gathers]))
    assert [output.error for output in call] == [None, None]
    assert set(gathers[len(steps[2]) :]) <= {1}  # The tensor with one head is the encoder's output.
    assert len(steps) > 8
