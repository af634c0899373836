"""A pretrained model as a GGUF file, against llama.cpp itself and against the original."""

import json
from itertools import islice

import pytest

from benchmarks.llama_cpp import convert, quantized
from decodecli import Workbench
from decodecli.models.checkpoint import Checkpoint
from tests.support.command import decode
from tests.support.real import SMOL

pytestmark = pytest.mark.real

PROMPTS = [
    "The ferry left the harbour at dawn, and",
    "Why is the sky blue?",
    "def fibonacci(n):\n    ",
    "Translate into French: good morning, my friend.",
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear Ms Okafor,\n\nThank you for",
    "SELECT name FROM users WHERE",
    "Der Zug nach München fährt um",
    "東京の天気は",
    "Привет! Как дела?",
    "I can't believe it's 2024 and we're still",
    '{"name": "Ada", "age":',
    "  two leading spaces, a\ttab and",
    "A llama 🦙 walks into a library and",
    "The derivative of x^2 + 3x is",
    "# Installation\n\n1.",
    "Q: What is 17 * 23?\nA:",
    "Once upon a time<|endoftext|>The",
    "Windows line ends\r\nlook like",
    "The committee met on Tuesday to discuss the budget for the new bridge. " * 6 + "In the end,",
]


def llama_cpp_greedy(llama, ids, most):
    import llama_cpp

    llama.reset()
    tokens = []
    for token in islice(llama.generate(ids, temp=0), most):
        tokens.append(token)
        if llama_cpp.llama_vocab_is_eog(llama_cpp.llama_model_get_vocab(llama.model), token):
            break
    return tokens


@pytest.fixture(scope="module")
def q8_0(tmp_path_factory):
    original = tmp_path_factory.mktemp("gguf") / "F16.gguf"
    convert(Checkpoint.find(SMOL), original)
    return quantized(original, "Q8_0")


def test_greedy_alone_gives_llama_cpps_tokens(q8_0):
    from llama_cpp import Llama

    from decodecli.models.kernel import default_threads

    workbench = Workbench(q8_0, device="cpu", cache_size=0)
    threads = default_threads()
    llama = Llama(str(q8_0), n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    for prompt in PROMPTS:
        [output] = workbench.generate(prompt, chat=False, max_new_tokens=8)
        assert output.prompt_ids == llama.tokenize(prompt.encode(), special=True)
        assert output.token_ids == llama_cpp_greedy(llama, output.prompt_ids, 8)


def test_scoring_beside_the_original_gives_kl(q8_0):
    text = [PROMPTS[1], "--text", " Air scatters blue light.", "--no-chat"]  # This converter marks no special tokens.
    done = decode("score", *text, "-m", SMOL, "-m", q8_0, "--format", "json")
    original, converted = json.loads(done.out)
    assert converted["prompt_ids"] == original["prompt_ids"]
    assert 0 < converted["mean_kl"] < 0.05
