"""The transfers and synchronisations that a forward pass would cost on a GPU, counted on a CPU."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.logits import LogitsSpec
from decodecli.models.runners import transfer
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.fast.build import fast_from_checkpoint
from decodecli.models.runners.fast.padding import padded_size
from decodecli.models.runners.generic.kernel_attention import SlotView
from decodecli.models.runners.generic.wrapper import ModelWrapper
from decodecli.models.tiny_models import VOCABULARY, TinyModel
from decodecli.plugin import Method, Stage
from decodecli.profiles.files import MAIN_SIX
from tests.support import tiny
from tests.support.table import SHIPPED_FOR_ANY_MODEL, essence

# These wait for the device. In inference mode, reading a scalar shows as `item` or `is_nonzero`.
_WAITS = ("_local_scalar_dense", "aten.item", "nonzero", "unique", "masked_select")
_SUMMARY_BYTES = 4 * (4 + 2 * transfer.SUMMARY_TOP_K + 1)  # Four moments, ids with values, and the EOS's value.


class Traffic(TorchDispatchMode):
    """On a device, each tensor that is made from the host's data is an upload, and each `.cpu()` is a wait."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.uploads = 0
        self.hidden_waits = 0
        self.fetched = []  # The bytes of each wait.
        self.gathered = 0
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: self.fetched.append(tensor.nbytes) or tensor)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.uploads += operation is torch.ops.aten.lift_fresh.default and args[0].ndim > 0
        self.hidden_waits += any(name in str(operation) for name in _WAITS)
        if operation is torch.ops.aten.index_select.default and args[0].ndim == 4:
            self.gathered += len(args[2])
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def no_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "native", None)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with far more tokens than a summary lists."""
    folder = tmp_path_factory.mktemp("wide")
    TinyModel("llama", folder)
    return folder


def states_after(runner, *lengths):
    return [output.states[-1] for output in runner.forward([ForwardInput((4,) * length) for length in lengths])]


def test_hidden_waits_are_detected(monkeypatch):
    values = torch.ones(3)
    with Traffic(monkeypatch) as traffic:
        _ = values[0].item(), values.nonzero(), values.unique(), values.masked_select(values > 0)
        with torch.inference_mode():
            _ = torch.ones(()).item()
    assert traffic.hidden_waits == len(_WAITS)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "gemma2-capped"])
def test_a_pass_has_one_upload_and_one_wait(monkeypatch, family):
    runner = tiny.load(tiny.folder(family)).runner
    states = states_after(runner, 3, 9, 40)
    with Traffic(monkeypatch) as traffic:
        runner.forward([*(ForwardInput((5,), state) for state in states), ForwardInput((6, 7, 8))])
    assert (traffic.uploads, traffic.hidden_waits, traffic.fetched) == (1, 0, [4 * _SUMMARY_BYTES])


@pytest.mark.parametrize("kind", ["fast", "generic"])
def test_hidden_states_cross_in_that_wait_and_only_for_the_rows_that_want_them(monkeypatch, kind):
    runner = tiny.load(tiny.folder("llama"), kind).runner
    runner.device = "elsewhere"  # On a CPU the generic runner makes no summaries.
    runner.track_tokens([tiny.EOS])
    first, *others = states_after(runner, 3, 9, 40)
    with Traffic(monkeypatch) as traffic:
        runner.forward(
            [ForwardInput((5,), first, layers=frozenset([-1])), *(ForwardInput((5,), state) for state in others)]
        )
    assert (traffic.uploads, traffic.fetched) == (1, [3 * _SUMMARY_BYTES + 4 * 48])


def as_on_a_device(folder, kind="fast", **options):
    bench = Workbench(folder, runner=kind, **options)
    runner = bench._model.runner
    runner.device = "elsewhere"  # On a CPU the generic runner makes no summaries, and lets transformers read masks.
    runner.track_tokens(bench._model.vocabulary.eos_ids)
    return bench


@pytest.mark.parametrize(
    ("profile", "whole_rows"),
    [
        ("greedy", 0),
        ("beam", 0),
        ("contrastive", 0),
        ("speculative", 0),
        ("top_k,temperature=0.7", 0),
        ("top_k,top_p=0.9,min_p=0.1", 0),
        ("sample,temperature=0", 0),
        ("greedy,prefix=w900", 2),  # The row after the prefix comes from the same pass.
        ("greedy,forced_eos_token_id=900", 1),
        ("top_k,top_k=200", 5),
        ("sample,top_p=0.02", 5),
        ("sample", 5),
        ("greedy,repetition_penalty=1.2", 5),
    ],
)
def test_a_whole_row_crosses_only_when_a_stage_may_need_it(monkeypatch, wide, profile, whole_rows):
    bench = Workbench(wide)
    with Traffic(monkeypatch) as traffic:
        [output] = bench.generate("w4 w5", profile, min_new_tokens=5, max_new_tokens=5, seed=0)
    assert len(output.tokens) == 5
    assert sum(size // (4 * VOCABULARY) for size in traffic.fetched) == whole_rows
    assert len(traffic.fetched) == bench.usage.passes


class Margin(Stage):
    key = "margin"
    order = 45
    margin: float = 0.0

    def apply(self, options, branch):
        return options.at_least(options.values.max() - self.margin)


class Interrupt(Method):
    key = "interrupt"
    interrupt: bool = False

    def forced_token(self, branch):
        return 900 + branch.length if branch.length % 2 else None


PROMPTS = ["w4 w5 w6 w4 w5", "w7 w8"]
PROFILES = [*SHIPPED_FOR_ANY_MODEL, "beam,repetition_penalty=1.2", "greedy,regex=[w0-9 ]+", "greedy,prefix=w9 w99 w999"]


def check_one_wait_for_each_pass(monkeypatch, bench, call):
    """The generic runner may call the model more than once for a batch, and each call is a pass."""
    calls = []
    model_call = ModelWrapper.call
    monkeypatch.setattr(ModelWrapper, "call", lambda *given, **more: calls.append(1) or model_call(*given, **more))
    before = bench.usage.passes
    with Traffic(monkeypatch) as traffic:
        outputs = list(call())
    assert {output.error for output in outputs} == {None}
    assert (len(traffic.fetched), traffic.hidden_waits) == (len(calls) or bench.usage.passes - before, 0)


@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_waits_once_for_each_pass(monkeypatch, wide, profile):
    bench = as_on_a_device(wide)
    check_one_wait_for_each_pass(monkeypatch, bench, lambda: bench.generate(PROMPTS, profile, max_new_tokens=4))


@pytest.mark.parametrize("kind", ["fast", "generic"])
def test_all_profiles_and_plug_ins_in_one_batch_wait_once_for_each_pass(monkeypatch, register, wide, kind):
    register(Margin)
    register(Interrupt)
    bench = as_on_a_device(wide, kind, batch_size=256)
    profiles = [*PROFILES, "greedy,margin=2", "greedy,interrupt=true"]
    check_one_wait_for_each_pass(monkeypatch, bench, lambda: bench.generate(PROMPTS, profiles, max_new_tokens=4))


@pytest.mark.parametrize("kind", ["fast", "generic"])
@pytest.mark.parametrize("profile", [None, "top_p", "dola", "guidance,negative_prompt=w9"])
def test_scoring_waits_once_for_each_pass(monkeypatch, wide, kind, profile):
    bench = as_on_a_device(wide, kind)
    texts = [{"prompt_ids": [4, 5], "reference_ids": list(range(10, 10 + length))} for length in (3, 140)]
    check_one_wait_for_each_pass(monkeypatch, bench, lambda: bench.score(texts, profile))


def test_a_draft_model_waits_once_for_each_pass(monkeypatch, wide):
    bench = as_on_a_device(wide)
    keys = {"draft_model": str(wide), "max_new_tokens": 6}
    bench.check("greedy", **keys)
    check_one_wait_for_each_pass(monkeypatch, bench, lambda: bench.generate(PROMPTS, ["greedy", "sample"], **keys))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2-capped", "bart", "t5"])
def test_transformers_reads_no_mask_back(monkeypatch, family):
    bench = as_on_a_device(tiny.folder(family), "generic")
    check_one_wait_for_each_pass(monkeypatch, bench, lambda: bench.generate(PROMPTS, "beam", max_new_tokens=3))
    keys = {"max_new_tokens": 5}
    found, expected = (one.generate(PROMPTS, "beam", **keys) for one in (bench, tiny.tiny_bench(family, "generic")))
    assert [output.token_ids for output in found] == [output.token_ids for output in expected]


def test_rows_that_were_left_on_the_device_cross_together(monkeypatch, wide):
    bench = Workbench(wide)
    outputs = list(bench.generate(PROMPTS, "greedy", min_new_tokens=9, max_new_tokens=9))
    texts = [{"prompt_ids": output.prompt_ids, "reference_ids": output.token_ids} for output in outputs]
    passes = bench.usage.passes
    with Traffic(monkeypatch) as traffic:
        scored = list(bench.score(texts))
    assert (traffic.fetched, bench.usage.passes) == ([18 * 4 * VOCABULARY], passes)
    assert [one.logprob for one in scored] == [one.logprob for one in outputs]


def test_rows_that_were_left_on_the_device_cross_with_another_jobs_pass(monkeypatch, wide):
    bench = Workbench(wide)
    keys = {"min_new_tokens": 5, "max_new_tokens": 5}
    list(bench.generate(PROMPTS[:1], "greedy", **keys))
    check_one_wait_for_each_pass(
        monkeypatch, bench, lambda: bench.generate(PROMPTS, "greedy,logit_bias={9: -1}", **keys)
    )


@pytest.mark.parametrize("kind", ["fast", "generic"])
def test_cached_rows_gain_the_early_exits_that_they_lack(wide, kind):
    bench = as_on_a_device(wide, kind)
    profiles = ["greedy", "greedy,dola_layers=[0]", "greedy,dola_layers=[1]", "greedy,dola_layers=[0]"]
    for profile in profiles:
        passes = bench.usage.passes
        [found], [expected] = (
            one.generate(PROMPTS[:1], profile, max_new_tokens=3) for one in (bench, as_on_a_device(wide, kind))
        )
        assert found.token_ids == expected.token_ids
    assert bench.usage.passes == passes


def test_attention_gathers_only_the_slots_of_its_own_sequences(monkeypatch):
    runner = tiny.load(tiny.folder("llama")).runner
    states = states_after(runner, *[79] * 20)
    with Traffic(monkeypatch) as traffic:
        runner.forward([ForwardInput((5,), state) for state in states[:3]])
    assert traffic.gathered == runner.shape.layers * 3 * 80


def test_a_step_with_nothing_to_score_has_no_empty_tensor():
    runner = tiny.load(tiny.folder("llama")).runner
    results = []
    step = runner.step
    runner.step = lambda *given: results.append(step(*given)) or results[-1]
    [output] = runner.forward([ForwardInput((4,) * 9, logits_at=())])
    assert (output.logits, [len(one.logits) for one in results]) == ([], [1])


def test_off_the_kernel_a_source_is_gathered_only_when_the_rows_change(monkeypatch):
    runner = tiny.load(tiny.folder("bart")).runner
    [output] = runner.forward([ForwardInput((0,), source=(5,) * 30)])
    lengths = []
    gathered = SlotView.gather
    monkeypatch.setattr(
        SlotView, "gather", lambda view, *rest: lengths.append(view.slots.shape) or gathered(view, *rest)
    )
    for rows in (1, 1, 1, 2, 2):
        output, *_ = runner.forward([ForwardInput((4,), output.states[-1]) for _ in range(rows)])
    assert [rows for rows, length in lengths if length == 30] == [1] * 5 + [2] * 5  # Two layers, and the encoder.


def test_padding_adds_less_than_a_quarter_and_leaves_few_shapes():
    assert all(size <= padded_size(size) < 1.25 * size for size in range(1, 5000))
    assert len({padded_size(size) for size in range(1, 129)}) == 24


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2-capped", "t5"])
def test_a_step_is_one_graph_that_later_steps_can_replay(family):
    """As in a CUDA graph, tracing fixes everything but the values of the inputs, including the cache's address."""
    plain, captured = (Workbench(tiny.folder(family), pool_size=1 << 20) for _ in range(2))
    runner = captured._model.runner
    step = runner.step
    graphs = {}

    def replay(batch, *layers):
        tensors, layout = pytree.tree_flatten(batch._replace(cross_table=batch.cross_table or ()))
        shapes = (*map(tuple, layers), *(tensor.shape for tensor in tensors))
        if shapes not in graphs:
            graphs[shapes] = make_fx(lambda given: step(pytree.tree_unflatten(given, layout), *layers))(tensors)
        return graphs[shapes](tensors)

    runner.step = replay
    keys = {"min_new_tokens": 40, "max_new_tokens": 40, "seed": 0}
    found, expected = (essence(bench.generate("w4 w5 w6", MAIN_SIX, **keys)) for bench in (captured, plain))
    assert found == expected
    assert 0 < len(graphs) <= 8 < 40 <= captured.usage.passes


@pytest.mark.parametrize("family", tiny.FAST)
def test_a_step_leaves_no_tensor_on_the_host(monkeypatch, family):
    """The meta device holds no values, so anything that reads one fails too."""
    devices = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            devices.update(one.device.type for one in pytree.tree_leaves((args, result)) if torch.is_tensor(one))
            return result

    def spied(function):
        def call(*given):
            with Spy():
                return function(*given)

        return call

    runner = fast_from_checkpoint(Checkpoint.find(str(tiny.folder(family))), "meta", "bfloat16")
    runner.track_tokens([tiny.EOS])
    runner.step = spied(runner.step)
    runner.model.encode = spied(runner.model.encode)
    monkeypatch.setattr(transfer, "download", lambda tensors: [np.zeros(one.shape, np.float32) for one in tensors])
    source = (7, 8) if runner.shape.encoder_decoder else ()
    spec = LogitsSpec(whole_row=True, exits=frozenset([1]))
    first = ForwardInput((4,) * 9, source=source, layers=frozenset([0]), spec=spec)
    runner.forward([first, ForwardInput((5,), source=source)])
    assert devices == {"meta"}
