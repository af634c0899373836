"""A server's template, tokenizer and stop tokens, on a mock that serves the tiny original."""

import pytest

from decodecli import diff
from decodecli.diffing import sampler
from decodecli.diffing.check import Check
from decodecli.models.loading import LoadOptions, load_model
from tests.remote.conftest import Mock, answer, entry
from tests.support.exports import original


class Served(Mock):
    def __init__(self, engine, *, suffix="", keeps_bos=False, stops=(1, 2)):
        super().__init__(engine)
        self.tokenizer = load_model(original(), LoadOptions()).tokenizer
        self.suffix, self.keeps_bos, self.stops = suffix, keeps_bos, stops

    def text_of(self, body):
        if "messages" not in body:
            return body["prompt"]
        text = self.tokenizer.chat_template.render(body["messages"], {"tools": body.get("tools")}) + self.suffix
        return text if self.keeps_bos else text.removeprefix("<s>")

    def route(self, path, body, handler):
        if path == "/apply-template":
            return {"prompt": self.text_of(body)}
        if path == "/tokenize":
            encode = self.tokenizer.encode_prompt if body["add_special"] else self.tokenizer.encode
            return {"tokens": encode(body["content"])}
        if not path.startswith("/v1/") or not body:
            return super().route(path, body, handler)
        usage = {"prompt_tokens": len(self.tokenizer.encode_prompt(self.text_of(body))), "completion_tokens": 1}
        bias = next(iter(dict(body.get("logit_bias") or ())), None)
        if bias is not None and int(bias) not in self.stops:
            listed = [entry("", id=int(bias))] * 3
            return answer({"content": ""}, listed, "length", usage=usage | {"completion_tokens": 3})(body, handler)
        return answer({"content": ""}, usage=usage)(body, handler)


@pytest.fixture
def compared(monkeypatch):
    monkeypatch.setattr(sampler, "check_sampler", lambda *arguments, **options: Check("same", "it has its own tests"))

    def compared(engine="llama.cpp", **faults):
        mock = Served(engine, **faults)
        try:
            return diff(original(), mock.url)[0]
        finally:
            mock.stop()

    return compared


def test_an_honest_server_has_no_finding_and_no_kl(compared):
    found = compared()
    assert [check.status for check in found.checks.values()][:5] == ["same"] * 3 + ["skipped"] * 2
    assert (found.kl, found.verdict) == (
        None,
        "No difference was found; the weights and arithmetic could not be checked.",
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"suffix": "\n"}, "template"), ({"keeps_bos": True}, "tokenizer"), ({"stops": [1]}, "stop_tokens")],
)
def test_a_servers_fault_is_named_alone(fault, cause, compared):
    assert compared(**fault).causes == [cause]


def test_a_server_that_only_counts_tokens_is_never_cleared_but_can_be_caught(compared):
    assert [compared("openai").checks[name].status for name in ("template", "tokenizer")] == ["skipped"] * 2
    assert compared("openai", suffix="\n").causes == ["template"]


def test_ollama_is_caught_writing_out_a_stop_token(compared):
    mock = Mock("ollama")
    mock.write = lambda body: "Hello<turn>user: and"
    route = mock.route  # This gives every text the reference's number of tokens.
    encode = load_model(original(), LoadOptions()).tokenizer.encode_prompt
    mock.route = lambda path, body, handler: (
        route(path, body, handler) | {"prompt_eval_count": len(encode(body["prompt"]))}
        if path == "/api/generate"
        else route(path, body, handler)
    )
    try:
        [found] = diff(original(), mock.url)
    finally:
        mock.stop()
    assert found.checks["stop_tokens"].example["missing_ids"] == [2]


def test_the_verdict_says_what_a_sampler_was_sent_and_what_it_ran(compared, monkeypatch):
    found = Check("differs", "you sent top_p 0.8; it ran none. A top_k is not ruled out", {"setting": "top_p"})
    monkeypatch.setattr(sampler, "check_sampler", lambda *arguments, **options: found)
    assert compared().verdict.startswith("The sampler differs: you sent top_p 0.8; it ran none; the weights")
