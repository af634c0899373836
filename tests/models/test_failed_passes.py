"""A forward pass that fails midway leaves every runner as it was, so that only the row at fault is lost."""

import gc

import numpy as np
import pytest

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.runners.contract import ForwardInput
from tests.support import tiny
from tests.support.table import essence

BAD = 66  # A pass fails if it holds this token.


def break_on_bad_token(runner):
    """Fail after the first layer has written NaN to the KV cache for the whole batch, and before the second writes."""
    if runner.name == "fast":
        hidden_states = runner.model.hidden_states

        def failing(batch, caches):
            for layer, states in enumerate(hidden_states(batch, caches)):
                if BAD in batch.tokens:
                    if layer:
                        raise ValueError("a bad row")
                    states *= np.nan
                yield states

        runner.model.hidden_states = failing
        return

    module = runner.model.module
    is_bad = []

    def look(_, __, inputs):
        is_bad[:] = [BAD in inputs.get("decoder_input_ids", inputs.get("input_ids"))]

    def poison(_, inputs):
        return (inputs[0] * np.nan, *inputs[1:]) if is_bad[0] else None

    def fail(*_):
        if is_bad[0]:
            raise ValueError("a bad row")

    stacks = [one for one in module.modules() if type(one).__name__ == "ModuleList"]
    first, second = next(stack for stack in module.get_decoder().modules() if stack in stacks and len(stack) == 2)
    module.register_forward_pre_hook(look, with_kwargs=True)
    first.register_forward_pre_hook(poison)
    second.register_forward_pre_hook(fail)


@pytest.fixture
def no_collector():
    """Slots must be free as soon as the error is handled, since the retry may need them."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("family", "runner", "on_kernel"),
    [
        *((family, "fast", on_kernel) for family in ("llama", "t5") for on_kernel in (True, False)),
        *((family, "generic", on_kernel) for family in ("llama", "t5") for on_kernel in (True, False)),
        *((family, "generic", True) for family in ("mamba", "rwkv", "phi3-longrope")),
    ],
)
def test_the_other_rows_give_the_same_bits_as_if_nothing_had_failed(
    family, runner, on_kernel, monkeypatch, no_collector
):
    if not on_kernel:
        monkeypatch.setattr(kernel, "native", None)

    def results(fails):
        loaded = tiny.load(tiny.folder(family), runner).runner
        break_on_bad_token(loaded)
        source = (5, 6, 7) if loaded.shape.encoder_decoder else ()
        [start] = loaded.forward([ForwardInput((4, 9, 8), source=source)])
        state = start.states[-1]
        good = [
            ForwardInput((10,), state, layers=frozenset([1])),
            ForwardInput((11,), state),
            ForwardInput((12, 13), source=source[:2]),
        ]
        pools = [owner.pool for owner in (loaded, getattr(loaded, "_cross", None)) if hasattr(owner, "pool")]
        in_use = [pool.in_use for pool in pools]
        # The first bad row extends a state, and the second starts a sequence that is long enough to grow the cache.
        for bad in [ForwardInput((BAD,), state), ForwardInput((BAD,) * 120, source=source)] if fails else []:
            with pytest.raises(ValueError, match="a bad row"):
                loaded.forward([*good, *(ForwardInput(**vars(bad)) for _ in range(5))])
            assert [pool.in_use for pool in pools] == in_use
        outputs = [*loaded.forward(good), *(loaded.forward([seq])[0] for seq in good)]
        return np.concatenate([output.logits[0].values for output in outputs] + [outputs[0].hidden[1][0]])

    after_failures = results(fails=True)
    assert np.isfinite(after_failures).all()
    assert np.array_equal(after_failures, results(fails=False))


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_row_that_fails_in_a_batch_costs_the_others_nothing(family):
    model = tiny.load(tiny.folder(family))
    break_on_bad_token(model.runner)
    keys = {"max_new_tokens": 6, "suppress_tokens": [tiny.EOS, BAD]}
    prompts = [{"prompt": f"w4 w{number}"} for number in range(5, 10)]
    outputs = list(
        Workbench(model).generate([*prompts[:2], {"prompt": "w4", "prefix": f"w{BAD}"}, *prompts[2:]], **keys)
    )
    assert outputs.pop(2).error.endswith("the model failed: a bad row")
    assert essence(outputs) == essence(next(tiny.tiny_bench(family).generate(prompt, **keys)) for prompt in prompts)
