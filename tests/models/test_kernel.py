"""Every operation of the CPU kernel against torch, on shapes that fit no vector or tile."""

from typing import get_args

import numpy as np
import pytest
import torch

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.arrays import largest, moments
from decodecli.models.runners.fast.batch import SlotTable, TokenBatch
from decodecli.models.runners.fast.kernel_ops import AttentionMetadata, KernelOps
from decodecli.models.runners.fast.ops import PAD_SLOT, Activation
from decodecli.models.runners.fast.torch_ops import TorchOps
from tests.support.table import EVERY_STRATEGY
from tests.support.tiny import folder, load, tiny_bench

pytestmark = pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)

WIDTHS = [1, 7, 8, 33, 130]


@pytest.fixture(autouse=True)
def usual_threads_afterwards():
    yield
    kernel.native.set_threads(kernel.default_threads())
    kernel.native.use_avx512(True)


def noise(*shape, scale=1):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(np.float32)


def bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def agree(compute, tolerance=2e-5):
    """Check that `compute` gives the same result on the kernel and on torch."""
    ours, theirs = (np.asarray(compute(ops)) for ops in (KernelOps(), TorchOps("cpu", "float32")))
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * max(1, np.abs(theirs).max()))


@pytest.mark.parametrize("stored", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 97, 200])
def test_linear(stored, rows):
    for inputs, outputs in [(1, 1), (3, 15), (33, 17), (64, 32), (19, 100), (5, 4200)]:
        x, bias, residual = noise(rows, inputs), noise(outputs), noise(rows, outputs, scale=2)
        for weight in (stored(noise(outputs, inputs)), stored(noise(inputs, outputs)).T):
            agree(lambda ops, x=x, weight=weight: ops.linear(ops.tensor(x), ops.matrix(weight)))
            agree(lambda ops, w=weight, rest=(x, bias, residual): _affine(ops, w, *map(ops.tensor, rest)))


@pytest.mark.parametrize("stored", [np.float32, bfloat16, np.float16])
def test_avx512_changes_no_bit(stored):
    if not kernel.native.use_avx512(True):
        pytest.skip("this processor lacks AVX-512")
    ops = KernelOps()
    for rows, inputs, outputs in [(7, 1, 1), (8, 33, 17), (13, 64, 64), (97, 19, 100), (200, 5, 4200)]:
        arguments = stored(noise(outputs, inputs)), noise(rows, inputs), noise(outputs), noise(rows, outputs, scale=2)
        assert not kernel.native.use_avx512(False)
        narrow = _affine(ops, *arguments)
        kernel.native.use_avx512(True)
        assert _affine(ops, *arguments).tobytes() == narrow.tobytes()


def _affine(ops, weight, x, bias, residual):
    return ops.linear(x, ops.matrix(weight), bias, residual)


@pytest.mark.parametrize("stored", [np.float32, bfloat16])
def test_embed(stored):
    agree(lambda ops: ops.embed(ops.matrix(stored(noise(37, 5))), np.arange(36, -1, -1)), tolerance=0)


def test_bfloat16_weights_stay_narrow():
    assert KernelOps().matrix(bfloat16(noise(32, 8))).panels.nbytes == 32 * 8 * 2


@pytest.mark.parametrize("width", WIDTHS)
def test_norms(width):
    x, weight, bias = noise(3, width, scale=5) + 3, noise(1, width), noise(1, width) / 2
    agree(lambda ops: ops.norm(ops.tensor(x), ops.tensor(weight), ops.tensor(bias), 1e-5))
    agree(lambda ops: ops.norm(ops.tensor(x), ops.tensor(weight), None, 1e-6))
    agree(lambda ops: ops.norm(ops.tensor(noise(3, 5, width)), ops.tensor(noise(3, width)), None, 1e-6))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("name", get_args(Activation))
def test_activations(name, width, scale):
    inputs = 2 * width if name.endswith("glu") else width
    agree(lambda ops: ops.activate(name, ops.tensor(noise(3, inputs, scale=scale))))


@pytest.mark.parametrize("half", WIDTHS)
def test_rotate(half):
    def rotated(ops):
        qkv = ops.tensor(noise(3, 5, 2 * half))
        ops.rotate(qkv, ops.tensor(noise(3, 2, half)), 4)
        return qkv

    agree(rotated)


def causal(paths, spans):
    table = SlotTable(paths, spans)
    return TokenBatch(np.zeros(len(spans), int), table.lengths - 1, table)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 1), (3, 3, 7), (6, 2, 40), (9, 3, 64), (4, 1, 130)])
@pytest.mark.parametrize("window", [None, 1, 130])
@pytest.mark.parametrize("scale", [1, 6])
def test_attention_over_a_tree(heads, kv_heads, width, window, scale):
    slots = np.random.default_rng(0).permutation(400).astype(np.int32) + PAD_SLOT + 1
    prompt = causal(slots[:270], np.array([(0, end) for end in range(1, 271)], np.int32))
    forks = [[*slots[:length], slots[300 + at]] for at, length in enumerate([0, 1, 127, 128, 270, 270, 270])]
    ends = np.cumsum(list(map(len, forks)))
    spans = np.stack([ends - list(map(len, forks)), ends], axis=1).astype(np.int32)
    step = causal(np.concatenate(forks).astype(np.int32), spans)

    def attended(ops):
        cache, found = ops.new_cache(kv_heads, 401, width), []
        for batch in (prompt, step):
            on_device = ops.to_device(batch)
            qkv = noise(len(batch.tokens), heads + 2 * kv_heads, width, scale=scale)
            padded = ops.tensor(np.resize(qkv, (len(on_device.tokens), *qkv.shape[1:])))
            found.append(ops.attend(padded, cache, ops.attention_metadata(on_device, window))[: len(qkv)])
        return ops.concat(found)

    agree(attended, tolerance=1e-4)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2)])
@pytest.mark.parametrize("shared", [0, 13, 128, 200])
def test_rows_that_share_slots_get_the_bits_that_each_gets_alone(heads, kv_heads, shared):
    keys, values = noise(2, kv_heads, 700, 32)
    paths = [[*range(shared), *range(200 + 60 * at, 200 + 60 * at + own)] for at, own in enumerate([1, 60, 9, 3, 140])]
    queries = noise(len(paths), heads, 32)

    def attended(rows):
        ends = np.cumsum([0, *(len(paths[row]) for row in rows)])
        table = np.concatenate([paths[row] for row in rows]).astype(np.int32)
        spans = np.stack([ends[:-1], ends[1:]], axis=1).astype(np.int32)
        out = np.empty((len(rows), heads * 32), np.float32)
        kernel.native.attend(queries[rows], keys, values, table, spans, None, None, 0, out, 0, 0)
        return out

    every = list(range(len(paths)))
    assert np.array_equal(attended(every), np.concatenate([attended([row]) for row in every]))


@pytest.mark.parametrize("count", [1, 7, 513, 50257])
def test_moments(count):
    values = noise(count, scale=8)
    values[1::5] = -np.inf
    exact = torch.distributions.Categorical(logits=torch.tensor(values).double())
    peak, log_sum, entropy = moments(values)
    assert peak + log_sum == pytest.approx(float(torch.tensor(values).double().logsumexp(0)), abs=1e-5)
    assert entropy == pytest.approx(float(exact.entropy()), abs=1e-5)
    for at in {0, count // 2, count - 1}:
        assert not np.isfinite(moments(np.where(np.arange(count) == at, np.nan, values)).peak)


@pytest.mark.parametrize("size", [0, 1, 7, 65, 5003])
@pytest.mark.parametrize("count", [0, 1, 3, 64])
def test_largest(size, count):
    tied = np.round(noise(size, scale=3))
    holed = np.where(np.arange(size) % 9, -np.inf, noise(size))
    for values in (noise(size), tied, holed, np.sort(tied), np.full(size, -np.inf, np.float32)):
        expected = [at for at in np.argsort(-values, kind="stable")[:count] if values[at] > -np.inf]
        assert largest(values, count).tolist() == expected


def test_arrays_that_do_not_fit_are_refused():
    ops = KernelOps()
    with pytest.raises(ValueError, match="do not fit"):
        ops.linear(noise(2, 5), ops.matrix(noise(3, 4)))
    with pytest.raises(TypeError, match="expected an array"):
        ops.activate("gelu", np.zeros((2, 2)))
    inside, outside = np.array([[8], [9]], np.int32)
    span = np.array([[0, 1]], np.int32)
    for metadata in [
        AttentionMetadata(outside, span, inside),
        AttentionMetadata(inside, span, outside),
        AttentionMetadata(inside, span + 1, inside),
        AttentionMetadata(inside, span, inside, bias=noise(1, 2, 1)),
        AttentionMetadata(inside.repeat(2), span * 2, inside, bias=noise(1, 1, 1)),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            ops.attend(noise(1, 3, 4), ops.new_cache(1, 9, 4), metadata)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "mistral", "t5"])
def test_records_are_bit_identical_whatever_the_batch_and_threads(family):
    prompts = ["w4", "w5 w6 w7 " * 30, "w8 w9", "w10 " * 17]

    def run(batch_size, threads, order):
        bench = tiny_bench(family, "fast", batch_size)
        kernel.native.set_threads(threads)
        found = list(bench.generate(prompts[::order], EVERY_STRATEGY.values(), max_new_tokens=10))
        assert {output.error for output in found} == {None}
        return {(output.prompt, output.profile): (output.tokens, output.score) for output in found}

    assert run(1, 1, 1) == run(7, 2, -1) == run(200, 5, 1)


def test_samples_hold_their_prompts_cache_once():
    bench, held = Workbench(load(folder("llama")), cache_size=0), []
    profile = {"strategy": "sample", "num_return_sequences": 16, "min_new_tokens": 5, "max_new_tokens": 5, "seed": 0}
    list(bench.generate([[4] * 100], profile, watch=lambda _: held.append(bench._model.runner.pool.in_use)))
    assert 100 < max(held) <= 100 + 16 * 4
