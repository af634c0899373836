"""Real models against transformers 4.55.4, the last release with contrastive and diverse beam search built in."""

import json
from pathlib import Path

import pytest

from tests.support.real import DISTILGPT2, GPT2, SMOL, T5, real_bench

FILES = sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl"))
CASES = [json.loads(line) for path in FILES for line in path.read_text("utf-8").splitlines()]

pytestmark = pytest.mark.real


def check(outputs, case):
    assert [output.error for output in outputs] == [None] * len(case["outputs"])
    for output, expected in zip(outputs, case["outputs"], strict=True):
        assert output.prompt_ids == case["prompt_ids"]
        assert output.token_ids == expected["token_ids"]
        assert output.text == expected["text"]
        assert [token.logprob for token in output.tokens] == pytest.approx(expected["logprobs"], abs=1e-3)
        assert output.score == pytest.approx(expected.get("score"), abs=1e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_generic_runner(case):
    check(list(real_bench(case["model"], "generic").generate(case["prompt"], case["profile"])), case)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["model"] in (GPT2, DISTILGPT2, SMOL, T5)], ids=lambda case: case["name"]
)
def test_fast_runner(case):
    outputs = list(real_bench(case["model"], "fast").generate(case["prompt"], case["profile"]))
    assert outputs[0].runtime["runner"] == "fast"
    check(outputs, case)
