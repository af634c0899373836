"""`classify` as one of the server's models, and its refusal of a server as the model."""

import json

import pytest

from tests.support.command import decode

CHOICES = ["w4 w5", "w6", "w7"]
CHAT = {"model": "classify", "messages": [{"role": "user", "content": "w8"}]}


def test_a_request_brings_its_choices_and_gets_their_scores(served, bench):
    [expected] = bench.generate([CHAT["messages"]], "classify", choices=CHOICES)
    [choice] = served.reply(CHAT | {"choices": CHOICES, "temperature": 0.7, "frequency_penalty": 0})["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected.text, "stop")
    assert choice["decode"]["choice_scores"] == list(map(pytest.approx, expected.extra["choice_scores"]))
    assert "temperature has no effect" in choice["decode"]["notes"][0]
    assert "choices" not in choice["decode"]["profile"]
    assert "choice_scores" not in served.reply(CHAT | {"model": "greedy"})["choices"][0]["decode"]


def test_a_stream_ends_with_the_scores(served):
    chunks = list(served.client.chat.completions.create(**CHAT, stream=True, extra_body={"choices": CHOICES}))
    best = max(chunks[-1].choices[0].decode["choice_scores"], key=lambda one: one["probability"])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).strip() == best["text"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "no choices"), ({"choices": ["w4", "w4"]}, "more than once"), ({"choices": CHOICES, "stop": "x"}, "ignore")],
)
def test_a_bad_request_is_refused(served, fields, message):
    status, text, _ = served.post(CHAT | fields, "/v1/chat/completions")
    assert (status, message in json.loads(text)["error"]["message"]) == (400, True)


@pytest.mark.parametrize("lossy", [(), ("--lossy",)])
def test_a_server_cannot_be_the_model(served, lossy):
    url = f"http://127.0.0.1:{served.port}/v1#tiny"
    decode("run", "w8", "-m", url, "-p", "classify,choices=[w4, w5]", *lossy).refused("classify needs", "a server")
