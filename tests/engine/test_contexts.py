"""A hypothesis may be read under several contexts: other prompts, of other lengths, and other models."""

from dataclasses import replace

import numpy as np
import pytest

from decodecli.decoding.job import Job
from decodecli.decoding.stage import Stage
from decodecli.engine.edges import Edge
from decodecli.engine.node import Origin
from decodecli.prompts.prompt import Prompt
from decodecli.workbench.encoding import Encoded
from decodecli.workbench.request import Request
from decodecli.workbench.stream import Stream
from tests.support import tiny

PROMPT = (4, 5, 6, 7, 8, 9, 10)
OTHERS = [(4, 5, 30), (31,) * 12]


class Spy(Stage):
    """It steers by all the contexts, and keeps what each predicted."""

    key = "spy"

    def apply(self, options, branch):
        logits = [prediction.logits.values for prediction in branch.predictions]
        branch.job.memo.setdefault("logits", {})[tuple(branch.tokens())] = logits
        return options.with_values(options.values - 0.3 * np.sum(logits[1:], axis=0)[options.ids])


def context(model, prompt):
    if model.runner.shape.encoder_decoder:
        return Edge(Origin(model.runner, prompt), (model.decoder_start,))
    return Edge(Origin(model.runner), prompt)


def search(bench, strategy, contexts):
    profile = {"strategy": strategy, "prefix": "w20 w21", "min_new_tokens": 6, "max_new_tokens": 6}
    [plan] = bench._plans(profile, {}, 0)
    request = Request(Prompt("1"), plan, None, Encoded(PROMPT))
    rules = plan.rules(request.encoded, request.prefix, None)
    job = Job(replace(rules, contexts=(*rules.contexts, *contexts)), [Spy(), *plan.stages])
    request.search(job)
    [output] = Stream(bench._engine, [[request]]).outputs()
    return output, job.memo["logits"]


@pytest.mark.parametrize("strategy", ["greedy", "beam", "contrastive"])
@pytest.mark.parametrize(
    ("family", "runner", "second_family"),
    [("llama", "fast", "gpt2"), ("gemma2", "generic", "mamba"), ("t5", "generic", "bart")],
)
def test_each_context_predicts_as_a_plain_forward_pass_does(family, runner, second_family, strategy):
    bench = tiny.tiny_bench(family, runner)
    families = [family, family, second_family]
    models = [bench._model, bench._model, tiny.tiny_model(second_family, runner)]
    edges = [context(model, prompt) for model, prompt in zip(models, [PROMPT, *OTHERS], strict=True)]
    output, seen = search(bench, strategy, edges[1:])

    assert tuple(output.token_ids[:5]) in seen
    for tokens, found in seen.items():
        for name, edge, logits in zip(families, edges, found, strict=True):
            expected, _ = tiny.plain_forward(tiny.reference(name), edge.tokens + tokens, edge.origin.source)
            np.testing.assert_allclose(logits, expected[-1], atol=1e-3)
    own = tiny.teacher_forced(tiny.reference(family), PROMPT, output.token_ids)
    assert [token.logprob for token in output.tokens] == pytest.approx(own, abs=1e-3)


def test_the_contexts_of_one_model_share_each_pass():
    bench = tiny.tiny_bench("llama")
    search(bench, "greedy", [context(bench._model, OTHERS[1])])
    assert bench.usage.passes == 4  # One reads the prompts and the prefix, and three more the free tokens.
