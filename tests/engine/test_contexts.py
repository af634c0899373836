"""A method may have a branch predicted under several contexts: other prompts, of other lengths, and other models."""

import numpy as np
import pytest

from decodecli.plugin import Context, Method
from tests.support import tiny

PROMPT = (4, 5, 6, 7, 8, 9, 10)
CONTEXTS = [Context(" ".join(["w31"] * 12)), Context("w4 w5 w30", model="second")]


@pytest.fixture
def seen(register):
    """For each hypothesis, its logits under the prompt and then under each of `CONTEXTS`."""
    found = {}

    @register
    class Spy(Method):
        key = "spy"
        spy: int = 0

        @property
        def contexts(self):
            return CONTEXTS[: self.spy]

        def apply(self, options, branch):
            others = [branch.options_in(context).values for context in self.contexts]
            found[tuple(branch.tokens())] = [branch.prediction.logits.values, *others]
            found["prefills"] = branch.job.prefills
            return options.with_values(options.values - 0.3 * np.sum(others, axis=0)[options.ids])

    return found


def search(bench, strategy, contexts):
    keys = {"prefix": "w20 w21", "min_new_tokens": 6, "max_new_tokens": 6, "spy": contexts}
    [output] = bench.generate([PROMPT], {"strategy": strategy, **keys})
    return output


@pytest.mark.parametrize("strategy", ["greedy", "beam", "contrastive"])
@pytest.mark.parametrize(
    ("family", "runner", "second_family"),
    [("llama", "fast", "gpt2"), ("gemma2", "generic", "mamba"), ("t5", "generic", "bart")],
)
def test_each_context_predicts_as_a_plain_forward_pass_does(seen, family, runner, second_family, strategy):
    bench = tiny.tiny_bench(family, runner)
    bench._auxiliary.loaded["second"] = tiny.tiny_model(second_family, runner)
    output = search(bench, strategy, contexts=2)

    prefills = seen.pop("prefills")
    assert len({prefill.root.source or prefill.tokens for prefill in prefills}) == 3
    assert tuple(output.token_ids[:5]) in seen
    for tokens, found in seen.items():
        for name, prefill, logits in zip([family, family, second_family], prefills, found, strict=True):
            expected, _ = tiny.plain_forward(tiny.reference(name), prefill.tokens + tokens, prefill.root.source)
            np.testing.assert_allclose(logits, expected[-1], atol=1e-3)
    own = tiny.teacher_forced(tiny.reference(family), PROMPT, output.token_ids)
    assert [token.logprob for token in output.tokens] == pytest.approx(own, abs=1e-3)


def test_the_contexts_of_one_model_share_each_pass(seen):
    bench = tiny.tiny_bench("llama")
    search(bench, "greedy", contexts=1)
    assert bench.usage.passes == 4  # One prefills the prompts and the prefix, and three more decode the free tokens.
