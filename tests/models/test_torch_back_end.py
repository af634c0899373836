"""What a GPU would pay for a pass, counted on a CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decodecli.models import kernel
from decodecli.models.runners.contract import Feed
from tests.support import tiny

_WAITS = ("_local_scalar_dense", "nonzero", "unique", "masked_select")  # Each needs a result on the host.


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = 0
        self.gathered = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.waits += any(name in str(operation) for name in _WAITS)
        if operation is torch.ops.aten.index_select.default:
            self.gathered += len(args[2])
        return result


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(kernel, "native", None)
    return lambda family: tiny.load(tiny.folder(family)).runner


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "gemma2-capped"])
def test_a_step_has_one_upload_and_one_wait(load, monkeypatch, family):
    runner = load(family)
    states = [reading.states[-1] for reading in runner.forward([Feed((4,) * length) for length in (3, 9, 40)])]
    uploads = []
    fetched = []
    from_numpy, to_host = torch.from_numpy, runner.ops.to_host
    monkeypatch.setattr(torch, "from_numpy", lambda array: uploads.append(array) or from_numpy(array))
    monkeypatch.setattr(runner.ops, "to_host", lambda x: fetched.append(x.nbytes) or to_host(x))
    with Counter() as counter:
        runner.forward([*(Feed((5,), state) for state in states), Feed((6, 7, 8))])
    assert (len(uploads), counter.waits, fetched) == (1, 0, [4 * runner.shape.vocabulary * 4])


def test_a_row_reads_its_own_path_alone(load):
    runner = load("llama")
    states = [reading.states[-1] for reading in runner.forward([Feed((token,) * 50) for token in range(4, 24)])]
    with Counter() as counter:
        runner.forward([Feed((5,), state) for state in states[:3]])
    assert counter.gathered == runner.shape.layers * 3 * 51
